"""The program step: sorts out the failures, keeps unlike shapes apart, and makes the outputs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import cast

from vispipe.backends.interface import Result
from vispipe.base.dtypes import NAMES
from vispipe.base.errors import InputError, shape_text
from vispipe.base.timings import Timings
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.inputs.items import name_of
from vispipe.plan.masks import MASKS
from vispipe.runtime.batch import Batch, Decoded, result_of
from vispipe.runtime.call import Call, TensorSpec
from vispipe.runtime.rows import ImageRows, Loaded
from vispipe.runtime.to_source.placement import Placement
from vispipe.runtime.work import Work


def batches(loaded: Loaded, work: Work, timings: Timings) -> Iterator[Batch]:
    """Run the program, and yield the batches that the work asks for."""
    plan, run = loaded.plan, loaded.run
    count = len(work.items)
    collator = _Collator(loaded, work, timings)
    if work.tensors_by_input is None:
        so_far = work.first_position + count
        call = Call(plan, run, work.tensors, so_far, complete=not work.is_prefetched, out=work.out)
        return collator.batches(call, range(count))
    return itertools.chain.from_iterable(
        collator.batches(Call(plan, run, tensors, 1, complete=True), range(index, index + 1))
        for index, tensors in enumerate(work.tensors_by_input)
    )


def decoded(loaded: Loaded, work: Work, timings: Timings) -> Iterator[Decoded]:
    """Yield the images of a plan that has no stages, each at its own size."""
    table = cast(ImageRows, loaded).batch.images
    errors = named_errors(table.errors, work)
    if errors and not work.skips_inputs:
        raise errors[min(errors)]
    rows = table.alive()
    images = loaded.run.images(rows, table.size[rows]) if rows else []
    yield Decoded(images, loaded.plan.config.input, rows, errors)


def named_errors(errors: Mapping[int, InputError], work: Work) -> dict[int, InputError]:
    """Return the errors of some inputs in order, under their names and the caller's positions."""
    named = {}
    for index in sorted(errors):
        position = work.first_position + index
        named[position] = errors[index].named(name_of(work.items[index], position))
    return named


