"""Size rules that set sides. The order of each one's f64 arithmetic is its reference's."""

import math

from vispipe.base.errors import ConfigError
from vispipe.geometry.many import at_once, maximum, minimum, rounded, truncated, where
from vispipe.geometry.views import Pair


def up(value: float, multiple: int) -> int:
    """Return the value, rounded up to a multiple."""
    return math.ceil(value / multiple) * multiple


def down(value: float, multiple: int) -> int:
    """Return the value, rounded down to a multiple."""
    return math.floor(value / multiple) * multiple


def nearest(value: float, multiple: int) -> int:
    """Return the nearest multiple. A tie goes to the even one."""
    multiples: int = rounded(value / multiple)
    return multiples * multiple


@at_once
def stretch(height: int, width: int, *, size: Pair, multiple: int = 1) -> Pair:
    """Exactly `size`, or the nearest multiples."""
    return nearest(size[0] / height * height, multiple), nearest(size[1] / width * width, multiple)


@at_once
def shortest(
    height: int, width: int, *, shortest: int, longest: int | None = None, multiple: int = 1
) -> Pair:
    """The short side becomes `shortest`, or less if the long one would pass `longest` (DETR).

    Both are then raised to multiples (Mask2Former).
    """
    new = _shortest(height, width, shortest, longest, True)
    return new[0] + -new[0] % multiple, new[1] + -new[1] % multiple


def _shortest(height: int, width: int, shortest: int, longest: int | None, may_stay: bool) -> Pair:
    """Return the size by `shortest`. With `may_stay`, an unchanged short side keeps the other."""
    short, long = minimum(height, width), maximum(height, width)
    exact: float = shortest
    if longest:
        is_too_long = long / short * shortest > longest
        exact = where(is_too_long, longest * short / long, shortest)
    new_short = rounded(exact)
    new_long = where((new_short == short) & may_stay, long, truncated(exact * long / short))
    is_wide = height <= width
    return where(is_wide, new_short, new_long), where(is_wide, new_long, new_short)


def shortest_down(height: int, width: int, *, shortest: int, longest: int, multiple: int) -> Pair:
    """As `shortest`, with sides lowered to multiples (YOLOS)."""
    new = _shortest(height, width, shortest, longest, height <= width)
    return round_down(*new, multiple=multiple)


def shortest_half_up(
    height: int, width: int, *, shortest: int, longest: int, multiple: int = 1
) -> Pair:
    """As `shortest`, with sides rounded half up and then lowered to multiples (ViLT)."""
    scale = shortest / min(height, width)
    new = (shortest, scale * width) if height < width else (scale * height, shortest)
    scale = min(longest / max(new), 1)
    return round_down(int(new[0] * scale + 0.5), int(new[1] * scale + 0.5), multiple=multiple)


def shortest_round(height: int, width: int, *, shortest: int, multiple: int = 1) -> Pair:
    """As `shortest`, with sides rounded half to even and then raised to multiples (PP-LCNet)."""
    scale = shortest / min(height, width)
    return up(round(height * scale), multiple), up(round(width * scale), multiple)


def longest(height: int, width: int, *, longest: int) -> Pair:
    """The long side becomes `longest`; the other is rounded half up, and at least 1 (SAM)."""
    scale = longest / max(height, width)
    return max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)


def longest_even(height: int, width: int, *, longest: int) -> Pair:
    """As `longest`, but the other side is truncated and then raised to even (SmolVLM)."""
    aspect = width / height
    other = int(longest / aspect) if width >= height else int(longest * aspect)
    other = max(other + other % 2, 1)
    return (other, longest) if width >= height else (longest, other)


def longest_tiled(height: int, width: int, *, longest: int, multiple: int, max_pixels: int) -> Pair:
    """As `longest-even`, less whole multiples until its `cover` fits `max_pixels` (UltraVBert)."""
    if longest > 1024 * multiple:
        raise ConfigError("key 'longest' must be at most 1,024 times 'multiple'")
    while True:
        new = longest_even(height, width, longest=longest)
        if longest <= multiple or math.prod(cover(*new, multiple=multiple)) <= max_pixels:
            return new
        longest -= multiple


def longest_down(height: int, width: int, *, longest: int) -> Pair:
    """As `longest`, but the other side is truncated (Aria)."""
    other = int(min(height, width) * (longest / max(height, width)))
    return (other, longest) if width >= height else (longest, other)


