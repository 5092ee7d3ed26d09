"""Files that hold many inputs. Each kind is one row of `CONTAINERS`."""

import errno
import os
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

from vispipe.base.errors import ConfigError, InputError, ResourceError, unknown
from vispipe.base.redaction import redacted
from vispipe.sources import kinds, stamps
from vispipe.sources.data_sets import archives, samples
from vispipe.sources.documents import readers, sorting
from vispipe.sources.remote import urls
from vispipe.sources.remote.retries import GivenUpError, RetryPolicy, UnavailableError
from vispipe.sources.selection import FOLDER, TIME, WHOLE, Entry, Index, Portion, Selection, Span
from vispipe.sources.tables import columnar, text

_OUT_OF_REACH = re.compile(
    rf"{os.strerror(errno.ENOENT)}|{os.strerror(errno.EACCES)}"
    r"|the request failed: (40[134],|Forbidden|Access Denied|.*Permission denied)"
)

_Read = Callable[[str, Selection, RetryPolicy, Span], Generator[Entry, None, None]]


class Container(NamedTuple):
    """A kind of file that holds many inputs, and the functions that read it."""

    noun: str
    suffixes: tuple[str, ...]
    # Yields the inputs from the index `span.start - span.lead` on, as `FILE/SOMETHING`, and then
    # any fault of the whole under the file's own name. It may stop at `span.stop`.
    read: _Read
    empty: str  # the cause of its failure if it has no input
    # Says where reading can begin, for shards and clusters. It raises only ResourceError.
    index_of: Callable[[str, Selection], Index] = lambda file, selection: Index()
    # Returns a table's columns, or raises ConfigError if the inputs' cannot be told.
    columns: Callable[[str, Selection], list[str]] | None = None
    require: Callable[[str], None] = lambda file: None  # raises if a package is missing
    is_numbered: bool = False  # `read` can begin at any `span.start` with no offset
    is_searched: bool = True  # a folder may give it, and else it must be named
    since: int = 1  # the first `SEARCH_VERSION` in which it is a container
    # The type that the search gives its name, if the ending cannot tell that it is a container.
    # Such a file stands among the loose ones, and has their columns.
    marker: type[str] | None = None
    is_document: bool = False  # it often has few inputs, so a job's batches may span several


def _retried(
    read_from: Callable[[str, Selection, int, int | None], Generator[Entry, None, None]],
) -> _Read:
    """Return the `read` of a numbered container, given one that takes a start and a stop."""

    def read(
        file: str, selection: Selection, retry_policy: RetryPolicy, span: Span
    ) -> Generator[Entry, None, None]:
        start = span.start - span.lead
        return retry_policy.resumed(
            lambda given, _: read_from(file, selection, start + given, span.stop)
        )

    return read


_NO_ROWS = "the table has no rows"
# A folder gives the first kind that it has, unless it has loose inputs.
CONTAINERS = (
    Container(
        "archive",
        archives.SUFFIXES,
        samples.read,
        "the archive holds no input: no member is of a known kind",
        index_of=samples.index,
    ),
    Container(
        "table",
        columnar.SUFFIXES,
        _retried(columnar.read),
        _NO_ROWS,
        index_of=columnar.index,
        columns=columnar.columns,
        require=columnar.require,
        is_numbered=True,
    ),
    Container(
        "text table",
        text.SUFFIXES,
        _retried(text.read),
        _NO_ROWS,
        columns=text.columns,
        is_numbered=True,
        is_searched=False,  # in a folder it holds the labels of the files beside it
        since=2,
    ),
    Container(
        "PDF",
        kinds.PDFS,
        _retried(readers.PDF.read),
        "the PDF has no pages",
        index_of=readers.PDF.index,
        is_numbered=True,
        since=2,
        marker=sorting.PdfFile,
        is_document=True,
    ),
    Container(
        "TIFF",
        kinds.TIFFS,
        _retried(readers.TIFF.read),
        "the TIFF has no pages",
        index_of=readers.TIFF.index,
        is_numbered=True,
        since=2,
        marker=sorting.TiffFile,
        is_document=True,
    ),
    Container(
        "video",
        kinds.VIDEOS,
        _retried(readers.VIDEO.read),
        "the video has no frames",
        index_of=readers.VIDEO.index,
        is_numbered=True,
        since=2,
        marker=sorting.VideoFile,
    ),
)
BY_ENDING = tuple(container for container in CONTAINERS if not container.marker)
_BY_MARKER = {container.marker: container for container in CONTAINERS if container.marker}
ENDINGS = tuple(suffix for container in BY_ENDING for suffix in container.suffixes)


