"""Cuts one column of a Parquet row group into runs of pages, each of which can be read by itself.

pyarrow reads a row group only from its start, and on one thread. Its pages are independent, though.
So their headers are walked here, and each run gets a footer that describes it as a row group of its
own. pyarrow then decodes that, from the same file.
"""

import io
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from vispipe.sources.tables import thrift
from vispipe.sources.tables.thrift import Long

RUN_BYTES = 32 << 20  # a run ends with the page that reaches this
_HEADER_BUFFER_BYTES = 512
# The numbers in Parquet's parquet.thrift. pyarrow has one name for two kinds of LZ4.
_CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "BROTLI": 4, "ZSTD": 6}
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_DICTIONARY_ENCODINGS = (2, 8)
_BYTE_ARRAY = 6
_REQUIRED, _OPTIONAL = 0, 1


@dataclass
class Run:
    """Consecutive pages."""

    first_row: int  # in the row group
    offset: int  # in the file
    rows: int = 0
    size: int = 0


class _Page(NamedTuple):
    end: int
    rows: int
    needs_dictionary: bool


def leaf_of(footer: Any, column: str) -> int | None:
    """Return the number of the leaf with a column's files: itself, or its field `bytes`."""
    numbers = [
        number
        for number, leaf in enumerate(footer.schema)
        if (leaf.path, leaf.name) in ((column, column), (f"{column}.bytes", "bytes"))
        and leaf.physical_type == "BYTE_ARRAY"
        and leaf.logical_type.type == "NONE"
        and not leaf.max_repetition_level
    ]
    return numbers[0] if len(numbers) == 1 else None


def runs_of(file: Any, chunk: Any, start: int, stop: int) -> list[Run]:
    """Return the runs that hold a column chunk's rows from `start` to `stop`.

    There are none if the chunk is unusual or damaged. `file` is pyarrow's.
    """
    if chunk.compression not in _CODECS:
        return []
    offset = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    end = offset + chunk.total_compressed_size
    headers = io.BufferedReader(_Positioned(file), _HEADER_BUFFER_BYTES)
    runs = [Run(0, offset)]
    row = 0
    is_past_dictionary = False
    while row < stop:
        page = _page_at(headers, offset)
        if page is None or not offset < page.end <= end or page.rows < 0:
            return []
        if page.needs_dictionary:  # the first run has it, and must have all such pages
            if is_past_dictionary:
                return []
        else:
            is_past_dictionary = True
            if row <= start:
                runs = [Run(row, offset)]
            elif runs[-1].size >= RUN_BYTES:
                runs.append(Run(row, offset))
        runs[-1].rows += page.rows
        runs[-1].size = page.end - runs[-1].offset
        row += page.rows
        offset = page.end
    return runs if row <= chunk.num_values else []


def _page_at(headers: IO[bytes], offset: int) -> _Page | None:
    try:
        headers.seek(offset)
        header = thrift.read_struct(headers)
        kind = header[1]
        end = headers.tell() + header[3]
        if kind == _DICTIONARY_PAGE:
            return _Page(end, 0, True)
        details = header[5] if kind == _DATA_PAGE else header[8]
        encoding = details[2] if kind == _DATA_PAGE else details[4]
        return _Page(end, int(details[1]), encoding in _DICTIONARY_ENCODINGS)
    except (LookupError, TypeError, ValueError, RecursionError):
        return None


def footer_of(run: Run, footer: Any, group: int, leaf: int) -> Any:
    """Return pyarrow's metadata for a file that has only this run of a leaf.

    Its one column is as many structs deep as the leaf's nulls need.
    """
    import pyarrow as pa
    from pyarrow.parquet import read_metadata

    level = footer.schema.column(leaf).max_definition_level
    codec = _CODECS[footer.row_group(group).column(leaf).compression]
    # The keys are the numbers of the fields in parquet.thrift.
    structs = [{3: _OPTIONAL, 4: b"x", 5: 1}] * max(level - 1, 0)
    values = {1: _BYTE_ARRAY, 3: _OPTIONAL if level else _REQUIRED, 4: b"x"}
    schema = [{4: b"schema", 5: 1}, *structs, values]
    rows = Long(run.rows)
    size = Long(run.size)
    offset = Long(run.offset)
    path = [b"x"] * (len(structs) + 1)
    column = {1: _BYTE_ARRAY, 2: [0], 3: path, 4: codec, 5: rows, 6: size, 7: size, 9: offset}
    row_group = {1: [{2: offset, 3: column}], 2: size, 3: rows}
    writer = footer.created_by.encode()  # pyarrow makes up for the faults of some
    data = thrift.encode({1: 2, 2: schema, 3: rows, 4: [row_group], 6: writer})
    return read_metadata(
        pa.BufferReader(b"PAR1" + data + len(data).to_bytes(4, "little") + b"PAR1")
    )


class _Positioned(io.RawIOBase):
    """A pyarrow file with a position of its own, since other threads read it too."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (self.position if whence == io.SEEK_CUR else 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.file.read_at(len(buffer), self.position)
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
