"""Stages that change a value's type or combine it with operands, element by element."""

import math
from typing import Any

from vispipe.base import dtypes
from vispipe.base.dtypes import BOOL, F32
from vispipe.base.errors import ConfigError, unknown
from vispipe.base.schema import convert, located
from vispipe.expr.graph import CHANNEL, Expr, common_type, compare, where
from vispipe.stages.registry import Checked, Operand, Scope, StageKind, stage

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@stage(StageKind.VALUE)
def cast(scope: Scope, *, to: str) -> Expr:
    """Convert to another type.

    To a float: round to nearest even, once; overflow gives infinity, but fp8 saturates. Float to
    integer: truncate and saturate; NaN gives 0. Integer to integer: saturate. To bool: not zero.
    """
    with located("key 'to'"):
        return scope.x.to(dtypes.parse(to))


@stage(StageKind.VALUE, "normalise")
def normalize(
    scope: Scope, *, divisor: Operand, mean: Operand = 0, std: Operand = 1, axis: str = CHANNEL
) -> Checked:
    """`(x / divisor - mean) / std`.

    `divisor` has no default, since forgetting it goes unnoticed: give 255 when `mean` and `std`
    are on a scale of 0 to 1, and 1 when they are on the scale of `x`.
    """
    by = scope.operand("divisor", divisor, axis).to(F32)
    centre = scope.operand("mean", mean, axis).to(F32)
    spread = scope.operand("std", std, axis).to(F32)
    least = 2.0**-149  # the least f32 above zero
    faults = [
        (abs(by) < least, "key 'divisor' holds a zero"),
        (abs(spread) < least, "key 'std' holds a zero"),
    ]
    return Checked((scope.x.to(F32) / by - centre) / spread, faults)


@stage(StageKind.VALUE, "clamp")
def clip(
    scope: Scope, *, min: Operand | None = None, max: Operand | None = None, axis: str = CHANNEL
) -> Checked:
    """Limit values to `min`..`max`; either may be left out. NaN passes through.

    The type is kept if the bounds fit it. NaN bounds and a minimum above its maximum are refused.
    Bounds computed from the input cannot be checked: there, the maximum wins and NaN is no bound.
    """
    if min is None and max is None:
        raise ConfigError("give the key 'min', the key 'max', or both")
    bounds: dict[str, Expr] = {}
    if min is not None and min != -math.inf:
        bounds["min"] = scope.operand("min", min, axis)
    if max is not None and max != math.inf:
        bounds["max"] = scope.operand("max", max, axis)
    dtype = common_type(scope.x, scope.x, *bounds.values())
    x = result = scope.x.to(dtype)
    bounds = {key: bound.to(dtype) for key, bound in bounds.items()}
    faults = [(compare("ne", b, b), f"key {key!r} holds NaN") for key, b in bounds.items()]
    low, high = bounds.get("min"), bounds.get("max")
    if high:
        result = where(compare("gt", x, high), high, x)
    if low and high:
        crossed = compare("gt", low, high)
        faults.append((crossed, "'min' is above 'max'"))
        low = where(crossed, high, low)
    if low:
        result = where(compare("lt", x, low), low, result)
    return Checked(result, faults)


@stage(StageKind.VALUE, "where")
def select(
    scope: Scope,
    *,
    mask: Operand | dict[str, Any],
    then: Operand = "x",
    else_: Operand = "x",
    axis: str = CHANNEL,
) -> Expr:
    """`then` where `mask` is not zero, and `else` elsewhere. The type is kept if both fit it.

    `mask` may also be a comparison: `{ gt = 0.5 }` tests the current value, and
    `{ of = "name", gt = 0.5 }` a named one. The tests are `lt`, `le`, `gt`, `ge`, `eq` and `ne`;
    with several, as in `{ ge = 0, lt = 1 }`, all must hold.
    """
    if isinstance(mask, dict):
        with located("key 'mask'"):
            tests = _comparisons(scope, mask, axis)
    else:
        tests = [scope.operand("mask", mask, axis).to(BOOL)]
    yes = scope.operand("then", then, axis)
    no = scope.operand("else", else_, axis)
    dtype = common_type(scope.x, yes, no)
    result = yes.to(dtype)
    no = no.to(dtype)
    for test in tests:
        result = where(test, result, no)
    return result


def _comparisons(scope: Scope, table: dict[str, Any], axis: str) -> list[Expr]:
    """Return a bool expression for each test in a table such as `{ ge = 0, lt = 1 }`."""
    subject = scope.operand("of", convert(table.get("of", "x"), str), axis)
    tests = []
    for key, value in table.items():
        if key in COMPARISONS:
            other = scope.operand(key, convert(value, Operand), axis)
            dtype = common_type(subject, subject, other)
            tests.append(compare(key, subject.to(dtype), other.to(dtype)))
        elif key != "of":
            raise unknown("comparison", key, COMPARISONS)
    if not tests:
        raise ConfigError(f"give a comparison: one of {', '.join(COMPARISONS)}")
    return tests


def _other(scope: Scope, other: Operand, axis: str) -> Expr:
    return scope.operand("other", other, axis).to(F32)


@stage(StageKind.VALUE)
def add(scope: Scope, *, other: Operand, axis: str = CHANNEL) -> Expr:
    """`x + other`, in f32."""
    return scope.x.to(F32) + _other(scope, other, axis)


@stage(StageKind.VALUE, "subtract")
def sub(scope: Scope, *, other: Operand, axis: str = CHANNEL) -> Expr:
    """`x - other`, in f32."""
    return scope.x.to(F32) - _other(scope, other, axis)


@stage(StageKind.VALUE, "multiply")
def mul(scope: Scope, *, other: Operand, axis: str = CHANNEL) -> Expr:
    """`x * other`, in f32."""
    return scope.x.to(F32) * _other(scope, other, axis)


@stage(StageKind.VALUE, "divide")
def div(scope: Scope, *, other: Operand, axis: str = CHANNEL) -> Expr:
    """`x / other`, in f32."""
    return scope.x.to(F32) / _other(scope, other, axis)
