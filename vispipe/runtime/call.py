"""Runs a plan's program for one call: checks and binds the tensors that come with it."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.interface import Result, Rows, Run, sizes_of
from vispipe.base import dtypes
from vispipe.base.dtypes import BOOL, I64, NAMES, Array, DType
from vispipe.base.errors import InputError, shape_text, unknown
from vispipe.base.timings import Timings
from vispipe.expr.graph import BATCH, COLUMN, ROW, Inside, Leaf, Length, apply, constant, load
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import PartialShape, Shapes
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.inputs import arrays
from vispipe.inputs.arrays import Tensor
from vispipe.plan.plan import Plan
from vispipe.plan.trace import tensor_label

# Inputs can share a batch when they agree in type and in shape, less any batch axis of their own.
TensorSpec = tuple[DType, Shape]
_MASK_ROWS, _MASK_COLUMNS = (Leaf("the mask", (BATCH, axis), BOOL) for axis in (ROW, COLUMN))


class Source(NamedTuple):
    """The rows of the batch that a program runs over, and the inputs that they come from."""

    rows: Rows
    spec: TensorSpec
    positions: Sequence[int]  # of the inputs
    row_offsets: Sequence[int]  # the first row of each input, and then the number of rows
    layout: BatchLayout | None = None  # if they are images


def output_shape(program: Program, shapes: Shapes, layout: BatchLayout | None) -> Shape:
    """Return the main output's shape, with zero for any size that is not known."""
    shape = tuple([size or 0 for size in shapes.of(program.output)])
    if not layout:
        return shape
    if program.output.axes[0] != BATCH:  # a strip of patches
        return 1, *shape[:2], layout.lead[0] * shape[3]
    return *layout.lead, *shape[1:]


@cache
def mask_program(dtype: DType | None) -> Program:
    """Return the program that makes a pixel mask from those of its rows and its columns."""
    both = apply("where", load(_MASK_ROWS), load(_MASK_COLUMNS), constant(np.array(False)))
    axes = BATCH, ROW, COLUMN
    if dtype is None:
        dtype = I64
    mask = Leaf("the mask", axes, dtype, recipe=both.to(dtype).ordered(axes))
    return Program(_MASK_ROWS, mask, {mask: "pixel mask"}, [])


