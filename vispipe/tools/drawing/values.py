"""Reads values of any type for display, in bounded memory."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import BOOL, F32, F64, U8, Array

Range = tuple[float, float]
_CHUNK = 1 << 20


def floats(array: Array) -> Array:
    return dtypes.cast(array, F32 if dtypes.holds(F32, array.dtype) else F64)


def finite_chunks(array: Array) -> Iterator[Array]:
    """Yield all values but NaN and the infinities, some at a time. Integers keep their type."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        if dtypes.is_float(chunk.dtype):
            chunk = floats(chunk)
            chunk = chunk[np.isfinite(chunk)]
        if chunk.size:
            yield chunk


def extremes(*arrays: Array) -> tuple[Any, Any] | None:
    """Return the least and greatest finite value, if there is one."""
    chunks = itertools.chain.from_iterable(map(finite_chunks, arrays))
    ends = [(chunk.min().item(), chunk.max().item()) for chunk in chunks]
    if not ends:
        return None
    return min(low for low, _ in ends), max(high for _, high in ends)


def shown_range(*arrays: Array) -> Range:
    """Return the values that become black and white. 8-bit pixels are shown as they are."""
    if all(array.dtype == U8 for array in arrays):
        return 0, 255
    if all(array.dtype == BOOL for array in arrays):
        return 0, 1
    low, high = extremes(*arrays) or (0, 1)
    return widened(low, high)


def widened(low: float, high: float) -> Range:
    """Return the range between two ends or, if they are one value, from there to zero."""
    low, high = float(low), float(high)
    if low < high:
        return low, high
    if high == 0:
        return min(low, 0), 1
    return min(low, 0), max(high, 0)


def shares(values: Array, span: Range) -> Array:
    """Return how far each value lies along the range, as f64 from 0 to 1. NaN gives 0."""
    low, high = span
    scale = max(abs(low), abs(high))  # so that no difference overflows
    with np.errstate(all="ignore"):
        fractions = (dtypes.cast(values, F64) / scale - low / scale) / (high / scale - low / scale)
    return np.asarray(np.nan_to_num(fractions).clip(0, 1))


def number(value: Any, digits: int = 4) -> str:
    """Return a Python number as short text. Integers keep every digit."""
    return f"{value:.{digits}g}" if isinstance(value, float) else str(int(value))
