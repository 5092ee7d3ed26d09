"""Elementary functions of f32, built from primitives so that the back ends cannot disagree.

The coefficients are least-squares fits of relative error at Chebyshev nodes, over the ranges given.
"""

import math

from vispipe.base.dtypes import F32, F64
from vispipe.expr.graph import Expr, apply, where

# ln 2 in two parts; the first has 9 bits, so its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# 2 / pi, 28 bits at a time: each part's product with an f32 is exact in f64.
_TWO_OVER_PI = (0xA2F9836, 0xE4E4415, 0x29FC275, 0x7D1F534, 0xDDC0DB6, 0x295993C)


def _polynomial(x: Expr, *coefficients: float) -> Expr:
    """Return a polynomial by Horner's rule. The coefficients start with the lowest power."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def clamp(x: Expr, low: float, high: float) -> Expr:
    return where(x < low, low, where(x > high, high, x))


def exp(x: Expr) -> Expr:
    x = clamp(x, -104, 89)  # the results there are already zero and infinity
    k = apply("rint", x * (1 / math.log(2)))
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    # (e^r - 1 - r) / r^2 for |r| <= 0.35
    tail = _polynomial(r, 0.5, 0.166665733, 0.041666951, 0.00836372748, 0.00138944271)
    half = apply("floor", k * 0.5)  # two factors reach the subnormals and infinity
    return (1 + (r + r * r * tail)) * apply("pow2", half) * apply("pow2", k - half)


def log1p_small(f: Expr) -> Expr:
    """log(1 + f) for -1/2 <= f <= 1, as 2 atanh(s)."""
    s = f / (2 + f)
    z = s * s
    # (atanh(s) / s - 1) / s^2 for |s| <= 1/3
    tail = _polynomial(z, 0.333333343, 0.199998543, 0.142961428, 0.108538315, 0.116096742)
    return f - s * (f - 2 * z * tail)  # 2s = f - s f, which keeps the leading term exact


def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    normal = where(subnormal, x * 2.0**24, x)
    mantissa = apply("mantissa", normal)
    high = mantissa > math.sqrt(2)
    k = apply("exponent", normal) + where(high, 1, 0) - where(subnormal, 24, 0)
    fraction = where(high, mantissa * 0.5, mantissa) - 1
    result = k * _LN2_HIGH + (log1p_small(fraction) + k * _LN2_LOW)
    if_positive = where(x < math.inf, result, x)
    is_zero = abs(x) < 2.0**-149
    return where(x > 0, if_positive, where(is_zero, -math.inf, math.nan))


def sigmoid(x: Expr) -> Expr:
    e = exp(-abs(x))
    return where(x < 0, e, 1) / (1 + e)


def tanh(x: Expr) -> Expr:
    z = x * x
    # (tanh(x) / x - 1) / x^2 for |x| <= 0.625
    tail = _polynomial(z, -0.333333284, 0.133327574, -0.0538493358, 0.0209908225, -0.00608865963)
    far = 1 - 2 / (exp(2 * abs(x)) + 1)
    return where(abs(x) < 0.625, x * (1 + z * tail), where(x < 0, -far, far))


def normal_tail(a: Expr) -> Expr:
    """erfc(a / sqrt 2) / 2 for a >= 0, with a small relative error however far out."""
    t = 4 / (4 + a)
    # The result over t exp(-a^2 / 2), for a <= 15
    scaled = _polynomial(
        t,
        *(0.0997440591, 0.099564828, 0.0949326828, 0.0746497735, 0.0791662186),
        *(0.0263829287, 0.012295804, 0.0635600463, -0.0677830949, 0.0174867567),
    )
    return scaled * t * exp(-0.5 * a * a)


def sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2). Whole turns are removed exactly, for any finite x."""
    wide = x.to(F64)
    parts = [wide * (part * 2.0 ** (-28 * i - 30)) for i, part in enumerate(_TWO_OVER_PI)]
    first, *rest = (part - apply("rint", part) for part in parts)
    turns = sum(rest, first) + quarter_turns / 4
    halves = apply("rint", turns * 2)
    r = (turns * 2 - halves) * math.pi
    taylor = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
    value = (r * _polynomial(r * r, *taylor)).to(F32)
    odd = abs(halves - apply("rint", halves * 0.5) * 2) > 0.5
    return where(odd, -value, value)
