"""Finds the recorded batches that no longer hold: an input has changed, or a shard is damaged.

Whole batches are done again, since padding may depend on all of one, and a shard that cannot be
rewritten is dropped whole, so that no outdated row stays in the folder.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from vispipe.base.errors import ConfigError, InputError
from vispipe.base.files import is_transient
from vispipe.base.redaction import redacted
from vispipe.jobs import parts
from vispipe.jobs.parts import JobSettings, Lines, Part
from vispipe.jobs.rerun import recovery
from vispipe.jobs.storage.layout import Line
from vispipe.sources import containers, stamps, streams
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import Client
from vispipe.sources.remote.urls import Stamp

_LINES_AT_ONCE = 4096
_NAMES_SHOWN = 5
_log = logging.getLogger("vispipe")


@dataclass
class RecordedBatch:
    """The lines of a manifest that one batch gave, or a whole group of documents.

    A document that is read again may have other pages, which moves the batches after it.
    """

    part: Part
    start: int  # the index of its first input in the part
    is_group: bool
    count: int = 0
    shards: set[str] = field(default_factory=set)
    is_stale: bool = False
    is_replaced: bool = False  # all of its part is done again, and may have other inputs
    absent: str | None = None  # a file that it read, and that is gone


class _State(Enum):
    SAME = auto()
    CHANGED = auto()
    ABSENT = auto()
    UNKNOWN = auto()


class _StampedFile(NamedTuple):
    """A file, with the stamp that the manifest recorded for it."""

    file: str
    stamp: Stamp | None


def audited(settings: JobSettings, files: Sequence[str], lines: Lines) -> list[RecordedBatch]:
    """Return the manifest's batches, or raise ConfigError if a stale one cannot be done again."""
    batches: list[RecordedBatch] = []
    checksums: dict[str, int | None] = {}
    inputs = _InputCheck(files, settings.selection.client)
    recorded = _in_batches(files, lines, settings.batch_size, batches)
    while group := list(itertools.islice(recorded, _LINES_AT_ONCE)):
        inputs.check(group)
        checksums |= {line.shard: line.crc32 for _, _, line in group if line.shard}
    for batch in batches:
        if batch.part.first in inputs.replaced:
            batch.is_stale = batch.is_replaced = True
    damaged = recovery.damaged_shards(settings.folder, checksums)
    for batch in batches:
        batch.is_stale |= not damaged.isdisjoint(batch.shards)
    if not settings.output.rewrites_shards:
        _spread(batches)
    for batch in batches:
        batch.is_replaced |= batch.is_stale and batch.is_group
        if batch.is_stale and batch.absent:
            raise ConfigError(
                f"cannot resume {settings.folder.name}: a changed input or a damaged shard has "
                f"to be made again with {batch.absent}, which is gone; the output is as it was"
            )
    _tell(inputs.changed, "input file(s) have changed, and are done again")
    _tell(sorted(damaged), "shard(s) are missing or damaged, and are made again")
    _tell(inputs.unknown, "finished file(s) cannot be checked for changes, and keep their results")
    return batches


def _in_batches(
    files: Sequence[str], lines: Lines, size: int, batches: list[RecordedBatch]
) -> Iterator[tuple[RecordedBatch, int, Line]]:
    """Yield each line with its batch and its file's index, and append each batch to `batches`."""
    following = parts.divide(files, size)
    part = None
    start = 0
    for file_index, line in lines:
        while part is None or file_index >= part.first + len(part.files):
            part = next(following)
            is_group = part.is_group
            start = 0
        if start == 0 or (start % size == 0 and not is_group):
            batches.append(RecordedBatch(part, start, is_group))
        start += 1
        batches[-1].count += 1
        if line.shard:
            batches[-1].shards.add(line.shard)
        yield batches[-1], file_index, line