class LooseFile(str):
    """The name of a file that was no container by the rules with which a stored job was begun."""


def container_of(file: str) -> Container | None:
    if marked := _BY_MARKER.get(type(file)):
        return marked
    name = urls.plain_name(file)
    if not name.endswith(ENDINGS) or isinstance(file, LooseFile):
        return None
    return next(container for container in BY_ENDING if name.endswith(container.suffixes))


def is_container(file: str) -> bool:
    return container_of(file) is not None


def among(files: Iterable[str]) -> list[str]:
    """Return the containers. Loose files come by the million, so a plain path costs no call."""
    return [
        file
        for file in files
        if (type(file) is not str or "://" in file or file.lower().endswith(ENDINGS))
        and is_container(file)
    ]


def is_document(file: str) -> bool:
    marked = _BY_MARKER.get(type(file))
    return marked is not None and marked.is_document


def holds(container: str, source: str) -> bool:
    """Return whether a name is that of a container's input, or of the container itself."""
    return (source + "/").startswith(container + "/")


def is_out_of_reach(cause: str) -> bool:
    """Return whether a container's failure says only that it is absent or may not be read.

    A disk may not be mounted yet, so that says nothing about the inputs that it holds.
    """
    return _OUT_OF_REACH.match(cause) is not None


def check(files: Sequence[str], selection: Selection, takes_videos: bool = False) -> None:
    """Raise ConfigError, before any work, if the first table or the files do not suit the flags."""
    data_sets = {
        file: container
        for file in among(files)
        if (container := container_of(file)) and not container.marker
    }
    table_files = [file for file, container in data_sets.items() if container.columns]
    has_loose_files = len(data_sets) < len(files)
    if takes_videos:  # every frame has that column
        selection = selection._replace(keep=tuple(name for name in selection.keep if name != TIME))
    if selection.column is not None and not table_files:
        raise ConfigError("--column is for tables, and there is none")
    if selection.extensions and not data_sets:
        raise ConfigError(f"--keep is for tables and archives; loose files have only {FOLDER!r}")
    for file, container in data_sets.items():
        container.require(file)
    unseen = selection.extensions if has_loose_files else selection.keep
    if len(table_files) < len(data_sets):  # a name in --keep may be an extension, and not a column
        unseen = ()
    seen: dict[str, None] = {}
    for table in table_files:
        container = data_sets[table]
        assert container.columns
        if urls.is_web(table):  # it would be downloaded twice
            return
        try:
            seen |= dict.fromkeys(container.columns(table, selection))
        except ConfigError as error:
            # A shell's `photos/*` may have named a file of labels, which then fails alone.
            if seen or (has_loose_files and not container.is_searched):
                return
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
    """Yield the inputs in a span of a container, and then any fault under its own name.

    If a shard has only a portion of the container, the span counts the inputs of that.
    """
    portion = selection.portion_of(file)
    if portion is None:
        return _read(file, selection, retry_policy, span)
    index = _retried_index(file, selection, retry_policy)
    if isinstance(index, InputError):
        if span != WHOLE:
            raise UnavailableError(f"{file}: {index.cause}")
        return iter([Entry(redacted(file), index)])
    if not index.inputs:
        return _read(file, selection, retry_policy, span._replace(lead=span.start), portion)
    first, end = _bounds(index, portion)
    start = first + span.start
    stop = end if span.stop is None else first + span.stop
    if span.stop is None and portion.stop == 1:  # the last shard reads on, to meet any fault
        return _read(file, selection, retry_policy, index.span(start))
    return (
        _read(file, selection, retry_policy, index.span(start, stop)) if start < stop else iter(())
    )


