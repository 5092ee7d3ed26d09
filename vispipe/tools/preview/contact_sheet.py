"""Lays the cards out: a title and a legend, then a band for each input."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from vispipe.base.errors import InputError
from vispipe.config.model import Config
from vispipe.tools.drawing import paint
from vispipe.tools.preview import text
from vispipe.tools.preview.card import HIGH, LOW, MARGIN, Card, card
from vispipe.tools.preview.steps import Stepper
from vispipe.tools.preview.text import ALARM, CARD, FAINT, PAPER, RULE, write

MAX_CARDS = 400  # about 45 megapixels
_MAX_COLUMNS = 8
_EDGE = 20  # pixels around the sheet
_GAP = 10  # pixels between cards
_SOFTWARE = "vispipe preview"
_LEGEND = {
    "padding": paint.PADDING,
    "tiles, patches": paint.GRID,
    "clipped from below": LOW,
    "from above": HIGH,
    "NaN": paint.NAN,
    "infinite": paint.INFINITE,
}


class Preview(NamedTuple):
    image: Image.Image
    shown: int
    errors: list[InputError]


def preview(config: Config, files: Sequence[str], limit: int, device: str) -> Preview:
    """Draw the sheet for the first `limit` files, or for fewer if the config is long."""
    count = len(config.calls) + 2
    columns = math.ceil(count / math.ceil(count / _MAX_COLUMNS))
    if columns <= 2:
        side = 448
    elif columns <= 5:
        side = 336
    else:
        side = 224
    width = columns * (side + 2 * MARGIN + _GAP) - _GAP
    chosen = files[: min(limit, MAX_CARDS // count)]
    parts = [_title(config.name, len(chosen), len(files), width)]
    errors = []
    with Stepper(config, device) as stepper:
        for file in chosen:
            cards, cause = _cards(stepper, file, side)
            parts.append(_heading(file, cause, width))
            parts += [_row(cards[k : k + columns], side) for k in range(0, len(cards), columns)]
            if cause:
                errors.append(InputError(cause, file))
    height = sum(part.height + _GAP for part in parts) - _GAP
    image = Image.new("RGB", (width + 2 * _EDGE, height + 2 * _EDGE), PAPER)
    top = _EDGE
    for part in parts:
        image.paste(part, (_EDGE, top))
        top += part.height + _GAP
    return Preview(image, len(chosen), errors)


def save(image: Image.Image, path: Path) -> None:
    stamp = PngInfo()
    stamp.add_text("Software", _SOFTWARE)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, "PNG", pnginfo=stamp)


def is_replaceable(path: Path) -> bool:
    """Return whether the file is absent, empty or an earlier preview, so that nothing is lost."""
    if not os.path.isfile(path):
        return True
    try:
        with open(path, "rb") as file:
            start = file.read(128)
    except OSError:
        return False
    return not start or f"Software\0{_SOFTWARE}".encode() in start


def _cards(stepper: Stepper, file: str, side: int) -> tuple[list[Card], str | None]:
    """Draw as many cards as the file gives, and say why it fails if it does."""
    cards = []
    try:
        for step in stepper.steps(file):
            cards.append(card(step, side))
    except InputError as error:
        return cards, error.cause
    return cards, None


def _title(name: str, shown: int, given: int, width: int) -> Image.Image:
    image = Image.new("RGB", (width, 52), PAPER)
    left = width
    for words, colour in reversed(_LEGEND.items()):
        left -= text.width_of(words, 13)
        write(image, (left, 8), words, 13)
        ImageDraw.Draw(image).rectangle((left - 17, 10, left - 6, 21), colour)
        left -= 34
    write(image, (0, 0), text.fitted(name, 24, left, keep_end=True), 24, bold=True)
    about = (
        "Pictures show u8 as it is, and other types from min (black) to max (white). "
        "Histograms show square roots of counts."
    )
    part = f"The first {shown:,} of {given:,} inputs. " if shown < given else ""
    write(image, (0, 34), part + about, 13, FAINT)
    return image


def _heading(file: str, cause: str | None, width: int) -> Image.Image:
    lines = text.wrapped(f"failed: {cause}".split(), 14, width, 3) if cause else []
    image = Image.new("RGB", (width, 26 + 19 * len(lines)), PAPER)
    write(image, (0, 6), text.fitted(file, 16, width, keep_end=True), 16, bold=True)
    for row, line in enumerate(lines):
        write(image, (0, 27 + 19 * row), line, 14, ALARM)
    return image


def _row(cards: list[Card], side: int) -> Image.Image:
    heights = [max(part.height for part in parts) + 8 for parts in zip(*cards, strict=True)]
    width, height = side + 2 * MARGIN, sum(heights) + MARGIN
    image = Image.new("RGB", (len(cards) * (width + _GAP) - _GAP, height), PAPER)
    for column, parts in enumerate(cards):
        left, top = column * (width + _GAP), MARGIN - 2
        box = (left, 0, left + width - 1, height - 1)
        ImageDraw.Draw(image).rounded_rectangle(box, 6, CARD, RULE)
        for part, part_height in zip(parts, heights, strict=True):
            corner = (left + (width - part.width) // 2, top)
            image.paste(part, corner, part if part.mode == "RGBA" else None)
            top += part_height
    return image
