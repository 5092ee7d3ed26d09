"""Runs a program's steps in blocks that fit the cache, on all cores."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.interface import shape_of, sizes_of
from vispipe.base import _native, dtypes
from vispipe.base.dtypes import F32, Array
from vispipe.base.threads import Workers, checkpoint
from vispipe.base.timings import Timings
from vispipe.expr.evaluate import PRIMITIVES, align, evaluate, stored
from vispipe.expr.graph import BATCH, CHANNEL, COLUMN, ROW, Expr, Fold, Leaf, leaves
from vispipe.expr.large_tables import LARGE_TABLE, TableRule
from vispipe.expr.program import Multiply, Program, Step
from vispipe.expr.shapes import Shapes

_BLOCK = 1 << 16
_FOLD_BLOCK = 64  # a block spans at least this much of a reduced axis, to keep partial results few
Operands = dict[Leaf, Array | list[Array]]
# This is `_spread` with its first three arguments given.
Spread = Callable[[Callable[[Any], None], Sequence[Any], int], None]


def _cost(node: Expr) -> int:
    """Return roughly an operation's time. NumPy is slow to choose, and to make narrow floats."""
    is_slow = node.op == "where" or (node.op == "cast" and dtypes.is_narrow(node.dtype))
    return 5 if is_slow else 1


_TABLES = TableRule(max_bytes=1 << 20, cost=_cost, lookup_cost=2)
LARGE = 4 * LARGE_TABLE  # the elements of a step that repay the filling of a table at once


def execute(
    program: Program, shapes: Shapes, memory: Operands, workers: Workers, timings: Timings
) -> Array:
    """Return a program's output. `memory` has its inputs, and gains each step's result."""
    for step in program.steps:
        spread = partial(_spread, workers, timings, f"kernel: {step.name}")
        if isinstance(step, Multiply):
            left, right = (np.asarray(memory.get(x, x.value)) for x in (step.left, step.right))
            result = _multiply(left, right, spread)
        else:
            result = _step(step, sizes_of(shapes, step.frame), memory, spread)
        memory[step.target] = result.reshape(shape_of(shapes, step.target))
    return np.asarray(memory[program.output])


class LookUp(NamedTuple):
    """A whole program that only looks each byte up. `order` makes its output images of HWC."""

    tables: Array  # [3, 256], in the output's type
    order: list[int]


def look_up_of(program: Program) -> LookUp | None:
    """Return a program as a look-up, if it is no more than that."""
    source = program.source
    step, *others = program.steps
    if others or not isinstance(step, Step):
        return None
    tables = _lone_tables(step)
    if tables is None or step.value.args[0].leaf is not source:
        return None
    axes = step.target.axes
    image = ROW, COLUMN, CHANNEL
    is_image_output = axes[0] == BATCH and sorted(axes[1:]) == sorted(image)
    if source.axes != (BATCH, *image) or not is_image_output:
        return None
    # Another tensor's axis could stretch an image of one row or column.
    if any(step.frame.axes[axis] != (source,) for axis in (BATCH, ROW, COLUMN)):
        return None
    return LookUp(tables, [0, *map(axes.index, image)])


