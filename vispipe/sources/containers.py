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
from vispipe.sources.selection import WHOLE, Entry, Selection, Span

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
    """Return whether a container's failure says only that it is absent or may not be read.

    A disk may not be mounted yet, so that says nothing about the inputs that it holds.
    """
    return _OUT_OF_REACH.match(cause) is not None


def check(files: Sequence[str], selection: Selection) -> None:
    """Raise ConfigError, before any work, if the first table or the files do not suit the flags."""
    container_files = [file for file in files if is_container(file)]
    table_files = [file for file in container_files if tables.is_table(file)]
    if selection.column is not None and not table_files:
        raise ConfigError("--column is for Parquet and Arrow files, and there is none")
    if selection.keep and not container_files:
        raise ConfigError("--keep is for tables and archives, and there is none")
    # With an archive among the files, a name in --keep may be an extension and not a column.
    unseen = selection.keep if table_files == container_files else ()
    seen: dict[str, None] = {}
    for table in table_files:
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
        unseen = tuple(name for name in unseen if name not in seen)
        if not unseen:
            return
    if unseen:
        raise unknown("column for --keep", unseen[0], seen)


def contents(
    file: str, selection: Selection, retry_policy: RetryPolicy, span: Span
) -> Iterator[Entry]:
    """Yield the inputs in a span of a container, and then any fault under its own name."""
    name = redacted(file)
    if tables.is_table(file):
        reading = _with_retries(
            lambda n, _: tables.rows(file, selection, span.start + n), retry_policy
        )
        inputs: Iterator[Entry] = reading
        empty = "the table has no rows"
    else:
        # What lies in a span was counted when the archive was cut.
        counting = selection if span == WHOLE else selection._replace(left_out=None)
        reading = _with_retries(
            partial(archives.members, file, counting, span.offset), retry_policy
        )
        inputs = reading
        if selection.keep:
            uncounted = selection._replace(left_out=None)
            labels = partial(_label_index, file, uncounted, retry_policy, span)
            inputs = samples.labelled(name, reading, selection, labels)
        empty = "the archive holds no input: no member is of a known kind"
    index = span.start - span.lead  # of the next input in the container
    cause = "it changed while it was read"
    with closing(reading):
        for entry in inputs:
            if entry.name == name:
                cause = entry.item.cause
                if span.stop or index < span.start:
                    break
                if span.start and is_out_of_reach(cause):  # an earlier run has read part of it
                    retry_policy.give_up(name, entry.item)
            index += 1
            if index > span.start:
                yield entry
            if index == span.stop:
                return
    if span.stop or index < span.start:  # other spans border on it, and no gap may go unnoticed
        raise UnavailableError(f"{name}: {cause}")
    if not index:
        yield Entry(name, InputError(empty))


def _label_index(
    file: str, selection: Selection, retry_policy: RetryPolicy, span: Span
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
    given = 0
    last = None
    pauses = retry_policy.pauses()
    while True:
        with closing(read(given, last)) as reading:
            for entry in reading:
                if isinstance(entry.item, ResourceError):
                    if (pause := next(pauses, None)) is not None:
                        break
                    entry = entry._replace(item=retry_policy.give_up(entry.name, entry.item))
                yield entry
                given += 1
                last = entry.name
                pauses = retry_policy.pauses()
            else:
                return
        time.sleep(pause)


def split_points(file: str, selection: Selection, step: int) -> tuple[list[Span], int]:
    """Return the spans to the end from each `step`-th input, if reading can begin there.

    The second result is the most inputs that such a reading may have to pass over: the table rows
    in the largest Parquet row group.
    """
    spans: list[Span] = []
    group_rows = 0
    with suppress(Exception):  # the reader of the last span meets the fault, and reports it
        if tables.is_table(file) and not urls.is_web(file):
            with tables.opened(file) as reader:
                if cells.holds_lists(reader, cells.input_column(reader, selection)):
                    return [], 0
                group_rows = max(reader.groups, default=0)
                spans = [Span(start) for start in range(0, sum(reader.groups), step)]
        elif file.lower().endswith(".tar") and not urls.is_url(file):
            for span in _tar_split_points(file, selection, step):
                spans.append(span)  # those before a fault are kept
    return spans, group_rows


def _tar_split_points(tar: str, selection: Selection, step: int) -> Iterator[Span]:
    """Yield a span for each `step`-th input. With labels, reading begins at its sample's start."""
    index = 0
    last_sample = None
    for name, offset in archives.offsets(tar, selection):
        sample = samples.sample_of(name)
        if not selection.keep or sample != last_sample:
            sample_offset = offset
            sample_start = index
        last_sample = sample
        if not selection.kept_as(name):
            if index % step == 0:
                yield Span(index, offset=sample_offset, lead=index - sample_start)
            index += 1
