"""Launches a program's steps."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from vispipe.backends.cuda.driver import Driver, Kernel, Launch
from vispipe.backends.cuda.memory import MemoryBudget
from vispipe.backends.cuda.program import codegen
from vispipe.backends.cuda.program.codegen import Compiled, Tiling
from vispipe.backends.cuda.program.strides import Spacing, Walk, grouping, lay_out, transposing
from vispipe.backends.cuda.records import Record, blocks_for, declarations
from vispipe.backends.cuda.workspace import Workspace
from vispipe.backends.interface import Bound, Rows, shape_of, sizes_of
from vispipe.base.dtypes import I64, DType
from vispipe.base.timings import Timings
from vispipe.expr.graph import Expr, Fold, Leaf, leaves, load
from vispipe.expr.large_tables import TableRule
from vispipe.expr.program import Multiply, Program, Shape, Step
from vispipe.expr.shapes import Shapes
from vispipe.inputs.arrays import DeviceArray, DeviceRows, dense_strides, is_dense

Sizes = tuple[tuple[str, int], ...]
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


class Executor:
    """Holds a pipeline's generated kernels, and its constants on the device."""

    def __init__(self, driver: Driver, budget: MemoryBudget) -> None:
        self._driver = driver
        self._budget = budget
        self.constant = lru_cache(maxsize=1024)(self._upload)
        self.compiled = lru_cache(maxsize=256)(self._compiled)
        self.walk = lru_cache(maxsize=256)(self._walk)
        self.partial = lru_cache(maxsize=256)(_partial)
        self._generate = lru_cache(maxsize=256)(generate)

    def _compiled(self, step: Step, sizes: Sizes, spacings: tuple[Spacing, ...] = ()) -> Compiled:
        return self._generate(*_variant(step, dict(sizes), self._driver.max_shared_bytes, spacings))

    def _walk(self, step: Step, sizes: Sizes, group: int, spacings: tuple[Spacing, ...]) -> Walk:
        compiled = self.compiled(step, sizes)
        if math.prod(dict(sizes).values()) >= LARGE:  # only then do the strides choose the kernel
            compiled = self._compiled(step, sizes, spacings)
        walk = lay_out(compiled, dict(sizes), step.reduced_axis, group, spacings)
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
    if not isinstance(rows, DeviceRows):
        each = cast(Sequence[DeviceArray], rows)
        places = np.array([[x.address, *x.strides] for x in each], I64)
        rows = DeviceRows(places, each[0].shape, each[0].dtype)
    places = rows.places
    first, *strides = places[0].tolist()
    step = int(places[1, 0]) - first if len(places) > 1 else 0
    if len(places) > 1 and (places[1:] - places[:-1] != [step, *[0] * len(strides)]).any():
        return rows
    return DeviceArray(first, (len(places), *rows.shape), (step, *strides), rows.dtype)


