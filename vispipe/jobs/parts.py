"""Divides a job into parts, and finds what is left of them after the lines of a manifest.

A part is one container, or the loose files between two. Batches are counted from its start, so
they are the same in one run, in a resumed one and on a cluster.
"""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from vispipe.base.errors import ConfigError
from vispipe.base.redaction import redacted
from vispipe.config.model import Config
from vispipe.jobs.outputs.interface import Output
from vispipe.jobs.storage.folders import Folder
from vispipe.jobs.storage.layout import Line
from vispipe.jobs.workers import PipelineSource
from vispipe.sources import containers
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.selection import WHOLE, Entry, Selection, Span
from vispipe.sources.sharding import Division, Shard

Lines = Iterable[tuple[int, Line]]  # each with the index of its file


class JobSettings(NamedTuple):
    """All that a process needs to work on a part."""

    config: Config
    fingerprint: str
    folder: Folder
    batch_size: int
    source: PipelineSource
    output: Output
    stop_at_error: bool
    retry_policy: RetryPolicy
    selection: Selection
    division: Division | None  # of a shard

    @property
    def shard(self) -> Shard | None:
        return self.division.shard if self.division else None

    @property
    def shared_files(self) -> set[str]:
        """The containers of which other shards have portions. This one's may be empty."""
        return {portion.file for portion in self.selection.portions}


class Part(NamedTuple):
    """One container, or consecutive loose files."""

    first: int  # the index of its first file among the job's files
    files: Sequence[str]
    done: Sequence[str] = ()  # its first inputs, which the manifest has already
    span: Span = WHOLE  # of a container, from the start of a batch
    # Changes which inputs the part has, or what they hold. It must survive pickling.
    sieve: Callable[[Iterator[Entry]], Iterator[Entry]] = iter


def divide(files: Sequence[str], first: int = 0) -> Iterator[Part]:
    for are_containers, group in itertools.groupby(files, containers.is_container):
        consecutive = list(group)
        files_of_parts = [[file] for file in consecutive] if are_containers else [consecutive]
        for part_files in files_of_parts:
            yield Part(first, part_files)
            first += len(part_files)


def matched(
    files: Sequence[str], lines: Iterable[Line], may_be_empty: Container[str]
) -> Iterator[tuple[int, Line]]:
    """Yield a manifest's lines, each with the index of the file that it came from."""
    file_index = -1
    container = None
    for line in lines:
        is_match = container and containers.holds(container, line.source)
        while not is_match:
            file_index += 1
            if file_index == len(files):
                raise changed(line.source, None)
            file = redacted(files[file_index])
            container = file if containers.is_container(files[file_index]) else None
            is_match = containers.holds(file, line.source) if container else file == line.source
            if not is_match and files[file_index] not in may_be_empty:
                raise changed(line.source, file)
        yield file_index, line


def remaining(files: Sequence[str], lines: Lines, batch_size: int, is_finished: bool) -> list[Part]:
    """Return what is left after the `matched` lines. No finished container is opened again.

    The last one is the exception if the job is not finished, or if it has no stamp.
    """
    last = -1  # the index of the last file that has a line
    line = None
    names = deque[str]()  # of that file's inputs; of a table, only one batch of them
    in_last_file = 0
    for file_index, line in lines:
        if file_index != last:
            last = file_index
            in_last_file = 0
            container = containers.container_of(files[file_index])
            is_numbered = container is not None and container.is_numbered
            names = deque(maxlen=min(batch_size, sys.maxsize) if is_numbered else None)
        names.append(line.source)
        in_last_file += 1
    left = []
    for part in divide(files):
        count = last + 1 - part.first  # of the files from this part's first on that have lines
        if count <= 0:
            left.append(part)
        elif count < len(part.files):
            start = count - count % batch_size
            done = [redacted(file) for file in part.files[start:count]]
            left.append(Part(part.first + start, part.files[start:], done))
        elif line and part.first == last and line.source != redacted(part.files[0]):
            # This container was read last, and no fault has ended it.
            if not is_numbered:
                if not is_finished or _may_have_grown(part.files[0], line):
                    left.append(part._replace(done=list(names)))
            elif not is_finished:
                in_batch = in_last_file % batch_size
                done = list(names)[len(names) - in_batch :]
                left.append(part._replace(done=done, span=Span(in_last_file - in_batch)))
    return left


def _may_have_grown(archive: str, last: Line) -> bool:
    """Return whether only reading a finished archive can tell that it has no more members."""
    return last.stamp is None and os.path.isfile(archive)


def changed(recorded: str | None, present: str | None) -> ConfigError:
    now = "they now end" if present is None else f"there is now {present}"
    return ConfigError(
        f"cannot resume, since the inputs have changed: where the job had {recorded}, {now}; "
        "give the same inputs, or start again with --overwrite"
    )
