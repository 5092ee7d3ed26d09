"""Makes batches of loaded inputs: sorts out the failures, and keeps unlike shapes apart."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from vispipe.backends.interface import Result
from vispipe.base.dtypes import NAMES
from vispipe.base.errors import InputError, shape_text
from vispipe.base.timings import Timings
from vispipe.decode.inputs import name_of
from vispipe.geometry.arrangement import Arrangement
from vispipe.runtime.batch import Batch
from vispipe.runtime.call import Call, Form
from vispipe.runtime.placement import Placement
from vispipe.runtime.rows import Loaded, pixel_mask


class Assembly:
    """The program step for some loaded inputs. `items` are the latest that the call has.

    Errors are named after the `items`, and the results carry their `sources`.
    """

    def __init__(
        self,
        call: Call,
        items: Sequence[Any],
        sources: Sequence[Any],
        loaded: Loaded,
        timings: Timings,
        skip: bool,
    ) -> None:
        self.call, self.items, self.sources, self.loaded = call, items, sources, loaded
        self.timings, self.skip, self.first = timings, skip, call.count - len(items)
        self.errors = dict(loaded.errors)  # a copy, since a second attempt starts afresh
        self.forms: dict[int, Form] = {}  # left empty when all are alike and good
        good = self._good(range(len(items)))
        forms = loaded.forms(good)
        distinct = forms[:1] if forms and forms.count(forms[0]) == len(forms) else set(forms)
        faults = {form: call.mismatch(form) for form in distinct}
        if len(faults) > 1 or any(faults.values()):
            for place, form in zip(good, forms, strict=True):
                if fault := faults[form]:
                    self.errors[place] = fault
                else:
                    self.forms[place] = form

    def single(self) -> Iterator[Batch]:
        """Yield one batch, in which an input that differs from the first good one fails."""
        expected = next(iter(self.forms.values()), None)
        for place, form in self.forms.items():
            if expected and form != expected:
                found, wanted = (f"{NAMES[t]} {shape_text(s)}" for t, s in (form, expected))
                self.errors[place] = InputError(
                    f"it is {found} here, but the batch's first input is {wanted}; "
                    "resize, crop or pad to one size, or use Pipeline.map"
                )
        yield self._batch(range(len(self.items)))

    def split(self) -> Iterator[Batch]:
        """Yield a new batch wherever the shape or type changes, or the padding grows too large."""
        pairs, count = itertools.pairwise(self.forms.items()), len(self.items)
        cuts = {0, *(place for (_, a), (place, b) in pairs if a != b), count}
        cuts.update(self.loaded.misfits(self._good(range(count)), anew=True))
        if self.call.plan.config.output.layout == "strip":  # only then has each image its rows
            cuts.update(range(count))
        for start, stop in itertools.pairwise(sorted(cuts)):
            yield self._batch(range(start, stop))
            self.timings = Timings()  # the shared work is counted once

    def apart(self) -> Iterator[Batch]:
        """Yield a batch for each input."""
        return (self._batch(range(place, place + 1)) for place in range(len(self.items)))

    def _good(self, span: range) -> list[int]:
        return [place for place in span if place not in self.errors] if self.errors else list(span)

    def _batch(self, span: range) -> Batch:
        loaded, first, good = self.loaded, self.first, self._good(span)
        if misfits := loaded.misfits(good, anew=False):
            self.errors |= misfits
            good = self._good(span)
        failed = {p: self.errors[p] for p in span if p in self.errors} if self.errors else {}
        errors = named_errors(failed, self.items, self.skip, first)
        positions = [first + place for place in good] if first else good
        batch, results, splits = loaded.arrange(good), {}, {}
        for name, result, edges in self._outputs(good, positions, batch):
            results[name] = result
            if edges is not None:
                splits[name] = list(itertools.pairwise(edges))
        placement = Placement.of_batch(self.call.plan.framing.geometry, batch) if batch else None
        sources = partial(_picked, self.sources, good)
        return Batch(results, splits, positions, sources, errors, self.timings, placement)

    def _outputs(
        self, good: list[int], positions: list[int], batch: Arrangement | None
    ) -> Iterator[tuple[str, Result, Sequence[int] | None]]:
        """Yield each output, with where each input starts in it unless it is of the whole batch."""
        call, output = self.call, self.call.plan.config.output
        has_rows = bool(len(batch.sizes) if batch else good)
        source = self.loaded.source(good, positions, batch) if has_rows else None
        edges: Sequence[int] | None = source.edges if source else [0] * (len(good) + 1)
        if output.layout == "strip":  # its images do not lie along the first axis
            edges = range(len(good) + 1) if len(good) <= 1 else None
        elif batch and (batch.room or batch.is_nested or batch.clip_length):
            edges = batch.input_splits(batch)
        main = call.execute(source, self.timings) if source else call.nothing(batch)
        yield output.name, main, edges
        for name, extra in call.plan.extras.items():
            assert batch
            own = batch.branches[extra.of] if extra.of else batch
            out = call.out.get(name) if has_rows else None
            if extra.kind.make:
                array, starts = extra.values(own)
                if array.size or not (extra.of and has_rows):
                    if starts and not extra.kind.of_clips:
                        starts = batch.by_input(starts)
                    yield name, call.run.result(array, out), starts
            elif extra.name == "pixel_mask":
                mask = pixel_mask(extra.dtype, own, call.run, self.timings, out)
                yield name, mask, batch.input_splits(own)
            elif own.counts.any():
                rows = self.loaded.source(good, positions, batch, name)
                yield name, call.execute(rows, self.timings, name), batch.input_splits(own)


def named_errors(
    errors: Mapping[int, InputError], items: Sequence[Any], skip: bool, first: int = 0
) -> dict[int, InputError]:
    """Return the errors of some items, whose positions start at `first`; or raise the earliest."""
    named = {}
    for place in sorted(errors):
        named[first + place] = errors[place].named(name_of(items[place], first + place))
        if not skip:
            raise named[first + place]
    return named


def _picked(items: Sequence[Any], places: list[int]) -> list[Any]:
    return [items[place] for place in places]
