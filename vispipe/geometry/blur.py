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
    """Return the weights of the pixels around each one, for a view in floats."""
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
    a, b, c = (np.asarray(x, F32).astype(F64) for x in (a, b, c))
    return (a * b + c).astype(F32)


@lru_cache(maxsize=1024)
def _weights(length: int, resized: int) -> Array:
    sigma = (np.float32(length) / np.float32(resized) - 1) / 2
    radius = math.ceil(3 * sigma)
    end, numbers = np.float32(radius) / np.float32(math.sqrt(2)), np.arange(2 * radius + 1)
    step = end / radius
    x = np.where(numbers < radius, _fused(step, numbers, -end), _fused(-step, numbers[::-1], end))
    x = np.square(x / sigma).min() - np.square(x / sigma)
    x = x.clip(-110)
    power, series = np.rint(x * np.float32(1 / math.log(2))), 0
    rest = _fused(power, -_LOG_2[1], _fused(power, -_LOG_2[0], x))
    for factor in _SERIES:
        series = _fused(series, rest, factor)
    weights = np.ldexp(1 + _fused(rest * rest, series, rest), power.astype(np.int32))
    weights[x < -104] = 0
    # Less than a vector is added in order. More is added lane by lane, and the lanes in halves.
    lanes = _LANES if len(x) >= _LANES else 1
    sums = np.pad(weights, (0, -len(x) % lanes)).reshape(-1, lanes).cumsum(0)[-1]
    while len(sums) > 1:
        sums = np.add(*np.split(sums, 2))
    return np.asarray(weights * (1 / sums))
