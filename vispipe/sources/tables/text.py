"""Streams CSV, TSV and JSON Lines files, whose rows name their inputs by paths or URLs."""

import codecs
import gzip
import io
import json
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from vispipe.base.errors import InputError, ResourceError, unknown
from vispipe.base.redaction import redacted
from vispipe.sources import streams
from vispipe.sources.remote import urls
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.selection import Entry, Selection
from vispipe.sources.tables import cells, delimited, pieces

_JSON_LINES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *_JSON_LINES)
MAX_LINE_CHARACTERS = 64 << 20
# The first lines tell the columns.
_SAMPLE_LINES = 1000
_SAMPLE_CHARACTERS = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")

_Row = Mapping[str, Any] | InputError


class _Table(NamedTuple):
    names: list[str]
    column: str  # of the inputs
    rows: Iterator[_Row]


def columns(table: str, selection: Selection) -> list[str]:
    with _opened(table, selection) as (lines, _):
        return _parsed(table, lines, selection).names


def read(
    table: str, selection: Selection, start: int, stop: int | None
) -> Generator[Entry, None, None]:
    """Yield each input from the index `start` on, and then any fault of the whole.

    It reads nothing in advance, so it need not know where the caller will `stop`.
    """
    stamp = None
    try:
        with _opened(table, selection) as (lines, stamp):
            names, column, rows = _parsed(table, lines, selection)
            cells.wanted_columns(table, names, column, selection)
            convert = partial(_row_entries, cells.Rows(table, selection, column, stamp))
            yield from islice(chain.from_iterable(map(convert, enumerate(rows))), start, None)
    except Exception as error:
        yield Entry(redacted(table), pieces.fault_of(error), stamp=stamp)


def _row_entries(rows: cells.Rows, numbered: tuple[int, _Row]) -> list[Entry]:
    number, row = numbered
    if isinstance(row, InputError):
        return [rows.entry(number, row)]
    return rows.entries(number, partial(_cell, row))


def _cell(row: Mapping[str, Any], name: str) -> Any:
    value = row.get(name)
    if value and _UNDECODED.search(value if isinstance(value, str) else _as_text(value)):
        raise ValueError("it is not UTF-8 text; save the table as UTF-8")
    return value


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@contextmanager
def _opened(table: str, selection: Selection) -> Iterator[tuple[Iterator[str], Stamp | None]]:
    """Give a table's lines and its stamp. A byte that is not UTF-8 fails only its cell."""
    file: Any
    with streams.opened(table, selection.client) as file:
        stamp = streams.stamp_of(file)
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.open(file)  # noqa: SIM115
        is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if is_wide else "utf-8"
        yield _lines(io.TextIOWrapper(file, encoding, "surrogateescape", newline="")), stamp


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"a line has more than {MAX_LINE_CHARACTERS:,} characters")
        # Files that were joined have a byte-order mark at the start of each.
        yield line.removeprefix("\ufeff") or "\n"


def _parsed(table: str, lines: Iterator[str], selection: Selection) -> _Table:
    """Return a table's columns and rows, or raise ConfigError if the inputs' cannot be told."""
    sample, rest = _sample(lines)
    if sample and "\0" in sample[0]:
        raise InputError("it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    tests = _Tests(cells.folder_of(table), selection.kind.suffixes)
    parse: Callable[[Iterable[str]], Iterator[_Row]]
    if urls.plain_name(table).endswith(_JSON_LINES):
        parse = _json_rows
        names = list({name: None for row in _valid(parse(sample)) for name in row})
    else:
        layout = delimited.layout_of(sample, tests.names_file, selection.column)
        parse = partial(delimited.rows_of, layout=layout, names_file=tests.names_file)
        names = layout.names
    first_rows = list(parse(sample))
    if not first_rows:
        raise InputError("the table has no rows")
    if not names:
        raise next(row for row in first_rows if isinstance(row, InputError))
    column = selection.column
    if column is None:
        column = cells.only_candidate(tests.candidates(names, _valid(first_rows)), names)
    elif column not in names:
        raise unknown("column", column, names)
    return _Table(names, column, parse(chain(sample, rest)))


def _sample(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first lines, and the rest. Damage is raised only after the lines before it."""
    sample = []
    characters = 0
    try:
        for line in lines:
            sample.append(line)
            characters += len(line)
            if len(sample) >= _SAMPLE_LINES or characters >= _SAMPLE_CHARACTERS:
                break
    except Exception as error:
        if len(sample) < 2 or isinstance(error, ResourceError | MemoryError):
            raise
        return sample, _failing(error)
    return sample, lines


def _failing(error: Exception) -> Iterator[str]:
    yield from ()
    raise error


def _valid(rows: Iterable[_Row]) -> list[Mapping[str, Any]]:
    return [row for row in rows if not isinstance(row, InputError)]


def _json_rows(lines: Iterable[str]) -> Iterator[_Row]:
    """Yield the object on each line. A lone text or a list has columns that are numbered."""
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            value = json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            yield InputError(f"line {number:,} is not JSON: {getattr(error, 'msg', error)}")
            continue
        if isinstance(value, str):
            value = [value]
        if isinstance(value, list):
            value = {str(position): cell for position, cell in enumerate(value)}
        is_row = isinstance(value, dict) and value
        yield value if is_row else InputError(f"line {number:,} holds no columns")


class _Tests(NamedTuple):
    """Tell the cells that name inputs from ids, labels and captions."""

    folder: str  # the table's
    suffixes: tuple[str, ...]

    def has_ending(self, text: str) -> bool:
        return urls.plain_name(text).endswith(self.suffixes)

    def is_address(self, text: str) -> bool:
        return urls.is_url(text) or text.startswith("data:")

    def exists(self, text: str) -> bool:
        return os.path.isfile(text) or os.path.isfile(os.path.join(self.folder, text))

    def names_file(self, text: str) -> bool:
        return self.has_ending(text) or self.is_address(text) or self.exists(text)

    def candidates(self, names: list[str], rows: list[Mapping[str, Any]]) -> list[str]:
        """Return the columns in which most cells pass a test, or else any cell does."""
        texts = {name: [text for row in rows for text in _texts(row.get(name))] for name in names}

        def passing(test: Callable[[str], bool], share: float) -> list[str]:
            return [
                name
                for name, column in texts.items()
                if sum(map(test, column)) > share * len(column)
            ]

        # URLs need no ending, so a column of them rivals one of file names.
        named = passing(self.has_ending, 0.5)
        addresses = passing(self.is_address, 0.5)
        if not set(named) & set(addresses):
            named += addresses
        return named or passing(self.names_file, 0) or (names if len(names) == 1 else [])


def _texts(cell: Any) -> list[str]:
    values = cell if isinstance(cell, list) else [cell]
    paths = [value.get("path") if isinstance(value, dict) else value for value in values]
    return [path for path in paths if isinstance(path, str)]
