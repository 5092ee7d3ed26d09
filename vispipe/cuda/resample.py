"""Launches kernels/resample.cu: a few launches for each level of resizing, whatever the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.cuda.driver import Kernel
from vispipe.cuda.records import Record, blocks_for, declarations, lay_end_to_end, table_of
from vispipe.cuda.workspace import Workspace
from vispipe.decode.arrays import DeviceArray
from vispipe.dtypes import U8, Array
from vispipe.views import FILTERS, Axis, View

_TAPS_THREADS, _PASS_THREADS, _ROW_QUADS, _DOWN_ROWS, _BORDER_BLOCKS = 256, 128, 16, 4, 32

_AXIS = Record(
    "Axis",
    support="f64",
    weights="i64",  # offsets count from the job's scratch memory
    target_stride="i64",
    **dict.fromkeys(("origin", "length", "resized", "first", "count", "low", "high"), "i32"),
    **dict.fromkeys(("filter", "short_weights", "quads"), "i32"),
)
_VIEW = Record(
    "View",
    across=_AXIS,
    down=_AXIS,
    between="i64",
    target_offset="i64",
    plane="i64",
    fill=("u32", 3),
    height="i32",
    width="i32",
    top="i32",
    left="i32",
    swapped="i32",
)
# A packed View holds sizes in the first five fields; a batch turns them into positions.
_JOB = Record(
    "Job",
    **dict.fromkeys(
        ("target", "scratch", "first_across", "first_down", "first_opencv", "source"), "i64"
    ),
    strides=("i64", 3),
    view=_VIEW,
)
_ARGUMENTS = Record("Resampling", jobs="u64", count="i32")
_FILTER_CODES = {name: code for code, name in enumerate(FILTERS)}
_CONSTANTS = {name.upper(): code for name, code in _FILTER_CODES.items()} | {
    "TAPS_THREADS": _TAPS_THREADS,
    "PASS_THREADS": _PASS_THREADS,
    "ROW_QUADS": _ROW_QUADS,
    "DOWN_ROWS": _DOWN_ROWS,
    "BORDER_BLOCKS": _BORDER_BLOCKS,
}
SOURCE = declarations(_CONSTANTS, _JOB, _ARGUMENTS) + '#include "resample.cu"\n'
TAPS = Kernel(SOURCE, "taps", _TAPS_THREADS)
_ACROSS = Kernel(SOURCE, "across", _PASS_THREADS)
_DOWN, _BORDER, _OPENCV = (
    Kernel(SOURCE, name, _PASS_THREADS) for name in ("down", "border", "opencv")
)


class Packed(NamedTuple):
    """All that depends on a View alone."""

    record: bytes
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    target_bytes: int
    has_border: bool
    scratch_bytes: int  # the parent's work and result included
    parent: "Packed | None"
    window: tuple[int, int, int, int]  # the top, bottom, left and right of what the chain reads


def pack(view: View) -> Packed:
    """This runs for every new size, so it rounds up by shifts and not through helpers."""
    rows, columns, swapped, parent_view, fill = view
    height, width = rows.extent, columns.extent
    plane = (height * width + 15) & -16
    row_record, row_bytes, top, bottom = _pack_axis(rows, 0, width)
    column_record, column_bytes, left, right = _pack_axis(columns, row_bytes, 1)
    if swapped:
        records, across, down, lines = (
            (row_record, column_record),
            rows.kept,
            columns.kept,
            right - left,
        )
    else:
        records, across, down, lines = (
            (column_record, row_record),
            columns.kept,
            rows.kept,
            bottom - top,
        )
    row_quads, column_quads = (lines + 3) >> 2, (across + 3) >> 2
    between = row_bytes + column_bytes
    scratch = total = between + 48 * row_quads * column_quads
    parent, window = None, (top, bottom, left, right)
    if parent_view:
        parent = pack(parent_view)
        scratch, window = max(scratch, parent.scratch_bytes), parent.window
        total = scratch + parent.target_bytes
    down_blocks = blocks_for(blocks_for(down, _DOWN_ROWS) * column_quads, _PASS_THREADS)
    blocks = ((across + 31) >> 5) * blocks_for(row_quads, _ROW_QUADS), down_blocks, 0
    if rows.filter == "opencv":
        blocks = 0, 0, blocks_for(across * down, _PASS_THREADS)
    record = _JOB.pack(
        *(3 * plane, scratch, *blocks),
        *(0, 0, 0, 0),
        _VIEW.pack(
            *records,
            between,
            rows.offset * width + columns.offset,
            plane,
            *fill,
            height,
            width,
            rows.offset,
            columns.offset,
            swapped,
        ),
    )
    shape, strides = (height, width, 3), (width, 1, plane)
    return Packed(record, shape, strides, 3 * plane, view.has_border, total, parent, window)


def _pack_axis(axis: Axis, weights: int, stride: int) -> tuple[bytes, int, int, int]:
    """The record, the bytes that its taps take, and the range of the source that it reads."""
    (low, high), support = axis.reach(), axis.support()
    quads = (min(int(2 * support) + 1, high - low) + 6) >> 2  # the first tap may end its quad
    code = _FILTER_CODES[axis.filter]
    record = _AXIS.pack(
        support, weights, stride, *axis[:5], low, high, code, axis.short_weights, quads
    )
    return record, (axis.kept * (16 * quads + 4) + 15) & -16, axis.origin + low, axis.origin + high


def places_of(images: Sequence[DeviceArray]) -> Array:
    """A row for each image: its address, and its strides for rows, columns and channels."""
    return np.array([(image.address, *image.strides) for image in images], np.int64)


def resample(
    space: Workspace, places: Array, views: Sequence[Packed], scratch: int, target: int = 0
) -> list[DeviceArray]:
    """`scratch` has every view's `scratch_bytes`. By default, results last as long as the batch."""
    if parents := {index: view.parent for index, view in enumerate(views) if view.parent}:
        chained, free = list(parents), scratch + sum(view.target_bytes for view in parents.values())
        made = resample(space, places[chained], list(parents.values()), free, scratch)
        places[chained], scratch = places_of(made), free
    jobs = table_of([view.record for view in views])
    size, _, across, down, opencv = lay_end_to_end(jobs[:, :5])
    target = target or space.kept.take(size)
    jobs[:, :2] += target, scratch
    jobs[:, 5:9] = places
    argument = _ARGUMENTS.pack(space.put(jobs.tobytes(), space.inbox), len(jobs))
    space.launch(
        _BORDER, _BORDER_BLOCKS * len(jobs) * (True in [v.has_border for v in views]), argument
    )
    space.launch(_OPENCV, opencv, argument)
    space.launch(TAPS, 2 * len(jobs) * (down > 0), argument)
    space.launch(_ACROSS, across, argument)
    space.launch(_DOWN, down, argument)
    return [
        DeviceArray(address, view.shape, view.strides, U8)
        for address, view in zip(jobs[:, 0].tolist(), views, strict=True)
    ]
