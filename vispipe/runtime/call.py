"""Runs a plan's program for one call: checks and binds the tensors that come with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vispipe.backends.interface import Result, Run, sizes_of
from vispipe.base import dtypes
from vispipe.base.dtypes import NAMES, Array, DType
from vispipe.base.errors import InputError, shape_text, unknown
from vispipe.base.timings import Timings
from vispipe.config.extras import Facts
from vispipe.decode import arrays
from vispipe.decode.arrays import Tensor
from vispipe.expr.evaluate import evaluate
from vispipe.expr.graph import BATCH, COLUMN, Inside, Leaf, Length, leaves
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import PartialShape, Shapes
from vispipe.plan.plan import Plan, tensor_label

# Inputs can share a batch when they agree in type and in shape, less any batch axis of their own.
Form = tuple[DType, Shape]


class Call:
    """The caller has given `count` inputs so far, and no more will follow if `complete`."""

    def __init__(
        self,
        plan: Plan,
        run: Run,
        inputs: Mapping[str, Any] | None,
        count: int,
        complete: bool,
        out: Mapping[str, Any] | None = None,
    ) -> None:
        self.out = out or {}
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

    @staticmethod
    def output_shape(program: Program, shapes: Shapes, facts: Facts | None) -> Shape:
        own = tuple(size or 0 for size in shapes.of(program.output))
        return (*facts.lead, *own[1:]) if facts else own

    def nothing(self, facts: Facts | None) -> Result:
        program = self.plan.example
        shape = self.output_shape(program, program.shapes((program.source, self.plan.shape)), facts)
        return self.run.result(np.empty(shape, program.output.dtype), None)

    def execute(
        self,
        rows: Tensor | list[Tensor],
        form: Form,
        positions: Sequence[int],
        timings: Timings,
        facts: Facts | None = None,
    ) -> Result:
        """`positions` says which of the caller's inputs each row comes from."""
        program = self.plan.program(form[0], *self.types)
        if self.plan.framing.is_bgr:
            flip = arrays.channels_reversed
            rows = list(map(flip, rows)) if isinstance(rows, list) else flip(rows)
        shapes = program.shapes(*self._given_shapes(program, (len(positions), *form[1])))
        self._check(program)
        bound = {
            leaf: rows if leaf is program.source else self._bind(leaf, shapes, positions, facts)
            for leaf in program.needs
        }
        shape = self.output_shape(program, shapes, facts)
        return self.run.execute(
            program, shapes, bound, timings, shape, self.out.get(self.plan.config.output.name)
        )

    def _bind(
        self, leaf: Leaf, shapes: Shapes, positions: Sequence[int], facts: Facts | None
    ) -> Tensor | list[Tensor]:
        match leaf.recipe:
            case Inside(axis) if facts:
                mask = (
                    facts.is_real().ravel() if axis == BATCH else facts.inside(int(axis == COLUMN))
                )
                return self.run.adopt(mask)
            case Length(of, axis):
                padded = facts.lengths[:, int(axis == COLUMN)] if facts and leaf.axes else None
                length = sizes_of(shapes, of)[axis] if padded is None else padded
                return self.run.adopt(np.asarray(length, leaf.dtype))
        tensor = self.tensors[leaf.label]
        if BATCH not in leaf.axes or tensor.shape[0] == 1:
            return tensor
        rows = tensor.shape[0]
        if self.complete and self.count == 1 and rows == len(positions) and not facts:
            return tensor  # a lone input has its own batch axis, and this matches it
        if rows != self.count if self.complete else rows < self.count:
            raise InputError(
                f"it has {rows} rows along 'batch', for {self.count} inputs", leaf.label
            )
        if isinstance(positions, range):
            return tensor
        return [tensor[int(position)] for position in positions]

    def _check(self, program: Program) -> None:
        def read(leaf: Leaf) -> Array:
            return arrays.to_host(self.given[leaf.label]) if leaf.value is None else leaf.value

        for fault, message in program.checks:
            used = all(x in program.needs for x in leaves(fault) if x.value is None)
            if used and evaluate(fault, list(fault.axes), read).any():
                raise InputError(message, "inputs")
