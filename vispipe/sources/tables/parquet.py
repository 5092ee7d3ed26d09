"""Reads a Parquet file in small pieces, on several threads, from any row on."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, pairwise
from typing import IO, Any

from vispipe.base.errors import ResourceError
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.tables import pages, prefetch
from vispipe.sources.tables.pieces import PIECE_ROWS, Piece, fault_of

_PIECE_BYTES = 8 << 20
_LABEL_ROWS = 4096  # in a piece of the columns beside the files
# One thread reads less than a GPU takes, so several each have a small row group or a run of pages.
_READERS = 4
_PIECES_AHEAD = 4  # of each
_MAX_PAGE_BYTES = 512 << 20  # of all together, unless there is only one. A page is read whole.
# The rows count too, since a dictionary stores equal images only once.
_SMALL_GROUP_BYTES = 32 << 20
_SMALL_GROUP_ROWS = 256
# Without a buffer, pyarrow reads a row group's whole column at once.
_LOCAL_BUFFER_BYTES = 64 << 10
_REMOTE_BUFFER_BYTES = 4 << 20


class Parquet:
    """A Parquet file, with the number of rows in each of its row `groups`."""

    stamp: Stamp | None

    def __init__(self, file: IO[bytes], is_local: bool) -> None:
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile

        self._is_local = is_local
        self._file = file if is_local else pa.PythonFile(file, "r")
        self._open = partial(
            ParquetFile,
            self._file,
            buffer_size=_LOCAL_BUFFER_BYTES if is_local else _REMOTE_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self._whole = self._open()
        self.schema = self._whole.schema_arrow
        self._footer = footer = self._whole.metadata
        self.groups = [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
        if sum(self.groups) != footer.num_rows or min(self.groups, default=0) < 0:
            raise ValueError("its counts of rows disagree")
        self._sizes = [footer.row_group(n).total_byte_size for n in range(len(self.groups))]

    def pieces(
        self, names: Sequence[str], start: int, stop: int | None
    ) -> Generator[Piece, None, None]:
        """Yield these columns' rows from `start` to `stop`. The first column may hold files."""
        stop = self._footer.num_rows if stop is None else stop
        groups = (
            self._group(group, names, first_row, max(start, first_row), min(stop, end_row))
            for group, (first_row, end_row) in enumerate(
                pairwise(accumulate(self.groups, initial=0))
            )
            if min(stop, end_row) > max(start, first_row)
        )
        are_small = (
            max(self._sizes, default=0) <= _SMALL_GROUP_BYTES
            and max(self.groups, default=0) <= _SMALL_GROUP_ROWS
        )
        threads = _READERS if self._is_local and are_small else 1
        return prefetch.chained(groups, threads, _PIECES_AHEAD)

    def _group(
        self, group: int, names: Sequence[str], first_row: int, start: int, stop: int
    ) -> Iterator[Piece]:
        """Yield some table rows of the group that begins at `first_row`. Damage loses its rest."""
        fault = fault_of(ValueError("rows are missing"))
        next_row = start
        try:
            with closing(
                self._batches(group, names, start - first_row, stop - first_row)
            ) as batches:
                for batch in batches:
                    yield next_row, batch
                    next_row += len(batch)
        except Exception as error:
            fault = fault_of(error)
            if isinstance(fault, ResourceError):
                raise
        for lost_row in range(next_row, stop):
            yield lost_row, fault

    def _batches(
        self, group: int, names: Sequence[str], start: int, stop: int
    ) -> Generator[Any, None, None]:
        """Yield a group's own rows from `start` to `stop`, as record batches."""
        count = self.groups[group]
        size = self._sizes[group]
        piece_rows = _rows_that_fit(count, size, PIECE_ROWS)
        # Walking the pages of a remote file costs a request each, so it must spare their download.
        gains = stop - start < count or (self._is_local and size > _SMALL_GROUP_BYTES)
        leaf = pages.leaf_of(self._footer, names[0]) if gains else None
        chunk: Any = None if leaf is None else self._footer.row_group(group).column(leaf)
        runs = [] if leaf is None else pages.runs_of(self._file, chunk, start, stop)
        if leaf is None or not runs or names[0] in names[1:]:
            yield from self._read(group, list(dict.fromkeys(names)), piece_rows, start, stop)
            return
        others = [*names[1:], *self._path_beside(leaf, names[0])]
        label_rows = _rows_that_fit(count, size - chunk.total_uncompressed_size, _LABEL_ROWS)
        labels = self._read(group, others, label_rows, start, stop)
        read_run = partial(self._files, group, leaf, piece_rows)
        runs_that_fit = _MAX_PAGE_BYTES // max(run.size for run in runs)
        threads = min(max(runs_that_fit, 1), _READERS) if self._is_local else 1
        with closing(prefetch.chained(map(read_run, runs), threads, _PIECES_AHEAD)) as arrays:
            files = _between(arrays, start - runs[0].first_row, stop - runs[0].first_row)
            yield from _joined(names[0], files, labels)

    def _path_beside(self, leaf: int, column: str) -> list[str]:
        """Return the name of a struct's field `path`, which serves the rows that have no bytes."""
        is_struct = self._footer.schema.column(leaf).path != column
        has_path = is_struct and self.schema.field(column).type.get_field_index("path") >= 0
        return [f"{column}.path"] if has_path else []

    def _read(
        self, group: int, names: list[str], rows: int, start: int, stop: int
    ) -> Iterator[Any]:
        batches = self._whole.iter_batches(rows, [group], names, use_threads=False)
        return _between(batches, start, stop)

    def _files(self, group: int, leaf: int, piece_rows: int, run: pages.Run) -> Iterator[Any]:
        """Yield a run's values as binary arrays."""
        file = self._open(metadata=pages.footer_of(run, self._footer, group, leaf))
        rows = 0
        for batch in file.iter_batches(piece_rows, use_threads=False):
            array = batch.column(0)
            while array.type.num_fields:
                (array,) = array.flatten()
            rows += len(array)
            yield array
        if rows != run.rows:  # the next run's files would get other rows' labels
            raise ValueError("rows are missing")


def _rows_that_fit(rows: int, size: int, most: int) -> int:
    return min(_PIECE_BYTES * rows // max(size, 1) + 1, most)


def _between(batches: Iterable[Any], start: int, stop: int) -> Iterator[Any]:
    """Yield the rows from `start` to `stop` of consecutive arrays or record batches."""
    first = 0
    for batch in batches:
        if len(wanted := batch[max(start - first, 0) : stop - first]):
            yield wanted
        first += len(batch)
        if first >= stop:
            return


def _joined(column: str, files: Iterator[Any], labels: Iterator[Any]) -> Iterator[Any]:
    """Yield record batches with the files as `column`, and the same rows of the other columns."""
    import pyarrow as pa

    rest: Any = ()
    for array in files:
        while len(array):
            if not len(rest) and (rest := next(labels, None)) is None:
                return
            count = min(len(array), len(rest))
            columns = dict(zip(rest.schema.names, rest[:count].columns, strict=True))
            cells = array[:count]
            if column in columns and cells.null_count:
                (paths,) = columns[column].flatten()
                cells = pa.StructArray.from_arrays([cells, paths], ["bytes", "path"])
            yield pa.record_batch(columns | {column: cells})
            array = array[count:]
            rest = rest[count:]