class _InputCheck:
    """Compares the stamps in the manifest with those that the files have."""

    def __init__(self, files: Sequence[str], client: Client) -> None:
        self.files = files
        self.client = client
        self.replaced: set[int] = set()  # the `first` of each part in which a container changed
        self.changed: dict[str, None] = {}
        self.unknown: dict[str, None] = {}
        self._states: dict[_StampedFile, _State] = {}
        self._silent_hosts: set[str] = set()

    def check(self, recorded: list[tuple[RecordedBatch, int, Line]]) -> None:
        checks = []
        for batch, file_index, line in recorded:
            file = self.files[file_index]
            is_container = containers.is_container(file)
            if line.shard or (is_container and line.stamp):
                checks.append((batch, _StampedFile(file, line.stamp), is_container))
            if line.shard and line.file:
                checks.append((batch, _StampedFile(line.file, line.file_stamp), False))
            if is_container and _is_back(file, line, self.client):
                self.replaced.add(batch.part.first)
        self._look_up({stamped for _, stamped, _ in checks})
        for batch, stamped, is_container in checks:
            state = self._states[stamped]
            if state is _State.CHANGED:
                self.changed[stamped.file] = None
                batch.is_stale = True
                if is_container:
                    self.replaced.add(batch.part.first)
            elif state is _State.ABSENT:
                batch.absent = stamped.file
            elif state is _State.UNKNOWN:
                self.unknown[stamped.file] = None

    def _look_up(self, wanted: set[_StampedFile]) -> None:
        """Find each file's state. The last call's are reused, since a container has many lines."""
        states = {stamped: self._states[stamped] for stamped in wanted & self._states.keys()}
        new = wanted - states.keys()
        remote = [stamped for stamped in new if stamped.stamp and stamps.is_remote(stamped.file)]
        states |= {stamped: self._state(stamped) for stamped in new.difference(remote)}
        if remote:
            threads = min(urls.requests_at_once(stamped.file, self.client) for stamped in remote)
            with ThreadPoolExecutor(threads, "vispipe-audit") as pool:
                states |= zip(remote, pool.map(self._state, remote), strict=True)
        self._states = states

    def _state(self, stamped: _StampedFile) -> _State:
        file = urls.outer_file(stamped.file)
        host = file.split("/")[2] if urls.is_url(file) else None
        if host in self._silent_hosts:
            return _State.UNKNOWN
        try:
            has_changed = stamps.has_changed(*stamped, self.client)
            return _State.CHANGED if has_changed else _State.SAME
        except (FileNotFoundError, NotADirectoryError):
            return _State.ABSENT
        except OSError as error:
            if host and is_transient(error) and not hasattr(error.__context__, "status"):
                self._silent_hosts.add(host)  # each of its files might cost a minute
            return _State.UNKNOWN
        except (ValueError, ConfigError):  # a manifest may hold any name
            return _State.UNKNOWN


def _is_back(container: str, line: Line, client: Client) -> bool:
    """Return whether a line says that a container was out of reach, and it can be opened."""
    if not containers.is_out_of_reach(line.error or "") or line.source != redacted(container):
        return False
    try:
        with streams.opened(container, client, reads_ahead=False):
            return True
    except InputError:
        return False


def _spread(batches: Sequence[RecordedBatch]) -> None:
    """Mark the batches that have rows in a shard which a stale one has."""
    users = defaultdict[str, list[RecordedBatch]](list)
    for batch in batches:
        for shard in batch.shards:
            users[shard].append(batch)
    dropped: list[str] = []
    for batch in batches:
        if batch.is_stale:
            dropped += batch.shards
    while dropped:
        for batch in users.pop(dropped.pop(), []):
            if not batch.is_stale:
                batch.is_stale = True
                dropped += batch.shards


def _tell(files: Iterable[str], what: str) -> None:
    if names := [redacted(file) for file in files]:
        shown = names[:_NAMES_SHOWN]
        if len(names) > _NAMES_SHOWN:
            shown.append("...")
        _log.warning(f"{len(names):,} {what}: {', '.join(shown)}")
