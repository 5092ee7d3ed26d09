"""Archives and tables, which are files that hold many inputs."""

import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress

from vispipe.base.errors import ConfigError, InputError, ResourceError, unknown
from vispipe.sources import archives, cells, samples, tables, urls
from vispipe.sources.patience import Patience, UnavailableError
from vispipe.sources.selection import Entry, Selection, Stretch

Stamp = tuple[int, int]  # a file's size, and the nanosecond of its last change


def is_container(file: str) -> bool:
    return urls.plain_name(file).endswith(archives.SUFFIXES + tables.SUFFIXES)


def holds(container: str, source: str) -> bool:
    """Return whether a name is that of a container's input, or of the container itself."""
    return (source + "/").startswith(container + "/")


def stamp(file: str) -> Stamp | None:
    """Return what shows that a file has changed. Of URLs, only a table is worth a request."""
    with suppress(OSError, ValueError):
        if not urls.is_url(file):
            status = os.stat(file)
            return status.st_size, status.st_mtime_ns
        if tables.is_table(file) and not urls.is_web(file):
            with urls.located(file) as (system, path):
                return int(system.size(path)), 0
    return None


def check(files: Sequence[str], selection: Selection) -> None:
    """Raise ConfigError, before any work, if the first table or the files do not suit the flags."""
    found = [file for file in files if is_container(file)]
    own = [file for file in found if tables.is_table(file)]
    if selection.column is not None and not own:
        raise ConfigError("--column is for Parquet and Arrow files, and there is none")
    if selection.keep and not found:
        raise ConfigError("--keep is for tables and archives, and there is none")
    unseen, seen = selection.keep if own == found else (), dict[str, None]()
    for table in own:
        tables.require(table)
        if urls.is_web(table):  # it would be downloaded twice
            return
        try:
            with tables.opened(table) as reader:
                if not seen:
                    cells.input_column(reader, selection)
                seen |= dict.fromkeys(reader.schema.names)
        except ConfigError as error:
            raise ConfigError(f"{table}: {error}") from None
        except Exception:  # it fails as an input, and may be the one with the columns
            return
        if not (unseen := tuple(name for name in unseen if name not in seen)):
            return
    if unseen:
        raise unknown("column for --keep", unseen[0], seen)


def contents(file: str, selection: Selection, patience: Patience, span: Stretch) -> Iterator[Entry]:
    """Yield the inputs in a span of a container, and then any fault under its own name."""
    if tables.is_table(file):
        found = _patiently(lambda n, _: tables.rows(file, selection, span.start + n), patience)
        empty = "the table has no rows"
    else:
        found = _patiently(
            lambda n, last: archives.members(file, selection, span.offset, n, last), patience
        )
        empty = f"the archive holds no input: no name ends in {', '.join(selection.suffixes)}"
    is_labelled = selection.keep and not tables.is_table(file)
    inputs = samples.labelled(file, found, selection) if is_labelled else found
    place, cause = span.start - span.lead, "it changed while it was read"
    with closing(found):
        for entry in inputs:
            if entry.name == file and (span.stop or place < span.start):
                cause = entry.item.cause
                break
            if (place := place + 1) > span.start:
                yield entry
            if place == span.stop:
                return
    if span.stop or place < span.start:  # other spans border on it, and no gap may go unnoticed
        raise UnavailableError(f"{file}: {cause}")
    if not place:
        yield Entry(file, InputError(empty))


def _patiently(
    read: Callable[[int, str | None], Generator[Entry, None, None]], patience: Patience
) -> Generator[Entry, None, None]:
    """Yield a reading's entries. After a passing failure, a new one goes on after the last."""
    given, last, pauses = 0, None, patience.pauses()
    while True:
        with closing(read(given, last)) as found:
            for entry in found:
                if isinstance(entry.item, ResourceError):
                    if (pause := next(pauses, None)) is not None:
                        break
                    entry = entry._replace(item=patience.give_up(entry.name, entry.item))
                yield entry
                given, last, pauses = given + 1, entry.name, patience.pauses()
            else:
                return
        time.sleep(pause)


def entrances(file: str, selection: Selection, step: int) -> tuple[list[Stretch], int]:
    """Return the spans to the end from each `step`-th input, if reading can begin there.

    With them comes the most inputs that such a reading may have to pass over.
    """
    spans, group = list[Stretch](), 0
    with suppress(Exception):  # the reader of the last span meets the fault, and reports it
        if tables.is_table(file) and not urls.is_web(file):
            with tables.opened(file) as reader:
                group = max(reader.groups, default=0)
                spans = [Stretch(start) for start in range(0, sum(reader.groups), step)]
        elif file.lower().endswith(".tar") and not urls.is_url(file):
            place, sample = 0, None
            for name, offset in archives.offsets(file, selection):
                if not selection.keep or sample != (sample := samples.sample_of(name)):
                    sample_offset, sample_place = offset, place
                if not selection.kept_as(name):
                    if place % step == 0:
                        spans.append(Stretch(place, None, sample_offset, place - sample_place))
                    place += 1
    return spans, group
