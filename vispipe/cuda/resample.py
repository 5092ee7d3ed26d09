"""Launches kernels/resample.cu: three launches for each level of resizing, whatever the batch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vispipe.cuda.driver import Kernel
from vispipe.cuda.records import Record, aligned, blocks_for, declarations
from vispipe.cuda.workspace import Workspace
from vispipe.decode.arrays import DeviceArray
from vispipe.dtypes import U8
from vispipe.views import FILTERS, Axis, View

_TAPS_THREADS, _PASS_THREADS, _ROW_QUADS = 256, 128, 16

_AXIS = Record(
    "Axis",
    support="f64",
    weights="i64",  # offsets count from the job's scratch memory
    target_stride="i64",
    **dict.fromkeys(("origin", "length", "resized", "first", "count", "low", "high"), "i32"),
    **dict.fromkeys(("filter", "short_weights", "quads"), "i32"),
)
_VIEW = Record(
    "View", across=_AXIS, down=_AXIS, between="i64", target_offset="i64", plane="i64", swapped="i32"
)
_JOB = Record(
    "Job",
    source="u64",
    strides=("i64", 3),
    target="u64",
    scratch="u64",
    first_across="i32",
    first_down="i32",
    view=_VIEW,
)
_ARGUMENTS = Record("Resampling", jobs="u64", count="i32")
_CONSTANTS = {name.upper(): code for code, name in enumerate(FILTERS)} | {
    "TAPS_THREADS": _TAPS_THREADS,
    "PASS_THREADS": _PASS_THREADS,
    "ROW_QUADS": _ROW_QUADS,
}
SOURCE = declarations(_CONSTANTS, _JOB, _ARGUMENTS) + '#include "resample.cu"\n'
_TAPS = Kernel(SOURCE, "taps", _TAPS_THREADS)
_ACROSS = Kernel(SOURCE, "across", _PASS_THREADS)
_DOWN = Kernel(SOURCE, "down", _PASS_THREADS)


class Packed(NamedTuple):
    """All that depends on a View alone, so that an image costs one `pack`."""

    record: bytes
    across_blocks: int
    down_blocks: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    target_bytes: int
    has_border: bool
    scratch_bytes: int  # the parent's work and result included
    parent: "Packed | None"


@lru_cache(maxsize=4096)
def pack(view: View) -> Packed:
    height, width = view.size
    plane = aligned(height * width)
    passes = [(view.columns, 1), (view.rows, width)]
    (across, across_stride), (down, down_stride) = passes[::-1] if view.rows_first else passes
    across_record, across_bytes, _ = _pack_axis(across, 0, across_stride)
    down_record, down_bytes, rows = _pack_axis(down, across_bytes, down_stride)
    row_quads, pitch = blocks_for(rows, 4), aligned(across.count, 4)
    between = across_bytes + down_bytes
    offset = view.rows.offset * width + view.columns.offset
    scratch = between + 12 * row_quads * pitch
    parent = pack(view.parent) if view.parent else None
    return Packed(
        _VIEW.pack(across_record, down_record, between, offset, plane, view.rows_first),
        blocks_for(across.count, 32) * blocks_for(row_quads, _ROW_QUADS),
        blocks_for(down.count * pitch // 4, _PASS_THREADS),
        (height, width, 3),
        (width, 1, plane),
        3 * plane,
        view.has_border,
        max(scratch, parent.scratch_bytes) + parent.target_bytes if parent else scratch,
        parent,
    )


def _pack_axis(axis: Axis, weights: int, stride: int) -> tuple[bytes, int, int]:
    """The record, the bytes that its taps take, and how many source samples it reads."""
    (low, high), support = axis.reach(), axis.support()
    taps = min(int(2 * support) + 1, high - low)
    quads = blocks_for(taps + 3, 4)  # the first tap may be the last of its quad
    record = _AXIS.pack(
        *(support, weights, stride, *axis[:5], low, high),
        *(FILTERS.index(axis.filter), axis.short_weights, quads),
    )
    return record, aligned(axis.count * (16 * quads + 4)), high - low


def resample(
    space: Workspace, images: Sequence[DeviceArray], views: Sequence[Packed], scratch: int
) -> list[DeviceArray]:
    """The results stay until the batch is done. `scratch` has every view's `scratch_bytes`."""
    size = sum([view.target_bytes for view in views])
    return _level(space, list(images), views, space.kept.take(size), scratch)


def _level(
    space: Workspace, images: list[DeviceArray], views: Sequence[Packed], target: int, scratch: int
) -> list[DeviceArray]:
    if chained := {index: view.parent for index, view in enumerate(views) if view.parent}:
        parents = list(chained.values())
        free = scratch + sum(parent.target_bytes for parent in parents)
        made = _level(space, [images[index] for index in chained], parents, scratch, free)
        for index, image in zip(chained, made, strict=True):
            images[index] = image
        scratch = free
    if any([view.has_border for view in views]):
        space.driver.clear(target, sum([view.target_bytes for view in views]), space.stream)
    jobs, results, across, down = [], [], 0, 0
    for image, view in zip(images, views, strict=True):
        jobs.append(
            _JOB.pack(image.address, *image.strides, target, scratch, across, down, view.record)
        )
        results.append(DeviceArray(target, view.shape, view.strides, U8))
        target += view.target_bytes
        scratch += view.scratch_bytes - (view.parent.target_bytes if view.parent else 0)
        across += view.across_blocks
        down += view.down_blocks
    argument = _ARGUMENTS.pack(space.put(b"".join(jobs), space.inbox), len(jobs))
    space.launch(_TAPS, 2 * len(jobs), argument)
    space.launch(_ACROSS, across, argument)
    space.launch(_DOWN, down, argument)
    return results
