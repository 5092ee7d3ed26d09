"""Lays a step's tensors out as the dimensions and strides that kernels/expr/tile.cuh walks."""

import math
from typing import NamedTuple

from vispipe.backends.cuda.program.codegen import THREADS, Compiled
from vispipe.backends.cuda.records import blocks_for
from vispipe.base.errors import InputError
from vispipe.expr.graph import BATCH
from vispipe.expr.program import Shape

_CACHE_LINE = 128
_MAX_EXTENT = 1 << 31  # twice a remainder must fit 32 bits
# An operand's axes, shape and strides.
Spacing = tuple[tuple[str, ...], Shape, tuple[int, ...]]


class Walk(NamedTuple):
    """What a launch shares with every other of the same shapes and strides."""

    blocks: int
    head: bytes  # the kernel's argument, up to its operands
    tails: list[bytes]  # for each spacing, an Operand after its address
    table_tail: bytes  # the same for a table of rows


def lay_out(
    compiled: Compiled,
    sizes: dict[str, int],
    reduced: str | None,
    group: int,
    spacings: tuple[Spacing, ...],
) -> Walk:
    """Order the dimensions that threads count through, fastest first. The target leads."""
    tiling = compiled.tiling
    lanes = compiled.lanes
    rank = compiled.rank

    def along(axis: str | None) -> list[int]:
        """Return each operand's stride. Broadcasting is a stride of zero."""
        return [
            strides[axes.index(axis)] if axis in axes and shape[axes.index(axis)] > 1 else 0
            for axes, shape, strides in spacings
        ]

    # Neighbours that every operand walks evenly become one dimension, for fewer divisions.
    dimensions = [(sizes[tiling.lane] if tiling.lane else 1, along(tiling.lane))]
    for axis in reversed(sizes):
        if axis not in (BATCH, tiling.lane, tiling.runs) and sizes[axis] > 1:
            extent, strides = dimensions[-1]
            can_merge = extent > 1 and (len(dimensions) > 1 or tiling.lane != reduced)
            can_merge &= len(dimensions) == 1 or extent * sizes[axis] <= _MAX_EXTENT
            if can_merge and along(axis) == [extent * stride for stride in strides]:
                dimensions[-1] = extent * sizes[axis], strides
            else:
                dimensions.append((sizes[axis], along(axis)))

    length, lane = dimensions[0]
    tiles = blocks_for(length, lanes)
    tile_strides = [lanes * stride for stride in lane]
    spread = 0
    run = along(tiling.runs)
    if tiling.runs == tiling.lane:
        tiles = blocks_for(tiles, tiling.width * group) * group
        spread = tiles * lanes
        run = [spread * stride for stride in lane]
        if reduced:  # the target has one element for each group of tiles
            tile_strides[0] = lane[0]
            run[0] = tiles // group * lane[0]
    dimensions[0] = tiles, tile_strides
    quick = 0 if reduced else _quicker_dimension(dimensions, lane)
    if quick:
        dimensions.insert(0, dimensions.pop(quick))
    step = [0] * len(spacings)
    dimensions += [(1, step)] * (rank - len(dimensions))
    if reduced and reduced != tiling.lane:
        step = run
        strides = [step[0], *(group * stride for stride in step[1:])]
        dimensions[-1] = blocks_for(sizes[reduced], group), strides

    rows = sizes.get(BATCH, 1)
    extents = [extent for extent, _ in dimensions]
    if max(extents) > _MAX_EXTENT:
        raise InputError(f"on the GPU, an axis other than the last is limited to {_MAX_EXTENT:,}")
    head = compiled.arguments.pack(
        rows=rows,
        length=length,
        spread=spread,
        reduced_length=sizes[reduced] if reduced else 0,
        group=group,
        lanes_second=bool(quick),
        extents=extents,
        reciprocals=[(2**64 - 1) // extent for extent in extents],
        operands=b"",
    )[: -compiled.operand.size * (len(compiled.operands) + 1)]

    def tail(is_table: bool, *values: object) -> bytes:
        fields = dict(zip(("row", "lane", "run", "step", "strides"), values, strict=True))
        return compiled.operand.pack(address=0, is_table=is_table, **fields)[8:]

    outer = zip(*(strides for _, strides in dimensions), strict=True)
    operands = list(zip(along(BATCH), lane, run, step, outer, strict=True))
    blocks = blocks_for(rows * math.prod(extents), THREADS)
    return Walk(
        blocks, head, [tail(False, *operand) for operand in operands], tail(True, *operands[0])
    )


def _quicker_dimension(dimensions: list[tuple[int, list[int]]], lane: list[int]) -> int:
    """Return the dimension along which a transposition's input is dense, or else 0.

    With it first, a warp reads whole cache lines, and still writes 16 bytes at a time.
    """
    widest = max(range(len(lane)), key=lambda operand: abs(lane[operand]))
    if abs(lane[widest]) >= _CACHE_LINE:
        for number, (extent, strides) in enumerate(dimensions):
            if number and extent >= 8 and 0 < abs(strides[widest]) <= 8:
                return number
    return 0
