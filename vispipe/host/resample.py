"""Resampling as banded matrix products. The sums are whole numbers, so floats hold them exactly."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vispipe import taps
from vispipe.dtypes import F32, F64, Array, DType
from vispipe.views import RADIUS, Axis, View

_BAND = 16  # outputs in one product: more would multiply more zeros, fewer would call BLAS more
# Up to this many multiplications, OpenBLAS starts no threads to fight with ours.
_SINGLE_THREAD = 1 << 18
_CACHED_SIDE = 4096


class _Bands(NamedTuple):
    """For each band: its outputs, the sources that they read, and the weights as fractions."""

    parts: list[tuple[slice, slice, Array]]
    dtype: DType


def resample(pixels: Array, view: View) -> Array:
    """Takes and gives rows x columns x 3; the result's channels are planes."""
    planes = pixels.transpose(2, 0, 1)
    for step in view.chain():
        grey = planes.strides[0] == 0 and len(set(step.fill)) == 1
        planes = _step(planes[:1] if grey else planes, step)
        planes = np.broadcast_to(planes, (3, *planes.shape[1:]))
    return planes.transpose(1, 2, 0)


def _step(planes: Array, view: View) -> Array:
    rows, columns = view.rows, view.columns
    (top, bottom), (left, right) = rows.reach(), columns.reach()
    planes = planes[:, rows.origin :, columns.origin :][:, top:bottom, left:right]
    if rows.filter == "opencv":
        planes = _opencv(planes, rows, top, columns, left)
    elif view.rows_first:
        planes = _pass(_pass(planes, rows, top, 1), columns, left, 2)
    else:
        planes = _pass(_pass(planes, columns, left, 2), rows, top, 1)
    if not view.has_border:
        return planes
    framed = np.empty((len(planes), *view.size), np.uint8)
    framed[...] = np.reshape(view.fill[: len(planes)], (-1, 1, 1))
    framed[:, rows.offset :, columns.offset :][:, : rows.kept, : columns.kept] = planes
    return framed


def _opencv(planes: Array, rows: Axis, top: int, columns: Axis, left: int) -> Array:
    """OpenCV keeps its sums wide between the axes, and drops bits at fixed points."""
    across, weights = taps.opencv(columns, clamp_weights=True)
    wide = sum(planes.take(x - left, 2) * w for x, w in zip(across, weights, strict=True)) >> 4
    down, weights = taps.opencv(rows, clamp_weights=False)
    parts = (
        np.take(wide, y - top, 1) * w[:, None] >> 16 for y, w in zip(down, weights, strict=True)
    )
    return np.asarray((sum(parts) + 2) >> 2).astype(np.uint8)


def _pass(planes: Array, axis: Axis, low: int, along: int) -> Array:
    """Resample the dimension `along`, whose first sample is number `low` of the axis."""
    if axis.filter == "copy":
        return planes
    if axis.filter not in RADIUS:
        return planes.take(taps.picks(axis) - low, along)
    small = max(axis.length, axis.kept) <= _CACHED_SIDE
    bands = (_cached_bands if small else _bands)(axis, low)
    shape = list(planes.shape)
    shape[along] = axis.kept
    result = np.empty(shape, np.uint8)
    # Work in strips across the other dimension, which stay in the cache.
    largest = max(weights.size for _, _, weights in bands.parts)
    strip = max(min(_SINGLE_THREAD // largest, (1 << 17) // max(planes.shape[along], axis.kept)), 8)
    for start in range(0, planes.shape[3 - along], strip):
        cut = (slice(None),) * (3 - along) + (slice(start, start + strip),)
        source, target = planes[cut].astype(bands.dtype, order="C"), result[cut]
        sums = np.empty(target.shape, bands.dtype)
        for outputs, sources, weights in bands.parts:
            if along == 1:
                np.matmul(weights, source[:, sources], out=sums[:, outputs])
            else:
                np.matmul(source[:, :, sources], weights.T, out=sums[:, :, outputs])
        sums += 0.5
        np.clip(sums, 0, 255, out=sums)
        target[...] = sums  # truncates, which is the reference's shift
    return result


def _bands(axis: Axis, low: int) -> _Bands:
    starts, weights, bits = taps.taps(axis)
    largest_sum = 255 * int(np.abs(weights).sum(axis=1).max()) + (1 << bits)
    dtype = F32 if largest_sum < 1 << 24 else F64
    high = axis.reach()[1]
    # All bands are filled at once, as one matrix whose rows count from their band's first source.
    firsts = np.repeat(starts[::_BAND], _BAND)[: axis.kept]
    columns = (starts - firsts)[:, None] + np.arange(weights.shape[1])
    matrix = np.zeros((axis.kept, columns.max() + 1), dtype)
    np.put_along_axis(matrix, columns, weights / (1 << bits), axis=1)
    parts = []
    for output, first in zip(range(0, axis.kept, _BAND), starts[::_BAND].tolist(), strict=True):
        width = min(matrix.shape[1], high - first)
        outputs = slice(output, output + _BAND)
        parts.append((outputs, slice(first - low, first - low + width), matrix[outputs, :width]))
    return _Bands(parts, dtype)


_cached_bands = lru_cache(maxsize=256)(_bands)
