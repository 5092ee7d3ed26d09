"""The inputs of one batch once they are loaded, and the rows that they give the program."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from vispipe.backends.interface import Result, Run
from vispipe.base.dtypes import BOOL, I64, DType
from vispipe.base.errors import InputError, attempt, shape_text
from vispipe.base.timings import Timings
from vispipe.config import extras
from vispipe.decode import host
from vispipe.decode.arrays import DeviceArray
from vispipe.expr.graph import BATCH, COLUMN, ROW, Leaf, apply, constant, load
from vispipe.expr.program import Program, Shape
from vispipe.geometry.arrangement import Arrangement
from vispipe.plan.plan import Plan
from vispipe.runtime.call import Form, Source

_MASK_ROWS, _MASK_COLUMNS = (Leaf("the mask", (BATCH, axis), BOOL) for axis in (ROW, COLUMN))


class Loaded(Protocol):
    """A batch's inputs, which are known by their places in it."""

    @property
    def errors(self) -> dict[int, InputError]: ...

    def forms(self, places: list[int]) -> Sequence[Form]:
        """Return the form of each input, or none if inputs of any form can share a batch."""

    def misfits(self, places: list[int], anew: bool) -> dict[int, InputError]:
        """Return the inputs that cannot join those before them, whatever their form."""

    def arrange(self, places: list[int]) -> Arrangement | None: ...

    def source(
        self, places: list[int], positions: list[int], batch: Any, branch: str | None = None
    ) -> Source:
        """Return the rows of at least one input, given what `arrange` gave for them."""


class Tensors:
    """Reads tensors, and puts them in the back end's memory."""

    def __init__(self, plan: Plan, run: Run, timings: Timings) -> None:
        self._axes = plan.config.input.item_axes
        self._is_stacked = BATCH in self._axes
        with timings.span("read"):
            found = dict(enumerate([attempt(self._read, content) for content in run.contents]))
        self.errors = {p: error for p, error in found.items() if isinstance(error, InputError)}
        good = {place: tensor for place, tensor in found.items() if place not in self.errors}
        self._tensors = dict(zip(good, run.adopt(list(good.values()), timings), strict=True))

    def _read(self, content: Any) -> Any:
        tensor = content if isinstance(content, DeviceArray) else host.tensor(content)
        if len(tensor.shape) != len(self._axes):
            raise InputError(
                f"shape {shape_text(tensor.shape)} does not suit axes {shape_text(self._axes)}"
            )
        return tensor

    def forms(self, places: list[int]) -> Sequence[Form]:
        tensors = map(self._tensors.__getitem__, places)
        return [(tensor.dtype, tensor.shape[self._is_stacked :]) for tensor in tensors]

    def misfits(self, places: list[int], anew: bool) -> dict[int, InputError]:
        return {}

    def arrange(self, places: list[int]) -> None:
        """Return nothing, since tensors have no sizes to arrange."""

    def source(
        self, places: list[int], positions: list[int], batch: None, branch: str | None = None
    ) -> Source:
        tensors, (form,) = [self._tensors[place] for place in places], self.forms(places[:1])
        if not self._is_stacked:
            return Source(tensors, form, positions, range(len(tensors) + 1))
        edges = [0, *itertools.accumulate(tensor.shape[0] for tensor in tensors)]
        if len(tensors) == 1:
            return Source(tensors[0], form, positions, edges)
        return Source([t[i] for t in tensors for i in range(t.shape[0])], form, positions, edges)


def extra_shapes(wanted: Mapping[str, extras.Extra], batch: Arrangement) -> dict[str, Shape]:
    """Return the shapes of a batch's extra outputs. An empty one of other stages is left out."""
    found = {}
    for name, extra in wanted.items():
        own = batch.branches[extra.of] if extra.of else batch
        shape = (*own.lead, *[3] * (extra.name == "pixels"), *own.size)
        shape = extra.values(own)[0].shape if extra.kind.make else shape
        if all(shape) or not extra.of:
            found[name] = shape
    return found


@cache
def mask_program(dtype: DType | None) -> Program:
    """Return the program that makes a pixel mask from those of its rows and its columns."""
    both = apply("where", load(_MASK_ROWS), load(_MASK_COLUMNS), constant(np.array(False)))
    axes, dtype = (BATCH, ROW, COLUMN), I64 if dtype is None else dtype
    mask = Leaf("the mask", axes, dtype, recipe=both.to(dtype).ordered(axes))
    return Program(_MASK_ROWS, mask, {mask: "pixel mask"}, [])


def pixel_mask(dtype: Any, batch: Arrangement, run: Run, timings: Timings, out: Any) -> Result:
    """Return the mask of the pixels that show the images."""
    program = mask_program(dtype)
    masks = {_MASK_ROWS: batch.inside(0), _MASK_COLUMNS: batch.inside(1)}
    shapes = program.shapes(*((leaf, mask.shape) for leaf, mask in masks.items()))
    bound = dict(zip(masks, run.adopt(list(masks.values())), strict=True))
    return run.execute(program, shapes, bound, timings, (*batch.lead, *batch.size), out)