def _lone_tables(step: Step) -> Array | None:
    """Return a table for each channel [3, 256], if the step does nothing but look bytes up."""
    if step.reduce or step.value.op != "lookup" or not step.value.leaf:
        return None
    if step.value.args[0].dtype.itemsize != 1:
        return None
    tables = stored(step.value.leaf).reshape(-1, 256)
    return np.tile(tables, (3 // len(tables), 1)) if len(tables) in (1, 3) else None


def _spread(
    workers: Workers,
    timings: Timings,
    phase: str,
    run: Callable[[Any], None],
    blocks: Sequence[Any],
    least: int,
) -> None:
    """Run a function on each block, and give each thread at least so many."""
    size = max(-(-len(blocks) // workers.count), least)

    def share(start: int) -> None:
        with timings.span(phase):  # here, waiting behind the next batches' images does not count
            for block in blocks[start : start + size]:
                checkpoint()
                run(block)

    workers.map(share, range(0, len(blocks), size))


def _block_sizes(
    sizes: dict[str, int], folded: str | None, by_row: bool, budget: int
) -> dict[str, int]:
    """Return a block's size along each axis, for about `budget` elements.

    The last axes are whole. One that is cut gets a power of two, which is a subtree of a reduction.
    """
    block = dict.fromkeys(sizes, 1)
    if folded:
        block[folded] = min(_FOLD_BLOCK, 1 << (sizes[folded] - 1).bit_length())
    for axis in reversed(sizes):
        if axis != BATCH or not by_row:
            capacity = max(budget * block[axis] // math.prod(block.values()), 1)
            if sizes[axis] <= capacity:
                block[axis] = sizes[axis]
            else:
                block[axis] = 1 << (capacity.bit_length() - 1)
    return block


def _step(step: Step, sizes: dict[str, int], memory: Operands, spread: Spread) -> Array:
    """Evaluate a step block by block. A reduction combines each block, and then their results."""
    order = list(sizes)
    fold = step.reduce
    if 0 in sizes.values():
        shape = [size for axis, size in sizes.items() if not fold or axis != fold.axis]
        return np.full(shape, fold.identity if fold else 0, step.target.dtype)
    if math.prod(sizes.values()) >= LARGE:
        step = step.tabulated(_TABLES)
    by_row = any(isinstance(memory.get(leaf), list) for leaf in leaves(step.value))
    # A lone lookup keeps nothing in the cache, and fewer calls suit the threads better.
    budget = 4 * _BLOCK if step.value.op == "lookup" else _BLOCK
    tables = _lone_tables(step) if sizes.get(CHANNEL) == 3 and len(sizes) > 2 else None
    # The native look-up takes whole pixels, so its blocks must not part the channels.
    walk = order if tables is None else sorted(order, key=lambda axis: axis == CHANNEL)
    block = _block_sizes({a: sizes[a] for a in walk}, fold.axis if fold else None, by_row, budget)
    counts = {axis: -(-size // block[axis]) for axis, size in sizes.items()}
    shape = [counts[axis] if fold and axis == fold.axis else sizes[axis] for axis in order]
    target = np.empty(shape, step.target.dtype)
    is_canonical = step.value.is_canonical()

    def run(numbers: tuple[int, ...]) -> None:
        cuts = {
            axis: slice(number * block[axis], min((number + 1) * block[axis], sizes[axis]))
            for axis, number in zip(order, numbers, strict=True)
        }

        def read(leaf: Leaf) -> Array:
            whole = memory[leaf] if leaf.value is None else leaf.value
            if isinstance(whole, list):
                whole = whole[cuts[BATCH].start][None]
            index = [
                cuts[axis] if size > 1 and axis in cuts else slice(None)  # a size of 1 broadcasts
                for axis, size in zip(leaf.axes, whole.shape, strict=True)
            ]
            return whole[*index, ...]

        if tables is not None:
            destination = align(target[tuple(cuts.values())], order, walk)
            pixels = evaluate(step.value.args[0], walk, read)
            return _native.look_up(np.broadcast_to(pixels, destination.shape), tables, destination)
        values = evaluate(step.value, order, read)
        if fold:
            along = order.index(fold.axis)
            values = np.broadcast_to(values, [cut.stop - cut.start for cut in cuts.values()])
            values = _tree(values, along, fold)
            cuts[fold.axis] = slice(numbers[along], numbers[along] + 1)
        target[tuple(cuts.values())] = values if is_canonical else dtypes.canonical(values)

    spread(run, list(itertools.product(*map(range, counts.values()))), 4)
    return _tree(target, order.index(fold.axis), fold) if fold else target


def _tree(values: Array, along: int, fold: Fold) -> Array:
    """Combine pairs along an axis until its size is 1. An odd one out moves up unchanged."""
    combine = PRIMITIVES[fold.op]
    values = np.moveaxis(values, along, 0)
    with np.errstate(all="ignore"):
        while len(values) > 1:
            pairs = combine(values[:-1:2], values[1::2])
            values = np.concatenate([pairs, values[-1:]]) if len(values) % 2 else pairs
    return np.moveaxis(values, 0, along)


def _multiply(left: Array, right: Array, spread: Spread) -> Array:
    """Return f32 [..., k] times [k, n] as [m, n], adding in order. BLAS would fuse and reorder."""
    rows = left.reshape(math.prod(left.shape[:-1]), len(right))
    result = np.zeros((len(rows), right.shape[1]), F32)
    height = max(_BLOCK // max(right.shape[1], 1), 1)

    def run(start: int) -> None:
        sums = result[start : start + height]
        terms = np.empty_like(sums)
        with np.errstate(all="ignore"):
            for column, row in zip(rows[start : start + height].T, right, strict=True):
                sums += np.multiply(column[:, None], row, out=terms)
        sums[...] = dtypes.canonical(sums)

    spread(run, range(0, len(rows), height), 1)
    return result
