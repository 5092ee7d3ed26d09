"""Streams the rows of Parquet and Arrow files. Whatever cannot be read comes out as an error.

pyarrow is optional, so it is imported only once there is a table to read.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import accumulate, chain, islice, pairwise, repeat, starmap
from typing import IO, Any, TypeVar

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.files import is_transient
from vispipe.base.redaction import redacted
from vispipe.sources import streams
from vispipe.sources.data_sets import cells, pages
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import Client
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.selection import Entry, Index, Selection, Span

SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather")
_PIECE_ROWS = 64
_PIECE_BYTES = 8 << 20
# Writers put up to 1,024 images in one page, whose reading must overlap the work on the last.
_PIECES_AHEAD = 16
# One thread reads less than a disk can write, so several each take a row group, if those are small.
# The rows count too, since a dictionary stores equal images only once.
_READERS = 3
_SMALL_GROUP_BYTES = 32 << 20
_SMALL_GROUP_ROWS = 256
# Without a buffer, pyarrow reads a row group's whole column at once.
_LOCAL_BUFFER_BYTES = 64 << 10
_REMOTE_BUFFER_BYTES = 4 << 20

# A table row, with the record batch that begins there or else the InputError of that one lost row.
_Piece = tuple[int, Any]
T = TypeVar("T")


def is_table(file: str) -> bool:
    return urls.plain_name(file).endswith(SUFFIXES)


def require(table: str) -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise ConfigError(f"{table}: tables need another package: pip install pyarrow") from None


def columns(table: str, selection: Selection) -> list[str]:
    with opened(table, selection.client) as reader:
        cells.input_column(reader, selection)
        return list(reader.schema.names)


def index(table: str, selection: Selection) -> Index:
    """Return the number of rows of a Parquet file, if each row is one input."""
    if urls.is_web(table):  # each reader would download all of it
        return Index()
    try:
        with opened(table, selection.client) as reader:
            if cells.holds_lists(reader, cells.input_column(reader, selection)):
                return Index()
            return Index(sum(reader.groups), group_rows=max(reader.groups, default=0))
    except Exception as error:
        if isinstance(fault := fault_of(error), ResourceError):
            raise fault from None
        return Index()  # whoever reads it meets the fault, and reports it


def read(
    table: str, selection: Selection, retry_policy: RetryPolicy, span: Span
) -> Generator[Entry, None, None]:
    start = span.start - span.lead
    return retry_policy.resumed(lambda given, _: _rows(table, selection, start + given, span.stop))


def _rows(
    table: str, selection: Selection, start: int, stop: int | None
) -> Generator[Entry, None, None]:
    """Yield each input from the index `start` on, and then any fault of the whole.

    Their names are `TABLE/ROW` or, in a column of lists, `TABLE/ROW/INDEX`. Reading may end at
    `stop`.
    """
    stamp = None
    try:
        with opened(table, selection.client) as reader:
            stamp = reader.stamp
            schema = reader.schema
            column = cells.input_column(reader, selection)
            names = cells.wanted_columns(table, schema.names, column, selection)
            types = {name: schema.field(name).type for name in names if name in selection.keep}
            convert = partial(_entries, cells.Rows(table, selection, column, stamp, types))
            skipped = 0
            if cells.holds_lists(reader, column):  # only reading tells in which row an input lies
                skipped = start
                start = 0
            with (
                closing(reader.pieces(names, start, stop)) as pieces,
                closing(_ahead(starmap(convert, pieces), _PIECES_AHEAD)) as entry_lists,
            ):
                yield from islice(chain.from_iterable(entry_lists), skipped, None)
    except Exception as error:
        yield Entry(redacted(table), fault_of(error), stamp=stamp)


def _entries(rows: cells.Rows, first: int, piece: Any) -> list[Entry]:
    if isinstance(piece, InputError):
        return [rows.entry(first, piece)]
    return rows.of_batch(first, piece)


@contextmanager
def opened(table: str, client: Client) -> Iterator["_Parquet | _Arrow"]:
    """Give the reader for a table's content, whatever its name says."""
    import pyarrow as pa

    with ExitStack() as stack:
        file = stack.enter_context(streams.opened(table, client, jumps=True, reads_ahead=False))
        stamp = streams.stamp_of(file)
        magic = file.read(6)
        file.seek(0)
        is_local = not urls.is_url(table)
        if is_local:  # this saves two copies of every byte
            file = stack.enter_context(pa.OSFile(os.fsencode(table)))
        is_parquet = magic.startswith(b"PAR")
        reader = _Parquet(file, is_local) if is_parquet else _Arrow(file, magic == b"ARROW1")
        reader.stamp = stamp
        yield reader


def fault_of(error: Exception) -> InputError:
    """Return what a failure to read a table means. pyarrow raises OSError for damage too."""
    if isinstance(error, InputError):
        return error.named(None)
    # Only a damaged length asks for 100 GB at once.
    if isinstance(error, MemoryError) and not re.search(r"\d{12}", str(error)):
        return ResourceError("there is not enough memory to read it")
    if isinstance(error, OSError) and is_transient(error):
        return ResourceError(os.strerror(error.errno or 0))
    if isinstance(error, ConfigError):
        return InputError(str(error))
    cause = " ".join(str(error).split()) or repr(error)
    return InputError(f"the table is truncated or damaged: {cause}")


