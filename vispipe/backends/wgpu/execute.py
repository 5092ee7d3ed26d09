"""Runs a program's steps on the adapter."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from vispipe.backends.interface import shape_of, sizes_of
from vispipe.backends.wgpu import codegen
from vispipe.backends.wgpu.codegen import GROUP, Generated
from vispipe.backends.wgpu.kernels import MAX_TERMS, Kernel
from vispipe.backends.wgpu.launch import Launch, words
from vispipe.backends.wgpu.runner import Runner
from vispipe.backends.wgpu.tensors import Box, Stack, Strided, shape_of_box
from vispipe.base.dtypes import F32
from vispipe.base.timings import Timings
from vispipe.expr.evaluate import stored
from vispipe.expr.graph import Fold, Leaf, leaves, load
from vispipe.expr.large_tables import TableRule
from vispipe.expr.program import Multiply, Program, Step
from vispipe.expr.shapes import Shapes

Readable = Strided | Stack
_MATRICES = {name: (name, f"{name}_down", f"{name}_across") for name in ("sums", "left", "right")}
MATMUL = Kernel(("matmul",), ("columns", "terms", *sum(_MATRICES.values(), ())), F32)
LARGE = 1 << 22  # the elements of a step that repay the filling of a table on the host
# Floats are worked out in integers here, so a few operations cost more than a lookup.
_TABLES = TableRule(max_bytes=1 << 20, cost=lambda node: 1, lookup_cost=4)


def kernels_of(program: Program) -> Iterator[tuple[str, Kernel]]:
    """Yield each step's name with its kernels, which depend on no size."""
    for step in program.steps:
        if isinstance(step, Multiply):
            yield step.name, MATMUL
        else:
            for generated in _generate(step):
                yield step.name, generated.kernel


def _generate(step: Step) -> list[Generated]:
    """Return a step's kernel, and for a reduction the one that carries on from its results."""
    axes = tuple(step.frame.axes)
    values = [step.value]
    if step.reduce:
        values.append(load(Leaf("partial results", axes, step.value.dtype)))
    return [codegen.generate(value, axes, step.reduce) for value in values]


