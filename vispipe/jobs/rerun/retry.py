"""Tries a finished job's failed inputs again."""

import json
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from vispipe.base.errors import ConfigError
from vispipe.base.redaction import redacted
from vispipe.jobs import parts
from vispipe.jobs.journal import Revision
from vispipe.jobs.parts import Lines
from vispipe.jobs.rerun import recovery
from vispipe.jobs.summary import Summary
from vispipe.sources import containers, stamps
from vispipe.sources.data_sets import kept
from vispipe.sources.selection import Entry

_log = logging.getLogger("vispipe")


class Retry(Revision):
    """The journal of a run that replaces each failure's line with the input's new outcome."""

    def _prepare(self, files: Sequence[str], lines: Lines, is_finished: bool) -> list[parts.Part]:
        failed: list[_Failures] = []
        file_index = -1
        for file_index, file_lines in groupby(_noting_changes(files, lines), itemgetter(0)):
            failures = _Failures(files[file_index]).record(file_lines)
            if failures.indices or failures.is_cut:
                failed.append(failures)
        damaged = recovery.damaged_shards(self.folder, self.checksums)
        unreached = set(files[file_index + 1 :]) - self.settings.shared_files
        if damaged or not is_finished or unreached:
            raise ConfigError(
                f"{self.folder.name} holds no finished job with these inputs and whole shards; "
                "run --resume without --retry-failed first"
            )
        self.sweep()
        self._cut = {redacted(failures.file) for failures in failed if failures.is_cut}
        self.out_of_reach.clear()
        self.summary = Summary("", self.summary.succeeded)
        sieves = {
            failures.file: failures.sieve
            for failures in failed
            if containers.is_container(failures.file)
        }
        failed_files = [failures.file for failures in failed]
        return [
            part._replace(file_sieves={file: sieves[file] for file in part.files if file in sieves})
            for part in parts.divide(
                failed_files, self.settings.batch_size, self._first_free_index()
            )
        ]

    def end(self, is_through: bool) -> None:
        self.is_through = True
        if self._new or self._cut or self._has_secrets:
            self._replace_manifest(self._merged(), self.summary.inputs)
        else:
            self.store.finish()
            self._store(self.summary.inputs)

    def _merged(self) -> Iterator[bytes]:
        """Yield the new manifest. A container's own failure gives way to any number of inputs."""
        new = self._new
        for text, old in self._stored_lines():
            if old.source in self._cut:
                while new and containers.holds(old.source, json.loads(new[0])["source"]):
                    yield new.popleft()
            else:
                yield text if old.shard else new.popleft()


def _noting_changes(files: Sequence[str], lines: Lines) -> Lines:
    """Yield the lines, and then say how many local files have changed since they succeeded."""
    changed = 0
    checked = None
    for file_index, line in lines:
        if line.shard and file_index != checked and not stamps.is_remote(files[file_index]):
            checked = file_index
            with suppress(OSError, ValueError):
                changed += stamps.has_changed(files[file_index], line.stamp)
        yield file_index, line
    if changed:
        _log.warning(f"{changed:,} file(s) that succeeded have changed; --resume does them again")


@dataclass
class _Failures:
    """Where a file's inputs failed, with what shows that a container still holds the same ones."""

    file: str
    indices: set[int] = field(default_factory=set)  # of the failed inputs in the file
    count: int = 0
    digest: int = 0  # of the inputs' names and kept values, in order
    is_cut: bool = False  # a fault of the whole container follows its `count` inputs

    def record(self, lines: Lines) -> "_Failures":
        for _, line in lines:
            if line.source == redacted(self.file) and containers.is_container(self.file):
                self.is_cut = True
                continue
            if not line.shard:
                self.indices.add(self.count)
            self.digest = self._added(self.digest, self.count, line.source, line.columns)
            self.count += 1
        return self

    def sieve(self, inputs: Iterator[Entry]) -> Iterator[Entry]:
        """Yield the inputs that failed, and those that were never reached."""
        digest = 0
        for index, entry in enumerate(inputs):
            if index < self.count or not self.is_cut:
                digest = self._added(digest, index, entry.name, kept.columns_to_json(entry.columns))
            was_never_reached = self.is_cut and index >= self.count
            if index in self.indices or was_never_reached:
                yield entry
        if digest != self.digest:
            raise ConfigError(
                f"cannot retry, since {self.file} cannot be read, or no longer holds the same "
                "inputs in the same order; the output is as it was"
            )

    def _added(self, digest: int, index: int, name: str, columns: Mapping[str, Any]) -> int:
        values = None if index in self.indices else sorted(columns.items())
        return zlib.crc32(json.dumps([name, values]).encode(), digest)
