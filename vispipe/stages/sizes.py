"""The size rules of `resize`. The order of each one's f64 arithmetic is its reference's."""

import math
from collections.abc import Callable

from vispipe.base.errors import InputError

Pair = tuple[int, int]


def _up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def _down(value: float, multiple: int) -> int:
    return math.floor(value / multiple) * multiple


def _nearest(value: float, multiple: int) -> int:
    return round(value / multiple) * multiple


def stretch(height: int, width: int, *, size: Pair, multiple: int = 1) -> Pair:
    """Exactly `size`, or the nearest multiples."""
    return _nearest(size[0] / height * height, multiple), _nearest(
        size[1] / width * width, multiple
    )


def shortest(height: int, width: int, *, shortest: int, longest: int | None = None) -> Pair:
    """The short side becomes `shortest`, or less if the long one would pass `longest` (DETR)."""
    short, long = (height, width) if height <= width else (width, height)
    exact: float = shortest
    if longest and long / short * shortest > longest:
        exact = longest * short / long
    if round(exact) == short:
        return height, width
    new = round(exact), int(exact * long / short)
    return new if height <= width else (new[1], new[0])


def longest(height: int, width: int, *, longest: int) -> Pair:
    """The long side becomes `longest`; the other is rounded half up, and at least 1 (SAM)."""
    scale = longest / max(height, width)
    return max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)


def longest_even(height: int, width: int, *, longest: int) -> Pair:
    """As `longest`, but the other side is truncated and then raised to even (SmolVLM)."""
    other = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    other = max(other + other % 2, 1)
    return (other, longest) if width >= height else (longest, other)


def cover(height: int, width: int, *, multiple: int) -> Pair:
    """The long side rises to a multiple; the other follows, and rises to one too (SmolVLM)."""
    long, aspect = _up(max(height, width), multiple), width / height
    if width >= height:
        return _up(int(long / aspect), multiple), long
    return long, _up(int(long * aspect), multiple)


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
    return _up(int(height / ratio), multiple), _up(int(width / ratio), multiple)


def least_change(height: int, width: int, *, size: Pair, multiple: int = 1) -> Pair:
    """Of the two scales to `size`, takes the one nearer to 1, then the nearest multiples (DPT)."""
    scale = min(size[0] / height, size[1] / width, key=lambda scale: abs(1 - scale))
    return _nearest(scale * height, multiple), _nearest(scale * width, multiple)


def pixel_range(
    height: int,
    width: int,
    *,
    min_pixels: int,
    max_pixels: int,
    multiple: int,
    max_aspect: float = math.inf,
) -> Pair:
    """The nearest multiples, scaled if need be so that the area is in range (Qwen2-VL)."""
    if (aspect := max(height, width) / min(height, width)) > max_aspect:
        raise InputError(f"its aspect ratio is {aspect:.1f}; the config allows {max_aspect:g}")
    new = _nearest(height, multiple), _nearest(width, multiple)
    if new[0] * new[1] > max_pixels:
        ratio = math.sqrt(height * width / max_pixels)
        new = _down(height / ratio, multiple), _down(width / ratio, multiple)
        return max(new[0], multiple), max(new[1], multiple)
    if new[0] * new[1] < min_pixels:
        scale = math.sqrt(min_pixels / (height * width))
        return _up(height * scale, multiple), _up(width * scale, multiple)
    return new


def pixel_budget(height: int, width: int, *, max_pixels: int, multiple: int) -> Pair:
    """Scales up or down to the area `max_pixels`, with sides lowered to multiples (Gemma 4)."""
    scale = math.sqrt(max_pixels / (height * width))
    new = _down(scale * height, multiple), _down(scale * width, multiple)
    if min(new) > 0:
        return new
    cells = min(math.floor(max(height, width) / min(height, width)), max_pixels // multiple**2)
    return (multiple, cells * multiple) if new[0] == 0 else (cells * multiple, multiple)


def patch_budget(height: int, width: int, *, max_pixels: int, multiple: int) -> Pair:
    """The largest scale whose sides, raised to multiples, fit `max_pixels` (SigLIP 2 NaFlex)."""

    def sides(scale: float) -> Pair:
        return _up(height * scale, multiple), _up(width * scale, multiple)

    low, high = 1e-5 / 10, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(sides(middle)) <= max_pixels else (low, middle)
    return sides(low)


RULES: dict[str, Callable[..., Pair]] = {
    rule.__name__.replace("_", "-"): rule
    for rule in (
        *(stretch, shortest, longest, longest_even, cover, fit, fit_down, fit_ratio, shrink),
        *(least_change, pixel_range, pixel_budget, patch_budget),
    )
}
