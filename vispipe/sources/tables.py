"""Streams the rows of Parquet and Arrow files. Whatever cannot be read comes out as an error.

pyarrow is optional, so it is imported only once there is a table to read.
"""

import os
import re
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.files import is_passing
from vispipe.sources import archives, cells, streams, urls
from vispipe.sources.selection import Entry, Selection

SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather")
_PIECE_ROWS, _PIECE_BYTES = 64, 8 << 20
# Writers put up to 1,024 images in one page, whose reading must overlap the work on the last.
_PIECES_AHEAD = 16
_BUFFER_BYTES = 4 << 20  # without a buffer, pyarrow reads a row group's whole column at once

# The number of a first row, with a record batch or else the errors of rows that are lost.
_Piece = tuple[int, Any]


def is_table(file: str) -> bool:
    return archives.plain_name(file).endswith(SUFFIXES)


def require(table: str) -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise ConfigError(f"{table}: tables need another package: pip install pyarrow") from None


def rows(table: str, selection: Selection, start: int = 0) -> Generator[Entry, None, None]:
    """Yield each row from `start` on as `TABLE/NUMBER`, and then any fault of the whole."""
    try:
        with opened(table) as reader:
            chosen = cells.choose(table, reader, selection)
            with closing(_ahead(reader.pieces(chosen.names, start))) as pieces:
                for first, piece in pieces:
                    if isinstance(piece, InputError):
                        yield Entry(f"{table}/{first}", piece)
                    else:
                        yield from chosen.entries(first, piece)
    except Exception as error:
        yield Entry(table, fault_of(error))


@contextmanager
def opened(table: str) -> Iterator["_Parquet | _Arrow"]:
    """Give the reader for a table's content, whatever its name says."""
    import pyarrow as pa

    with ExitStack() as stack:
        file = stack.enter_context(streams.opened(table, jumps=True, reads_ahead=False))
        magic = file.read(6)
        file.seek(0)
        if not urls.is_url(table):  # this saves two copies of every byte
            file = stack.enter_context(pa.OSFile(os.fsencode(table)))
        yield _Parquet(file) if magic.startswith(b"PAR") else _Arrow(file, magic == b"ARROW1")


def fault_of(error: Exception) -> InputError:
    """Return what a failure to read a table means. pyarrow raises OSError for damage too."""
    if isinstance(error, InputError):
        return error.named(None)
    # Only a damaged length asks for 100 GB at once.
    if isinstance(error, MemoryError) and not re.search(r"\d{12}", str(error)):
        return ResourceError("there is not enough memory to read it")
    if isinstance(error, OSError) and is_passing(error):
        return ResourceError(os.strerror(error.errno or 0))
    if isinstance(error, ConfigError):
        return InputError(str(error))
    return InputError(f"the table is truncated or damaged: {' '.join(str(error).split())}")


class _Parquet:
    """A Parquet file, with the number of rows in each of its row `groups`."""

    def __init__(self, file: IO[bytes]) -> None:
        from pyarrow.parquet import ParquetFile

        self.file = ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.schema, self.footer = self.file.schema_arrow, self.file.metadata
        self.groups = [self.footer.row_group(n).num_rows for n in range(self.file.num_row_groups)]
        if sum(self.groups) != self.footer.num_rows or min(self.groups, default=0) < 0:
            raise ValueError("its counts of rows disagree")

    def pieces(self, names: Sequence[str], start: int) -> Iterator[_Piece]:
        """Yield the rows from `start` on. Damage costs only the rest of its row group."""
        end = 0
        for group, count in enumerate(self.groups):
            row, end = end, end + count
            if end <= max(row, start):
                continue
            fitting = _PIECE_BYTES * count // max(self.footer.row_group(group).total_byte_size, 1)
            size, fault = min(fitting + 1, _PIECE_ROWS), fault_of(ValueError("rows are missing"))
            try:
                for batch in self.file.iter_batches(size, [group], names, use_threads=False):
                    if (row := row + len(batch)) > start:
                        yield max(row - len(batch), start), batch[-(row - start) :]
            except Exception as error:
                if isinstance(fault := fault_of(error), ResourceError):
                    raise
            yield from ((lost, fault) for lost in range(max(row, start), end))


class _Arrow:
    """An Arrow file or stream. Neither says how many rows it has, so it has no `groups`."""

    def __init__(self, file: IO[bytes], has_footer: bool) -> None:
        from pyarrow import ipc

        self.file, self.open = file, ipc.open_file if has_footer else ipc.open_stream
        self.schema, self.groups = self.open(file).schema, list[int]()

    def pieces(self, names: Sequence[str], start: int) -> Iterator[_Piece]:
        """Yield the rows from `start` on."""
        from pyarrow import ipc

        self.file.seek(0)
        fields = [self.schema.get_field_index(name) for name in names]
        batches = self.open(self.file, options=ipc.IpcReadOptions(included_fields=fields))
        if self.open is ipc.open_file:
            batches = map(batches.get_batch, range(batches.num_record_batches))
        row = 0
        for batch in batches:
            batch.validate(full=True)  # nothing else checks its offsets
            for place in range(max(start - row, 0), len(batch), _PIECE_ROWS):
                yield row + place, batch[place : place + _PIECE_ROWS]
            row += len(batch)
        if self.open is ipc.open_stream and self.file.read(1):
            raise ValueError("more bytes follow the end of its stream")


def _ahead(pieces: Iterator[_Piece]) -> Generator[_Piece, None, None]:
    """Yield pieces that another thread has read meanwhile."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="vispipe-table")
    try:
        asked = deque(pool.submit(next, pieces, None) for _ in range(_PIECES_AHEAD))
        while piece := asked.popleft().result():
            asked.append(pool.submit(next, pieces, None))
            yield piece
    finally:
        pool.shutdown(cancel_futures=True)
