"""Archives and tables, which are files that hold many inputs."""

import errno
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial

from vispipe.base.errors import ConfigError, InputError, ResourceError, unknown
from vispipe.base.redaction import redacted
from vispipe.sources import stamps
from vispipe.sources.data_sets import archives, cells, samples, tables
from vispipe.sources.remote import urls
from vispipe.sources.remote.retries import RetryPolicy, UnavailableError
from vispipe.sources.selection import WHOLE, Entry, Selection, Stretch

_OUT_OF_REACH = re.compile(
    rf"{os.strerror(errno.ENOENT)}|{os.strerror(errno.EACCES)}"
    r"|the request failed: (40[134],|Forbidden|Access Denied|.*Permission denied)"
)


def is_container(file: str) -> bool:
    return urls.plain_name(file).endswith(archives.SUFFIXES + tables.SUFFIXES)


def holds(container: str, source: str) -> bool:
    """Return whether a name is that of a container's input, or of the container itself."""
    return (source + "/").startswith(container + "/")


def is_out_of_reach(cause: str) -> bool:
    """Return whether a container's failure says only that it is absent or shut.

    A disk may not be mounted yet, so that says nothing about the inputs that it holds.
    """
    return _OUT_OF_REACH.match(cause) is not None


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


def contents(
    file: str, selection: Selection, retry_policy: RetryPolicy, span: Stretch
) -> Iterator[Entry]:
    """Yield the inputs in a span of a container, and then any fault under its own name."""
    name = redacted(file)
    if tables.is_table(file):
        found = _with_retries(
            lambda n, _: tables.rows(file, selection, span.start + n), retry_policy
        )
        inputs: Iterator[Entry] = found
        empty = "the table has no rows"
    else:
        # What lies in a span was counted when the archive was cut.
        counting = selection if span == WHOLE else selection._replace(left_out=None)
        inputs = found = _with_retries(
            partial(archives.members, file, counting, span.offset), retry_policy
        )
        if selection.keep:
            index = partial(
                _label_index, file, selection._replace(left_out=None), retry_policy, span
            )
            inputs = samples.labelled(name, found, selection, index)
        empty = "the archive holds no input: no member is of a known kind"
    place, cause = span.start - span.lead, "it changed while it was read"
    with closing(found):
        for entry in inputs:
            if entry.name == name:
                cause = entry.item.cause
                if span.stop or place < span.start:
                    break
                if span.start and is_out_of_reach(cause):  # an earlier run has read part of it
                    retry_policy.give_up(name, entry.item)
            if (place := place + 1) > span.start:
                yield entry
            if place == span.stop:
                return
    if span.stop or place < span.start:  # other spans border on it, and no gap may go unnoticed
        raise UnavailableError(f"{name}: {cause}")
    if not place:
        yield Entry(name, InputError(empty))


def _label_index(
    file: str, selection: Selection, retry_policy: RetryPolicy, span: Stretch
) -> samples.LabelIndex:
    """Return an archive's labels. An actor reads them once for all its spans of one file."""
    read = _read_labels if span == WHOLE else _labels_of_spans
    return read(file, selection, retry_policy, stamps.after_reading(file, time.time_ns()))


def _read_labels(
    file: str, selection: Selection, retry_policy: RetryPolicy, version: object
) -> samples.LabelIndex:
    read = partial(archives.members, file, selection, 0, reads_inputs=False)
    return samples.LabelIndex(redacted(file), _with_retries(read, retry_policy), selection)


_labels_of_spans: Callable[..., samples.LabelIndex] = lru_cache(1)(_read_labels)


def _with_retries(
    read: Callable[[int, str | None], Generator[Entry, None, None]], retry_policy: RetryPolicy
) -> Generator[Entry, None, None]:
    """Yield a reading's entries. After a transient error, a new one goes on after the last."""
    given, last, pauses = 0, None, retry_policy.pauses()
    while True:
        with closing(read(given, last)) as found:
            for entry in found:
                if isinstance(entry.item, ResourceError):
                    if (pause := next(pauses, None)) is not None:
                        break
                    entry = entry._replace(item=retry_policy.give_up(entry.name, entry.item))
                yield entry
                given, last, pauses = given + 1, entry.name, retry_policy.pauses()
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
                if cells.holds_lists(reader, cells.input_column(reader, selection)):
                    return [], 0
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
