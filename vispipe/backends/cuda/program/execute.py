"""Launches a program's steps."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from vispipe.backends.cuda.driver import Driver, Kernel, Launch
from vispipe.backends.cuda.memory import MemoryBudget
from vispipe.backends.cuda.program import codegen
from vispipe.backends.cuda.program.codegen import Compiled, Tiling
from vispipe.backends.cuda.program.strides import Spacing, Walk, grouping, lay_out, transposing
from vispipe.backends.cuda.records import Record, blocks_for, declarations
from vispipe.backends.cuda.workspace import Workspace
from vispipe.backends.interface import Bound, Rows, shape_of, sizes_of
from vispipe.base.dtypes import I64
from vispipe.base.timings import Timings
from vispipe.expr.graph import BATCH, Expr, Fold, Leaf, leaves, load
from vispipe.expr.large_tables import TableRule
from vispipe.expr.program import Multiply, Program, Step
from vispipe.expr.shapes import Shapes
from vispipe.inputs.arrays import DeviceArray, DeviceRows, dense_strides, is_dense

_address = struct.Struct("Q").pack
# A step with so many elements may get a kernel of its own, with large tables or transposed tiles.
# Below that, neither saves more than a few microseconds, and staging a table takes as long.
LARGE = 1 << 22
_LOOKUP_COST = 12  # a kernel with up to so many instructions an element keeps up with the memory
_MATMUL_TILE = 128
_MATMUL_THREADS = 256
_MATMUL_ARGUMENTS = Record(
    "Matmul", **dict.fromkeys(("target", "left", "right"), "u64"), m="i64", n="i64", k="i64"
)
MATMUL = Kernel(
    declarations({"TILE": _MATMUL_TILE, "THREADS": _MATMUL_THREADS}, _MATMUL_ARGUMENTS)
    + '#include "expr/matmul.cu"\n',
    "matmul",
    _MATMUL_THREADS,
)


class _Pass(NamedTuple):
    """One launch of a step, for any addresses."""

    walk: Walk
    partial_bytes: int  # of the results that it leaves for the next; 0 for the last


class Executor:
    """Holds a pipeline's generated kernels, and its constants on the device."""

    def __init__(self, driver: Driver, budget: MemoryBudget) -> None:
        self._driver = driver
        self._budget = budget
        self.constant = lru_cache(maxsize=1024)(self._upload)
        self.phases = lru_cache(maxsize=64)(_phases)
        self.operands = lru_cache(maxsize=256)(self._operands)
        self.passes = lru_cache(maxsize=256)(self._passes)
        self._partial = lru_cache(maxsize=256)(_partial)
        self._generate = lru_cache(maxsize=256)(generate)

    def _compiled(
        self, step: Step, sizes: dict[str, int], spacings: tuple[Spacing, ...] = ()
    ) -> Compiled:
        return self._generate(*_variant(step, sizes, self._driver.max_shared_bytes, spacings))

    def _operands(self, step: Step, shapes: Shapes) -> list[Leaf]:
        return self._compiled(step, sizes_of(shapes, step.frame)).operands

    def _passes(self, step: Step, shapes: Shapes, spacings: tuple[Spacing, ...]) -> list[_Pass]:
        """Return a step's launches. Each of a reduction's shortens its axis, until that is 1."""
        passes: list[_Pass] = []
        sizes = left = sizes_of(shapes, step.frame)
        axis = step.reduced_axis
        itemsize = step.target.dtype.itemsize
        current = step
        while True:
            group = 1
            if axis:
                group, results = grouping(self._compiled(current, sizes), axis, sizes[axis])
                left = sizes | {axis: results}
            shape = tuple(left.values())
            target = tuple(left), shape, dense_strides(shape, itemsize)
            walk = self._walk(current, sizes, group, (target, *spacings))
            if not axis or left[axis] == 1:
                return [*passes, _Pass(walk, 0)]
            passes.append(_Pass(walk, math.prod(shape) * itemsize))
            current = self._partial(step)
            sizes = left
            spacings = (target,)

    def _walk(
        self, step: Step, sizes: dict[str, int], group: int, spacings: tuple[Spacing, ...]
    ) -> Walk:
        compiled = self._compiled(step, sizes, spacings)
        walk = lay_out(compiled, sizes, step.reduced_axis, group, spacings)
        if compiled.kernel.shared_bytes:  # its blocks loop over the tiles
            return walk._replace(blocks=min(walk.blocks, self._driver.multiprocessors))
        return walk

    def _upload(self, leaf: Leaf) -> DeviceArray:
        assert leaf.value is not None
        value = leaf.value
        stream = self._driver.new_stream()
        memory = self._budget.allocate(max(value.nbytes, 1))
        self._driver.copy(memory.address, value.ctypes.data, value.nbytes, stream)
        stream.synchronize()  # any stream may read it from now on
        return DeviceArray(memory.address, value.shape, value.strides, value.dtype, memory)