class Call:
    """What comes with a call's inputs: its per-call tensors, and its buffers for the outputs.

    The caller has given `count` inputs so far, and no more will follow if `complete`.
    """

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
        self.plan = plan
        self.run = run
        self.count = count
        self.complete = complete
        self.given: dict[str, Any] = {}  # these two are by label, as the leaves are
        self.tensors: dict[str, Tensor] = {}
        self.types: list[tuple[str, DType]] = []
        for name, array in (inputs or {}).items():
            if name not in plan.passed:
                raise InputError(str(unknown("per-call tensor", name, plan.passed)), "inputs")
            try:
                self._adopt(name, array)
            except InputError as error:
                raise InputError(error.cause, tensor_label(name)) from None
            self.types.append((name, self.tensors[tensor_label(name)].dtype))

    def _adopt(self, name: str, array: Any) -> None:
        axes, dtype, _ = self.plan.passed[name]
        if dtype is not None and isinstance(array, list | tuple | int | float):
            array = dtypes.cast(arrays.to_host(array), dtype)
        if not arrays.on_device(array):
            array = arrays.to_host(array)
        (tensor,) = self.run.adopt([array])
        if len(tensor.shape) != len(axes):
            raise InputError(
                f"shape {shape_text(tensor.shape)} does not suit axes {shape_text(axes)}"
            )
        if dtype is not None and not dtypes.holds(dtype, tensor.dtype):
            raise InputError(f"it is {NAMES[tensor.dtype]}, but declared {NAMES[dtype]}")
        label = tensor_label(name)
        self.given[label] = array
        self.tensors[label] = tensor

    def _given_shapes(self, program: Program, shape: Shape) -> list[tuple[Leaf, PartialShape]]:
        """Return the shape of each leaf that the caller gives. `shape` is that of the source."""
        given: list[tuple[Leaf, PartialShape]] = [(program.source, shape)]
        for leaf in program.needs:
            if leaf.recipe is None and leaf is not program.source:
                if leaf.label not in self.tensors:
                    raise InputError("it has no file or values, so pass it in `inputs`", leaf.label)
                leaf_shape = self.tensors[leaf.label].shape
                if BATCH in leaf.axes:
                    leaf_shape = (shape[0], *leaf_shape[1:])
                given.append((leaf, leaf_shape))
        return given

    def mismatch(self, spec: TensorSpec) -> InputError | None:
        """Return why the stages cannot take an input of this spec, if they cannot."""
        program = self.plan.program(spec[0], *self.types)
        given = self._given_shapes(program, (1, *spec[1]))
        try:
            program.shapes(*given)
        except InputError as error:
            return InputError(error.cause)
        return None

    def nothing(self, layout: BatchLayout | None) -> Result:
        """Return the main output of a batch in which no input succeeded."""
        program = self.plan.example
        shape = output_shape(program, program.shapes((program.source, self.plan.shape)), layout)
        return self.run.result(np.empty(shape, program.output.dtype), None)

    def execute(self, source: Source, timings: Timings, branch: str | None = None) -> Result:
        """Run the program, and return the main output; or do so for a branch."""
        dtype, shape = source.spec
        plan = self.plan.branches[branch] if branch else self.plan
        program = plan.program(dtype, *self.types)
        shapes = program.shapes(*self._given_shapes(program, (source.row_offsets[-1], *shape)))
        if program.checks:
            self._check(program)
        bound: dict[Leaf, Rows] = {}
        for leaf in program.needs:
            is_source = leaf is program.source
            bound[leaf] = source.rows if is_source else self._bind(leaf, shapes, source)
        whole = output_shape(program, shapes, source.layout)
        out = self.out.get(plan.config.output.name)
        return self.run.execute(program, shapes, bound, timings, whole, out)

    def pixel_mask(self, dtype: Any, layout: BatchLayout, timings: Timings, out: Any) -> Result:
        """Return the mask of the pixels that show the images."""
        program = mask_program(dtype)
        masks = {_MASK_ROWS: layout.inside(0), _MASK_COLUMNS: layout.inside(1)}
        shapes = program.shapes(*((leaf, mask.shape) for leaf, mask in masks.items()))
        bound = dict(zip(masks, self.run.adopt(list(masks.values())), strict=True))
        return self.run.execute(program, shapes, bound, timings, (*layout.lead, *layout.size), out)

    def _bind(self, leaf: Leaf, shapes: Shapes, source: Source) -> Rows:
        """Return the values of a leaf other than the source: a mask, a length or a tensor."""
        layout = source.layout
        match leaf.recipe:
            case Inside(axis) if layout:
                mask = layout.has_values() if axis == BATCH else layout.inside(int(axis == COLUMN))
                return self.run.adopt([mask])[0]
            case Length(of, axis):
                if layout and leaf.axes:  # each image has its own, within its padding
                    lengths = layout.lengths[:, int(axis == COLUMN)]
                    return self.run.adopt([lengths.astype(leaf.dtype)])[0]
                return np.array(sizes_of(shapes, of)[axis], leaf.dtype)
        tensor = self.tensors[leaf.label]
        if BATCH not in leaf.axes or tensor.shape[0] == 1:
            return tensor
        rows = tensor.shape[0]
        if self.complete and self.count == 1 and rows == source.row_offsets[-1] and not layout:
            return tensor  # a lone input has its own batch axis, and this matches it
        has_too_many = self.complete and rows > self.count
        if rows < self.count or has_too_many:
            raise InputError(
                f"it has {rows} rows along 'batch', for {self.count} inputs", leaf.label
            )
        if isinstance(source.positions, range):
            return tensor  # the inputs came as one stack
        row_positions = np.repeat(source.positions, np.diff(source.row_offsets))
        return [tensor[position] for position in row_positions.tolist()]

    @np.errstate(all="ignore")
    def _check(self, program: Program) -> None:
        """Raise InputError if the per-call tensors' values fail one of the stages' checks."""

        def read(leaf: Leaf) -> Array:
            if leaf.value is not None:
                return leaf.value
            self.given[leaf.label] = values = arrays.to_host(self.given[leaf.label])
            return values

        for fault, message, _ in program.checks:
            if np.count_nonzero(fault.evaluate(read)):
                raise InputError(message, "inputs")