def longest_ratio(height: int, width: int, *, longest: int) -> Pair:
    """As `longest-down`, multiplying `longest` by the ratio of the sides (TVP)."""
    other = int(longest * (min(height, width) / max(height, width)))
    return (other, longest) if width >= height else (longest, other)


def longest_aspect(height: int, width: int, *, longest: int) -> Pair:
    """As `longest-down`, by way of the width over the height (Idefics2)."""
    aspect = width / height
    return (int(longest / aspect), longest) if width >= height else (longest, int(longest * aspect))


def cover(height: int, width: int, *, multiple: int) -> Pair:
    """The long side rises to a multiple; the other follows, and rises to one too (SmolVLM)."""
    long = up(max(height, width), multiple)
    aspect = width / height
    if width >= height:
        return up(int(long / aspect), multiple), long
    return long, up(int(long * aspect), multiple)


def line(height: int, width: int, *, size: Pair) -> Pair:
    """The height of `size`; the width follows, rounded up, to at most its width (PaddleOCR)."""
    return size[0], min(math.ceil(size[0] * (width / height)), size[1])


def line_widening(height: int, width: int, *, size: Pair) -> Pair:
    """As `line`, but a longer line keeps its shape, with its width truncated (RapidOCR)."""
    widest = int(size[0] * max(size[1] / size[0], width / height))
    return line(height, width, size=(size[0], widest))


def fit(height: int, width: int, *, size: Pair) -> Pair:
    """The largest that fits in `size`, with sides rounded half to even (YOLO)."""
    scale = min(size[0] / height, size[1] / width)
    return round(height * scale), round(width * scale)


def fit_down(height: int, width: int, *, size: Pair) -> Pair:
    """As `fit`, with sides truncated (Hugging Face's `max_height` and `max_width`)."""
    scale = min(size[0] / height, size[1] / width)
    return int(height * scale), int(width * scale)


def fit_ratio(height: int, width: int, *, size: Pair) -> Pair:
    """As `fit`, dividing by the inverse scale, which can round a tie the other way (timm)."""
    ratio = max(height / size[0], width / size[1])
    return round(height / ratio), round(width / ratio)


def shrink(height: int, width: int, *, size: Pair, multiple: int = 1) -> Pair:
    """Fits `size` but never enlarges; sides are truncated, then raised to multiples (Pixtral)."""
    ratio = max(height / size[0], width / size[1], 1)
    return up(int(height / ratio), multiple), up(int(width / ratio), multiple)


def least_change(height: int, width: int, *, size: Pair, multiple: int = 1) -> Pair:
    """Of the two scales to `size`, takes the one nearer to 1, then the nearest multiples (DPT)."""
    scale = min(size[0] / height, size[1] / width, key=lambda scale: abs(1 - scale))
    return nearest(scale * height, multiple), nearest(scale * width, multiple)


def least_change_down(height: int, width: int, *, size: Pair) -> Pair:
    """As `least-change`, with sides rounded to 32nds of a pixel and truncated (ZoeDepth)."""
    scale = min(size[0] / height, size[1] / width, key=lambda scale: abs(1 - scale))
    return round(scale * height * 32) // 32, round(scale * width * 32) // 32


def round_down(height: int, width: int, *, multiple: int) -> Pair:
    """Each side is lowered to a multiple (GLPN)."""
    return height - height % multiple, width - width % multiple


def limits(height: int, width: int, *, shortest: int = 1, longest: int, multiple: int) -> Pair:
    """Grows to `shortest`, shrinks to `longest`, then takes the nearest multiples (PP-OCR)."""
    scale = max(shortest / min(height, width), 1)
    height, width = int(height * scale), int(width * scale)
    scale = min(longest / max(height, width), 1)
    return nearest(int(height * scale), multiple), nearest(int(width * scale), multiple)


def thumbnail(height: int, width: int, *, size: Pair) -> Pair:
    """The long side is cut down to its side of `size`; the other follows, truncated (Donut)."""
    new = min(height, size[0]), min(width, size[1])
    if height == width or new == (height, width):
        return new
    if height > width:
        return new[0], int(width * new[0] / height)
    return int(height * new[1] / width), new[1]
