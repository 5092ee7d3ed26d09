"""Makes batches of loaded inputs: sorts out the failures, and keeps unlike shapes apart."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vispipe.backends.interface import Result
from vispipe.base.dtypes import NAMES, U8, DType
from vispipe.base.errors import InputError, shape_text
from vispipe.base.timings import Timings
from vispipe.config.extras import Facts
from vispipe.decode.arrays import Tensor
from vispipe.decode.inputs import name_of
from vispipe.expr.graph import BATCH
from vispipe.expr.program import Shape
from vispipe.runtime import rows as image_rows
from vispipe.runtime.batch import Batch, Placement
from vispipe.runtime.call import Call, Form


@dataclass
class Assembly:
    """`items` are the caller's from position `first` on."""

    call: Call
    items: Sequence[Any]
    loaded: list[Any]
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
            and not self.plan.framing.kind  # else any sizes mix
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
        """A new batch wherever the shape or type changes, or the padding would grow too large."""
        pairs = itertools.pairwise(self.forms.items())
        cuts = {0, *(index for (_, a), (index, b) in pairs if a != b), len(self.items)}
        cuts.update(self._misfits(range(len(self.items)), anew=True))
        for start, stop in itertools.pairwise(sorted(cuts)):
            yield self._batch(range(start, stop))
            self.timings = Timings()  # the shared work is counted once

    def apart(self) -> Iterator[Batch]:
        """A batch for each input."""
        return (self._batch(range(index, index + 1)) for index in range(len(self.items)))

    def _misfits(self, span: range, anew: bool = False) -> dict[int, InputError]:
        if (framing := self.plan.framing).kind != "pad" or framing.fixed:
            return {}
        images = {i: self.loaded[i] for i in span if not isinstance(self.loaded[i], InputError)}
        return framing.misfits({index: image.shape[:2] for index, image in images.items()}, anew)

    def _batch(self, span: range) -> Batch:
        framing, output, run = self.plan.framing, self.plan.config.output, self.call.run
        for index, error in self._misfits(span).items():
            self.loaded[index] = error
        good: dict[int, Any] = {}
        errors = {}
        for index in span:
            outcome, position = self.loaded[index], self.first + index
            if isinstance(outcome, InputError):
                source = name_of(self.items[index], position)
                errors[position] = InputError(outcome.cause, source)
                if not self.skip:
                    raise errors[position]
            else:
                good[position] = outcome
        positions, rows = list(good), list(good.values())
        sizes = [run.sizes[position - self.first] for position in good] if run.sizes else []
        facts = None
        if framing.kind or output.extra:
            facts = framing.facts(list(itertools.starmap(self.plan.cut, sizes)))
        each = edges = list(range(len(rows) + 1))
        if facts:
            edges = image_rows.edges(facts)
        elif self.stacked:
            edges = [0, *itertools.accumulate(tensor.shape[0] for tensor in rows)]
        result = self._execute(rows, positions, edges, facts) if rows else self.call.nothing(facts)

        results, by_row = {output.name: result}, each if facts and facts.room else edges
        splits = {output.name: list(itertools.pairwise(by_row))}
        for name, kind in output.extra.items():
            assert facts
            results[name] = image_rows.extra(
                kind, facts, run, self.timings, self.call.out.get(name) if rows else None
            )
            splits[name] = list(itertools.pairwise(by_row if kind == "pixel_mask" else each))
        corners = facts.corners if facts and framing.kind == "pad" else None
        placement = Placement(framing.geometry, sizes, corners)
        return Batch(results, splits, positions, errors, self.timings, placement)

    def _execute(
        self, inputs: list[Any], positions: list[int], edges: list[int], facts: Facts | None
    ) -> Result:
        rows: Tensor | list[Tensor] = inputs
        if facts:
            rows = image_rows.arrange(self.plan.framing, facts, inputs, self.call.run, self.timings)
            form = U8, (*facts.size, 3)
        else:
            form = inputs[0].dtype, inputs[0].shape[self.stacked :]
        if self.stacked:
            rows = (
                inputs[0] if len(inputs) == 1 else [t[i] for t in inputs for i in range(t.shape[0])]
            )
        owners: Any = positions
        if edges != list(range(len(edges))):
            owners = np.repeat(positions, np.diff(edges))
        return self.call.execute(rows, form, owners, self.timings, facts)
