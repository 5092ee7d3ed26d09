"""Stages that arrange values: the order of axes, padding and patches."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from vispipe.base.dtypes import BOOL
from vispipe.base.errors import ConfigError, shape_text
from vispipe.base.schema import located
from vispipe.expr.graph import (
    BATCH,
    CHANNEL,
    COLUMN,
    FEATURE,
    ROW,
    Expr,
    Inside,
    Leaf,
    common_type,
    constant,
    load,
    where,
)
from vispipe.stages.geometry import Size
from vispipe.stages.registry import Count, Operand, Scope, Side, StageKind, stage

FRAME = "(frame)"
_PATCH_AXES = {
    "hwc": (FRAME, ROW, COLUMN, CHANNEL),
    "chw": (CHANNEL, FRAME, ROW, COLUMN),
    "frames-chw": (FRAME, CHANNEL, ROW, COLUMN),
}
MAX_PADDED_PIXELS = 1 << 28


@stage(StageKind.AXES, "permute")
def transpose(scope: Scope, *, axes: list[str]) -> Expr:
    """Put the axes in this order. `batch` stays first and need not be listed.

    The output keeps this order unless `[output]` names a layout.
    """
    present = [axis for axis in scope.x.axes if axis != BATCH]
    with located("key 'axes'"):
        if axes[:1] == [BATCH]:
            axes = axes[1:]
        order = [scope.axis(axis) for axis in axes]
        if sorted(order) != sorted(present):
            raise ConfigError(f"name each of {shape_text(present)} once")
    return scope.x.ordered([BATCH, *order])


@stage(StageKind.VALUE)
def pad(
    scope: Scope,
    *,
    size: Size | None = None,
    min_size: Size | None = None,
    multiple: Side = 1,
    align: Literal["top-left", "center"] = "top-left",
    value: Operand = 0,
) -> Expr:
    """Extend each image to `size`, or else to the batch's largest sides, raised to a `multiple`.

    `min_size` is the least that those sides count as.

    The padding is `value` at this point of the chain, so later stages change it: put `pad` before
    `normalize` to pad with a pixel value, and last to pad with an output value. Reductions and
    products, before or after, see only the image. An image larger than `size` fails.
    """
    if size and min_size:
        raise ConfigError("give the key 'size' or the key 'min_size', not both")
    masks = [scope.x.inside(axis) for axis in (ROW, COLUMN) if axis in scope.x.axes]
    if not masks or None in masks:
        raise ConfigError("pad needs the rows and columns of an image")
    return _outside(scope.x, filter(None, masks), scope.operand("value", value, CHANNEL))


def _outside(x: Expr, masks: Iterable[Leaf], fill: Expr) -> Expr:
    """Return `x` where all masks hold, and `fill` elsewhere."""
    dtype = common_type(x, x, fill)
    result = x.to(dtype)
    fill = fill.to(dtype)
    for mask in masks:
        result = where(load(mask), result, fill)
    return result


@stage(StageKind.AXES, "patchify")
def patches(
    scope: Scope,
    *,
    size: Side,
    layout: Literal["hwc", "chw", "frames-chw"] = "hwc",
    frames: Count = 1,
    merge: Side = 1,
    order: Literal["raster", "merged"] = "raster",
    pad_to: Side | None = None,
    flatten: bool = True,
    border: Operand | None = None,
) -> Expr:
    """Cut the image into squares of `size`, each flattened to the axis `feature`.

    `layout` is the order inside a patch. A patch spans so many `frames` of a clip, whose last frame
    is repeated to fill it, as an image is. A model makes a token of `merge` x `merge` patches, and
    `order = "merged"` keeps those together. All images' patches are concatenated, or each image
    gets `pad_to` of them, the last ones zeros.

    With `flatten = false`, a patch keeps its axes. `border` is a value that replaces the border
    that geometry has added.

    Stages before this one may vary only along `channel`. Those after it see a patch's `feature`.
    """
    x = scope.x
    if set(x.axes) - {FRAME} != {BATCH, ROW, COLUMN, CHANNEL}:
        raise ConfigError("patches needs the rows, columns and channels of an image")
    if any(len(x.axes[axis]) > 1 for axis in (ROW, COLUMN)):
        raise ConfigError("a stage before it has an operand along 'row' or 'column'")
    pixels = pad_to * frames * size**2 if pad_to else 0
    if pixels > MAX_PADDED_PIXELS:
        raise ConfigError(
            f"key 'pad_to': each image would get {pixels:,} pixels; "
            f"the limit is {MAX_PADDED_PIXELS:,}"
        )
    if border is not None:
        if pad_to or order != "raster":
            raise ConfigError("key 'border' cannot be combined with 'pad_to' or a merged 'order'")
        masks = [Leaf("the border", (BATCH, a), BOOL, recipe=Inside(a)) for a in (ROW, COLUMN)]
        x = _outside(x, masks, scope.operand("border", border, CHANNEL))
    if flatten or frames > 1:
        x = x.like(constant(np.zeros(frames, bool), (FRAME,)))
    x = x.ordered([BATCH, *(axis for axis in _PATCH_AXES[layout] if axis in x.axes)])
    return load(Leaf(scope.place, (BATCH, FEATURE), x.dtype, recipe=x)) if flatten else x


def arrange(x: Expr, layout: Literal["chw", "hwc"], channel: str) -> Expr:
    """Move the axis `channel` to the front or the back."""
    others = [axis for axis in x.axes if axis not in (BATCH, channel)]
    return x.ordered([BATCH, channel, *others] if layout == "chw" else [BATCH, *others, channel])
