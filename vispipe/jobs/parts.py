"""Divides a job into parts, and finds what is left of them after the lines of a manifest.

A part is one container, or the loose files between two. Batches are counted from its start, so
they are the same in one run, in a resumed one and on a cluster.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from vispipe.base.errors import ConfigError
from vispipe.config.model import Config
from vispipe.jobs.folders import Folder
from vispipe.jobs.layout import Line
from vispipe.sources import containers, tables
from vispipe.sources.patience import Patience
from vispipe.sources.selection import WHOLE, Entry, Selection, Stretch


class JobSettings(NamedTuple):
    """All that a process needs to work on a part."""

    config: Config
    fingerprint: str
    folder: Folder
    batch_size: int
    max_shard_bytes: int
    stop_at_error: bool
    patience: Patience
    selection: Selection


class Part(NamedTuple):
    first: int  # its first file's place among the job's
    files: Sequence[str]
    done: Sequence[str] = ()  # its first inputs, which the manifest has already
    span: Stretch = WHOLE  # of a container, from the start of a batch
    # Changes which inputs the part has, or what they hold. It must survive pickling.
    sieve: Callable[[Iterator[Entry]], Iterator[Entry]] = iter


def divide(files: Sequence[str], first: int = 0) -> Iterator[Part]:
    for are_containers, group in itertools.groupby(files, containers.is_container):
        for own in ([file] for file in group) if are_containers else [list(group)]:
            yield Part(first, own)
            first += len(own)


def matched(files: Sequence[str], lines: Iterable[Line]) -> Iterator[tuple[int, Line]]:
    """Yield a manifest's lines, each with the place of the file that it came from."""
    place, container = -1, None
    for line in lines:
        if not (container and containers.holds(container, line.source)):
            place += 1
            file = files[place] if place < len(files) else None
            container = file if file and containers.is_container(file) else None
            if not (containers.holds(container, line.source) if container else file == line.source):
                raise changed(line.source, file)
        yield place, line


def remaining(
    files: Sequence[str], lines: Iterable[tuple[int, Line]], batch_size: int, is_finished: bool
) -> list[Part]:
    """Return what is left after the `matched` lines. No finished container is opened again.

    An archive that ended a job is the exception, since members may have been appended to it.
    """
    last, line, names = -1, None, list[str]()
    for place, line in lines:
        if place != last:
            last, names, is_table = place, [], tables.is_table(files[place])
        names += [] if is_table else [line.source]  # the last row's number tells of all others
    left = []
    for part in divide(files):
        count, file = last + 1 - part.first, part.files[0]
        if count <= 0:
            left.append(part)
        elif count < len(part.files):
            start = count - count % batch_size
            left.append(Part(part.first + start, part.files[start:], part.files[start:count]))
        elif line and part.first == last and line.source != file:  # no fault has ended it
            if not is_table:
                left.append(part._replace(done=names))
            elif not is_finished:
                left.append(_rest_of_table(part, line, batch_size))
    return left


def _rest_of_table(part: Part, last: Line, batch_size: int) -> Part:
    table, _, row = last.source.rpartition("/")
    if table != part.files[0] or not row.isdecimal():
        raise changed(last.source, part.files[0])
    if last.stamp and (now := containers.stamp(table)) and now != last.stamp:
        seconds = f"{last.stamp[1] // 10**9}.{last.stamp[1] % 10**9:09}"
        remedy = f"if it is a mere copy, `touch -d @{seconds}` it, or else "
        raise ConfigError(
            f"cannot resume, since {table} has changed and its rows are known only by number; "
            f"{remedy * (now[0] == last.stamp[0])}start again with --overwrite"
        )
    count = int(row) + 1
    start = count - count % batch_size
    return part._replace(done=[f"{table}/{n}" for n in range(start, count)], span=Stretch(start))


def changed(recorded: str | None, found: str | None) -> ConfigError:
    now = "they now end" if found is None else f"there is now {found}"
    return ConfigError(
        f"cannot resume, since the inputs have changed: where the job had {recorded}, {now}; "
        "give the same inputs, or start again with --overwrite"
    )
