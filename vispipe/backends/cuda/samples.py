"""Launches kernels/samples/: a launch or two for each level of passes, whatever the formats.

These functions stand in for those of `resample` where a config keeps its samples.
"""

from collections.abc import Callable

import numpy as np

from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base import _native
from vispipe.base.dtypes import I64, Array
from vispipe.base.table import Table

PLAIN = Kernel('#include "samples/pass.cu"\n', "sample_pass", _native.SAMPLE_THREADS)
FUSED = Kernel('#include "samples/fused.cu"\n', "fused_sample_pass", _native.SAMPLE_THREADS)
describe = _native.describe_samples


def scratch_bytes(cells: Array, rows: list[int], are_lasting: bool) -> list[int]:
    return _native.sample_needs(cells, rows, is_on_gpu=True)[0]


def prepare(
    space: Workspace,
    table: Table,
    rows: list[int],
    places: Array,
    are_lasting: bool,
    scratch: int,
    resized: Array,
) -> list[Launch]:
    """Work as `resample.prepare` does. A crop is copied too, since it may leave bands out."""
    return _launches(space, table, rows, places, False, scratch, resized, space.kept.take)


def interleave(
    space: Workspace, table: Table, rows: list[int], places: Array, block: int
) -> tuple[list[Launch], list[int]]:
    """Prepare to copy some rows' whole resized images at `places` [rows, 4], with their bands last.

    Return the launches, and each copy's address in the `block`, which holds all their bytes.
    """
    copies = Table([None] * len(rows))
    copies.cells[:] = table.cells[rows]
    copies.picks[:] = 0
    targets = np.zeros((len(rows), 1, 4), I64)
    launches = _launches(space, copies, copies.alive(), places, True, 0, targets, lambda _: block)
    return launches, targets[:, 0, 0].tolist()


def _launches(
    space: Workspace,
    table: Table,
    rows: list[int],
    places: Array,
    interleaves: bool,
    scratch: int,
    resized: Array,
    take: Callable[[int], int],
) -> list[Launch]:
    levels = _native.pack_passes(
        table.cells,
        rows,
        places,
        interleaves,
        scratch,
        resized,
        space.reserve,
        take,
        space.resident_tables,
        space.reserve_table,
    )
    return [
        Launch(argument, [FUSED if is_fused else PLAIN], [blocks])
        for argument, is_fused, blocks in levels
    ]


def compact(pixels: Array) -> Array:
    """Return samples [rows, columns, bands] in memory that is mostly their own, for an upload."""
    low, high = np.lib.array_utils.byte_bounds(pixels)
    return pixels.copy(order="K") if high - low > 2 * pixels.nbytes else pixels
