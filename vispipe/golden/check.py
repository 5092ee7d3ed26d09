"""Runs the inputs of a golden set again, traces each difference to its cause, and words it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import ConfigError, unknown
from vispipe.expr.graph import BATCH, COLUMN, ROW
from vispipe.golden import index, recorded_config, store
from vispipe.golden.compare import Mismatch, Tolerance, compare, spans_text
from vispipe.golden.index import Index, RecordedInput
from vispipe.golden.subject import Observation, Subject, changed_spans
from vispipe.tools.drawing.layout import Layout

_PRINTED = 20


class Cause(StrEnum):
    FILE = "the input file changed"
    ARRAY = "the input changed"
    DECODER = "the decoded pixels changed"
    CONFIG = "the config changed"
    STAGES = "the stages' output changed"
    MISSING = "missing: it is recorded, but not among the inputs"
    EXTRA = "extra: it is among the inputs, but not recorded"


@dataclass
class Change:
    """What is different about one input."""

    name: str
    causes: list[Cause] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    fails: bool = False
    severity: tuple[float, float] = (0, 0)

    def blame(self, cause: Cause, *lines: str) -> None:
        self.causes.append(cause)
        self.lines += lines


class CheckResult:
    """The result of running a set's inputs again. Those outside `only` must merely be there."""

    def __init__(
        self,
        folder: Path,
        recorded: Index,
        subject: Subject,
        tolerance: Tolerance,
        only: Collection[str] | None = None,
    ) -> None:
        self.folder = folder
        self.images = recorded.images
        self.subject = subject
        self.tolerance = tolerance
        if (tolerance.ulps or tolerance.atol) and not all(e.values for e in self.images.values()):
            raise ConfigError(f"{folder} holds digests only, and a tolerance needs the values")
        names = sorted({*self.images, *subject.items})
        unmatched = {*self.images} ^ {*subject.items}
        if only is not None and not only:
            raise ConfigError("`only` names no input, so nothing would be checked")
        if unknown_names := set(only or ()) - set(names):
            raise unknown("input", min(unknown_names), names)
        self.config_changes = recorded_config.changes(recorded.settings, subject.recorded_config)
        if only:
            names = [name for name in names if name in only or name in unmatched]
        self.checked = [self._examine(name) for name in names]
        self.checked.sort(key=lambda change: (change.fails, change.severity), reverse=True)
        self.failures = [change for change in self.checked if change.fails]
        config_fails = self.config_changes and tolerance.is_exact
        self.passed = bool(self.images) and not self.failures and not config_fails

    @property
    def headline(self) -> str:
        if not self.images:
            return "The set is empty, so it checks nothing"
        if self.failures:
            return f"{len(self.failures):,} of {len(self.checked):,} inputs failed"
        if not self.passed:
            return "The config changed, though these inputs still give the same output"
        return f"{len(self.checked):,} of {len(self.checked):,} inputs passed"

    def lines(self) -> Iterator[str]:
        if self.config_changes:
            yield f"{'note:' if self.passed else 'FAILED:'} {Cause.CONFIG}"
            yield from (f"  {line}" for line in self.config_changes)
        changes = [change for change in self.checked if change.causes]
        for change in changes[:_PRINTED]:
            causes = " and ".join(change.causes)
            yield f"{'FAILED' if change.fails else 'note:'} {change.name}: {causes}"
            yield from (f"  {line}" for line in change.lines)
        if len(changes) > _PRINTED:
            yield f"and {len(changes) - _PRINTED:,} more"
        yield f"{self.folder}: {self.headline} ({self.tolerance})"

    def _examine(self, name: str) -> Change:
        if name not in self.images or name not in self.subject.items:
            return Change(name, [Cause.MISSING if name in self.images else Cause.EXTRA], fails=True)
        entry = self.images[name]
        change = Change(name)
        expected = store.expected(self.folder, entry)
        seen = self.subject.observe(name)
        if seen.pixels is None or index.summarise(seen.pixels) != entry.pixels:
            self._blame_source(change, entry, seen)
        if mismatches := list(self._mismatches(entry, expected, seen)):
            self._blame_output(change, entry, seen)
            change.lines += [line for mismatch in mismatches for line in mismatch.lines]
            change.fails |= any(mismatch.fails for mismatch in mismatches)
            change.severity = max(mismatch.severity for mismatch in mismatches)
        elif change.causes:
            change.lines.append("the change does not reach the output")
        elif seen.file != entry.file:
            change.blame(Cause.FILE, "its bytes differ, but not its pixels or its output")
        return change

    def _blame_source(self, change: Change, entry: RecordedInput, seen: Observation) -> None:
        if seen.file != entry.file:
            change.blame(Cause.FILE)
        elif any(line.startswith(recorded_config.INPUT) for line in self.config_changes):
            change.blame(Cause.CONFIG)
        elif entry.file:
            change.blame(Cause.DECODER, "the same bytes now decode differently")
        else:
            change.blame(Cause.ARRAY)
        # A tolerance forgives another decoder or config, but not another input.
        change.fails = self.tolerance.is_exact or change.causes[0] in (Cause.FILE, Cause.ARRAY)
        if seen.pixels is not None:
            change.lines.append(self._source_change(entry, seen.pixels))

    def _blame_output(self, change: Change, entry: RecordedInput, seen: Observation) -> None:
        if self.config_changes and Cause.CONFIG not in change.causes:
            change.blame(Cause.CONFIG)
        if change.causes:
            return
        pixels = None if seen.error else self.subject.device_pixels(change.name)
        if pixels is not None and index.summarise(pixels) != entry.pixels:
            where = self._source_change(entry, pixels)
            change.blame(Cause.DECODER, "the GPU decodes it unlike the CPU", where)
        else:
            change.blame(Cause.STAGES)

    def _source_change(self, entry: RecordedInput, pixels: Array) -> str:
        """Say how decoded pixels, which have the subject's `axes`, differ from those recorded."""
        was = index.spec_in(entry.pixels)
        now = index.spec_text(pixels)
        if was != now:
            return f"the source was {was}, and is now {now}"
        if spans := changed_spans(entry.bands, pixels):
            return f"the source differs within {spans_text(self.subject.axes, spans)}"
        return "the source differs"

    def _mismatches(
        self, entry: RecordedInput, expected: dict[str, Array], seen: Observation
    ) -> Iterator[Mismatch]:
        if seen.error:
            yield Mismatch([f"it now fails: {seen.error.cause}"])
            return
        actual = seen.summaries()
        for key in entry.outputs | actual:
            was, now = entry.outputs.get(key), actual.get(key)
            if was is None or now is None:
                yield Mismatch([f"{key}: this output is {'new' if now else 'gone'}"])
            elif index.spec_in(was) != index.spec_in(now):
                yield Mismatch(
                    [f"{key}: it was {index.spec_in(was)}, and is now {index.spec_in(now)}"]
                )
            elif was != now and key not in expected:
                yield Mismatch([f"{key}: it differs; a digest cannot tell how"])
            elif was != now:
                yield self._compare(key, expected[key], seen)

    def _compare(self, key: str, expected: Array, seen: Observation) -> Mismatch:
        # An extra that describes the whole batch may have no axes.
        expected, actual = np.atleast_1d(expected, seen.outputs[key])
        if (extra := self.subject.plan.extras.get(key)) is None:
            return compare(key, expected, actual, self.subject.layout(seen).axes, self.tolerance)
        if extra.name == "pixels":
            return compare(key, expected, actual, Layout.guess(actual.shape).axes, self.tolerance)
        axes = [BATCH, "entry", "part", "element"][: actual.ndim]
        if extra.name == "pixel_mask":
            axes = [*axes[: actual.ndim - 2], ROW, COLUMN]
        # A mask or a size that is off by one is simply wrong, so it gets no tolerance.
        return compare(key, expected, actual, axes, Tolerance())