class _Parquet:
    """A Parquet file, with the number of rows in each of its row `groups`."""

    stamp: Stamp | None

    def __init__(self, file: IO[bytes], is_local: bool) -> None:
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile

        self._source = file if is_local else pa.PythonFile(file, "r")
        self._open = partial(
            ParquetFile,
            buffer_size=_LOCAL_BUFFER_BYTES if is_local else _REMOTE_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self.file = self._open(self._source)
        self.schema = self.file.schema_arrow
        self.footer = self.file.metadata
        self.groups = [self.footer.row_group(n).num_rows for n in range(self.file.num_row_groups)]
        if sum(self.groups) != self.footer.num_rows or min(self.groups, default=0) < 0:
            raise ValueError("its counts of rows disagree")
        self._sizes = [self.footer.row_group(n).total_byte_size for n in range(len(self.groups))]
        self._is_shared = is_local and all(
            size <= _SMALL_GROUP_BYTES and count <= _SMALL_GROUP_ROWS
            for size, count in zip(self._sizes, self.groups, strict=True)
        )

    def pieces(
        self, names: Sequence[str], start: int, stop: int | None
    ) -> Generator[_Piece, None, None]:
        """Yield the rows from `start` to at least `stop`, which other threads read meanwhile."""
        stop = self.footer.num_rows if stop is None else stop
        bounds = pairwise(accumulate(self.groups, initial=0))
        groups = (
            self._group(group, names, first_row, start, stop)
            for group, (first_row, end_row) in enumerate(bounds)
            if min(end_row, stop) > max(first_row, start)
        )
        if self._is_shared:
            tasks = (partial(list[_Piece], group) for group in groups)
            with closing(_in_order(tasks, _READERS, _READERS)) as piece_lists:
                yield from chain.from_iterable(piece_lists)
        else:
            yield from _ahead(chain.from_iterable(groups), 2)

    def _group(
        self, group: int, names: Sequence[str], first_row: int, start: int, stop: int
    ) -> Iterator[_Piece]:
        """Yield a row group's table rows from `start` on. Damage loses only the rest of the group.

        `first_row` is the table row at which the group begins.
        """
        count = self.groups[group]
        rows_that_fit = _PIECE_BYTES * count // max(self._sizes[group], 1)
        piece_rows = min(rows_that_fit + 1, _PIECE_ROWS)
        if stop < first_row + count:  # the last piece may go past it
            piece_rows = min(piece_rows, max((stop - start) // 16, 8))
        fault = fault_of(ValueError("rows are missing"))
        next_row = first_row
        try:
            file = self.file
            if start > first_row:
                view = pages.skipping(self._source, self.footer, group, names, start - first_row)
                file = self._open(view, metadata=self.footer)
            for batch in file.iter_batches(piece_rows, [group], names, use_threads=False):
                batch_start = next_row
                next_row += len(batch)
                if next_row > start:
                    skipped = max(start - batch_start, 0)
                    yield batch_start + skipped, batch[skipped:]
                if next_row >= stop:
                    return
        except Exception as error:
            fault = fault_of(error)
            if isinstance(fault, ResourceError):
                raise
        for lost_row in range(max(next_row, start), first_row + count):
            yield lost_row, fault


class _Arrow:
    """An Arrow file or stream. Neither says how many rows it has, so it has no `groups`."""

    stamp: Stamp | None

    def __init__(self, file: IO[bytes], has_footer: bool) -> None:
        from pyarrow import ipc

        self.file = file
        self.open = ipc.open_file if has_footer else ipc.open_stream
        self.schema = self.open(file).schema
        self.groups: list[int] = []

    def pieces(
        self, names: Sequence[str], start: int, stop: int | None
    ) -> Generator[_Piece, None, None]:
        """Yield the rows from `start` to at least `stop`."""
        from pyarrow import ipc

        self.file.seek(0)
        fields = [self.schema.get_field_index(name) for name in names]
        batches = self.open(self.file, options=ipc.IpcReadOptions(included_fields=fields))
        if self.open is ipc.open_file:
            batches = map(batches.get_batch, range(batches.num_record_batches))
        table_row = 0
        for batch in batches:
            batch.validate(full=True)  # nothing else checks its offsets
            for batch_row in range(max(start - table_row, 0), len(batch), _PIECE_ROWS):
                yield table_row + batch_row, batch[batch_row : batch_row + _PIECE_ROWS]
            table_row += len(batch)
            if stop is not None and table_row >= stop:
                return
        if self.open is ipc.open_stream and self.file.read(1):
            raise ValueError("more bytes follow the end of its stream")


def _ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Yield the items, while another thread makes up to `depth` of them in advance."""
    take_next = partial(next, items, None)
    with closing(_in_order(repeat(take_next), 1, depth)) as results:
        while (item := next(results)) is not None:
            yield item


def _in_order(
    tasks: Iterator[Callable[[], Any]], threads: int, depth: int
) -> Generator[Any, None, None]:
    """Yield the results of tasks, of which `depth` are begun before they are wanted."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="vispipe-table")
    try:
        asked = deque(map(pool.submit, islice(tasks, depth)))
        while asked:
            result = asked.popleft().result()
            asked.extend(map(pool.submit, islice(tasks, 1)))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
