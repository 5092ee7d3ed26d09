"""Reductions and matrix products. Each ends a fused kernel, since its result goes to memory."""

import math

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import F32, F64
from vispipe.base.errors import ConfigError, quoted, shape_text
from vispipe.base.schema import located
from vispipe.expr.graph import (
    BATCH,
    CHANNEL,
    Expr,
    Fold,
    Leaf,
    Length,
    Product,
    apply,
    constant,
    load,
    where,
)
from vispipe.stages.registry import Operand, Scope, StageKind, literal, stage

Over = str | list[str]
# The second axis of a matrix given as a list. No config can spell it.
_RESULT = "(result)"


def _axes(scope: Scope, over: Over | None) -> list[str]:
    """Return the axes to reduce in the value's order, so that the config's changes no bit."""
    if over is None:
        return [axis for axis in scope.x.axes if axis != BATCH]
    with located("key 'over'"):
        names = [scope.axis(name) for name in ([over] if isinstance(over, str) else over)]
        if not names or len(set(names)) < len(names):
            raise ConfigError("name at least one axis, and none twice")
    return [axis for axis in scope.x.axes if axis in names]


def _fold(x: Expr, axes: list[str], op: str, identity: float, label: str) -> Expr:
    """Reduce `x` by `op` along each axis in turn. Padding counts as `identity`."""
    neutral = np.array(identity, x.dtype)
    for axis in axes:
        if mask := x.inside(axis):
            x = where(load(mask), x, constant(neutral)).like(x)
        kept = tuple(other for other in x.axes if other != axis)
        recipe = Fold(x, axis, op, neutral)
        x = load(Leaf(label, kept, x.dtype, recipe=recipe, padded=x.padding(kept)))
    return x


def _total(x: Expr, axes: list[str], label: str) -> Expr:
    # Adding zero gives a zero sum one sign, however a back end filled its tree.
    return _fold(x, axes, "add", 0, label) + 0


def _extreme(scope: Scope, over: Over | None, op: str) -> Expr:
    x = scope.x.to(F32) if dtypes.holds(F32, scope.x.dtype) else scope.x
    low, high = (-math.inf, math.inf) if dtypes.is_float(x.dtype) else dtypes.limits(x.dtype)
    identity = high if op == "min" else low
    return _fold(x, _axes(scope, over), op, identity, scope.place)


@stage(StageKind.AXES, "reduce_sum")
def sum_(scope: Scope, *, over: Over | None = None) -> Expr:
    """The sum, in f32, over the named axes, which the result lacks. By default, all but `batch`.

    Axes are summed one at a time, outermost first. Along each, neighbours are added in pairs,
    then those sums in pairs, and so on.
    """
    return _total(scope.x.to(F32), _axes(scope, over), scope.place)


@stage(StageKind.AXES, "reduce_mean")
def mean(scope: Scope, *, over: Over | None = None) -> Expr:
    """`sum`, divided by the number of elements."""
    count = constant(np.array(1.0))
    for axis in _axes(scope, over):
        axes = (BATCH,) if scope.x.inside(axis) else ()
        count *= load(Leaf(scope.place, axes, F64, recipe=Length(scope.x, axis)))
    return sum_(scope, over=over) / count.to(F32)


@stage(StageKind.AXES, "reduce_min")
def min_(scope: Scope, *, over: Over | None = None) -> Expr:
    """The least value over the named axes, or NaN if there is one. Exact for every type."""
    return _extreme(scope, over, "min")


@stage(StageKind.AXES, "reduce_max")
def max_(scope: Scope, *, over: Over | None = None) -> Expr:
    """The greatest value over the named axes, or NaN if there is one. Exact for every type."""
    return _extreme(scope, over, "max")


@stage(StageKind.AXES)
def norm(scope: Scope, *, over: Over | None = None, p: int = 2) -> Expr:
    """The square root of the `sum` of squares; with `p = 1`, the `sum` of absolute values."""
    if p not in (1, 2):
        raise ConfigError(f"key 'p': expected 1 or 2, got {quoted(p)}")
    x = scope.x.to(F32)
    total = _total(x * x if p == 2 else abs(x), _axes(scope, over), scope.place)
    return apply("sqrt", total) if p == 2 else total


@stage(StageKind.AXES)
def dot(scope: Scope, *, other: Operand, axis: str = CHANNEL) -> Expr:
    """The `sum` of `x * other` along `axis`, which the result lacks."""
    with located("key 'axis'"):
        scope.axis(axis)
    vector = scope.operand("other", other, axis)
    if axis not in vector.axes:
        raise ConfigError(f"key 'other': it has no axis {axis!r} to contract")
    return _total((scope.x.to(F32) * vector.to(F32)).like(scope.x), [axis], scope.place)


@stage(StageKind.AXES)
def matmul(scope: Scope, *, other: Operand, axis: str = CHANNEL) -> Expr:
    """The product with a matrix along `axis`: `result[j]` is the sum of `x[i] * other[i][j]`.

    `other` is a list of rows, and then the result's axis keeps its name. Or it names a tensor
    with two axes, `axis` and a new one, which takes the place of `axis`. Products are rounded to
    f32 and added in order of `i`.
    """
    with located("key 'axis'"):
        scope.axis(axis)
    matrix = _matrix(scope, other, axis)
    x = scope.x.to(F32)
    if mask := x.inside(axis):
        x = where(load(mask), x, 0).like(x)
    kept = tuple(a for a in x.axes if a != axis)
    (new,) = (a for a in matrix.axes if a != axis)
    recipe = Product(x.ordered([*kept, axis]), matrix.to(F32).ordered([axis, new]))
    name = axis if new == _RESULT else new
    leaf = Leaf(scope.place, (*kept, name), F32, recipe=recipe, padded=x.padding(kept))
    return load(leaf).ordered(name if a == axis else a for a in x.axes)


def _matrix(scope: Scope, other: Operand, axis: str) -> Expr:
    """Return the key `other` of `matmul`, with two axes: `axis` and a new one."""
    if not isinstance(other, str):
        with located("key 'other'"):
            rows = literal(other)
            if rows.ndim != 2:
                raise ConfigError(f"expected a matrix, got shape {shape_text(rows.shape)}")
        return constant(rows, (axis, _RESULT), f"key 'other' of {scope.place}")
    matrix = scope.operand("other", other, axis)
    new = [a for a in matrix.axes if a != axis]
    if len(matrix.axes) != 2 or len(new) != 1 or new[0] in scope.x.axes:
        raise ConfigError(
            f"key 'other': a matrix has the axis {axis!r} and one that the value lacks, "
            f"but {quoted(other)} has {shape_text(matrix.axes)}"
        )
    return matrix
