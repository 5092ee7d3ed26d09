"""Streams the rows of Parquet and Arrow files. Whatever cannot be read comes out as an error.

pyarrow is optional, so it is imported only once there is a table to read.
"""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, islice
from typing import IO

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.redaction import redacted
from vispipe.sources import streams
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import Client
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.selection import Entry, Index, Selection
from vispipe.sources.tables import cells
from vispipe.sources.tables.parquet import Parquet
from vispipe.sources.tables.pieces import PIECE_ROWS, Piece, fault_of
from vispipe.sources.tables.prefetch import Prefetcher, mapped

SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather")
# Writers put up to 1,024 images in one page, whose reading must overlap the work on the last.
_PIECES_AHEAD = 12
_COPIERS = 3  # threads that copy the files out of Arrow's memory, without the GIL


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
            types = {name: schema.field(name).type for name in names[1:]}
            convert = partial(_entries, cells.Rows(table, selection, column, stamp, types))
            skipped = 0
            if cells.holds_lists(reader, column):  # only reading tells in which row an input lies
                skipped = start
                start = 0
                stop = None
            with (
                closing(reader.pieces(names, start, stop)) as pieces,
                closing(mapped(convert, pieces, _COPIERS)) as converted,
                closing(Prefetcher(converted, _PIECES_AHEAD)) as entry_lists,
            ):
                yield from islice(chain.from_iterable(entry_lists), skipped, None)
    except Exception as error:
        yield Entry(redacted(table), fault_of(error), stamp=stamp)


def _entries(rows: cells.Rows, piece: Piece) -> list[Entry]:
    first, batch = piece
    if isinstance(batch, InputError):
        return [rows.entry(first, batch)]
    return rows.of_batch(first, batch)


@contextmanager
def opened(table: str, client: Client) -> Iterator["Parquet | _Arrow"]:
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
        reader = Parquet(file, is_local) if is_parquet else _Arrow(file, magic == b"ARROW1")
        reader.stamp = stamp
        yield reader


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
    ) -> Generator[Piece, None, None]:
        """Yield the rows from `start` to at least `stop`."""
        from pyarrow import ipc

        self.file.seek(0)
        fields = [self.schema.get_field_index(name) for name in dict.fromkeys(names)]
        batches = self.open(self.file, options=ipc.IpcReadOptions(included_fields=fields))
        if self.open is ipc.open_file:
            batches = map(batches.get_batch, range(batches.num_record_batches))
        table_row = 0
        for batch in batches:
            batch.validate(full=True)  # nothing else checks its offsets
            for batch_row in range(max(start - table_row, 0), len(batch), PIECE_ROWS):
                yield table_row + batch_row, batch[batch_row : batch_row + PIECE_ROWS]
            table_row += len(batch)
            if stop is not None and table_row >= stop:
                return
        if self.open is ipc.open_stream and self.file.read(1):
            raise ValueError("more bytes follow the end of its stream")
