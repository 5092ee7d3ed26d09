"""Divides a job into parts, and finds what is left of them after the lines of a manifest.

A part is a group of documents, one container of another kind, or the loose files between those.
Batches are counted from its start, so they are the same in one run, in a resumed one and on a
cluster. Groups are cut by the number of files, which is known without opening any.
"""

import itertools
import os
import sys
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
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
# Changes which inputs there are, or what they hold. It must survive pickling.
Sieve = Callable[[Iterator[Entry]], Iterator[Entry]]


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
    """Consecutive files whose inputs share batches."""

    first: int  # the index of its first file among the job's files
    files: Sequence[str]
    done: Sequence[str] = ()  # its first inputs, which the manifest has already
    span: Span = WHOLE  # it starts with a batch in the first file, and stops in the last
    finished: Sequence[int] = ()  # for each of a group's first files, its inputs, if all are done
    sieve: Sieve = iter
    file_sieves: Mapping[str, Sieve] = {}  # for the inputs of single containers

    @property
    def is_loose(self) -> bool:
        return not containers.among(self.files)

    @property
    def is_group(self) -> bool:
        return any(map(containers.is_document, self.files))

    def span_of(self, index: int) -> Span:
        """Return the span of one of its files."""
        span = WHOLE if index else self.span
        return span._replace(stop=self.span.stop if index == len(self.files) - 1 else None)


def divide(files: Sequence[str], batch_size: int, first: int = 0) -> Iterator[Part]:
    alone = {file for file in containers.among(files) if not containers.is_document(file)}
    for are_alone, run in itertools.groupby(files, alone.__contains__):
        for part_files in ([file] for file in run) if are_alone else _grouped([*run], batch_size):
            yield Part(first, part_files)
            first += len(part_files)


def _grouped(files: list[str], size: int) -> Iterator[list[str]]:
    """Cut loose files and documents after every `size`, and join the pieces with no document.

    So neither a document's length nor a TIFF that gains pages moves the batches of other pieces.
    """
    loose: list[str] = []
    for start in range(0, len(files), size):
        piece = files[start : start + size]
        if any(map(containers.is_document, containers.among(piece))):
            yield from filter(None, (loose, piece))
            loose = []
        else:
            loose += piece
    if loose:
        yield loose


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

    The exceptions are the last one, if the job is not finished or if it has no stamp, and the
    documents in a batch that is not whole.
    """
    last = -1  # the index of the last file that has a line
    line = None
    names = deque[str]()  # of that file's inputs, unless they are numbered
    latest = deque[str](maxlen=min(batch_size, sys.maxsize))  # the names of one batch
    counts = array("q", [0]) * len(files)  # of each file's lines
    for file_index, line in lines:
        if file_index != last:
            last = file_index
            container = containers.container_of(files[file_index])
            is_numbered = container is not None and container.is_numbered
            names.clear()
        if not is_numbered:
            names.append(line.source)
        latest.append(line.source)
        counts[file_index] += 1
    # Whether a container was read last, and no fault has ended it.
    is_open = line is not None and line.source != redacted(files[last])
    left = []
    for part in divide(files, batch_size):
        count = last + 1 - part.first  # of the files from this part's first on that have lines
        if count <= 0:
            left.append(part)
        elif count > len(part.files):
            continue
        elif part.is_loose:
            if count < len(part.files):
                start = count - count % batch_size
                done = [redacted(file) for file in part.files[start:count]]
                left.append(Part(part.first + start, part.files[start:], done))
        elif part.is_group or is_numbered:
            finished = count - (is_open and not is_finished)
            if finished < len(part.files):
                in_part = counts[part.first : last + 1]
                done = list(latest)[len(latest) - sum(in_part) % batch_size :]
                left.append(_from_batch(part, sum(in_part) - len(done), done, in_part[:finished]))
        elif line and is_open and (not is_finished or _may_have_grown(part.files[0], line)):
            left.append(part._replace(done=list(names)))
    return left


def _from_batch(part: Part, start: int, done: list[str], counts: Iterable[int]) -> Part:
    """Return a part from its input `start` on. `counts` has the inputs of its finished files."""
    finished = deque(counts)
    passed = 0
    while finished and finished[0] <= start:
        start -= finished.popleft()
        passed += 1
    if finished:
        finished[0] -= start
    return Part(part.first + passed, part.files[passed:], done, Span(start), list(finished))


def _may_have_grown(archive: str, last: Line) -> bool:
    """Return whether only reading a finished archive can tell that it has no more members."""
    return last.stamp is None and os.path.isfile(archive)


def changed(recorded: str | None, present: str | None) -> ConfigError:
    now = "they now end" if present is None else f"there is now {present}"
    return ConfigError(
        f"cannot resume, since the inputs have changed: where the job had {recorded}, {now}; "
        "give the same inputs, or start again with --overwrite"
    )