class Executor:
    """Holds a pipeline's generated kernels, and its constants on the adapter."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._generated = lru_cache(maxsize=256)(_generate)
        self.constant = lru_cache(maxsize=1024)(
            lambda leaf: runner.resident(Strided.of(stored(leaf)), Timings())
        )

    def run(
        self, program: Program, shapes: Shapes, bound: Mapping[Leaf, Any], timings: Timings
    ) -> Strided:
        """Return the dense output. Inputs are arrays or lists of rows."""
        steps = [_tabulated(step, shapes) for step in program.steps]
        reads = [_reads(step) for step in steps]
        readers = Counter(leaf for operands in reads for leaf in operands)
        memory = {leaf: self._bind(x, readers[leaf] > 1, timings) for leaf, x in bound.items()}
        for step, operands in zip(steps, reads, strict=True):
            tensors: dict[Leaf, Any] = {
                leaf: memory[leaf] if leaf.value is None else self.constant(leaf)
                for leaf in operands
            }
            shape = shape_of(shapes, step.target)
            if 0 in shape:
                result = Strided.of(np.empty(shape, step.target.dtype))
            elif isinstance(step, Multiply):
                result = self._multiply(tensors[step.left], tensors[step.right], timings, step.name)
            else:
                result = self._step(step, sizes_of(shapes, step.frame), tensors, timings)
            memory[step.target] = last = result.reshaped(shape)
            readers.subtract(operands)
            memory = {leaf: tensor for leaf, tensor in memory.items() if readers[leaf]}
        return last

    def _bind(self, rows: Any, is_shared: bool, timings: Timings) -> Readable:
        def adopt(array: Any) -> Strided:
            tensor = Strided.of(array)
            return self.runner.resident(tensor, timings) if is_shared else tensor

        return Stack([adopt(x).as_row() for x in rows]) if isinstance(rows, list) else adopt(rows)

    def _step(
        self, step: Step, sizes: dict[str, int], tensors: Mapping[Leaf, Readable], timings: Timings
    ) -> Strided:
        fold = step.reduce
        generated, *later = self._generated(step)
        if fold and sizes[fold.axis] == 0:
            return Strided.of(np.full([*(sizes | {fold.axis: 1}).values()], fold.identity))
        while True:
            left = sizes | {fold.axis: math.ceil(sizes[fold.axis] / GROUP)} if fold else sizes
            describe = partial(_launch, generated, sizes, tensors, fold)
            result = self.runner.make(tuple(left.values()), describe, timings, step.name)
            if not fold or left[fold.axis] == 1:
                return result
            generated = later[0]
            sizes = left
            tensors = {generated.operands[0]: result}

    def _multiply(self, left: Strided, right: Strided, timings: Timings, name: str) -> Strided:
        """Return f32 [..., k] times [k, n] as [m, n]."""
        m = math.prod(left.shape[:-1])
        k, n = right.shape
        left = left.reshaped((m, k))
        sums = Strided.of(np.broadcast_to(np.float32(0), (m, n)) if k else np.zeros((m, n), F32))
        for first in range(0, k, MAX_TERMS):
            terms = slice(first, first + MAX_TERMS)
            describe = partial(_product, sums, left.cut(slice(None), terms), right.cut(terms))
            sums = self.runner.make((m, n), describe, timings, name)
        return sums


def _tabulated(step: Step | Multiply, shapes: Shapes) -> Step | Multiply:
    if isinstance(step, Step) and math.prod(sizes_of(shapes, step.frame).values()) >= LARGE:
        return step.tabulated(_TABLES)
    return step


def _reads(step: Step | Multiply) -> list[Leaf]:
    return [step.left, step.right] if isinstance(step, Multiply) else leaves(step.value)


def _launch(
    generated: Generated,
    sizes: dict[str, int],
    tensors: Mapping[Leaf, Readable],
    fold: Fold | None,
    box: Box,
) -> Launch:
    """Return the launch of a generated kernel for a part of its target."""
    shape = shape_of_box(box)
    cuts = dict(zip(sizes, box, strict=True))
    launch = Launch(generated.kernel, shape, generated.cost)
    launch.set(**{f"extent_{number}": extent for number, extent in enumerate(shape)})
    if fold:
        along = list(sizes).index(fold.axis)
        groups = cuts[fold.axis]
        start = groups.start * GROUP
        stop = min(groups.stop * GROUP, sizes[fold.axis])
        cuts[fold.axis] = slice(start, stop)
        launch.set(inner=math.prod(shape[along + 1 :]), groups=shape[along], length=stop - start)
    for number, leaf in enumerate(generated.operands):
        lengths = zip(leaf.axes, tensors[leaf].shape, strict=True)
        kept = [cuts[axis] if size > 1 and axis in cuts else slice(None) for axis, size in lengths]
        tensor = tensors[leaf].cut(*kept)
        parts = tensor.parts if isinstance(tensor, Stack) else [tensor]
        records = np.array([launch.place(part) for part in parts])  # [parts, 1 + axes]
        pitch = 0
        if len(parts) > 1:
            # Each row gets its part's record, whose address is where row zero would be.
            counts = np.array([part.shape[0] for part in parts])
            pitch = 4 * records.shape[1]
            records[:, 0] -= (counts.cumsum() - counts) * records[:, 1]
            records = records.repeat(counts, axis=0)
        launch.set(**{f"records_{number}": launch.put(words(records)), f"pitch_{number}": pitch})
    return launch


def _product(sums: Strided, left: Strided, right: Strided, box: Box) -> Launch:
    rows, columns = box
    terms = right.shape[0]
    launch = Launch(MATMUL, shape_of_box(box), terms)
    launch.set(columns=launch.shape[1], terms=terms)
    parts = sums.cut(rows, columns), left.cut(rows), right.cut(slice(None), columns)
    for names, part in zip(_MATRICES.values(), parts, strict=True):
        launch.set(**dict(zip(names, launch.place(part), strict=True)))
    return launch
