"""Launches a program's steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from vispipe.backends.cuda import codegen
from vispipe.backends.cuda.codegen import Compiled, Tiling
from vispipe.backends.cuda.driver import Driver, Kernel
from vispipe.backends.cuda.memory import Ledger
from vispipe.backends.cuda.records import Record, blocks_for, declarations
from vispipe.backends.cuda.strides import Spacing, lay_out
from vispipe.backends.cuda.workspace import Workspace
from vispipe.backends.interface import shape_of, sizes_of
from vispipe.base.dtypes import DType
from vispipe.base.timings import Timings
from vispipe.decode.arrays import DeviceArray, dense_strides
from vispipe.expr.graph import Fold, Leaf, load
from vispipe.expr.program import Multiply, Program, Shape, Step
from vispipe.expr.shapes import Shapes

_MATMUL_TILE, _MATMUL_THREADS = 128, 256
_MATMUL_ARGUMENTS = Record(
    "Matmul", **dict.fromkeys(("target", "left", "right"), "u64"), m="i64", n="i64", k="i64"
)
MATMUL = Kernel(
    declarations({"TILE": _MATMUL_TILE, "THREADS": _MATMUL_THREADS}, _MATMUL_ARGUMENTS)
    + '#include "matmul.cu"\n',
    "matmul",
    _MATMUL_THREADS,
)


class Executor:
    """Holds a pipeline's generated kernels, and its constants on the device."""

    def __init__(self, driver: Driver, ledger: Ledger) -> None:
        self._driver, self._ledger = driver, ledger
        self.constant = lru_cache(maxsize=1024)(self._upload)
        self.compiled = lru_cache(maxsize=256)(generate)
        self.partial = lru_cache(maxsize=256)(_partial)

    def _upload(self, leaf: Leaf) -> DeviceArray:
        assert leaf.value is not None
        value, stream = leaf.value, self._driver.new_stream()
        memory = self._ledger.allocate(max(value.nbytes, 1))
        self._driver.copy(memory.address, value.ctypes.data, value.nbytes, stream)
        stream.synchronize()  # any stream may read it from now on
        return DeviceArray(memory.address, value.shape, value.strides, value.dtype, memory)


def generate(step: Step, tiling: Tiling) -> Compiled:
    return codegen.generate(step.value, tuple(step.frame.axes), tiling, step.reduce)


def kernels_of(program: Program, shapes: Shapes) -> Iterator[tuple[str, Kernel]]:
    """Each step's name with its kernels, taking any size that is not yet known to be large."""
    for step in program.steps:
        if isinstance(step, Multiply):
            yield step.name, MATMUL
            continue
        sizes = {axis: size or 1024 for axis, size in shapes.sizes(step.frame).items()}
        tiling = Tiling.choose(sizes, step.reduce.axis if step.reduce else None)
        for own in (step, _partial(step)) if step.reduce else (step,):
            yield step.name, generate(own, tiling).kernel


def _partial(step: Step) -> Step:
    """The step that carries on a reduction from the partial results of the launch before."""
    assert step.reduce
    value = load(Leaf("partial results", tuple(step.frame.axes), step.value.dtype))
    return Step(step.name, step.target, value, value, step.reduce._replace(of=value))


def stacked(rows: list[DeviceArray]) -> DeviceArray | list[DeviceArray]:
    """Rows that are alike and evenly spaced as one array, which needs no table."""
    if not rows:
        return rows
    first, step = rows[0], rows[1].address - rows[0].address if len(rows) > 1 else 0
    places = [(row.address - number * step, row.strides) for number, row in enumerate(rows)]
    if places.count(places[0]) < len(rows):
        return rows
    return DeviceArray(
        first.address, (len(rows), *first.shape), (step, *first.strides), first.dtype
    )


