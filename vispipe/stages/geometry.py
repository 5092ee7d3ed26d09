"""Geometry stages: pure functions from a View to a View, of one image or of `many`."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from vispipe.base.errors import ConfigError, InputError, unknown
from vispipe.base.schema import bind
from vispipe.geometry.many import any_of, each, maximum, minimum, truncated, where
from vispipe.geometry.views import BLACK, FLOAT_FILTERS, MAX_SIDE, Axis, Colour, Pair, View
from vispipe.stages import areas, clip_sizes, sizes
from vispipe.stages.registry import (
    MAX_INTEGER,
    Count,
    Side,
    StageKind,
    Three,
    Two,
    check_keys,
    rules_in,
    stage,
)

Size = Side | Two[Side]
Level = Annotated[int, msgspec.Meta(ge=0, le=255)]
RgbFill = Level | Three[Level]
Fill = int | float | Three[int | float]  # the plan checks it against the type of the pixels
Area = Annotated[int, msgspec.Meta(gt=0, le=MAX_INTEGER)]
Offset = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
Aspect = Annotated[float, msgspec.Meta(ge=0)]  # the bound refuses NaN
Filter = Literal[
    "nearest", "nearest-exact", "box", "bilinear", "hamming", "bicubic", "lanczos", "area"
]
Match = Literal[
    "pillow-13",
    "pillow-11",
    "torchvision",
    "torchvision-aliased",
    "opencv",
    "torch",
    "torch-aliased",
    "torch-corners",
    "torch-blurred",
    "slanext",
]
Fraction = Annotated[float, msgspec.Meta(gt=0, le=1024)]
Moderate = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
PerChannel = Moderate | Three[Moderate]

_BLENDING = {name: name for name in ("bilinear", "bicubic", "lanczos")}
_PILLOW = {"nearest": "pick_pillow", "box": "box", "hamming": "hamming", **_BLENDING}
FLOAT_MATCHES = {
    "torch": {"bilinear": "smooth_linear", "bicubic": "smooth_cubic"},
    "torch-aliased": {"bilinear": "sharp_linear", "bicubic": "sharp_cubic"},
    "torch-corners": {"bilinear": "corner_linear", "bicubic": "corner_cubic"},
    "torch-blurred": {"bilinear": "blurred_linear"},
    "slanext": {"bilinear": "eleven_bits"},
}
_OFFERED = {
    "pillow-13": _PILLOW,
    "pillow-11": _PILLOW,
    "torchvision": {"nearest": "pick_floor", "nearest-exact": "pick_centre", **_BLENDING},
    "torchvision-aliased": {"bilinear": "aliased_bilinear", "bicubic": "aliased_bicubic"},
    "opencv": {
        "nearest": "pick_opencv",
        "bilinear": "opencv",
        "bicubic": "opencv_cubic",
        "lanczos": "opencv_lanczos",
        "area": "opencv_area",
    },
    **FLOAT_MATCHES,
}
# The `match` whose nearest filter stands in for those that have none of their own.
NEAREST_MATCHES = {
    **dict.fromkeys(FLOAT_MATCHES, "torchvision"),
    "torchvision-aliased": "torchvision",
    "slanext": "opencv",
}
COUNTING_RULES = rules_in(vars(clip_sizes))
RULES: dict[str, Callable[..., Pair]] = (
    rules_in(vars(sizes)) | rules_in(vars(areas)) | COUNTING_RULES
)


def pair(size: Size) -> Pair:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def colour(fill: Any) -> Colour:
    return (fill[0], fill[1], fill[2]) if isinstance(fill, tuple) else (fill, fill, fill)


def resized(view: View, new: Pair, filter: Filter, match: Match) -> View:
    """Return the view that takes another to a new size, as the library in `match` would."""
    offered = _OFFERED[match]
    if filter not in offered:
        raise ConfigError(f"key 'filter': {match} has no {filter}; it has {', '.join(offered)}")
    height, width = view.size
    if match == "torch-blurred" and any_of((height > 64 * new[0]) | (width > 64 * new[1])):
        raise InputError("torch-blurred shrinks a side by a factor of 64 at most")
    rows_first = match == "pillow-13" and height - new[0] > maximum(2 * (width - new[1]), 0)
    return resampled(view, new, offered[filter], match.startswith("torchvision"), rows_first)


def resampled(
    view: View, new: Pair, method: str, short: bool = False, rows_first: bool = False
) -> View:
    """Return the view that takes another to a new size, with one of the back ends' filters.

    `short` selects torchvision's 16-bit weights.
    """
    height, width = view.size
    if any_of((minimum(*new) <= 0) | (maximum(*new) > MAX_SIDE)):
        raise InputError(
            f"resizing its {width}x{height} pixels gives {new[1]}x{new[0]}; "
            f"a side must be from 1 to {MAX_SIDE:,}"
        )
    if not any_of((new[0] != height) | (new[1] != width)):
        return view
    fused = method == "pick_centre" and sum(new) > 128  # torch has another kernel for these sizes
    # A view resamples once, so only a plain crop can be merged into the new one.
    needs_parent = any_of(view.is_crop == 0) or (view.turn and method in FLOAT_FILTERS)
    base = View.whole(height, width, parent=view) if needs_parent else view

    def along(axis: Axis, length: int, new_length: int) -> Axis:
        origin = axis.origin + axis.first
        arithmetic = method, short, fused, view.channels
        return Axis(origin, length, new_length, 0, new_length, 0, new_length, *arithmetic)

    rows = along(base.rows, height, new[0])
    columns = along(base.columns, width, new[1])
    return View(rows, columns, rows_first, base.parent, turn=base.turn, channels=base.channels)


def centred(
    view: View, size: Pair, fill: Colour = BLACK, to_even: bool = False, odd_first: bool = False
) -> View:
    """Return the middle of a view, with a border of `fill` where it is smaller than `size`."""

    def offset(spare: int) -> int:
        is_rounded_up: bool = where(spare < 0, not odd_first, to_even and spare % 4 == 3)
        return (spare + is_rounded_up) // 2

    height, width = view.size
    return view.window(offset(height - size[0]), offset(width - size[1]), *size, fill)


@lru_cache(maxsize=64)
def _size_rule(rule: str | None, frames: int, **keys: Any) -> Callable[[int, int], Pair]:
    """Return the size rule that the keys of `resize` choose, with those keys bound."""
    given = {key: value for key, value in keys.items() if value is not None}
    if rule is None and "size" in given:
        rule = "stretch"
    if rule is None:  # the keys 'shortest' and 'longest' name their rules
        rule = next((key for key in given if key in RULES), None)
    if rule is None:
        raise ConfigError("give the key 'size', 'shortest', 'longest' or 'rule'")
    if rule not in RULES:
        raise unknown("rule", rule, RULES)
    check_keys(f"rule {rule!r}", RULES[rule], given)
    if rule in COUNTING_RULES:
        given["frames"] = frames
    if "size" in given:
        given["size"] = pair(given["size"])
    return partial(RULES[rule], **given)


@stage(StageKind.GEOMETRY)
def resize(
    view: View,
    frames: int = 1,
    *,
    size: Size | None = None,
    shortest: Side | None = None,
    longest: Side | None = None,
    rule: str | None = None,
    multiple: Side | None = None,
    min_pixels: Area | None = None,
    max_pixels: Area | None = None,
    max_aspect: Aspect | None = None,
    patch: Side | None = None,
    thin: Literal["raise", "truncate", "round", "round-each"] | None = None,
    frame_multiple: Count | None = None,
    cap_pixels: Area | None = None,
    enlarge: bool = True,
    min_side: Side | None = None,
    filter: Filter = "bilinear",
    match: Match = "pillow-13",
) -> View:
    """Resample the pixels, with exactly the arithmetic of the library named in `match`.

    Give `size` (`[height, width]`, or one number for a square), `shortest` (the other side is
    truncated) or `longest` (the other is rounded), or else a [`rule`](#size-rules) with its keys.
    With `enlarge = false`, an image stays as it is unless the rule shrinks a side. A side that is
    then below `min_side` is raised to it.

    `pillow-13` and `pillow-11` (any Pillow up to 12.0) differ in which axis they resize first.
    `torchvision` is its antialiased uint8 resize on the CPU, Hugging Face's default. It has no
    `box` or `hamming`, and only it has `nearest-exact`. `torchvision-aliased` is torchvision's
    with `antialias=False`. `opencv` is [`cv2.resize`](migrating.md#opencv), with `nearest`,
    `bilinear`, `bicubic`, `lanczos` and `area`, which only it has. The other values of `match`
    follow [`to_float`](#to_float), unless [samples are kept](scientific.md#resize).
    """
    new_size = _size_rule(
        rule,
        frames,
        size=size,
        shortest=shortest,
        longest=longest,
        multiple=multiple,
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        max_aspect=max_aspect,
        patch=patch,
        thin=thin,
        frame_multiple=frame_multiple,
        cap_pixels=cap_pixels,
    )
    old = view.size
    new = each(new_size, *old)
    if not enlarge:
        stays = (new[0] >= old[0]) & (new[1] >= old[1])
        new = where(stays, old[0], new[0]), where(stays, old[1], new[1])
    if min_side:
        new = maximum(new[0], min_side), maximum(new[1], min_side)
    return resized(view, new, filter, match)


def bound_resize(table: Mapping[str, Any], filter: Filter, match: Match) -> dict[str, Any]:
    """Return the arguments of `resize` that a table gives, by default with this resampling."""
    return {"filter": filter, "match": match} | bind(resize, table)


@stage(StageKind.GEOMETRY)
def center_crop(
    view: View,
    *,
    size: Size | None = None,
    fraction: Two[Fraction] | None = None,
    round: Literal["floor", "even"] = "floor",
    fill: Fill = 0,
    odd_border: Literal["last", "first"] = "last",
) -> View:
    """Keep the middle `size` (`[height, width]`, or one number for a square).

    When the margins cannot be equal, `round = "floor"` rounds the offset down, as Hugging Face
    does, and `"even"` rounds it half to even, as torchvision and timm do. A smaller image is
    centred on `fill`, a level or a colour, and `odd_border` says which side gets an odd pixel.

    In place of `size`, `fraction` gives the height and width as parts of the short side.
    """
    if (size is None) == (fraction is None):
        raise ConfigError("key 'size' is required, or else the key 'fraction'")
    if size is None:
        short = minimum(*view.size)
        size = tuple(truncated(part * short) for part in fraction or ())
        if any_of(minimum(*size) <= 0):
            raise InputError(f"its short side of {short} leaves nothing to keep")
    return centred(view, pair(size), colour(fill), round == "even", odd_border == "first")


@stage(StageKind.GEOMETRY)
def crop(view: View, *, top: Offset = 0, left: Offset = 0, size: Size) -> View:
    """Keep `size` from `top` and `left`. An image that is too small for that fails."""
    height, width = pair(size)
    rows, columns = view.size
    if any_of((top + height > rows) | (left + width > columns)):
        raise InputError(f"its {columns}x{rows} pixels do not hold the crop")
    return view.window(top, left, height, width)


@stage(StageKind.GEOMETRY)
def letterbox(
    view: View,
    *,
    size: Size,
    fill: Fill = 114,
    multiple: Side | None = None,
    filter: Filter = "bilinear",
    match: Match = "opencv",
) -> View:
    """Fit the image into `size` and centre it on `fill`, as YOLO does.

    With `multiple`, whole multiples of it are taken off the border, so outputs vary in size.
    """
    frame = pair(size)
    fitted = each(partial(sizes.fit, size=frame), *view.size)
    if multiple:
        height, width = fitted
        frame = height + (frame[0] - height) % multiple, width + (frame[1] - width) % multiple
    return centred(resized(view, fitted, filter, match), frame, colour(fill))


@stage(StageKind.GEOMETRY)
def channel_order(view: View, *, order: Literal["rgb", "bgr"]) -> View:
    """The order of the channels for the value stages and the output. Geometry always sees RGB."""
    return view if view.channels == "one" else view._replace(channels=order)


@stage(StageKind.GEOMETRY, "greyscale", "gray", "grey")
def grayscale(
    view: View,
    *,
    channels: Annotated[int, msgspec.Meta(ge=1, le=3)] = 1,
    match: Literal["pillow", "opencv", "torchvision", "torchvision-v1"] = "pillow",
) -> View:
    """Make the image grey, in 8 bits, with one channel or with three equal `channels`.

    `pillow` is `convert("L")`, which torchvision calls for a PIL image, and `opencv` is `cvtColor`.
    Both leave a grey image as it is. `torchvision` and `torchvision-v1` are what its v2 and v1
    transforms make of an RGB tensor: they round down, and so darken most greys by a level.
    """
    if channels == 2:
        raise ConfigError("key 'channels': expected 1 or 3")
    if view.channels == "one":
        raise ConfigError("the image has one channel already")
    held = "one" if channels == 1 else view.channels
    return view.as_crop()._replace(grey=match, channels=held, fill=BLACK)


@stage(StageKind.GEOMETRY)
def to_float(view: View, *, scale: Moderate = 1, mean: PerChannel = 0, std: PerChannel = 1) -> View:
    """Turn each level into `(x * scale - mean) / std` in f32, for one last resize in floats.

    That resize's `match` is `torch` (`interpolate` on the CPU with `antialias=True`),
    `torch-aliased` (without), `torch-corners` (with `align_corners=True`), `torch-blurred` (after
    OWLv2's Gaussian blur, if both sides shrink) or `slanext` (11-bit weights, and one rounding to
    whole levels). Its filter is `bilinear` or, for the first three, `bicubic`.
    Lists are in the order of `channel_order`. A border that is added later is 0.
    """
    if 0 in np.array(std, np.float32).ravel():
        raise ConfigError("key 'std' holds a zero")
    return view


def fixed_size(stage: Callable[..., Any], keys: Mapping[str, Any]) -> Pair | None:
    """Return the size that a geometry stage gives every image, if its keys alone settle that."""
    if "size" not in keys or keys.get("rule", "stretch") != "stretch":
        return None
    if "min_side" in keys or not keys.get("enlarge", True):
        return None
    size = pair(keys["size"])
    multiple = keys.get("multiple")
    if multiple is None:
        return size
    # Halfway between two multiples, the reference's rounding errors decide for each image.
    if stage is letterbox or any(2 * (side % multiple) == multiple for side in size):
        return None
    return sizes.stretch(1, 1, size=size, multiple=multiple)
