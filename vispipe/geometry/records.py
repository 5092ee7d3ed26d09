"""Writes views as the records that every back end reads: `ViewRecord` in native/core/table.h."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import I64, Array
from vispipe.geometry.many import matrix, where
from vispipe.geometry.views import CHANNELS, FLOAT_FILTERS, GREYS, Axis, View

# Only the records of kept samples have filters in floats.
_CODES = {name: code for code, name in enumerate([*_native.FILTERS, *FLOAT_FILTERS])}
_FIELDS = 27  # of a record. The last is the number of records that follow in its chain.


class Records(NamedTuple):
    """Consecutive records, and which of their image's resized images they make."""

    address: int
    number: int
    images: slice


def pack(views: Sequence[View], count: int) -> tuple[Array, Any, int]:
    """Return (records, the address of each image's records, the records per image).

    The records are i64 [count, records per image * 27]. The addresses are i64 [count], or a plain
    number for one image. Each view gives a record for each resampling in its chain, starting from
    the source.
    """
    fields: list[int | Array] = []
    number = 0
    for view in views:
        chain = view.chain()
        for done, (rows, columns, rows_first, _, fill, turn, grey, _) in enumerate(chain, 1):
            warp = 0  # native/core/crops.cpp sets this address
            depth = len(chain) - done
            fields += (*_axis(rows), *_axis(columns), rows_first, *fill)
            fields += (GREYS.index(grey), CHANNELS.index(columns.channels), turn, warp, depth)
        number += len(chain)
    records = matrix(fields, count)
    offsets = np.arange(count) * records[0].nbytes if count > 1 else 0
    return records, _native.address_of(records) + offsets, number


def split(address: int, number: int, most_images: int) -> list[Records]:
    """Cut an image's records into parts that each make at most so many resized images."""
    if number <= most_images:
        return [Records(address, number, slice(None))]
    size = _FIELDS * I64.itemsize
    fields = np.frombuffer(ctypes.string_at(address, number * size), I64).reshape(number, _FIELDS)
    ends = np.flatnonzero(fields[:, -1] == 0) + 1
    offsets = [0, *ends.tolist()]
    parts = []
    for first in range(0, len(ends), most_images):
        stop = min(first + most_images, len(ends))
        count = offsets[stop] - offsets[first]
        parts.append(Records(address + offsets[first] * size, count, slice(first, stop)))
    return parts


def in_floats(view: View) -> tuple[int, ...]:
    """Return a view that has no parent as a `FloatView` of kernels/resize/interpolation.cuh."""
    method = view.rows.filter
    if method not in FLOAT_FILTERS[:-1]:  # a blurred resize, or none at all
        method = "sharp_linear"
    return *view.rows[:7], *view.columns[:7], FLOAT_FILTERS.index(method)


def _axis(axis: Axis) -> tuple[Any, ...]:
    """Return the fields of an `AxisRecord`."""
    code = _CODES[axis.filter] + axis.fused  # the fused variant follows its filter
    return *axis[:7], where(axis.copies, _CODES["copy"], code), axis.short_weights