@dataclass
class Execution:
    executor: Executor
    space: Workspace
    memory: dict[Leaf, Any]  # DeviceArrays, and lists of them

    def run(self, program: Program, shapes: Shapes, output: int, timings: Timings) -> Any:
        """Gives the event after the output's kernel, or None if the output is empty."""
        for step in program.steps:
            shape, dtype = shape_of(shapes, step.target), step.target.dtype
            target = self._dense(shape, dtype, output if step.target is program.output else None)
            self.memory[step.target], end = target, None
            if 0 in shape:
                continue
            with self.space.timed(timings, f"kernel: {step.name}") as span:
                if isinstance(step, Multiply):
                    self._multiply(step, target)
                elif step.reduce:
                    self._reduce(step, step.reduce, sizes_of(shapes, step.frame), target)
                else:
                    sizes = sizes_of(shapes, step.frame)
                    if len(sizes) > len(shape):  # a patch's axes are not yet flat
                        target = self._dense(tuple(sizes.values()), dtype, target.address)
                    self._launch(step, sizes, target)
            end = span.stop
        return end

    def _dense(self, shape: Shape, dtype: DType, address: int | None = None) -> DeviceArray:
        if address is None:
            address = self.space.kept.take(math.prod(shape) * dtype.itemsize)
        return DeviceArray(address, shape, dense_strides(shape, dtype.itemsize), dtype)

    def _operand(self, leaf: Leaf) -> Any:
        if leaf.value is None:
            return self.memory[leaf]
        self.space.held.append(constant := self.executor.constant(leaf))
        return constant

    def _multiply(self, step: Multiply, target: DeviceArray) -> None:
        left, right = self._operand(step.left), self._operand(step.right)
        m, (k, n) = math.prod(left.shape[:-1]), right.shape
        argument = _MATMUL_ARGUMENTS.pack(target.address, left.address, right.address, m, n, k)
        blocks = blocks_for(m, _MATMUL_TILE) * blocks_for(n, _MATMUL_TILE)
        self.space.launch(argument, (MATMUL, blocks))

    def _reduce(self, step: Step, fold: Fold, sizes: dict[str, int], target: DeviceArray) -> None:
        if sizes[fold.axis] == 0:
            filled = np.full(target.shape, fold.identity)
            (target.address,) = self.space.upload(
                [(filled.ctypes.data, filled.nbytes)], self.space.kept
            )
            return
        later = self.executor.partial(step)
        while True:
            tiling = Tiling.choose(sizes, fold.axis)
            lanes = self.executor.compiled(step, tiling).lanes if fold.axis == tiling.lane else 1
            tiles = blocks_for(sizes[fold.axis], lanes)
            group = min(1 << (tiles - 1).bit_length(), codegen.MAX_GROUP)
            left = sizes | {fold.axis: blocks_for(tiles, group)}
            last = left[fold.axis] == 1
            result = self._dense(
                tuple(left.values()), target.dtype, target.address if last else None
            )
            self._launch(step, sizes, result, group)
            if last:
                return
            assert later.value.leaf
            step, sizes, self.memory[later.value.leaf] = later, left, result

    def _launch(
        self, step: Step, sizes: dict[str, int], target: DeviceArray, group: int = 1
    ) -> None:
        reduced = step.reduce.axis if step.reduce else None
        tiling = Tiling.choose(sizes, reduced)
        compiled = self.executor.compiled(step, tiling)
        operands: list[tuple[tuple[str, ...], Any]] = [(tuple(sizes), target)]
        operands += [(leaf.axes, self._operand(leaf)) for leaf in compiled.operands]
        spacings: list[Spacing] = []
        for axes, tensor in operands:
            if isinstance(tensor, list):
                kinds = dict.fromkeys([row.strides for row in tensor])
                spacings += [(axes[1:], tensor[0].shape, strides) for strides in kinds]
            else:
                spacings.append((axes, tensor.shape, tensor.strides))
        shape = tuple(sizes.items())
        launch = lay_out(
            shape, tiling, compiled.lanes, compiled.rank, reduced, group, tuple(spacings)
        )

        records, fields, pack = [], iter(launch.fields), compiled.operand.pack
        for _, tensor in operands:
            if isinstance(tensor, list):
                own = dict(
                    zip(dict.fromkeys([row.strides for row in tensor]), fields, strict=False)
                )
                table = b"".join([pack(row.address, 0, *own[row.strides]) for row in tensor])
                records.append(
                    pack(self.space.put(table, self.space.kept), 1, *[0] * (4 + compiled.rank))
                )
            else:
                records.append(pack(tensor.address, 0, *next(fields)))
        argument = compiled.arguments.pack(*launch.header, b"".join(records))
        self.space.launch(argument, (compiled.kernel, launch.blocks))
