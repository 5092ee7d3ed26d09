"""Launches kernels/resample.cu: a few launches for each level of resizing, whatever the batch."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.cuda.driver import Kernel
from vispipe.backends.cuda.records import Record, aligned, blocks_for, declarations, lay_end_to_end
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base.dtypes import U8, Array
from vispipe.decode.arrays import DeviceArray
from vispipe.geometry.many import choose, greater, lesser, some, truncated
from vispipe.geometry.views import RADIUS, Axis, View

_TAPS_THREADS, _PASS_THREADS, _BORDER_BLOCKS = 256, 128, 32
_BAND, _STEP_BYTES = 16, 1536  # see kernels/bands.cuh
_WARP_STEPS = 8

_AXIS = Record(
    "Axis",
    **dict.fromkeys(("scale", "support", "margin"), "f64"),
    weights="i64",  # offsets count from the job's scratch memory
    target_stride="i64",
    **dict.fromkeys(("origin", "length", "resized", "first", "count", "low", "high"), "i32"),
    **dict.fromkeys(("filter", "short_weights", "steps"), "i32"),
    bits="i32",  # the weights' fractional bits, which the kernel `taps` fills in
)
_VIEW = Record(
    "View",
    across=_AXIS,
    down=_AXIS,
    between="i64",
    target_offset="i64",
    plane="i64",
    fill=("u32", 3),
    **dict.fromkeys(("height", "width", "top", "left", "swapped"), "i32"),
)
# A packed View holds sizes in the first six fields; a batch turns them into positions.
_JOB = Record(
    "Job",
    **dict.fromkeys(("target", "scratch"), "i64"),
    **dict.fromkeys(("first_border", "first_opencv", "first_across", "first_down"), "i64"),
    source="i64",
    strides=("i64", 3),
    # For the host: 0 for a result, 1 for its parent, and so on; the target's height, width, plane.
    depth="i64",
    layout=("i64", 3),
    view=_VIEW,
)
_TARGET, _SCRATCH, _DEPTH = 0, 1, 10
_MEMORY, _BLOCKS, _PLACE, _LAYOUT = slice(0, 2), slice(2, 6), slice(6, 10), slice(11, 14)
_ARGUMENTS = Record("Resampling", jobs="u64", count="i32")
_PICKS = ("pick_pillow", "pick_floor", "pick_centre", "pick_centre_fused")
_CODES = {name: code for code, name in enumerate(("opencv", "copy", *_PICKS, *RADIUS))}
_CONSTANTS = {name.upper(): code for name, code in _CODES.items()} | {
    "TAPS_THREADS": _TAPS_THREADS,
    "PASS_THREADS": _PASS_THREADS,
    "BORDER_BLOCKS": _BORDER_BLOCKS,
    "BAND": _BAND,
    "WARP_STEPS": _WARP_STEPS,
}
SOURCE = declarations(_CONSTANTS, _JOB, _ARGUMENTS) + '#include "resample.cu"\n'
TAPS = Kernel(SOURCE, "taps", _TAPS_THREADS)
_BORDER, _OPENCV, _ACROSS, _DOWN = (
    Kernel(SOURCE, name, _PASS_THREADS) for name in ("border", "opencv", "across", "down")
)

Window = tuple[int, int, int, int]  # top, bottom, left and right


class Packed(NamedTuple):
    """All that depends on the Views alone."""

    jobs: list[bytes]  # for each image, a Job for each view and then for each of its ancestors
    scratch_bytes: int
    window: Window  # what they read of the source


def pack(views: Sequence[View], count: int) -> Packed:
    """The views are those of `count` images."""
    jobs, windows = [], []
    for view in views:
        for depth, step in enumerate(reversed(view.chain())):
            fields, window = _job(step, depth)
            jobs.append(fields)
        windows.append(window)
    records = [_JOB.pack_each(fields, count) for fields in jobs]
    tops, bottoms, lefts, rights = zip(*windows, strict=True)
    return Packed(
        records[0] if len(records) == 1 else list(map(b"".join, zip(*records, strict=True))),
        sum(fields[_SCRATCH] for fields in jobs),
        (
            *(reduce(lesser, tops), reduce(greater, bottoms)),
            *(reduce(lesser, lefts), reduce(greater, rights)),
        ),
    )


class _Pass(NamedTuple):
    fields: list[Any]  # of an Axis
    outputs: int
    low: int  # the range of the source that it reads
    high: int
    steps: int
    end: int  # of its weights

    def blocks(self, lines: int) -> int:
        each = 32 * greater(_WARP_STEPS // self.steps, 1)
        warps = blocks_for(self.outputs, _BAND) * blocks_for(lines, each)
        return blocks_for(warps, _PASS_THREADS // 32)


def _job(view: View, depth: int) -> tuple[list[Any], Window]:
    rows, columns, swapped, _, fill = view
    height, width = view.size
    plane = aligned(height * width)
    # A parent's result leads its scratch memory.
    target, start = (0, 3 * plane) if depth else (3 * plane, 0)
    down = _pass(rows, start, width)
    across = _pass(columns, down.end, 1)
    window, between = (down.low, down.high, across.low, across.high), across.end
    if some(swapped):
        across, down = _chosen(swapped, down, across), _chosen(swapped, across, down)
    if rows.filter == "opencv":
        scratch, blocks = start, (blocks_for(rows.kept * columns.kept, _PASS_THREADS), 0, 0)
    else:
        lines = down.high - down.low
        scratch = between + 3 * aligned(across.outputs, _BAND) * aligned(lines, 8)
        blocks = 0, across.blocks(lines), down.blocks(across.outputs)
    fields = [
        *(target, scratch, view.has_border * _BORDER_BLOCKS, *blocks, 0, 0, 0, 0),
        *(depth, height, width, plane, *across.fields, *down.fields),
        *(between, rows.offset * width + columns.offset, plane, *fill),
        *(height, width, rows.offset, columns.offset, swapped),
    ]
    return fields, window


def _chosen(condition: bool, a: _Pass, b: _Pass) -> _Pass:
    pick = partial(choose, condition)
    return _Pass(list(map(pick, a.fields, b.fields)), *map(pick, a[1:], b[1:]))


def _pass(axis: Axis, weights: int, stride: int) -> _Pass:
    (low, high), margin, scale = axis.reach(), axis.margin(), axis.length / axis.resized
    low = low - (axis.origin + low) % 8  # so that the octets of an aligned image are aligned
    span = truncated(lesser(axis.kept, _BAND) * scale + 2 * margin) + 2 + 7
    steps = blocks_for(lesser(span, high - low), 32)
    code = choose(axis.copies, _CODES["copy"], _CODES[axis.filter] + axis.fused)
    fields = [scale, axis.support(), margin, weights, stride, *axis[:5], low, high]
    fields += code, axis.short_weights, steps, 0
    end = weights + blocks_for(axis.kept, _BAND) * steps * _STEP_BYTES
    return _Pass(fields, axis.kept, axis.origin + low, axis.origin + high, steps, end)


def places_of(images: Sequence[DeviceArray]) -> Array:
    """A row for each image: its address, and its strides for rows, columns and channels."""
    return np.array([(image.address, *image.strides) for image in images], np.int64)


class Resampling:
    """The resizing of some images. `jobs` has each one's from `pack`."""

    def __init__(self, jobs: Sequence[bytes], space: Workspace, scratch: int) -> None:
        self.space = space
        self.table = table = _JOB.table(jobs)
        self.counts = [len(own) // _JOB.size for own in jobs] if len(table) > len(jobs) else None
        target_bytes, _ = lay_end_to_end(table[:, _MEMORY])
        table[:, _MEMORY] += space.kept.take(target_bytes), scratch

    def launch(self, places: Array) -> None:
        space, table = self.space, self.table
        if self.counts is None:
            table[:, _PLACE] = places
            return _launch(space, table)
        table[:, _PLACE] = places.repeat(self.counts, axis=0)
        for depth in range(table[:, _DEPTH].max(), -1, -1):
            (own,) = np.nonzero(table[:, _DEPTH] == depth)
            if depth:
                table[own, _TARGET] = addresses = table[own, _SCRATCH]
                _, widths, planes = table[own, _LAYOUT].T
                table[own - 1, _PLACE] = np.stack([addresses, widths, own * 0 + 1, planes], 1)
            _launch(space, table[own])

    def results(self) -> list[Any]:
        """For each image an array, or a list of them if it has several views."""
        rows = self.table[:, : _LAYOUT.stop].tolist()
        made = [
            None if depth else DeviceArray(address, (height, width, 3), (width, 1, plane), U8)
            for address, *_, depth, height, width, plane in rows
        ]
        if self.counts is None:
            return made
        flat = iter(made)
        sheets = [[x for _ in range(count) if (x := next(flat))] for count in self.counts]
        return [own if len(own) > 1 else own[0] for own in sheets]


def _launch(space: Workspace, jobs: Array) -> None:
    border, opencv, across, down = lay_end_to_end(jobs[:, _BLOCKS])
    argument = _ARGUMENTS.pack(space.put(jobs.tobytes(), space.inbox), len(jobs))
    taps = 2 * len(jobs) * (down > 0)
    direct = (_BORDER, border), (_OPENCV, opencv)
    space.launch(argument, *direct, (TAPS, taps), (_ACROSS, across), (_DOWN, down))
