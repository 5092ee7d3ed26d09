"""Draws panes side by side in one picture, with their padding, grids and marked values."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from vispipe.base import dtypes
from vispipe.base.dtypes import Array
from vispipe.geometry.views import Colour, Pair
from vispipe.tools.drawing.layout import Pane
from vispipe.tools.drawing.values import Range, shares

NAN, INFINITE = (255, 0, 220), (0, 225, 90)
PADDING, GRID = (255, 196, 0), (0, 229, 255)
_GAP = 4
_THINNEST = 24  # a vector is stretched to a band
_CLOSEST_LINES = 4


class Mark(NamedTuple):
    """A colour to lay over some values, with a mask for each pane."""

    masks: Sequence[Array]
    colour: Colour
    opacity: int = 255


def picture(panes: list[Pane], span: Range, side: int, marks: Sequence[Mark] = ()) -> Image.Image:
    """Draw the values from black to white, in a square of `side` at most."""
    if panes and dtypes.is_float(panes[0].values.dtype):
        for test, colour in [(np.isinf, INFINITE), (np.isnan, NAN)]:
            marks = [*marks, Mark([test(pane.values) for pane in panes], colour)]

    def draw(index: int, size: Pair) -> Image.Image:
        image = shaded(panes[index].values, span, size)
        frame = (0, 0, image.width - 1, image.height - 1)
        ImageDraw.Draw(image, "RGBA").rectangle(frame, outline=(0, 0, 0, 40))  # white shows too
        _hatch_padding(image, panes[index])
        _draw_grid(image, panes[index])
        for masks, colour, opacity in marks:
            if masks[index].any():
                levels = visible(pooled(masks[index], size) * np.uint8(opacity))
                image.paste(colour, mask=Image.fromarray(levels))
        return image

    return compose(panes, side, draw)


def compose(panes: list[Pane], side: int, draw: Callable[[int, Pair], Image.Image]) -> Image.Image:
    """Set the panes at one scale, in the number of columns that makes them largest."""
    sizes = [pane.values.shape[:2] for pane in panes] or [(1, 1)]
    scale, columns = max((_scale(sizes, n, side), n) for n in range(1, len(sizes) + 1))
    thinnest = min(_THINNEST, side // len(sizes) - _GAP)
    canvas = Image.new("RGBA", (side, side))
    top = 0
    for first in range(0, len(panes), columns):
        left = bottom = 0
        for index in range(first, min(first + columns, len(panes))):
            height, width = (max(round(length * scale), thinnest) for length in sizes[index])
            canvas.paste(draw(index, (height, width)), (left, top))
            left += width + _GAP
            bottom = max(bottom, top + height)
        top = bottom + _GAP
    return canvas.crop(canvas.getbbox() or (0, 0, 1, 1))


def _scale(sizes: Sequence[tuple[int, ...]], columns: int, side: int) -> float:
    rows = [sizes[first : first + columns] for first in range(0, len(sizes), columns)]
    across = min((side - _GAP * (len(row) - 1)) / sum(w for _, w in row) for row in rows)
    down = (side - _GAP * (len(rows) - 1)) / sum(max(h for h, _ in row) for row in rows)
    return min(across, down)


def pooled(values: Array, size: Pair) -> Array:
    """Scale [rows, columns, channels] to `size`, keeping the greatest value under each pixel."""
    for axis, length in enumerate(size):
        starts = np.arange(length) * values.shape[axis] // length
        values = np.maximum.reduceat(values, starts, axis)
    return np.asarray(values.max(axis=2))


def visible(levels: Array) -> Array:
    """Grow the pixels that are above zero until they can be seen, if there are hardly any."""
    if not 0 < np.count_nonzero(levels) < levels.size / 1000:
        return levels
    return np.asarray(Image.fromarray(levels).filter(ImageFilter.MaxFilter(5)))


def shaded(values: Array, span: Range, size: Pair) -> Image.Image:
    """Draw values [rows, columns, 1 or 3] at `size`, with `span` from black to white."""
    # Four samples for each pixel along an axis are enough to smooth, however large the input.
    down, across = (max(n // (4 * m), 1) for n, m in zip(values.shape, size, strict=False))
    levels = np.rint(shares(values[::down, ::across], span) * 255).astype(np.uint8)
    image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0]).convert("RGB")
    is_coarse = size[0] >= 2 * image.height or size[1] >= 2 * image.width
    return image.resize(size[::-1], Image.Resampling.BOX if is_coarse else Image.Resampling.BICUBIC)


def _hatch_padding(image: Image.Image, pane: Pane) -> None:
    if pane.content is None:
        return
    inside = []
    for (low, high), length, shown in zip(
        pane.content, pane.values.shape, image.size[::-1], strict=False
    ):
        edges = np.arange(shown + 1) * length / shown
        inside.append((edges[:-1] > low - 0.5) & (edges[1:] < high + 0.5))
    rows, columns = np.ogrid[: image.height, : image.width]
    stripes = ((rows + columns) % 13 < 2) & ~(inside[0][:, None] & inside[1])
    image.paste(PADDING, mask=Image.fromarray(stripes.astype(np.uint8) * 190))


def _draw_grid(image: Image.Image, pane: Pane) -> None:
    if pane.cell is None:
        return
    pen = ImageDraw.Draw(image, "RGBA")
    height, width, _ = pane.values.shape
    steps = pane.cell[0] * image.height / height, pane.cell[1] * image.width / width
    # Patches get faint lines, and the tokens that they merge into strong ones.
    for every, opacity in {1: 60, pane.merge: 200 if min(steps) > 24 else 150}.items():
        down, across = (step * every for step in steps)
        if min(down, across) < _CLOSEST_LINES:
            continue
        for y in _lines(down, image.height):
            pen.line((0, y, image.width, y), (*GRID, opacity))
        for x in _lines(across, image.width):
            pen.line((x, 0, x, image.height), (*GRID, opacity))


def _lines(step: float, length: int) -> list[int]:
    return [min(round(n * step), length - 1) for n in range(math.floor(length / step + 0.01) + 1)]