class Execution:
    """One run of a program, with the addresses of its operands and of its steps' results."""

    def __init__(self, executor: Executor, space: Workspace, bound: Bound, timings: Timings):
        self.executor = executor
        self.space = space
        self.timings = timings
        self.memory = {leaf: _placed(rows) for leaf, rows in bound.items() if rows != []}

    def run(self, program: Program, shapes: Shapes, output: int) -> None:
        """Queue the steps. The last one writes to the address `output`."""
        follows = False  # between steps, one event serves as an end and as a start
        for step in program.steps:
            if isinstance(step, Step) and step.only_packs:
                size = math.prod(shape_of(shapes, program.output)) * program.output.dtype.itemsize
                if self._reuse(step, output, size):
                    continue
            shape = shape_of(shapes, step.target)
            dtype = step.target.dtype
            target = self._dense(shape, dtype, output if step.target is program.output else None)
            self.memory[step.target] = target
            if 0 in shape:
                continue
            if isinstance(step, Multiply):
                launches = [self._multiply(step, target)]
            elif step.reduce:
                launches = [*self._reduce(step, step.reduce, sizes_of(shapes, step.frame), target)]
            else:
                sizes = sizes_of(shapes, step.frame)
                if len(sizes) > len(shape):  # a patch's axes are not yet flat
                    target = self._dense(tuple(sizes.values()), dtype, target.address)
                launches = [self._tiles(step, sizes, target)]
            self.space.launch(launches, self.timings, f"kernel: {step.name}", follows)
            follows = True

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

    def _dense(self, shape: Shape, dtype: DType, address: int | None = None) -> DeviceArray:
        if address is None:
            address = self.space.kept.take(math.prod(shape) * dtype.itemsize)
        return DeviceArray(address, shape, dense_strides(shape, dtype.itemsize), dtype)

    def _operand(self, leaf: Leaf) -> Any:
        if leaf.value is None:
            return self.memory[leaf]
        constant = self.executor.constant(leaf)
        self.space.held.append(constant)
        return constant

    def _multiply(self, step: Multiply, target: DeviceArray) -> Launch:
        left, right = self._operand(step.left), self._operand(step.right)
        m = math.prod(left.shape[:-1])
        k, n = right.shape
        argument = _MATMUL_ARGUMENTS.pack(
            target=target.address, left=left.address, right=right.address, m=m, n=n, k=k
        )
        blocks = blocks_for(m, _MATMUL_TILE) * blocks_for(n, _MATMUL_TILE)
        return Launch(argument, [MATMUL], [blocks])

    def _reduce(
        self, step: Step, fold: Fold, sizes: dict[str, int], target: DeviceArray
    ) -> Iterator[Launch]:
        """Yield launches that each shorten the reduced axis, until its size is 1."""
        if sizes[fold.axis] == 0:
            filled = np.full(target.shape, fold.identity)
            target.address = self.space.upload_arrays([filled], None)[0].address
            return
        later = self.executor.partial(step)
        while True:
            compiled = self.executor.compiled(step, tuple(sizes.items()))
            group, results = grouping(compiled, fold.axis, sizes[fold.axis])
            left = sizes | {fold.axis: results}
            last = left[fold.axis] == 1
            result = self._dense(
                tuple(left.values()), target.dtype, target.address if last else None
            )
            yield self._tiles(step, sizes, result, group)
            if last:
                return
            assert later.value.leaf
            self.memory[later.value.leaf] = result
            step = later
            sizes = left

    def _tiles(
        self, step: Step, sizes: dict[str, int], target: DeviceArray, group: int = 1
    ) -> Launch:
        """Return the launch of a step's generated kernel."""
        shape = tuple(sizes.items())
        compiled = self.executor.compiled(step, shape)
        operands: list[tuple[tuple[str, ...], Any]] = [(tuple(sizes), target)]
        operands += [(leaf.axes, self._operand(leaf)) for leaf in compiled.operands]
        spacings: list[Spacing] = []
        for axes, tensor in operands:
            if isinstance(tensor, DeviceRows):
                spacings += [(axes[1:], tensor.shape, strides) for strides in _strides_in(tensor)]
            else:
                spacings.append((axes, tensor.shape, tensor.strides))
        walk = self.executor.walk(step, shape, group, tuple(spacings))

        parts = [walk.head]
        tails = iter(walk.tails)
        for _, tensor in operands:
            if isinstance(tensor, DeviceRows):
                tail_of = dict(zip(_strides_in(tensor), tails, strict=False))
                rows = [
                    _address(at) + tail_of[tuple(strides)]
                    for at, *strides in tensor.places.tolist()
                ]
                parts += _address(self.space.put(b"".join(rows))), walk.table_tail
            else:
                parts += _address(tensor.address), next(tails)
        return Launch(b"".join(parts), [walk.kernel], [walk.blocks])


def _strides_in(rows: DeviceRows) -> Iterable[tuple[int, ...]]:
    """Return each kind of strides once, in the order in which the rows have them."""
    return dict.fromkeys(map(tuple, rows.places[:, 1:].tolist()))
