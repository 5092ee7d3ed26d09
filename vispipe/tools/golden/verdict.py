"""The outcome of a check, and its wording."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from vispipe.tools.golden.compare import Difference, Tolerance
from vispipe.tools.golden.index import Index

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
class Finding:
    """What is different about one input."""

    name: str
    causes: list[Cause] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    fails: bool = False
    severity: tuple[float, float] = (0, 0)

    def add(self, difference: Difference) -> None:
        self.lines += difference.lines
        self.fails |= difference.fails
        self.severity = max(self.severity, (difference.largest, difference.share))

    @property
    def cause(self) -> str:
        return " and ".join(self.causes)


@dataclass
class Verdict:
    folder: Path
    index: Index
    tolerance: Tolerance
    count: int
    config_changes: list[str]
    findings: list[Finding]  # worst first

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fails]

    @property
    def passed(self) -> bool:
        config_fails = bool(self.config_changes) and self.tolerance.is_exact
        return bool(self.index.images) and not self.failures and not config_fails

    @property
    def headline(self) -> str:
        if not self.index.images:
            return "The set is empty, so it checks nothing"
        if self.failures:
            return f"{len(self.failures):,} of {self.count:,} inputs failed"
        if not self.passed:
            return "The config changed, though these inputs still give the same output"
        return f"{self.count:,} of {self.count:,} inputs passed"

    def lines(self) -> list[str]:
        found = []
        if self.config_changes:
            found.append(f"{'note:' if self.passed else 'FAILED:'} {Cause.CONFIG}")
            found += [f"  {change}" for change in self.config_changes]
        for finding in self.findings[:_PRINTED]:
            found.append(
                f"{'FAILED' if finding.fails else 'note:'} {finding.name}: {finding.cause}"
            )
            found += [f"  {line}" for line in finding.lines]
        if len(self.findings) > _PRINTED:
            found.append(f"and {len(self.findings) - _PRINTED:,} more")
        return [*found, f"{self.folder}: {self.headline} ({self.tolerance})"]
