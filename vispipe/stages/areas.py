"""Size rules that aim at an area. The order of each one's f64 arithmetic is its reference's."""

import itertools
import math

from vispipe.base.errors import InputError
from vispipe.geometry.views import Pair
from vispipe.stages.sizes import down, nearest, up


def _check_aspect(height: int, width: int, max_aspect: float) -> None:
    aspect = max(height, width) / min(height, width)
    if aspect > max_aspect:
        raise InputError(f"its aspect ratio is {aspect:.1f}; the config allows {max_aspect:g}")


def _thickened(height: int, width: int, multiple: int, thin: str) -> Pair:
    """Return the size that a reference pretends to have, for a side below one multiple."""
    short, long = sorted((height, width))
    if thin == "truncate":
        return int(height * (multiple / short)), int(width * (multiple / short))
    if thin == "raise":
        return height, width
    if thin == "round-each" and height < multiple:
        height, width = multiple, round(width * multiple / height)
        if width < multiple:
            return round(height * multiple / width), multiple
        return height, width
    if thin == "round-each":
        long = round(long * multiple / short)
    else:
        long = round(multiple / short * long)
    return (multiple, long) if height < width else (long, multiple)


def pixel_range(
    height: int,
    width: int,
    *,
    min_pixels: int,
    max_pixels: int,
    multiple: int,
    max_aspect: float = math.inf,
    thin: str | None = None,
) -> Pair:
    """The nearest multiples, scaled if need be so that the area is in range (Qwen2-VL).

    With `thin`, a side below one multiple is first raised to it. The other side stays with `raise`
    (LFM2-VL), and follows with `truncate` (GLM), `round-each` (PaddleOCR-VL) or `round` (Ovis2.5),
    which also cuts the aspect ratio down to `max_aspect`.
    """
    return in_range(height, width, 1, min_pixels, max_pixels, multiple, max_aspect, thin)


def in_range(
    height: int,
    width: int,
    frames: int,
    min_pixels: int,
    max_pixels: int,
    multiple: int,
    max_aspect: float,
    thin: str | None,
) -> Pair:
    """Return the size by `pixel_range`, where the limits are for so many frames together."""
    if thin and min(height, width) < multiple:
        height, width = _thickened(height, width, multiple, thin)
    elif thin == "round":
        most = max(max_aspect, 1) * min(height, width)
        height, width = int(min(height, most)), int(min(width, most))
    if thin != "round":
        _check_aspect(height, width, max_aspect)
    new = nearest(height, multiple), nearest(width, multiple)
    if thin == "raise":
        new = max(new[0], multiple), max(new[1], multiple)
    if frames * new[0] * new[1] > max_pixels:
        ratio = math.sqrt(frames * height * width / max_pixels)
        new = down(height / ratio, multiple), down(width / ratio, multiple)
        return max(new[0], multiple), max(new[1], multiple)
    if frames * new[0] * new[1] < min_pixels:
        scale = math.sqrt(min_pixels / (frames * height * width))
        return up(height * scale, multiple), up(width * scale, multiple)
    return new


def pixel_budget(height: int, width: int, *, max_pixels: int, multiple: int) -> Pair:
    """Scales up or down to the area `max_pixels`, with sides lowered to multiples (Gemma 4)."""
    scale = math.sqrt(max_pixels / (height * width))
    new = down(scale * height, multiple), down(scale * width, multiple)
    if min(new) > 0:
        return new
    cells = min(math.floor(max(height, width) / min(height, width)), max_pixels // multiple**2)
    return (multiple, cells * multiple) if new[0] == 0 else (cells * multiple, multiple)


def patch_budget(height: int, width: int, *, max_pixels: int, multiple: int) -> Pair:
    """The largest scale whose sides, raised to multiples, fit `max_pixels` (SigLIP 2 NaFlex)."""

    def sides(scale: float) -> Pair:
        return up(height * scale, multiple), up(width * scale, multiple)

    low, high = 1e-5 / 10, 100.0  # the bounds of the reference's binary search
    while high - low >= 1e-5:
        middle = (low + high) / 2
        if math.prod(sides(middle)) <= max_pixels:
            low = middle
        else:
            high = middle
    return sides(low)


def area(height: int, width: int, *, size: Pair, multiple: int) -> Pair:
    """Scales up or down to the area of a square `size`, then the nearest multiples (MiniCPM-V)."""
    aspect = width / height
    tall = int(size[0] / math.sqrt(aspect))
    wide = int(tall * aspect)
    return max(nearest(tall, multiple), multiple), max(nearest(wide, multiple), multiple)


def patch_cap(height: int, width: int, *, max_pixels: int, longest: int, patch: int) -> Pair:
    """Shrinks until the whole patches fit `max_pixels`, and the sides `longest` (Kimi)."""
    count = max(height // patch, 1) * max(width // patch, 1)
    scale = min(1, math.sqrt(max_pixels // patch**2 / count), longest / max(height, width))
    return max(int(height * scale), 1), max(int(width * scale), 1)


def patch_range(
    height: int, width: int, *, min_pixels: int, max_pixels: int, patch: int, multiple: int
) -> Pair:
    """Whole patches with an area in range, raised to multiples where that fits (Nemotron)."""
    least, most = min_pixels // patch**2, max_pixels // patch**2
    merge = -(-multiple // patch)  # patches in a multiple, rounded up
    rows, columns = round(height / patch + 0.5), round(width / patch + 0.5)
    scale = min(math.sqrt(most / (rows * columns)), 1)
    rows, columns = math.floor(scale * rows), math.floor(scale * columns)
    if 0 < rows * columns < least < most:
        scale = math.sqrt(least / (rows * columns))
        rows, columns = math.ceil(scale * rows), math.ceil(scale * columns)

    def merged(side: int, other_side: int) -> int:
        raised = up(side, merge)
        if raised * other_side <= most or side % merge == 0:
            return raised
        return max(down(side, merge), merge)

    rows = merged(rows, columns)
    return rows * patch, merged(columns, rows) * patch


def nearest_aspect(height: int, width: int, *, max_pixels: int, multiple: int) -> Pair:
    """Of the multiples on either side that fit `max_pixels`, the truest in shape (MuseGlimmer)."""
    most = max_pixels // multiple**2
    ideal = height / multiple, width / multiple
    if ideal[0] * ideal[1] > most:
        ratio = ideal[1] / ideal[0]
        ideal = (most / ratio) ** 0.5, (most / ratio) ** 0.5 * ratio
    # The order of this set settles ties in the reference.
    near = set(itertools.product(*[(math.floor(side), math.ceil(side)) for side in ideal]))
    rows, columns = min(
        (grid for grid in near if 0 < math.prod(grid) <= most),
        key=lambda grid: abs(grid[0] / grid[1] - height / width),
        default=[max(round(side), 1) for side in ideal],
    )
    return rows * multiple, columns * multiple


def half_range(
    height: int, width: int, *, shortest: int, longest: int, multiple: int, max_aspect: float
) -> Pair:
    """Half the size that has its sides in range, to the nearest multiples (GLM-Image)."""
    _check_aspect(height, width, max_aspect)
    scale = max(shortest / min(height, width), 1)
    if max(height, width) * scale > longest:
        scale = longest / max(height, width)
    new = [max(nearest(side // 2 * scale, multiple), multiple) for side in (height, width)]
    excess = max(max(new) / longest, 1)
    height, width = (max(down(side / excess, multiple), multiple) for side in new)
    return height, width
