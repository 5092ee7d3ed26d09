"""Stages that arrange values: the order of axes, and padding."""

from typing import Literal

from vispipe.errors import ConfigError, shape_text
from vispipe.expr import BATCH, CHANNEL, COLUMN, ROW, Expr, common_type, load, where
from vispipe.schema import located
from vispipe.stages.geometry import Size
from vispipe.stages.registry import Kind, Operand, Scope, stage


@stage(Kind.AXES, "permute")
def transpose(scope: Scope, *, axes: list[str]) -> Expr:
    """Put the axes in this order. `batch` stays first and need not be listed.

    The output keeps this order unless `[output]` names a layout.
    """
    present = [axis for axis in scope.x.axes if axis != BATCH]
    with located("key 'axes'"):
        order = [scope.axis(axis) for axis in (axes[1:] if axes[:1] == [BATCH] else axes)]
        if sorted(order) != sorted(present):
            raise ConfigError(f"name each of {shape_text(present)} once")
    return scope.x.ordered([BATCH, *order])


@stage(Kind.VALUE)
def pad(scope: Scope, *, size: Size | None = None, value: Operand = 0) -> Expr:
    """Extend each image at the bottom and right to `size`, or else to the batch's largest sides.

    The padding is `value` at this point of the chain, so later stages change it: put `pad` before
    `normalize` to pad with a pixel value, and last to pad with an output value. Reductions and
    products, before or after, see only the image. An image larger than `size` fails.
    """
    masks = [scope.x.inside(axis) for axis in (ROW, COLUMN) if axis in scope.x.axes]
    if not masks or None in masks:
        raise ConfigError("pad needs the rows and columns of an image")
    fill = scope.operand("value", value, CHANNEL)
    dtype = common_type(scope.x, scope.x, fill)
    result, fill = scope.x.to(dtype), fill.to(dtype)
    for mask in filter(None, masks):
        result = where(load(mask), result, fill)
    return result


def arrange(x: Expr, layout: Literal["chw", "hwc"], channel: str) -> Expr:
    """Move the axis `channel` to the front or the back."""
    others = [axis for axis in x.axes if axis not in (BATCH, channel)]
    return x.ordered([BATCH, channel, *others] if layout == "chw" else [BATCH, *others, channel])