class _Collator:
    """One attempt at the outputs of some loaded inputs."""

    def __init__(self, loaded: Loaded, work: Work, timings: Timings) -> None:
        self._loaded = loaded
        self._work = work
        self._timings = timings
        self._errors = loaded.errors()
        self._roi_errors = loaded.roi_errors() if work.rois else {}
        if not work.skips_rois:
            for index, errors in self._roi_errors.items():
                self._errors.setdefault(index, errors[min(errors)])

    def batches(self, call: Call, span: range) -> Iterator[Batch]:
        """Yield the batches of consecutive inputs, which share their per-call tensors."""
        work = self._work
        specs = self._differing_specs(call, span)
        if work.may_split and len(span) > 1:
            parts = self._split(span, specs)
        else:
            parts = [span]
            if specs:
                self._fail_unlike(specs)
        for part in parts:
            valid = self._valid(part)
            if incompatible := self._loaded.incompatible(valid, anew=False):
                self._errors |= incompatible
                valid = self._valid(part)
            if len(valid) < len(part) and not work.skips_inputs:
                bad = next(index for index in part if index in self._errors)
                if work.may_split and bad > part.start:
                    before = range(part.start, bad)
                    yield self._batch(call, before, list(before))
                (error,) = named_errors({bad: self._errors[bad]}, work).values()
                raise error
            yield self._batch(call, part, valid)
            if work.is_prefetched:
                self._timings = Timings()  # the shared work is counted once

    def _valid(self, span: range) -> list[int]:
        if not self._errors:
            return list(span)
        return list(itertools.filterfalse(self._errors.__contains__, span))

    def _differing_specs(self, call: Call, span: range) -> dict[int, TensorSpec]:
        """Fail the inputs that the program cannot take. Return the others' specs, unless alike."""
        valid = self._valid(span)
        specs = self._loaded.specs(valid)
        if not specs:
            return {}
        are_alike = specs.count(specs[0]) == len(specs)
        if are_alike and not call.mismatch(specs[0]):
            return {}
        faults = {spec: call.mismatch(spec) for spec in set(specs)}
        usable = {}
        for index, spec in zip(valid, specs, strict=True):
            if fault := faults[spec]:
                self._errors[index] = fault
            else:
                usable[index] = spec
        return usable

    def _fail_unlike(self, specs: dict[int, TensorSpec]) -> None:
        """Fail each input that differs from the first."""
        expected = next(iter(specs.values()))
        for index, spec in specs.items():
            if spec != expected:
                self._errors[index] = InputError(
                    f"it is {_described(spec)} here, but the batch's first input is "
                    f"{_described(expected)}; resize, crop or pad to one size, or use Pipeline.map"
                )
        self._errors |= self._loaded.unlike(list(specs))  # no resize would help these

    def _split(self, span: range, specs: dict[int, TensorSpec]) -> list[range]:
        """Cut between merged batches, where the spec changes, or where padding grows too large."""
        cuts = {span.start, span.stop, *self._work.cuts}
        for (_, earlier), (index, spec) in itertools.pairwise(specs.items()):
            if spec != earlier:
                cuts.add(index)
        cuts.update(self._loaded.incompatible(self._valid(span), anew=True))
        if self._loaded.plan.config.output.layout == "strip":  # only then has each image its rows
            cuts.update(span)
        return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))

    def _batch(self, call: Call, span: range, valid: list[int]) -> Batch:
        work = self._work
        first = work.first_position
        positions = [first + index for index in valid] if first else valid
        layout = self._loaded.layout(valid)
        results, splits = {}, {}
        for name, result, offsets in self._outputs(call, valid, positions, layout):
            results[name] = result
            if offsets is not None:
                splits[name] = list(itertools.pairwise(offsets))
        masks = self._loaded.masks
        if masks and (of_masks := masks.batch_of(valid, call.out.get(MASKS))):
            results[MASKS] = result_of(of_masks, MASKS)
            splits[MASKS] = of_masks.splits[MASKS]
        errors = {}
        if len(valid) < len(span):
            errors = named_errors({i: self._errors[i] for i in span if i in self._errors}, work)
        items = work.items if work.sources is None else work.sources
        sources = partial(_picked, items, valid)
        placement = Placement(call.plan.collation, layout) if layout else None
        box_errors = self._named_roi_errors(valid) if self._roi_errors else {}
        return Batch(
            results, splits, positions, sources, errors, self._timings, placement, box_errors
        )

    def _named_roi_errors(self, valid: list[int]) -> dict[int, dict[int, InputError]]:
        named = {}
        for index in filter(self._roi_errors.__contains__, valid):
            position = self._work.first_position + index
            name = name_of(self._work.items[index], position)
            named[position] = {n: error.named(name) for n, error in self._roi_errors[index].items()}
        return named

    def _outputs(
        self, call: Call, valid: list[int], positions: list[int], layout: BatchLayout | None
    ) -> Iterator[tuple[str, Result, Sequence[int] | None]]:
        """Yield (name, output, row offsets [inputs + 1]). One of the whole batch has no offsets."""
        output = call.plan.config.output
        timings = self._timings
        has_rows = bool(len(layout.sizes) if layout else valid)
        offsets: Sequence[int] | None
        if has_rows:
            source = self._loaded.source(valid, positions, layout)
            main = call.execute(source, timings)
            offsets = source.row_offsets
        else:
            main = call.nothing(layout)
            offsets = [0] * (len(valid) + 1)
        if output.layout == "strip":  # its images do not lie along the first axis
            offsets = range(len(valid) + 1) if len(valid) <= 1 else None
        elif layout and (layout.pad_to or layout.is_nested or layout.clip_length):
            offsets = layout.input_splits(layout)
        yield output.name, main, offsets

        for name, extra in call.plan.extras.items():
            assert layout
            described = layout.branches[extra.of] if extra.of else layout
            out = call.out.get(name) if has_rows else None
            if extra.kind.make:
                array, offsets = extra.values(described)
                if extra.of and has_rows and not array.size:
                    continue  # it describes an output that this batch lacks
                if offsets:
                    offsets = layout.by_input(offsets, of_regions=extra.kind.of_clips)
                yield name, call.run.result(array, out), offsets
            elif extra.name == "pixel_mask":
                mask = call.pixel_mask(extra.dtype, described, timings, out)
                yield name, mask, layout.input_splits(described)
            elif described.counts.any():
                source = self._loaded.source(valid, positions, layout, name)
                yield name, call.execute(source, timings, name), layout.input_splits(described)


def _described(spec: TensorSpec) -> str:
    dtype, shape = spec
    return f"{NAMES[dtype]} {shape_text(shape)}"


def _picked(items: Sequence[object], indices: list[int]) -> list[object]:
    return [items[index] for index in indices]
