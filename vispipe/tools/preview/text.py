"""The sheet's colours and lettering."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont

from vispipe.geometry.views import Colour

PAPER = (241, 243, 246)  # the sheet's background
CARD = (255, 255, 255)
WELL = (233, 236, 240)  # behind numbers and histograms
RULE = (208, 213, 221)  # outlines
INK = (22, 27, 34)  # text
FAINT = (92, 101, 114)  # less important text
ALARM = (190, 30, 45)  # errors


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _drawable(text: str) -> str:
    """Escape all but ASCII, which alone Pillow's font has: that says more than an empty box."""
    return "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in text)


def width_of(text: str, size: int) -> int:
    return round(_font(size).getlength(_drawable(text)))


def write(
    image: Image.Image,
    corner: tuple[int, int],
    text: str,
    size: int,
    colour: Colour = INK,
    bold: bool = False,
) -> None:
    pen = ImageDraw.Draw(image)
    pen.text(corner, _drawable(text), colour, _font(size), stroke_width=0.25 if bold else 0)


def wrapped(parts: list[str], size: int, width: int, most: int, joint: str = " ") -> list[str]:
    """Set the parts on at most `most` lines. What does not fit is cut, and ends in dots."""
    lines: list[str] = []
    for part in parts:
        if lines and (len(lines) == most or width_of(lines[-1] + joint + part, size) <= width):
            lines[-1] += joint + part
        else:
            lines.append(part)
    return [fitted(line, size, width) for line in lines]


def fitted(text: str, size: int, width: int, keep_end: bool = False) -> str:
    if len(text) <= width and width_of(text, size) <= width:
        return text
    for length in range(min(len(text), width // 3), 0, -1):
        short = f"...{text[-length:]}" if keep_end else f"{text[:length]}..."
        if width_of(short, size) <= width:
            return short
    return "..."
