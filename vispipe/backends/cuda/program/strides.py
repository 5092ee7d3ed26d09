"""Lays a step's tensors out as the dimensions and strides that kernels/expr/tile.cuh walks."""

import math
from itertools import repeat
from operator import mul
from typing import NamedTuple

from vispipe.backends.cuda.driver import Kernel
from vispipe.backends.cuda.program.codegen import MAX_SLICE, SIDE, Compiled, Tiling
from vispipe.backends.cuda.records import blocks_for
from vispipe.base.errors import InputError
from vispipe.expr.graph import BATCH
from vispipe.expr.program import Shape

_CACHE_LINE = 128
_WARP = 32
_MAX_EXTENT = 1 << 31  # twice a remainder must fit 32 bits
_MAX_GROUP = 1024  # the steps that a reducing block combines
_MAX_SLICES = 16  # of a reducing block; with more, each would read too little of a row
_MANY_THREADS = 1 << 17  # enough to fill a large GPU
_MIN_TRANSPOSED = 32  # along a shorter axis, most of a transposing block would be idle
# An operand's axes, shape and strides.
Spacing = tuple[tuple[str, ...], Shape, tuple[int, ...]]


class Walk(NamedTuple):
    """What a launch shares with every other of the same shapes and strides."""

    kernel: Kernel
    blocks: int
    head: bytes  # the kernel's argument, up to its operands
    tails: list[bytes]  # for each spacing, an Operand after its address
    table_tail: bytes  # the same for a table of rows


class _Dimension(NamedTuple):
    """Neighbouring axes that every operand walks evenly, as one."""

    axis: str | None  # the innermost
    extent: int
    strides: list[int]  # for each operand; the target leads


class _Grid(NamedTuple):
    """How a kernel counts through its tiles. The fields are those of the kernel's argument."""

    dimensions: list[_Dimension]  # fastest first
    per_block: int  # how far one block counts
    lane: list[int]
    run: list[int]
    step: list[int]
    length: int
    spread: int = 0
    steps: int = 0
    slices: int = 1
    lanes_second: bool = False


