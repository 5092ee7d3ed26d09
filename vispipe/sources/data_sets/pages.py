"""Begins to read in the middle of a Parquet row group, without reading the pages before.

pyarrow can begin only at a group's start. So it is shown a view of the file in which one small page
of empty values stands for all the earlier pages of a column. The rows keep their numbers.
"""

import io
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

_HEADER_BUFFER_BYTES = 1024
# Parquet's numbers for kinds of page and for encodings.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN = 0
_DICTIONARY_ENCODINGS = (2, 8)
# The types of Thrift's compact protocol, in which page headers are written.
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12


class _Splice(NamedTuple):
    """From `start` on, a column chunk shows `page`, and then what lies `skipped` bytes later."""

    start: int
    end: int  # of the chunk
    page: bytes
    skipped: int


def skipping(source: Any, footer: Any, group: int, names: Sequence[str], rows: int) -> Any:
    """Return a view of a pyarrow file, in which a group's first `rows` may have empty values."""
    splices = []
    for number in range(footer.num_columns):
        leaf = footer.schema.column(number)
        is_wanted = any(f"{leaf.path}.".startswith(f"{name}.") for name in names)
        if is_wanted and leaf.physical_type == "BYTE_ARRAY" and not leaf.max_repetition_level:
            chunk = footer.row_group(group).column(number)
            if splice := _splice(source, chunk, leaf.max_definition_level, rows):
                splices.append(splice)
    return _View(source, splices) if splices else source


def _splice(source: Any, chunk: Any, level: int, rows: int) -> _Splice | None:
    """Return how to pass over a column chunk's pages up to the one that holds the row `rows`."""
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    end = start + chunk.total_compressed_size
    file = io.BufferedReader(_View(source, []), _HEADER_BUFFER_BYTES)
    offset = after_dictionary = start
    passed = 0
    try:
        while True:
            file.seek(offset)
            header = _read_struct(file)
            page_end = file.tell() + header[3]
            if not offset < page_end <= end:
                return None
            if header[1] == _DICTIONARY_PAGE:
                after_dictionary = page_end
            else:
                details = header[5] if header[1] == _DATA_PAGE else header[8]
                if passed + details[1] > rows:
                    break
                passed += details[1]
            offset = page_end
        encoding = details[2] if header[1] == _DATA_PAGE else details[4]
    except (LookupError, TypeError, ValueError, RecursionError):  # pyarrow will say what is wrong
        return None
    # Writers give a dictionary up once it is large, and never go back to it.
    if encoding in _DICTIONARY_ENCODINGS:
        start = after_dictionary
    if not 0 < 4 * passed < offset - start:
        return None
    page = _empty_page(passed, level)
    skipped = offset - start - len(page)
    return _Splice(start, end, page, skipped) if skipped > 0 else None


def _empty_page(rows: int, level: int) -> bytes:
    """Return an uncompressed page of empty byte arrays, which all have this definition level."""
    levels = _varint(rows << 1) + bytes([level]) if level else b""  # one run
    body = levels + bytes(4 * rows)
    # Its values, nulls and rows, their encoding, and the bytes of its two kinds of level.
    details = _fields(rows, 0, rows, _PLAIN, len(levels), 0)
    is_not_compressed = bytes([1 << 4 | _FALSE])
    details_field = bytes([5 << 4 | _STRUCT])  # the eighth, after the third
    header = _fields(_DATA_PAGE_V2, len(body), len(body))
    return header + details_field + details + is_not_compressed + b"\0\0" + body


def _fields(*numbers: int) -> bytes:
    """Return the first fields of a Thrift struct, which are integers and not negative."""
    return b"".join(bytes([1 << 4 | _I32]) + _varint(number << 1) for number in numbers)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number is too long")


def _read_struct(file: IO[bytes]) -> dict[int, Any]:
    """Return the integers and the structs in a Thrift struct, by the numbers of their fields."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        number += step
        if not step or kind not in (_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT):
            raise ValueError("no page header has such a field")
        if kind == _STRUCT:
            fields[number] = _read_struct(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file) + file.tell())
        elif kind in (_I32, _I64):
            zigzag = _read_varint(file)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
    return fields


class _View(io.RawIOBase):
    """A pyarrow file with splices. A read never goes from one column chunk into the next."""

    def __init__(self, source: Any, splices: list[_Splice]) -> None:
        self.source = source
        self.splices = splices
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self.position if whence == io.SEEK_CUR else self.source.size()
        self.position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        start = self.position
        stop = start + size
        splice = next(
            (splice for splice in self.splices if splice.start < stop <= splice.end), None
        )
        if splice is None:
            data = self._stored(start, stop)
        else:
            before = self._stored(start, splice.start)
            page = splice.page[max(start - splice.start, 0) : stop - splice.start]
            resumed = max(start, splice.start + len(splice.page)) + splice.skipped
            after = self._stored(resumed, min(stop + splice.skipped, splice.end))
            data = before + page + after
        self.position += len(data)
        return data

    def _stored(self, start: int, stop: int) -> bytes:
        return bytes(self.source.read_at(stop - start, start)) if start < stop else b""