def _phases(program: Program) -> list[tuple[str, list[Step | Multiply]]]:
    """Return the steps that are timed together, with their name.

    An event between two steps costs as much as a small kernel, so those join a neighbour.
    """
    groups = [program.steps[:1]]
    for before, step in pairwise(program.steps):
        if BATCH not in before.target.axes or _follows_reduction(step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return [(" + ".join(dict.fromkeys(step.name for step in steps)), steps) for steps in groups]


def _follows_reduction(step: Step | Multiply) -> bool:
    """Return whether all of a step's rows are the results of reductions."""
    owners = step.frame.axes.get(BATCH, ()) if isinstance(step, Step) else ()
    return bool(owners) and all(isinstance(leaf.recipe, Fold) for leaf in owners)


def generate(step: Step, tiling: Tiling) -> Compiled:
    return codegen.generate(step.value, tuple(step.frame.axes), tiling, step.reduce)


def _cost(node: Expr) -> int:
    """Return roughly the instructions of an operation."""
    return {"div": 8, "sqrt": 12}.get(node.op, 1)


def _variant(
    step: Step, sizes: dict[str, int], shared_bytes: int, spacings: tuple[Spacing, ...] = ()
) -> tuple[Step, Tiling]:
    """Return a step with the large tables that pay and fit shared memory, and its tiling."""
    tiling = Tiling.choose(sizes, step.reduced_axis)
    if step.reduce or math.prod(sizes.values()) < LARGE:
        return step, tiling
    if spacings:
        tiling = transposing(tiling, sizes, spacings) or tiling
    return step.tabulated(TableRule(shared_bytes, _cost, _LOOKUP_COST)), tiling


def kernels_of(
    program: Program, shapes: Shapes, shared_bytes: int = 0
) -> Iterator[tuple[str, Kernel]]:
    """Yield each step's name with its kernels, for a GPU whose blocks can have `shared_bytes`.

    A size that is not yet known may be small or large, and tensors count as dense.
    """
    for step in program.steps:
        if isinstance(step, Multiply):
            yield step.name, MATMUL
            continue
        sizes = {axis: size or LARGE for axis, size in shapes.sizes(step.frame).items()}
        tiling = Tiling.choose(sizes, step.reduced_axis)
        if step.reduce:
            other = _partial(step), tiling
        else:
            other = _variant(step, sizes, shared_bytes, _dense_spacings(step, sizes))
        for kernel in dict.fromkeys([generate(step, tiling).kernel, generate(*other).kernel]):
            yield step.name, kernel


def _dense_spacings(step: Step, sizes: dict[str, int]) -> tuple[Spacing, ...]:
    """Return the spacings of a step's target and operands, if each is dense and not stretched."""
    spacings = []
    for axes in (tuple(sizes), *(leaf.axes for leaf in leaves(step.value))):
        shape = tuple(sizes.get(axis, 1) for axis in axes)
        spacings.append((axes, shape, dense_strides(shape, 1)))
    return tuple(spacings)


def _partial(step: Step) -> Step:
    """Return the step that carries on a reduction from the partial results of the launch before."""
    assert step.reduce
    value = load(Leaf("partial results", tuple(step.frame.axes), step.value.dtype))
    return Step(step.name, step.target, value, value, step.reduce._replace(of=value))


def _placed(rows: Rows) -> DeviceArray | DeviceRows:
    """Return rows that are alike and evenly spaced as one array, which needs no table."""
    if isinstance(rows, DeviceArray):
        return rows
    if isinstance(rows, np.ndarray):  # a length, which a kernel takes in place of an address
        return DeviceArray(rows.view(np.uint64).item(), (), (), rows.dtype)
    if not isinstance(rows, DeviceRows):
        each = cast(Sequence[DeviceArray], rows)
        if len(each) == 1:
            (row,) = each
            return DeviceArray(row.address, (1, *row.shape), (0, *row.strides), row.dtype)
        places = np.array([[x.address, *x.strides] for x in each], I64)
        rows = DeviceRows(places, each[0].shape, each[0].dtype)
    places = rows.places
    first, *strides = places[0].tolist()
    step = 0
    if len(places) > 1:
        step, *changes = (places[1] - places[0]).tolist()
        steps = places[1:] - places[:-1]
        if any(changes) or steps.tobytes() != steps[0].tobytes() * len(steps):
            return rows
    return DeviceArray(first, (len(places), *rows.shape), (step, *strides), rows.dtype)


class Execution:
    """One run of a program, with the addresses of its operands and of its steps' results."""

    def __init__(self, executor: Executor, space: Workspace, bound: Bound, timings: Timings):
        self.executor = executor
        self.space = space
        self.timings = timings
        self.memory = {
            leaf: _placed(rows) for leaf, rows in bound.items() if type(rows) is not list or rows
        }

    def run(self, program: Program, shapes: Shapes, output: int) -> None:
        """Queue the steps. The last one writes to the address `output`."""
        follows = False  # between phases, one event serves as an end and as a start
        for name, steps in self.executor.phases(program):
            launches = []
            for step in steps:
                launches += self._launches(step, program, shapes, output)
            if launches:
                self.space.launch(launches, self.timings, f"kernel: {name}", follows)
                follows = True

    def _launches(
        self, step: Step | Multiply, program: Program, shapes: Shapes, output: int
    ) -> list[Launch]:
        """Give a step's target its memory, and return the launches that fill it."""
        if isinstance(step, Step) and step.only_packs:
            size = math.prod(shape_of(shapes, program.output)) * program.output.dtype.itemsize
            if self._reuse(step, output, size):
                return []
        shape = shape_of(shapes, step.target)
        dtype = step.target.dtype
        address = output
        if step.target is not program.output:
            address = self.space.kept.take(math.prod(shape) * dtype.itemsize)
            strides = dense_strides(shape, dtype.itemsize)
            self.memory[step.target] = DeviceArray(address, shape, strides, dtype)
        if 0 in shape:
            return []
        if isinstance(step, Multiply):
            return [self._multiply(step, address)]
        if step.reduce and shapes.sizes(step.frame)[step.reduce.axis] == 0:
            filled = np.full(shape, step.reduce.identity)
            (self.memory[step.target],) = self.space.upload_arrays([filled], None)
            return []
        return self._tiles(step, shapes, address)

    def _reuse(self, step: Step, output: int, output_bytes: int) -> bool:
        """Let the tensor that a step would pack stand for its target, if that is possible."""
        tensor = self.memory.get(step.value.leaf) if step.value.leaf else None
        if not isinstance(tensor, DeviceArray) or not is_dense(tensor):
            return False
        # A product may go straight to a caller's buffer, and that may be the input's memory.
        end = tensor.address + math.prod(tensor.shape) * tensor.dtype.itemsize
        if tensor.address < output + output_bytes and output < end:
            return False
        self.memory[step.target] = tensor
        return True

    def _operand(self, leaf: Leaf) -> Any:
        if leaf.value is None:
            return self.memory[leaf]
        constant = self.executor.constant(leaf)
        self.space.held.append(constant)
        return constant

    def _multiply(self, step: Multiply, target: int) -> Launch:
        left, right = self._operand(step.left), self._operand(step.right)
        m = math.prod(left.shape[:-1])
        k, n = right.shape
        argument = _MATMUL_ARGUMENTS.pack(
            target=target, left=left.address, right=right.address, m=m, n=n, k=k
        )
        blocks = blocks_for(m, _MATMUL_TILE) * blocks_for(n, _MATMUL_TILE)
        return Launch(argument, [MATMUL], [blocks])

    def _tiles(self, step: Step, shapes: Shapes, target: int) -> list[Launch]:
        """Return the launches of a step's generated kernels."""
        tensors = []
        spacings: list[Spacing] = []
        for leaf in self.executor.operands(step, shapes):
            tensor = self._operand(leaf)
            tensors.append(tensor)
            if isinstance(tensor, DeviceRows):
                spacings += [(leaf.axes[1:], tensor.shape, kind) for kind in _strides_in(tensor)]
            else:
                spacings.append((leaf.axes, tensor.shape, tensor.strides))

        launches = []
        for walk, partial_bytes in self.executor.passes(step, shapes, tuple(spacings)):
            result = self.space.kept.take(partial_bytes) if partial_bytes else target
            tails = iter(walk.tails)
            parts = [walk.head, _address(result), next(tails)]
            for tensor in tensors:
                if isinstance(tensor, DeviceRows):
                    parts += _address(self._table(tensor, tails)), walk.table_tail
                else:
                    parts += _address(tensor.address), next(tails)
            launches.append(Launch(b"".join(parts), [walk.kernel], [walk.blocks]))
            if partial_bytes:
                tensors = [DeviceArray(result, (), (), step.target.dtype)]
        return launches

    def _table(self, rows: DeviceRows, tails: Iterator[bytes]) -> int:
        """Return the address of an Operand for each row. Each kind of strides takes a tail."""
        tail_of = dict(zip(_strides_in(rows), tails, strict=False))
        operands = [_address(at) + tail_of[tuple(strides)] for at, *strides in rows.places.tolist()]
        return self.space.put(b"".join(operands))


def _strides_in(rows: DeviceRows) -> Iterable[tuple[int, ...]]:
    """Return each kind of strides once, in the order in which the rows have them."""
    return dict.fromkeys(map(tuple, rows.places[:, 1:].tolist()))
