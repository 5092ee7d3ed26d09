"""Resampling weights, in the references' own f64 arithmetic (`kernels/taps.cu` is the twin)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.geometry.views import Axis

PILLOW_BITS = 22
# In an enlargement the first output's largest weight lies in [1, 2), and none is larger.
_ENLARGING_BITS = 14


class Taps(NamedTuple):
    """Output i is the sum of weights[i, j] * source[starts[i] + j], over 2^bits."""

    starts: Array
    weights: Array
    bits: int


def _sin_pi(x: Array) -> Array:
    """sin(pi x) by its series: C libraries and CUDA differ in the last bit, this does not."""
    whole = np.rint(x)
    r = (x - whole) * math.pi
    series = np.ones_like(r)
    for n in range(22, 0, -2):
        series = 1 - r * r * series * (1 / (n * (n + 1)))
    return np.asarray(np.where(whole % 2 == 0, r, -r) * series)


def _sinc(x: Array) -> Array:
    return np.where(x == 0, 1, _sin_pi(x) / np.where(x == 0, 1, x * math.pi))


def _hamming(x: Array) -> Array:
    x = np.abs(x)
    # Pillow writes these two constants as floats.
    window = float(np.float32(0.54)) + float(np.float32(0.46)) * _sin_pi(x + 0.5)
    return np.where(x == 0, 1, np.where(x < 1, _sinc(x) * window, 0))


def _bicubic(x: Array) -> Array:
    x = np.abs(x)
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return np.where(x < 1, near, np.where(x < 2, far, 0))


_SHAPES: dict[str, Callable[[Array], Array]] = {
    "box": lambda x: ((x > -0.5) & (x <= 0.5)).astype(np.float64),
    "bilinear": lambda x: np.maximum(1 - np.abs(x), 0),
    "hamming": _hamming,
    "bicubic": _bicubic,
    "lanczos": lambda x: np.where((x >= -3) & (x < 3), _sinc(x) * _sinc(x / 3), 0),
}


def picks(axis: Axis) -> Array:
    """The source sample of each kept output, for the filters that copy one."""
    outputs = np.arange(axis.first, axis.first + axis.kept)
    if axis.filter == "pick_pillow":
        # Pillow adds the step up, and the rounding errors decide ties.
        steps = np.full(axis.first + axis.kept, axis.length / axis.resized)
        steps[0] *= 0.5
        positions = np.cumsum(steps)[axis.first :]
    else:
        scale = float(np.float32(axis.length) / np.float32(axis.resized))
        positions = (outputs + 0.5 * (axis.filter != "pick_floor")) * scale  # exact, so far
        if axis.fused:
            positions = np.maximum((positions - 0.5).astype(np.float32), 0).astype(np.float64) + 0.5
        positions = positions.astype(np.float32)
    return np.minimum(positions.astype(np.int64), axis.length - 1)


def opencv(axis: Axis, clamp_weights: bool) -> tuple[Array, Array]:
    """Two sources for each kept output, and their weights with 11 fractional bits."""
    outputs = np.arange(axis.first, axis.first + axis.kept)
    positions = ((outputs + 0.5) * (1 / (axis.resized / axis.length)) - 0.5).astype(np.float32)
    starts = np.floor(positions)
    fractions = positions - starts
    if clamp_weights:
        fractions[(starts < 0) | (starts >= axis.length - 1)] = 0
    sources = np.clip(starts.astype(np.int64) + np.array([[0], [1]]), 0, axis.length - 1)
    return sources, np.rint(np.stack([1 - fractions, fractions]) * 2048).astype(np.int32)


def taps(axis: Axis) -> Taps:
    """The taps of the kept outputs, for the filters that blend."""
    if axis.short_weights and axis.resized < axis.length:
        # torchvision sets the precision from the whole axis, whatever is cropped later.
        starts, weights = _normalised(axis, 0, axis.resized)
        largest = weights.max()
        bits = max(b for b in range(PILLOW_BITS + 1) if int(0.5 + largest * (1 << b)) < 1 << 15)
        kept = slice(axis.first, axis.first + axis.kept)
        starts, weights = starts[kept], weights[kept]
    else:
        starts, weights = _normalised(axis, axis.first, axis.kept)
        bits = _ENLARGING_BITS if axis.short_weights else PILLOW_BITS
    return Taps(starts, (weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32), bits)


def _normalised(axis: Axis, first: int, count: int) -> tuple[Array, Array]:
    scale, support = axis.length / axis.resized, axis.support()
    centres = (np.arange(first, first + count)[:, None] + 0.5) * scale
    starts = np.maximum((centres - support + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + support + 0.5).astype(np.int64), axis.length)
    sources = starts + np.arange((stops - starts).max())
    weights = _SHAPES[axis.filter]((sources - centres + 0.5) * (1 / max(scale, 1.0)))
    weights[sources >= stops] = 0
    totals = np.cumsum(weights, axis=1)[:, -1:]  # in order: np.sum adds pairwise
    return starts[:, 0], weights / np.where(totals == 0, 1, totals)
