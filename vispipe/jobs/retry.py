"""Tries a finished job's failed inputs again.

Their shards are stored beside the others, and then a new manifest takes the old one's place at one
stroke. Until then the output is what it was, so any moment is safe to stop at.
"""

import json
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from vispipe.base.errors import ConfigError
from vispipe.jobs import layout, parts
from vispipe.jobs.journal import Journal, Lines
from vispipe.jobs.layout import MANIFEST
from vispipe.jobs.summary import Summary
from vispipe.jobs.writer import Receipt
from vispipe.sources import containers
from vispipe.sources.selection import Entry

_FIRST = 10**9  # a cluster names shards by the places of files, and no job has so many


class Retry(Journal):
    """The account of a run that gives each failure's line to the input's new outcome."""

    def _prepare(self, files: Sequence[str], lines: Lines, is_finished: bool) -> list[parts.Part]:
        failed, place = list[_Failures](), -1
        for place, own in groupby(lines, itemgetter(0)):
            if (failures := _Failures(files[place]).record(own)).places or failures.is_cut:
                failed.append(failures)
        if not is_finished or place + 1 < len(files):
            raise ConfigError(
                f"{self.folder.name} holds no finished job with these inputs; "
                "run --resume without --retry-failed first"
            )
        self.sweep()
        self._total, self._new = self.summary.inputs, deque[bytes]()
        self._cut = {own.file for own in failed if own.is_cut}
        self.summary = Summary("", self.summary.succeeded)
        sieves = {own.file: own.sieve for own in failed if containers.is_container(own.file)}
        first = max([_FIRST, *(1 + int(re.split("[-.]", name)[1]) for name in self.shards)])
        divided = parts.divide([own.file for own in failed], first)
        return [part._replace(sieve=sieves.get(part.files[0], iter)) for part in divided]

    def _append(self, receipts: list[Receipt]) -> None:
        for receipt in receipts:
            self._new += receipt.lines.splitlines(keepends=True)
            self.provisional.update(receipt.shards)

    def end(self, is_complete: bool) -> None:
        if self.summary.inputs < self._total:  # a reader would take fewer lines for a loss
            self._store(self.summary.inputs)
        self.provisional.clear()
        if self._new or self._cut:
            self.manifest.replace(self._merged())
        self._store(self.summary.inputs)
        self.is_complete = True

    def _merged(self) -> Iterator[bytes]:
        """Yield the new manifest. A container's own failure gives way to any number of inputs."""
        new = self._new
        with self.folder.open(MANIFEST) as file:
            for text, old in layout.decode_lines(file):
                if old and old.source in self._cut:
                    while new and containers.holds(old.source, json.loads(new[0])["source"]):
                        yield new.popleft()
                elif old:
                    yield text if old.shard else new.popleft()


@dataclass
class _Failures:
    """Where a file's inputs failed, with what shows that a container still holds the same ones."""

    file: str
    places: set[int] = field(default_factory=set)
    count: int = 0
    digest: int = 0
    is_cut: bool = False  # a fault of the whole container follows its `count` inputs

    def record(self, lines: Lines) -> "_Failures":
        for _, line in lines:
            if line.source == self.file and containers.is_container(self.file):
                self.is_cut = True
                continue
            if not line.shard:
                self.places.add(self.count)
            self.digest = self._added(self.digest, self.count, line.source, line.columns)
            self.count += 1
        return self

    def sieve(self, found: Iterator[Entry]) -> Iterator[Entry]:
        """Yield the inputs that failed, and those that were never reached."""
        digest = 0
        for place, entry in enumerate(found):
            if place < self.count or not self.is_cut:
                digest = self._added(digest, place, entry.name, entry.kept)
            if place in self.places or (place >= self.count and self.is_cut):
                yield entry
        if digest != self.digest:
            raise ConfigError(
                f"cannot retry, since {self.file} cannot be read, or no longer holds the same "
                "inputs in the same order; the output is as it was"
            )

    def _added(self, digest: int, place: int, name: str, kept: Mapping[str, Any]) -> int:
        values = None if place in self.places else sorted(kept.items())
        return zlib.crc32(json.dumps([name, values]).encode(), digest)
