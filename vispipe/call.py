"""Runs a plan's program for one call: checks and binds the tensors that come with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vispipe import dtypes
from vispipe.backend import Result, Run, sizes_of
from vispipe.decode import arrays
from vispipe.decode.arrays import Tensor
from vispipe.dtypes import NAMES, Array, DType
from vispipe.errors import InputError, shape_text, unknown
from vispipe.evaluate import evaluate
from vispipe.expr import BATCH, COLUMN, ROW, Inside, Leaf, Length, leaves
from vispipe.plan import Plan, tensor_label
from vispipe.program import Program, Shape
from vispipe.shapes import PartialShape, Shapes
from vispipe.timings import Timings

# Inputs can share a batch when they agree in type and in shape, less any batch axis of their own.
Form = tuple[DType, Shape]


class Call:
    """The caller has given `count` inputs so far, and no more will follow if `complete`."""

    def __init__(
        self, plan: Plan, run: Run, inputs: Mapping[str, Any] | None, count: int, complete: bool
    ) -> None:
        self.plan, self.run, self.count, self.complete = plan, run, count, complete
        self.given: dict[str, Any] = {}  # these two are by label, as the leaves are
        self.tensors: dict[str, Tensor] = {}
        for name, array in (inputs or {}).items():
            if name not in plan.passed:
                raise InputError(str(unknown("per-call tensor", name, plan.passed)), "inputs")
            try:
                self._adopt(name, array)
            except InputError as error:
                raise InputError(error.cause, tensor_label(name)) from None
        self.types = [(name, self.tensors[tensor_label(name)].dtype) for name in inputs or ()]

    def _adopt(self, name: str, array: Any) -> None:
        axes, dtype, _ = self.plan.passed[name]
        if dtype is not None and isinstance(array, list | tuple | int | float):
            array = dtypes.cast(arrays.to_host(array), dtype)
        tensor = self.run.adopt(array)
        if len(tensor.shape) != len(axes):
            raise InputError(
                f"shape {shape_text(tensor.shape)} does not suit axes {shape_text(axes)}"
            )
        if dtype is not None and not dtypes.holds(dtype, tensor.dtype):
            raise InputError(f"it is {NAMES[tensor.dtype]}, but declared {NAMES[dtype]}")
        self.given[tensor_label(name)], self.tensors[tensor_label(name)] = array, tensor

    def _given_shapes(self, program: Program, shape: Shape) -> list[tuple[Leaf, PartialShape]]:
        found: list[tuple[Leaf, PartialShape]] = [(program.source, shape)]
        for leaf in program.needs:
            if leaf.recipe is None and leaf is not program.source:
                if leaf.label not in self.tensors:
                    raise InputError("it has no file or values, so pass it in `inputs`", leaf.label)
                own = self.tensors[leaf.label].shape
                found.append((leaf, (shape[0], *own[1:]) if BATCH in leaf.axes else own))
        return found

    def mismatch(self, form: Form) -> InputError | None:
        """Why the stages cannot take an input of this form, if they cannot."""
        program = self.plan.program(form[0], *self.types)
        given = self._given_shapes(program, (1, *form[1]))
        try:
            program.shapes(*given)
        except InputError as error:
            return InputError(error.cause)
        return None

    def nothing(self) -> Result:
        program = self.plan.example
        shape = program.shapes((program.source, self.plan.shape)).of(program.output)
        return self.run.empty(tuple(size or 0 for size in shape), program.output.dtype)

    def execute(
        self, rows: Tensor | list[Tensor], form: Form, positions: Sequence[int], timings: Timings
    ) -> Result:
        """`positions` says which of the caller's inputs each row comes from."""
        program, shape = self.plan.program(form[0], *self.types), form[1]
        lengths: dict[str, Array] = {}
        if self.plan.pads and isinstance(rows, list):
            lengths[ROW], lengths[COLUMN] = np.array([image.shape[:2] for image in rows]).T
            size = self.plan.pad_size or (int(lengths[ROW].max()), int(lengths[COLUMN].max()))
            if size[0] * size[1] > (limit := self.plan.config.input.max_pixels):
                cause = f"padding gives {size[1]}x{size[0]} pixels, above max_pixels = {limit:,}"
                raise InputError(cause, "the batch")
            rows, shape = self.run.extend(rows, size), (*size, 3)
        shapes = program.shapes(*self._given_shapes(program, (len(positions), *shape)))
        self._check(program)
        bound = {
            leaf: rows if leaf is program.source else self._bind(leaf, shapes, positions, lengths)
            for leaf in program.needs
        }
        return self.run.execute(program, shapes, bound, timings)

    def _bind(
        self, leaf: Leaf, shapes: Shapes, positions: Sequence[int], lengths: dict[str, Array]
    ) -> Tensor | list[Tensor]:
        match leaf.recipe:
            case Inside(axis):
                return self.run.adopt(np.arange(shapes.of(leaf)[1] or 0) < lengths[axis][:, None])
            case Length(of, axis):
                length = lengths[axis] if leaf.axes else sizes_of(shapes, of)[axis]
                return self.run.adopt(np.asarray(length, leaf.dtype))
        tensor = self.tensors[leaf.label]
        if BATCH not in leaf.axes or tensor.shape[0] == 1:
            return tensor
        rows = tensor.shape[0]
        if self.complete and self.count == 1 and rows == len(positions):
            return tensor  # a lone input has its own batch axis, and this matches it
        if rows != self.count if self.complete else rows < self.count:
            raise InputError(
                f"it has {rows} rows along 'batch', for {self.count} inputs", leaf.label
            )
        return tensor if positions == range(rows) else [tensor[position] for position in positions]

    def _check(self, program: Program) -> None:
        def read(leaf: Leaf) -> Array:
            return arrays.to_host(self.given[leaf.label]) if leaf.value is None else leaf.value

        for fault, message in program.checks:
            used = all(x in program.needs for x in leaves(fault) if x.value is None)
            if used and evaluate(fault, list(fault.axes), read).any():
                raise InputError(message, "inputs")
