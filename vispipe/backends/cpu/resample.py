"""Resampling as banded matrix products. The sums are whole numbers, so floats hold them exactly.

A pixel is one word here, so that turning an image costs one move for each pixel. Both passes then
run down the first axis, where a band's sources are one block of memory.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from vispipe.base.dtypes import F32, F64, U8, Array
from vispipe.base.threads import cores
from vispipe.geometry import taps
from vispipe.geometry.views import RADIUS, Axis, View

_BAND = 8  # outputs in one product: more would multiply more zeros, fewer would suit BLAS less
# Up to this many multiplications, OpenBLAS starts no threads to fight with ours.
_SINGLE_THREAD = 1 << 18
# Small blocks suit the cache, but threads queue for the interpreter's lock after each NumPy call.
_BLOCK_SAMPLES = min(cores() ** 2 << 16, 1 << 21)
_CACHED_WEIGHTS = 1 << 15


class _Bands(NamedTuple):
    """Each band's first source, and its weights as fractions: bands x outputs x sources."""

    firsts: Array
    weights: Array


def resample(pixels: Array, view: View) -> Array:
    """Takes and gives rows x columns x 3."""
    for step in view.chain():
        pixels = _step(pixels, step)
    return pixels


def _step(pixels: Array, view: View) -> Array:
    rows, columns = view.rows, view.columns
    (top, bottom), (left, right) = rows.reach(), columns.reach()
    pixels = pixels[rows.origin :, columns.origin :][top:bottom, left:right]
    if rows.filter == "opencv":
        pixels = _opencv(pixels, rows, top, columns, left)
    elif view.rows_first:
        pixels = _rgb(_pass(_pass(_words(pixels), rows, top).T, columns, left).T)
    elif not (rows.copies and columns.copies):
        pixels = _rgb(_pass(_pass(_words(pixels).T, columns, left).T, rows, top))
    if not view.has_border:
        return pixels
    framed = np.empty((*view.size, 3), np.uint8)
    framed[:] = np.tile(np.array(view.fill, U8), (columns.extent, 1))
    framed[rows.offset :, columns.offset :][: rows.kept, : columns.kept] = pixels
    return framed


def _words(pixels: Array) -> Array:
    """Grey as bytes, and colour as words whose fourth byte means nothing."""
    if pixels.strides[2] == 0:
        return pixels[..., 0]
    owner = pixels
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    has_room = byte_bounds(pixels)[1] < byte_bounds(owner)[1]
    if pixels.strides[2] != 1 or not has_room:
        dense = np.empty(pixels.size + 1, np.uint8)[:-1].reshape(pixels.shape)
        dense[...], pixels = pixels, dense
    return as_strided(pixels, (*pixels.shape[:2], 4), pixels.strides).view(np.uint32)[..., 0]


def _rgb(words: Array) -> Array:
    channels = words[..., None].view(np.uint8)[..., :3]
    return np.broadcast_to(channels, (*words.shape, 3))


def _opencv(pixels: Array, rows: Axis, top: int, columns: Axis, left: int) -> Array:
    """OpenCV keeps its sums wide between the axes, and drops bits at fixed points."""
    planes = pixels.transpose(2, 0, 1)
    across, weights = taps.opencv(columns, clamp_weights=True)
    wide = sum(planes.take(x - left, 2) * w for x, w in zip(across, weights, strict=True)) >> 4
    down, weights = taps.opencv(rows, clamp_weights=False)
    parts = (
        np.take(wide, y - top, 1) * w[:, None] >> 16 for y, w in zip(down, weights, strict=True)
    )
    return np.asarray((sum(parts) + 2) >> 2).astype(np.uint8).transpose(1, 2, 0)


def _pass(words: Array, axis: Axis, low: int) -> Array:
    """Resample the first dimension, whose first sample is number `low` of the axis."""
    if axis.copies:
        return words
    if axis.filter not in RADIUS:
        return np.asarray(words[taps.picks(axis) - low])
    small = axis.kept * (_BAND * axis.length / axis.resized + 2 * axis.support()) < _CACHED_WEIGHTS
    bands = (_cached_bands if small else _bands)(axis, low)
    lines = max(_BLOCK_SAMPLES // (max(bands.weights.shape[2], _BAND) * words.itemsize), 8)
    parts = [_products(words[:, n : n + lines], bands) for n in range(0, words.shape[1], lines)]
    return (np.hstack(parts) if len(parts) > 1 else parts[0])[: axis.kept]


def _products(words: Array, bands: _Bands) -> Array:
    (firsts, weights), (count, _, width), lines = bands, bands.weights.shape, words.shape[1]
    # Each product takes one strip of the lines, and the last strip is filled up with anything.
    strips = -(-lines // max(_SINGLE_THREAD // (_BAND * width * words.itemsize), 8))
    dense = np.empty((len(words), lines + -lines % strips), words.dtype)
    dense[:, :lines] = words
    pitch = dense.strides[0]
    windows = np.ndarray((len(dense) - width + 1, width, pitch), U8, dense, 0, (pitch, pitch, 1))
    result = np.empty((count, _BAND, pitch), U8)

    def in_strips(block: Array) -> Array:
        return block.reshape(*block.shape[:2], strips, -1).swapaxes(1, 2)

    group = max(_BLOCK_SAMPLES // (max(width, _BAND) * pitch), 1)
    for own in (slice(first, first + group) for first in range(0, count, group)):
        source = windows[firsts[own]].astype(weights.dtype)
        sums = np.empty(result[own].shape, weights.dtype)
        np.matmul(weights[own, None], in_strips(source), out=in_strips(sums))
        sums += 0.5
        sums.clip(0, 255, out=result[own], casting="unsafe")  # truncates, as the reference does
    return result.reshape(-1, pitch).view(words.dtype)[:, :lines]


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
