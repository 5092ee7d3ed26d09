"""Runs the inputs of a golden set again, and traces each difference to its cause."""

from collections.abc import Collection
from pathlib import Path

from vispipe.base.dtypes import Array
from vispipe.base.errors import ConfigError, unknown
from vispipe.expr.graph import BATCH, COLUMN, ROW
from vispipe.tools.golden import index, settings, store
from vispipe.tools.golden.compare import Difference, Tolerance, compare, spans_text
from vispipe.tools.golden.index import Entry, Index
from vispipe.tools.golden.subject import Observation, Subject, changed_spans
from vispipe.tools.golden.verdict import Cause, Finding, Verdict


def check(
    folder: Path,
    recorded: Index,
    subject: Subject,
    tolerance: Tolerance,
    only: Collection[str] | None = None,
) -> Verdict:
    """With `only`, other inputs must be there but are not run."""
    if (tolerance.ulps or tolerance.atol) and not all(e.values for e in recorded.images.values()):
        raise ConfigError(f"{folder} holds digests only, and a tolerance needs the values")
    names = sorted({*recorded.images, *subject.items})
    if only is not None and not only:
        raise ConfigError("`only` names no input, so nothing would be checked")
    if strangers := set(only or ()) - set(names):
        raise unknown("input", min(strangers), names)
    checker, findings = _Checker(folder, recorded, subject, tolerance), []
    for name in names:
        if name not in recorded.images or name not in subject.items:
            cause = Cause.EXTRA if name in subject.items else Cause.MISSING
            findings.append(Finding(name, [cause], fails=True))
        elif only is None or name in only:
            findings.append(checker.examine(name))
    changed = [finding for finding in findings if finding.causes]
    changed.sort(key=lambda finding: (finding.fails, finding.severity), reverse=True)
    return Verdict(folder, recorded, tolerance, len(findings), checker.config_changes, changed)


class _Checker:
    def __init__(self, folder: Path, recorded: Index, subject: Subject, tolerance: Tolerance):
        self.folder, self.recorded, self.subject = folder, recorded, subject
        self.tolerance = tolerance
        self.config_changes = settings.changes(recorded.settings, subject.settings)
        self.policy_changed = any(c.startswith(settings.INPUT) for c in self.config_changes)

    def examine(self, name: str) -> Finding:
        entry, finding = self.recorded.images[name], Finding(name)
        expected, seen = store.expected(self.folder, entry), self.subject.observe(name)
        if seen.pixels is None or index.summarise(seen.pixels) != entry.pixels:
            self._blame_source(finding, entry, seen)
        if seen.error:
            differences = [Difference([f"it now fails: {seen.error.cause}"])]
        else:
            differences = self._differences(entry, expected, seen)
            if finding.causes and not differences:
                finding.lines.append("the change does not reach the output")
        if differences:
            self._blame_output(finding, entry, seen)
        for difference in differences:
            finding.add(difference)
        if not finding.causes and seen.file != entry.file:
            finding.causes.append(Cause.FILE)
            finding.lines.append("its bytes differ, but not its pixels or its output")
        return finding

    def _blame_source(self, finding: Finding, entry: Entry, seen: Observation) -> None:
        """A tolerance forgives another decoder or config, but not another input."""
        if seen.file != entry.file:
            cause = Cause.FILE
        elif self.policy_changed:
            cause = Cause.CONFIG
        else:
            cause = Cause.DECODER if entry.file else Cause.ARRAY
        finding.causes.append(cause)
        finding.fails = self.tolerance.is_exact or cause in (Cause.FILE, Cause.ARRAY)
        if cause is Cause.DECODER:
            finding.lines.append("the same bytes now decode differently")
        if seen.pixels is not None:
            finding.lines.append(self._source_change(entry, seen.pixels))

    def _blame_output(self, finding: Finding, entry: Entry, seen: Observation) -> None:
        if self.config_changes and Cause.CONFIG not in finding.causes:
            finding.causes.append(Cause.CONFIG)
        if finding.causes:
            return
        pixels = None if seen.error else self.subject.device_pixels(finding.name)
        if pixels is not None and index.summarise(pixels) != entry.pixels:
            finding.causes.append(Cause.DECODER)
            finding.lines.append("the GPU decodes it unlike the CPU")
            finding.lines.append(self._source_change(entry, pixels))
        else:
            finding.causes.append(Cause.STAGES)

    def _source_change(self, entry: Entry, pixels: Array) -> str:
        was, now = index.form_text(entry.pixels), index.form_text(index.summarise(pixels))
        if was != now:
            return f"the source was {was}, and is now {now}"
        axes, spans = self.subject.plan.config.input.item_axes, changed_spans(entry.bands, pixels)
        return "the source differs" + f" within {spans_text(axes, spans)}" * bool(spans)

    def _differences(
        self, entry: Entry, expected: dict[str, Array], seen: Observation
    ) -> list[Difference]:
        actual = {key: index.summarise(array) for key, array in seen.outputs.items()}
        found = []
        for key in entry.outputs | actual:
            was, now = entry.outputs.get(key), actual.get(key)
            if was is None or now is None:
                found.append(Difference([f"{key}: this output is {'new' if now else 'gone'}"]))
            elif (old := index.form_text(was)) != (new := index.form_text(now)):
                found.append(Difference([f"{key}: it was {old}, and is now {new}"]))
            elif was != now and key not in expected:
                found.append(Difference([f"{key}: it differs; a digest cannot tell how"]))
            elif was != now:
                found.append(self._compare(key, expected[key], seen))
        return found

    def _compare(self, key: str, expected: Array, seen: Observation) -> Difference:
        actual, kind = seen.outputs[key], self.subject.plan.config.output.extra.get(key)
        if kind is None:
            return compare(key, expected, actual, self.subject.layout(seen).axes, self.tolerance)
        axes = [BATCH, "entry", "part"][: actual.ndim]
        if kind == "pixel_mask":
            axes = [*axes[: actual.ndim - 2], ROW, COLUMN]
        # A mask or a size that is off by one is simply wrong, so it gets no tolerance.
        return compare(key, expected, actual, axes, Tolerance())
