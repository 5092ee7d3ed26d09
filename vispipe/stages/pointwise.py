"""Functions of one f32 value. Names, parameters and defaults are ONNX's."""

import math
from typing import Annotated, Literal

import msgspec

from vispipe.base.dtypes import F32, limits
from vispipe.expr import elementary
from vispipe.expr.graph import Expr, apply, where
from vispipe.stages.registry import StageKind, stage

pointwise = stage(StageKind.POINTWISE)
Finite = Annotated[float, msgspec.Meta(ge=limits(F32)[0], le=limits(F32)[1])]


@pointwise
def abs_(x: Expr) -> Expr:
    """The absolute value."""
    return abs(x)


@pointwise
def neg(x: Expr) -> Expr:
    """`-x`."""
    return -x


@pointwise
def ceil(x: Expr) -> Expr:
    """The least whole number that is not below `x`."""
    return apply("ceil", x)


@pointwise
def floor(x: Expr) -> Expr:
    """The greatest whole number that is not above `x`."""
    return apply("floor", x)


@pointwise
def round_(x: Expr) -> Expr:
    """The nearest whole number, or of two the even one."""
    return apply("rint", x)


@pointwise
def sqrt(x: Expr) -> Expr:
    """The square root; NaN below zero."""
    return apply("sqrt", x)


@pointwise
def exp(x: Expr) -> Expr:
    """`e` to the power `x`."""
    return elementary.exp(x)


@pointwise
def log(x: Expr) -> Expr:
    """The natural logarithm; minus infinity at zero and NaN below."""
    return elementary.log(x)


@pointwise
def sin(x: Expr) -> Expr:
    """The sine of `x` radians."""
    return where(abs(x) < 2.0**-12, x, elementary.sine(x, 0))  # keeps the sign of zero


@pointwise
def cos(x: Expr) -> Expr:
    """The cosine of `x` radians."""
    return elementary.sine(x, 1)


@pointwise
def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent."""
    return elementary.tanh(x)


@pointwise
def sigmoid(x: Expr) -> Expr:
    """`1 / (1 + exp(-x))`."""
    return elementary.sigmoid(x)


@pointwise
def relu(x: Expr) -> Expr:
    """0 where `x < 0`, else `x`."""
    return where(x < 0, 0, x)


@pointwise
def leaky_relu(x: Expr, *, alpha: Finite = 0.01) -> Expr:
    """`alpha * x` where `x < 0`, else `x`."""
    return where(x < 0, alpha * x, x)


@pointwise
def hard_sigmoid(x: Expr, *, alpha: Finite = 0.2, beta: Finite = 0.5) -> Expr:
    """`alpha * x + beta`, clipped to 0..1. PyTorch's has `alpha = 1/6`."""
    return elementary.clamp(alpha * x + beta, 0, 1)


@pointwise
def hard_swish(x: Expr) -> Expr:
    """`x * hard_sigmoid(x)` with `alpha = 1/6`."""
    return x * (elementary.clamp(x + 3, 0, 6) / 6)  # x + 3 is exact where it cancels


@stage(StageKind.POINTWISE, "swish")
def silu(x: Expr, *, alpha: Finite = 1.0) -> Expr:
    """`x * sigmoid(alpha * x)`, also called `swish`."""
    return x * elementary.sigmoid(x if alpha == 1 else alpha * x)


@pointwise
def softplus(x: Expr) -> Expr:
    """`log(1 + exp(x))`, with no overflow on the way."""
    return relu(x) + elementary.log1p_small(elementary.exp(-abs(x)))


@pointwise
def gelu(x: Expr, *, approximate: Literal["none", "tanh"] = "none") -> Expr:
    """`x * (1 + erf(x / sqrt(2))) / 2`.

    With `approximate = "tanh"`, `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.
    """
    if approximate == "tanh":
        scale = 2 * math.sqrt(2 / math.pi)
        return x * elementary.sigmoid(x * (scale + scale * 0.044715 * (x * x)))
    tail = elementary.normal_tail(abs(x))
    return x * where(x < 0, tail, 1 - tail)
