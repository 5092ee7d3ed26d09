"""Makes a Batch of loaded inputs: sorts out the failures, binds the tensors, runs the program."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vispipe import dtypes
from vispipe.backend import Result, Run, sizes_of
from vispipe.batch import Batch
from vispipe.decode import arrays, sources
from vispipe.decode.arrays import Tensor
from vispipe.dtypes import NAMES, Array, DType
from vispipe.errors import InputError, shape_text, unknown
from vispipe.evaluate import evaluate
from vispipe.expr import BATCH, Inside, Leaf, Length, leaves
from vispipe.plan import Plan, passed_label
from vispipe.program import Program, Shape
from vispipe.shapes import PartialShape, Shapes
from vispipe.timings import Timings

# Inputs can share a batch when they agree in type and in shape, less any batch axis of their own.
Form = tuple[DType, Shape]


class Passed:
    """The per-call tensors, checked against their declarations."""

    def __init__(self, plan: Plan, inputs: Mapping[str, Any] | None, run: Run) -> None:
        declared = {n: t for n, t in plan.config.tensors.items() if t.value is None}
        self.given = inputs or {}
        self.tensors: dict[str, Tensor] = {}
        for name, array in self.given.items():
            if name not in declared:
                raise InputError(str(unknown("per-call tensor", name, declared)), "inputs")
            axes, dtype, _ = declared[name]
            try:
                if dtype is not None and isinstance(array, list | tuple | int | float):
                    array = dtypes.cast(arrays.to_host(array), dtype)
                tensor = self.tensors[name] = run.adopt(array)
                if len(tensor.shape) != len(axes):
                    raise InputError(
                        f"shape {shape_text(tensor.shape)} does not suit axes {shape_text(axes)}"
                    )
                if dtype is not None and not dtypes.holds(dtype, tensor.dtype):
                    raise InputError(f"it is {NAMES[tensor.dtype]}, but declared {NAMES[dtype]}")
            except InputError as error:
                raise InputError(error.cause, passed_label(name)) from None
        self.types = tuple((name, tensor.dtype) for name, tensor in self.tensors.items())
        self.names = {passed_label(name): name for name in declared}

    def name(self, leaf: Leaf) -> str:
        if self.names[leaf.label] not in self.tensors:
            raise InputError("it has no file or values, so pass it in `inputs`", leaf.label)
        return self.names[leaf.label]


@dataclass
class Assembly:
    """`items` are the caller's from position `first` on, and all of them if `whole`."""

    plan: Plan
    run: Run
    passed: Passed
    items: Sequence[Any]
    loaded: list[Tensor | InputError]
    timings: Timings
    skip: bool
    first: int = 0
    whole: bool = True

    def __post_init__(self) -> None:
        self.stacked = BATCH in self.plan.config.input.item_axes
        own = {
            index: (tensor.dtype, tensor.shape)
            for index, tensor in enumerate(self.loaded)
            if not isinstance(tensor, InputError)
        }
        verdicts = {form: self._judge(*form) for form in set(own.values())}
        self.forms: dict[int, Form] = {}  # left empty when all are alike and good
        if len(verdicts) > 1 or any(isinstance(v, InputError) for v in verdicts.values()):
            for index, form in own.items():
                if isinstance(verdict := verdicts[form], InputError):
                    self.loaded[index] = verdict
                else:
                    self.forms[index] = verdict

    def _judge(self, dtype: DType, shape: Shape) -> Form | InputError:
        axes = self.plan.config.input.item_axes
        if len(shape) != len(axes):
            return InputError(f"shape {shape_text(shape)} does not suit axes {shape_text(axes)}")
        if self.plan.pads:
            return dtype, ()  # any sizes can share a padded batch
        form = dtype, shape[self.stacked :]
        program = self.plan.program(dtype, *self.passed.types)
        passed = self._passed_shapes(program, 1)
        try:
            program.shapes((program.source, (1, *form[1])), *passed)
        except InputError as error:
            return InputError(error.cause)
        return form

    def single(self) -> Batch:
        """One batch, in which an input that differs from the first good one fails."""
        expected = next(iter(self.forms.values()), None)
        for index, form in self.forms.items():
            if expected and form != expected:
                found, wanted = (f"{NAMES[t]} {shape_text(s)}" for t, s in (form, expected))
                self.loaded[index] = InputError(
                    f"it is {found} here, but the batch's first input is {wanted}; "
                    "resize, crop or pad to one size, or use Pipeline.map"
                )
        return self._batch(range(len(self.items)))

    def split(self) -> Iterator[Batch]:
        """A new batch wherever the shape or type changes."""
        pairs = itertools.pairwise(self.forms.items())
        cuts = [0, *(index for (_, a), (index, b) in pairs if a != b), len(self.items)]
        for start, stop in itertools.pairwise(cuts):
            yield self._batch(range(start, stop))
            self.timings = Timings()  # the shared work is counted once

    def _batch(self, span: range) -> Batch:
        good: dict[int, Tensor] = {}
        errors = {}
        for index in span:
            outcome, position = self.loaded[index], self.first + index
            if isinstance(outcome, InputError):
                source = sources.name_of(self.items[index], position)
                errors[position] = InputError(outcome.cause, source)
                if not self.skip:
                    raise errors[position]
            else:
                good[position] = outcome
        rows = list(good.values())
        if self.stacked:
            edges = [0, *itertools.accumulate(tensor.shape[0] for tensor in rows)]
            splits = list(itertools.pairwise(edges))
        else:
            splits = [(row, row + 1) for row in range(len(rows))]
        name = self.plan.config.output.name
        result = self._execute(rows, list(good)) if good else self._nothing()
        return Batch({name: result}, {name: splits}, list(good), errors, self.timings)

    def _nothing(self) -> Result:
        program = self.plan.example
        shape = program.shapes((program.source, self.plan.shape)).of(program.output)
        return self.run.empty(tuple(size or 0 for size in shape), program.output.dtype)

    def _passed_shapes(self, program: Program, rows: int) -> list[tuple[Leaf, PartialShape]]:
        found: list[tuple[Leaf, PartialShape]] = []
        for leaf in program.needs:
            if leaf.recipe is None and leaf is not program.source:
                shape = self.passed.tensors[self.passed.name(leaf)].shape
                found.append((leaf, (rows, *shape[1:]) if BATCH in leaf.axes else shape))
        return found

    def _execute(self, rows: list[Tensor], positions: list[int]) -> Result:
        program = self.plan.program(rows[0].dtype, *self.passed.types)
        shape = rows[0].shape[self.stacked :]
        lengths: dict[str, Array] = {}
        if self.stacked:
            positions = [p for p, t in zip(positions, rows, strict=True) for _ in range(t.shape[0])]
            rows = [tensor[row] for tensor in rows for row in range(tensor.shape[0])]
        if self.plan.pads:
            heights, widths = np.array([image.shape[:2] for image in rows]).T
            lengths = dict(zip(self.plan.axes[1:3], (heights, widths), strict=True))
            size = self.plan.pad_size or (int(heights.max()), int(widths.max()))
            rows, shape = self.run.extend(rows, size), (*size, 3)
        passed = self._passed_shapes(program, len(rows))
        shapes = program.shapes((program.source, (len(rows), *shape)), *passed)
        self._check(program)
        bound = {
            leaf: rows if leaf is program.source else self._bind(leaf, shapes, positions, lengths)
            for leaf in program.needs
        }
        return self.run.execute(program, shapes, bound, self.timings)

    def _bind(
        self, leaf: Leaf, shapes: Shapes, positions: list[int], lengths: dict[str, Array]
    ) -> Tensor | list[Tensor]:
        match leaf.recipe:
            case Inside(axis):
                inside = np.arange(shapes.of(leaf)[1] or 0) < lengths[axis][:, None]
                return self.run.adopt(inside)
            case Length(of, axis):
                count = lengths[axis] if leaf.axes else sizes_of(shapes, of)[axis]
                return self.run.adopt(np.asarray(count, leaf.dtype))
        tensor = self.passed.tensors[self.passed.name(leaf)]
        if BATCH not in leaf.axes:
            return tensor
        count, needed = tensor.shape[0], self.first + len(self.items)
        if count != 1 and (count != needed if self.whole else count < needed):
            raise InputError(f"it has {count} rows along 'batch', for {needed} inputs", leaf.label)
        return [tensor[position if count > 1 else 0] for position in positions]

    def _check(self, program: Program) -> None:
        def read(leaf: Leaf) -> Array:
            if leaf.value is not None:
                return leaf.value
            return arrays.to_host(self.passed.given[self.passed.name(leaf)])

        for fault, message in program.checks:
            used = all(x in program.needs for x in leaves(fault) if x.value is None)
            if used and evaluate(fault, list(fault.axes), read).any():
                raise InputError(message, "inputs")