def grouping(compiled: Compiled, axis: str, length: int) -> tuple[int, int]:
    """Return a reduction's group of tiles or steps, and the results that one launch leaves."""
    largest = _MAX_GROUP
    if axis == compiled.tiling.lane:
        length = blocks_for(length, compiled.tiling.width * compiled.lanes)
        largest = compiled.kernel.threads
    group = min(1 << (length - 1).bit_length(), largest)
    return group, -(-length // group)


def transposing(
    tiling: Tiling, sizes: dict[str, int], spacings: tuple[Spacing, ...]
) -> Tiling | None:
    """Return a tiling for kernels/expr/transpose.cu, if an input is dense along an outer axis."""
    if tiling.short:
        return None
    dimensions = _dimensions(tiling.lane, None, sizes, spacings)
    last, dense = dimensions[0], dimensions[_denser_dimension(dimensions, _MIN_TRANSPOSED)]
    if dense is last or min(last.extent, dense.extent) < _MIN_TRANSPOSED:
        return None
    return Tiling(dense.axis, last.axis, tiling.width, transposes=True)


def lay_out(
    compiled: Compiled,
    sizes: dict[str, int],
    reduced: str | None,
    group: int,
    spacings: tuple[Spacing, ...],
) -> Walk:
    """Return the launch of a kernel over tensors with these spacings. The target leads."""
    if compiled.tiling.transposes:
        grid = _transposing_grid(compiled, sizes, spacings)
    elif not reduced:
        grid = _mapping_grid(compiled, sizes, spacings)
    elif reduced == compiled.tiling.lane:
        grid = _grid_along_lanes(compiled, sizes, group, spacings)
    else:
        grid = _grid_across_tiles(compiled, sizes, reduced, group, spacings)

    _, extents, strides = zip(*_padded(grid.dimensions, compiled.rank), strict=True)
    rows = sizes.get(BATCH, 1)
    if max(extents) > _MAX_EXTENT:
        raise InputError(f"on the GPU, an axis other than the last is limited to {_MAX_EXTENT:,}")
    head = compiled.arguments.pack(
        **grid._asdict(),
        rows=rows,
        group=group,
        extents=extents,
        reciprocals=[(2**64 - 1) // extent for extent in extents],
        operands=b"",
    )[: -compiled.operand.size * (len(compiled.operands) + 1)]

    def tail(is_table: bool, *values: object) -> bytes:
        fields = dict(zip(("row", "lane", "run", "step", "strides"), values, strict=True))
        return compiled.operand.pack(address=0, is_table=is_table, **fields)[8:]

    outer = zip(*strides, strict=True)
    row = _along(BATCH, spacings)
    operands = list(zip(row, grid.lane, grid.run, grid.step, outer, strict=True))
    blocks = blocks_for(rows * math.prod(extents), grid.per_block)
    tails = [tail(False, *operand) for operand in operands]
    return Walk(compiled.kernel, blocks, head, tails, tail(True, *operands[0]))


def _mapping_grid(
    compiled: Compiled, sizes: dict[str, int], spacings: tuple[Spacing, ...]
) -> _Grid:
    tiling = compiled.tiling
    dimensions = _dimensions(tiling.lane, tiling.runs, sizes, spacings)
    # With a transposed input's dense dimension first, a warp reads whole cache lines, and still
    # writes 16 bytes at a time.
    denser = _denser_dimension(dimensions, _CACHE_LINE)
    axis, length, lane = dimensions[0]
    tiles = blocks_for(length, compiled.lanes)
    spread = 0
    run = _along(tiling.runs, spacings)
    if not tiling.short:
        tiles = blocks_for(tiles, tiling.width)
        spread = tiles * compiled.lanes
        run = _times(spread, lane)
    dimensions[0] = _Dimension(axis, tiles, _times(compiled.lanes, lane))
    dimensions.insert(0, dimensions.pop(denser))
    step = [0] * len(lane)
    threads = compiled.kernel.threads
    return _Grid(dimensions, threads, lane, run, step, length, spread, lanes_second=bool(denser))


def _transposing_grid(
    compiled: Compiled, sizes: dict[str, int], spacings: tuple[Spacing, ...]
) -> _Grid:
    """The target's tiles have their lanes along its own last axis, where the inputs' have runs."""
    tiling = compiled.tiling
    lanes = compiled.lanes
    last, *others = _dimensions(tiling.runs, None, sizes, spacings)
    dense = others.pop([other.axis for other in others].index(tiling.lane))
    lane = [last.strides[0], *dense.strides[1:]]
    run = [dense.strides[0], *last.strides[1:]]
    first = [tiling.width * run[0], *_times(lanes, lane[1:])]
    second = [lanes * lane[0], *_times(tiling.width, run[1:])]
    dimensions = [
        _Dimension(dense.axis, blocks_for(dense.extent, SIDE * lanes), first),
        _Dimension(last.axis, blocks_for(last.extent, SIDE * tiling.width), second),
        *others,
    ]
    return _Grid(dimensions, 1, lane, run, [0] * len(lane), dense.extent, steps=last.extent)


def _grid_along_lanes(
    compiled: Compiled, sizes: dict[str, int], group: int, spacings: tuple[Spacing, ...]
) -> _Grid:
    """The target has one element for each group of tiles."""
    axis = compiled.tiling.lane
    assert axis
    lane = _along(axis, spacings)
    each = compiled.tiling.width * compiled.lanes
    tiles = blocks_for(sizes[axis], each * group) * group
    spread = min(group, _WARP) * compiled.lanes
    dimensions = [
        _Dimension(axis, tiles, [lane[0], *_times(each, lane[1:])]),
        *_dimensions(None, axis, sizes, spacings)[1:],
    ]
    step = _times(compiled.lanes, lane)
    threads = compiled.kernel.threads
    return _Grid(dimensions, threads, lane, _times(spread, lane), step, sizes[axis], spread)


def _grid_across_tiles(
    compiled: Compiled,
    sizes: dict[str, int],
    reduced: str,
    group: int,
    spacings: tuple[Spacing, ...],
) -> _Grid:
    """The last dimension counts the groups of steps."""
    (axis, length, lane), *others = _dimensions(compiled.tiling.lane, reduced, sizes, spacings)
    tiles = _Dimension(axis, blocks_for(length, compiled.lanes), _times(compiled.lanes, lane))
    step = _along(reduced, spacings)
    steps = sizes[reduced]
    groups = _Dimension(reduced, blocks_for(steps, group), [step[0], *_times(group, step[1:])])
    dimensions = [*_padded([tiles, *others], compiled.rank - 1), groups]
    # With few slices a block reads long pieces of each row, which suits the memory.
    results = sizes.get(BATCH, 1) * math.prod(dimension.extent for dimension in dimensions)
    wanted = 1 << (blocks_for(_MANY_THREADS, results) - 1).bit_length()
    slices = max(min(wanted, group // compiled.tiling.width, _MAX_SLICES), group // MAX_SLICE, 1)
    per_block = compiled.kernel.threads // slices
    return _Grid(dimensions, per_block, lane, step, step, length, 0, steps, slices)


def _dimensions(
    first: str | None, omitted: str | None, sizes: dict[str, int], spacings: tuple[Spacing, ...]
) -> list[_Dimension]:
    """Return the dimension of one axis, and then the others'. Merging them saves divisions."""
    dimensions = [_Dimension(first, sizes[first] if first else 1, _along(first, spacings))]
    for axis in reversed(sizes):
        if axis not in (BATCH, first, omitted) and sizes[axis] > 1:
            inner = dimensions[-1]
            strides = _along(axis, spacings)
            extent = inner.extent * sizes[axis]
            can_merge = inner.extent > 1 and (len(dimensions) == 1 or extent <= _MAX_EXTENT)
            if can_merge and strides == _times(inner.extent, inner.strides):
                dimensions[-1] = inner._replace(extent=extent)
            else:
                dimensions.append(_Dimension(axis, sizes[axis], strides))
    return dimensions


def _denser_dimension(dimensions: list[_Dimension], min_stride: int) -> int:
    """Return the dimension along which a transposed input is dense, or else 0.

    An input counts as transposed if its lanes are at least `min_stride` bytes apart.
    """
    apart = list(map(abs, dimensions[0].strides))
    widest = apart.index(max(apart))
    if apart[widest] >= min_stride:
        for number, (_, extent, strides) in enumerate(dimensions):
            if number and extent >= 8 and 0 < abs(strides[widest]) <= 8:
                return number
    return 0


def _along(axis: str | None, spacings: tuple[Spacing, ...]) -> list[int]:
    """Return each operand's stride. Broadcasting is a stride of zero."""
    return [
        strides[axes.index(axis)] if axis in axes and shape[axes.index(axis)] > 1 else 0
        for axes, shape, strides in spacings
    ]


def _times(factor: int, strides: list[int]) -> list[int]:
    return list(map(mul, repeat(factor), strides))


def _padded(dimensions: list[_Dimension], rank: int) -> list[_Dimension]:
    filler = _Dimension(None, 1, [0] * len(dimensions[0].strides))
    return dimensions + [filler] * (rank - len(dimensions))
