"""Draws what looks like a web page in a browser: flat panels, anti-aliased text and some photos."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.inputs.workloads import cut

_LETTERS = "eeetttaaooiinnsshrrdlucmfwypgbvk"
_INK, _FAINT, _EDGE = (31, 35, 40), (101, 109, 118), (208, 215, 222)
_BAR_HEIGHT, _SIDEBAR_WIDTH, _GAP, _LINE = 80, 260, 20, 22
Box = tuple[int, int, int, int]
Colour = tuple[int, int, int]


class _Page:
    """An image that is drawn on in points. On a larger screen, a point has more pixels."""

    def __init__(self, rng: random.Random, size: tuple[int, int]) -> None:
        self.rng = rng
        self.image = Image.new("RGB", size, (246, 248, 250))
        self.draw = ImageDraw.Draw(self.image)
        self.zoom = max(size[0] // 1920, 1)
        self.width, self.height = (side // self.zoom for side in size)
        self.fonts = {points: ImageFont.load_default(points * self.zoom) for points in (14, 20)}
        self.words = ["".join(rng.choices(_LETTERS, k=rng.randint(2, 9))) for _ in range(400)]
        self.accent = (rng.randrange(100), rng.randrange(60, 160), rng.randrange(150, 256))

    def panel(self, box: Box, colour: Colour, radius: int = 0) -> None:
        corners = [self.zoom * edge for edge in box]
        self.draw.rounded_rectangle(corners, self.zoom * radius, colour, _EDGE, self.zoom)

    def text(self, left: int, top: int, width: int, colour: Colour, points: int = 14) -> None:
        """Write as many words as fit."""
        font = self.fonts[points]
        words = self.rng.choices(self.words, k=width // (2 * points) + 1)
        while font.getlength(" ".join(words)) > width * self.zoom:
            words.pop()
        line = " ".join(words).capitalize()
        self.draw.text((left * self.zoom, top * self.zoom), line, colour, font)

    def photo(self, folder: Path, left: int, top: int, width: int, height: int) -> None:
        picture = cut(folder, self.rng, (width * self.zoom, height * self.zoom))
        self.image.paste(picture, (left * self.zoom, top * self.zoom))


def _browser_bar(page: _Page) -> None:
    page.panel((0, 0, page.width, _BAR_HEIGHT), (222, 225, 230))
    for tab in range(page.rng.randint(3, 7)):
        left = 10 + 230 * tab
        page.panel((left, 6, left + 222, 36), (241, 243, 244), 8)
        page.text(left + 14, 13, 190, _INK)
    page.panel((110, 44, page.width - 110, 73), (255, 255, 255), 14)
    page.text(130, 50, 500, _FAINT)


def _sidebar(page: _Page) -> None:
    page.panel((0, _BAR_HEIGHT, _SIDEBAR_WIDTH, page.height), (36, 41, 47))
    for top in range(_BAR_HEIGHT + _GAP, page.height * 3 // 4, 36):
        page.panel((20, top, 38, top + 18), page.accent, 5)
        page.text(52, top, page.rng.randint(110, 190), (230, 237, 243))


def _card(page: _Page, folder: Path, left: int, top: int, width: int, has_photo: bool) -> int:
    """Draw a heading, a paragraph and a button, and return where the card ends."""
    photo_height = width * 9 // 16 if has_photo else 0
    first_line = top + photo_height + 52
    button = first_line + _LINE * page.rng.randint(3, 12) + 10
    bottom = button + 48
    page.panel((left, top, left + width, bottom), (255, 255, 255), 8)
    if has_photo:
        page.photo(folder, left + 8, top + 8, width - 16, photo_height - 8)
    page.text(left + 16, top + photo_height + 14, width * 3 // 4, _INK, 20)
    for line in range(first_line, button - _LINE, _LINE):
        page.text(left + 16, line, width - 32, _FAINT)
    page.panel((left + 16, button, left + 146, button + 32), page.accent, 6)
    page.text(left + 28, button + 8, 106, (255, 255, 255))
    return bottom


def drawn(folder: Path, rng: random.Random, size: tuple[int, int]) -> Image.Image:
    """Return a screenshot of this width and height. Every third card has a photograph."""
    page = _Page(rng, size)
    _browser_bar(page)
    _sidebar(page)
    pitch = (page.width - _SIDEBAR_WIDTH - _GAP) // 4
    cards = 0
    for column in range(4):
        left = _SIDEBAR_WIDTH + _GAP + column * pitch
        top = _BAR_HEIGHT
        while top < page.height:
            top = _card(page, folder, left, top + _GAP, pitch - _GAP, cards % 3 == 0)
            cards += 1
    return page.image
