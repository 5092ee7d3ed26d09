"""Geometry stages: pure functions from a View to a View."""

from typing import Annotated, Literal

import msgspec

from vispipe.errors import ConfigError, InputError
from vispipe.stages.registry import Kind, Side, stage
from vispipe.views import MAX_SIDE, Axis, View

# Not tuple[Side, Side]: msgspec 0.23 crashes on a fixed tuple in a union with a bounded number.
Size = Side | Annotated[tuple[Side, ...], msgspec.Meta(min_length=2, max_length=2)]

_BLENDING = {name: name for name in ("bilinear", "bicubic", "lanczos")}
_PILLOW = {"nearest": "pick_pillow", "box": "box", "hamming": "hamming", **_BLENDING}
_TORCHVISION = {"nearest": "pick_floor", "nearest-exact": "pick_centre", **_BLENDING}


def pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


@stage(Kind.GEOMETRY)
def resize(
    view: View,
    *,
    size: Size | None = None,
    shortest: Side | None = None,
    longest: Side | None = None,
    filter: Literal[
        "nearest", "nearest-exact", "box", "bilinear", "hamming", "bicubic", "lanczos"
    ] = "bilinear",
    match: Literal["pillow-13", "pillow-11", "torchvision"] = "pillow-13",
) -> View:
    """Resample the 8-bit pixels, with exactly the arithmetic of the library named in `match`.

    Give one of `size` (`[height, width]`, or one number for a square), `shortest` (the other
    side is truncated) and `longest` (the other side is rounded half up, and at least 1).

    `pillow-13` and `pillow-11` (any Pillow up to 12.0) differ in which axis they resize first.
    `torchvision` is its antialiased uint8 resize on the CPU, Hugging Face's default. It has no
    `box` or `hamming`, and only it has `nearest-exact`.
    """
    offered = _TORCHVISION if match == "torchvision" else _PILLOW
    if filter not in offered:
        raise ConfigError(f"key 'filter': {match} has no {filter}; it has {', '.join(offered)}")
    if [size, shortest, longest].count(None) != 2:
        raise ConfigError("give exactly one of the keys 'size', 'shortest' and 'longest'")
    old = height, width = view.size
    if shortest:
        new = int(shortest * height / min(old)), int(shortest * width / min(old))
    elif longest:
        scale = longest / max(old)
        new = max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)
    elif size:
        new = pair(size)
    if max(new) > MAX_SIDE:
        raise InputError(f"resizing gives a side of {max(new):,}; the limit is {MAX_SIDE:,}")
    if new == old:
        return view
    method, short = offered[filter], match == "torchvision"
    if method == "pick_centre" and sum(new) > 128:
        method = "pick_centre_fused"  # torch has another kernel for outputs of this size
    base = view if view.is_crop else View.whole(height, width, parent=view)

    def resized(axis: Axis, n: int, m: int) -> Axis:
        return Axis(axis.origin + axis.first, n, m, 0, m, 0, m, method if m != n else "copy", short)

    rows, columns = resized(base.rows, height, new[0]), resized(base.columns, width, new[1])
    rows_first = match == "pillow-13" and height - new[0] > max(2 * (width - new[1]), 0)
    return View(rows, columns, rows_first, base.parent)


@stage(Kind.GEOMETRY)
def center_crop(view: View, *, size: Size, round: Literal["floor", "even"] = "floor") -> View:
    """Keep the middle `size` (`[height, width]`, or one number for a square).

    When the margins cannot be equal, `round = "floor"` rounds the offset down, as Hugging Face
    does, and `"even"` rounds it half to even, as torchvision and timm do. A smaller image is
    centred on black, with the odd pixel at the bottom or right.
    """

    def offset(spare: int) -> int:
        if spare < 0:
            return -(-spare // 2)
        return spare // 2 + (round == "even" and spare % 4 == 3)

    (height, width), (rows, columns) = pair(size), view.size
    return view.window(offset(rows - height), offset(columns - width), height, width)
