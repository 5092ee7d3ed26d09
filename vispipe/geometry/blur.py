"""The Gaussian blur that OWLv2 has before it shrinks an image, in torch's f32 with AVX-512."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from vispipe.base.dtypes import F32, F64, Array
from vispipe.geometry.views import View

NO_BLUR = np.ones((1, 1), F32)
_LANES = 16
# torch's exp is SLEEF's: the logarithm of 2 in two parts, and a polynomial for the rest.
_LOG_2 = (0.693145751953125, 1.4286068e-06)
_SERIES = (0.00019852762, 0.0013930436, 0.008333361, 0.041666485, 0.16666667, 0.5)


def kernel_of(view: View) -> Array:
    """Return a float view's blur kernel, f32 [height, width], whose sides are odd."""
    rows, columns = view.rows, view.columns
    if (
        rows.filter != "blurred_linear"
        or rows.length <= rows.resized
        or columns.length <= columns.resized
    ):
        return NO_BLUR
    # The reference blurs each axis by the other's scale.
    return np.outer(_weights(columns.length, columns.resized), _weights(rows.length, rows.resized))


def _fused(a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` in f32 without rounding the product, as a fused multiply-add does."""
    a, b, c = (np.asarray(x, F32).astype(F64) for x in (a, b, c))
    return (a * b + c).astype(F32)


@lru_cache(maxsize=1024)
def _weights(length: int, resized: int) -> Array:
    """Return the Gaussian's weights along one axis: f32 [2 * radius + 1], which sum to 1."""
    sigma = (np.float32(length) / np.float32(resized) - 1) / 2
    radius = math.ceil(3 * sigma)
    end = np.float32(radius) / np.float32(math.sqrt(2))
    step = end / radius
    taps = np.arange(2 * radius + 1)
    # torch's linspace counts its first half from the start, and its second from the end.
    x = np.where(taps < radius, _fused(step, taps, -end), _fused(-step, taps[::-1], end))
    squares = np.square(x / sigma)
    weights = _exp(squares.min() - squares)
    return np.asarray(weights * (1 / _sum(weights)))


def _exp(x: Array) -> Array:
    """Return torch's exp of f32 [n], none of which is above zero."""
    x = x.clip(-110)
    power = np.rint(x * np.float32(1 / math.log(2)))
    rest = _fused(power, -_LOG_2[1], _fused(power, -_LOG_2[0], x))
    series = 0
    for factor in _SERIES:
        series = _fused(series, rest, factor)
    result: Array = np.ldexp(1 + _fused(rest * rest, series, rest), power.astype(np.int32))
    result[x < -104] = 0
    return result


def _sum(values: Array) -> Array:
    """Return torch's sum of f32 [n], as f32 [1]."""
    # Less than a vector is added in order. More is added lane by lane, and the lanes in halves.
    lanes = _LANES if len(values) >= _LANES else 1
    vectors = np.pad(values, (0, -len(values) % lanes)).reshape(-1, lanes)
    sums: Array = vectors.cumsum(0)[-1]
    while len(sums) > 1:
        sums = np.add(*np.split(sums, 2))
    return sums