def _bounds(index: Index, portion: Portion | None) -> tuple[int, int]:
    if portion is None:
        return 0, index.inputs
    return int(portion.start * index.inputs), int(portion.stop * index.inputs)


def _read(
    file: str,
    selection: Selection,
    retry_policy: RetryPolicy,
    span: Span,
    dealt: Portion | None = None,
) -> Iterator[Entry]:
    """Yield the inputs in a span of a container, or of those that are `dealt` to a portion."""
    container = container_of(file)
    assert container
    name = redacted(file)
    index = span.start - span.lead  # of the next input
    cause = "it changed while it was read"
    with closing(container.read(file, selection, retry_policy, span)) as reading:
        for entry in _dealt(name, reading, dealt) if dealt else reading:
            if entry.name == name:
                cause = entry.content.cause
                if span.stop or index < span.start:
                    break
                if span.start and is_out_of_reach(cause):  # an earlier run has read part of it
                    retry_policy.give_up(name, entry.content)
            index += 1
            if index > span.start:
                yield entry
            if index == span.stop:
                return
    if span.stop or index < span.start:  # other spans border on it, and no gap may go unnoticed
        raise UnavailableError(f"{name}: {cause}")
    if not index and (dealt is None or dealt.is_dealt(0)):
        yield Entry(name, InputError(container.empty))


def _dealt(name: str, inputs: Iterator[Entry], portion: Portion) -> Iterator[Entry]:
    """Yield a portion's inputs. One shard reports damage, and each what only it may have met."""
    for index, entry in enumerate(inputs):
        fault = entry.content if entry.name == name else None
        is_own = fault and (isinstance(fault, GivenUpError) or is_out_of_reach(fault.cause))
        if is_own or portion.is_dealt(index):
            yield entry


def _retried_index(
    file: str, selection: Selection, retry_policy: RetryPolicy
) -> Index | InputError:
    """Return a container's index. Shards that disagreed on it would lose inputs between them."""
    version = stamps.of_path(file)
    # An actor indexes a local file once for all its spans.
    index_of = _cached_index if version else _index
    pauses = retry_policy.pauses()
    while True:
        try:
            return index_of(file, selection.uncounted, version)
        except ResourceError as error:
            if (pause := next(pauses, None)) is None:
                return retry_policy.give_up(redacted(file), error)
        time.sleep(pause)


def _index(file: str, selection: Selection, version: object = None) -> Index:
    container = container_of(file)
    assert container
    return container.index_of(file, selection)


_cached_index: Callable[..., Index] = lru_cache(1)(_index)


def _index_or_empty(file: str, selection: Selection) -> Index:
    try:
        return _index(file, selection)
    except ResourceError:  # the one task that it then gives meets the fault again
        return Index()


def split_points(file: str, selection: Selection, step: int) -> tuple[list[Span], int]:
    """Return the spans to the end from each `step`-th input, if reading can begin there.

    The second result is the most inputs that such a reading may have to pass over.
    """
    index = _index_or_empty(file, selection)
    first, end = _bounds(index, selection.portion_of(file))
    spans = [index.span(start)._replace(start=start - first) for start in range(first, end, step)]
    return spans, index.group_rows


def input_count(file: str, selection: Selection) -> int:
    """Return how many entries a loose file or a document gives. A fault of the whole is one."""
    if not is_container(file):
        return 1
    index = _index_or_empty(file, selection)
    portion = selection.portion_of(file)
    if not index.inputs:
        return int(portion is None or portion.is_dealt(0))
    first, end = _bounds(index, portion)
    return end - first + (index.is_cut and end == index.inputs)
