"""Makes batches of loaded inputs: sorts out the failures, and keeps unlike shapes apart."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vispipe.batch import Batch
from vispipe.call import Call, Form
from vispipe.decode import sources
from vispipe.decode.arrays import Tensor
from vispipe.dtypes import NAMES, DType
from vispipe.errors import InputError, shape_text
from vispipe.expr import BATCH
from vispipe.program import Shape
from vispipe.timings import Timings


@dataclass
class Assembly:
    """`items` are the caller's from position `first` on."""

    call: Call
    items: Sequence[Any]
    loaded: list[Tensor | InputError]
    timings: Timings
    skip: bool
    first: int = 0

    def __post_init__(self) -> None:
        self.plan = self.call.plan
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
        return self.call.mismatch(form) or form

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
        positions = list(good)
        if self.stacked:
            edges = [0, *itertools.accumulate(tensor.shape[0] for tensor in rows)]
            splits = list(itertools.pairwise(edges))
        else:
            splits = list(itertools.pairwise(range(len(rows) + 1)))
        if not rows:
            result = self.call.nothing()
        elif self.stacked:
            owners = [p for p, (a, b) in zip(positions, splits, strict=True) for _ in range(b - a)]
            each = rows[0] if len(rows) == 1 else [t[i] for t in rows for i in range(t.shape[0])]
            result = self.call.execute(
                each, (rows[0].dtype, rows[0].shape[1:]), owners, self.timings
            )
        else:
            result = self.call.execute(
                rows, (rows[0].dtype, rows[0].shape), positions, self.timings
            )
        name = self.plan.config.output.name
        return Batch({name: result}, {name: splits}, positions, errors, self.timings)
