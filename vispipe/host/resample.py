"""Resampling as banded matrix products. The sums are whole numbers, so floats hold them exactly."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vispipe import taps
from vispipe.dtypes import F32, F64, Array
from vispipe.views import RADIUS, Axis, View

_BAND = 16  # outputs in one product: more would multiply more zeros, fewer would suit BLAS less
# Up to this many multiplications, OpenBLAS starts no threads to fight with ours.
_SINGLE_THREAD = 1 << 18
_STRIP_SAMPLES = 1 << 19
_CACHED_WEIGHTS = 1 << 15


class _Bands(NamedTuple):
    """Each band's first source, and its weights as fractions: bands x outputs x sources."""

    firsts: Array
    weights: Array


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
    if axis.copies:
        return planes
    if axis.filter not in RADIUS:
        return planes.take(taps.picks(axis) - low, along)
    small = axis.kept * (_BAND * axis.length / axis.resized + 2 * axis.support()) < _CACHED_WEIGHTS
    firsts, weights = (_cached_bands if small else _bands)(axis, low)
    bands, _, width = weights.shape
    shape = list(planes.shape)
    shape[along] = axis.kept
    result = np.empty(shape, np.uint8)
    # Few and large NumPy calls, since threads queue for the interpreter's lock after each one.
    strip = max(
        min(_SINGLE_THREAD // (_BAND * width), _STRIP_SAMPLES // (bands * max(width, _BAND))), 8
    )
    windows = sliding_window_view(planes, width, along)
    for start in range(0, planes.shape[3 - along], strip):
        cut = slice(start, start + strip)
        if along == 1:
            source = (
                windows[:, :, cut].transpose(1, 0, 3, 2)[firsts].astype(weights.dtype, order="C")
            )
            sums = np.empty((len(planes), bands, _BAND, source.shape[3]), weights.dtype)
            np.matmul(weights[:, None], source, out=sums.swapaxes(0, 1))
            sums, target = (
                sums.reshape(len(planes), -1, source.shape[3])[:, : axis.kept],
                result[:, :, cut],
            )
        else:
            source = windows[:, cut].transpose(2, 0, 1, 3)[firsts].astype(weights.dtype, order="C")
            sums = np.empty((len(planes), source.shape[2], bands, _BAND), weights.dtype)
            np.matmul(source, weights[:, None].swapaxes(2, 3), out=sums.transpose(2, 0, 1, 3))
            sums, target = sums.reshape(*sums.shape[:2], -1)[..., : axis.kept], result[:, cut]
        sums += 0.5
        np.clip(
            sums, 0, 255, out=target, casting="unsafe"
        )  # truncates, as the reference's shift does
    return result


def _bands(axis: Axis, low: int) -> _Bands:
    starts, weights, bits = taps.taps(axis)
    largest_sum = 255 * int(np.abs(weights).sum(axis=1).max()) + (1 << bits)
    outputs, taken = np.nonzero(weights)
    sources, band = starts[outputs] + taken - low, outputs // _BAND
    # All bands have one width, so those at the end start earlier than they need to.
    firsts = starts[::_BAND] - low
    width = int((sources - firsts[band]).max(initial=0)) + 1
    firsts = np.minimum(firsts, axis.reach()[1] - low - width)
    matrix = np.zeros((len(firsts), _BAND, width), F32 if largest_sum < 1 << 24 else F64)
    matrix[band, outputs % _BAND, sources - firsts[band]] = weights[outputs, taken] / (1 << bits)
    return _Bands(firsts, matrix)


_cached_bands = lru_cache(maxsize=1024)(_bands)
