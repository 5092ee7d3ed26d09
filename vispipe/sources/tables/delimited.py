"""Splits CSV and TSV text into rows. The first lines tell the delimiter and the header."""

import importlib.util
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from vispipe.base.errors import InputError

_DELIMITERS = ("\t", ";", ",", "|")
_NO_DELIMITER = "\x1f"  # a table of one column has none, so its paths and URLs may hold commas
_EXCELS_HINT = re.compile(r'"?sep=([^\r\n])"?[,;\s]*', re.IGNORECASE)
_MAX_FIELD_CHARACTERS = 64 << 20
_LONG_RECORD_CHARACTERS = 128 << 10

NamesFile = Callable[[str], bool]


def _private_csv() -> Any:
    """Return a second copy of the csv module's parser, which takes long fields.

    The usual limit is less than a data URI or a mask needs, and is a setting of the whole process.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(_MAX_FIELD_CHARACTERS)
    return module


csv = _private_csv()


class Layout(NamedTuple):
    """How a table is written."""

    delimiter: str
    names: list[str]  # of the columns; with no header, their numbers
    first_line: int  # of the rows, from 0
    width: int  # the most fields that a row may have, since some programs add empty ones
    regular_share: float  # of the first rows, that have a field for each column

    @property
    def has_header(self) -> bool:
        return self.first_line > 0


def layout_of(lines: list[str], names_file: NamesFile, column: str | None) -> Layout:
    """Return the layout that suits a table's first lines best."""
    if lines and (hint := _EXCELS_HINT.fullmatch(lines[0])):
        layout = _layout(["\n", *lines[1:]], hint[1], names_file, column)
        return layout._replace(first_line=max(layout.first_line, 1))
    layouts = [_layout(lines, delimiter, names_file, column) for delimiter in _DELIMITERS]
    # A list may begin with a name that has a comma by chance.
    split = [
        layout
        for layout in layouts
        if len(layout.names) > 1 and (layout.has_header or layout.regular_share > 0.5)
    ]
    if not split:
        return _layout(lines, _NO_DELIMITER, names_file, column)
    return max(split, key=lambda layout: (layout.regular_share, -layout.first_line, layout.width))


def _layout(lines: list[str], delimiter: str, names_file: NamesFile, column: str | None) -> Layout:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[tuple[list[str], int]] = []  # each with the number of the line after it
    with suppress(csv.Error):
        for fields in reader:
            if any(stripped := [field.strip() for field in fields]):
                rows.append((stripped, reader.line_num))
    if not rows:
        return Layout(delimiter, [], 0, 0, 0)

    def is_data(fields: list[str]) -> bool:
        return column not in fields and any(map(names_file, fields))

    def is_title(fields: list[str]) -> bool:
        return not any(fields[1:]) and not is_data(fields)

    # Titles may stand above a header of several columns.
    top = next((number for number, (fields, _) in enumerate(rows) if not is_title(fields)), 0)
    if is_data(rows[top][0]):
        top = 0
    names, first_line = rows[top]
    widths = Counter(len(fields) for fields, _ in rows[top:])
    usual_width = widths.most_common(1)[0][0]
    # A row that lacks its input is no header. pandas leaves only the first column unnamed.
    unnamed = [number for number, name in enumerate(names) if number and not name]
    cells_below = (fields[n] for fields, _ in rows[top:] for n in unnamed if n < len(fields))
    if is_data(names) or any(map(names_file, cells_below)):
        names = [str(number) for number in range(len(names))]
        first_line = 0
    regular_share = widths[len(names)] / len(rows)
    return Layout(delimiter, names, first_line, max(len(names), usual_width), regular_share)


def rows_of(
    lines: Iterable[str], layout: Layout, names_file: NamesFile
) -> Iterator[dict[str, str | None] | InputError]:
    """Yield each row that is not blank, or why it cannot be read. An empty field is None."""
    count = len(layout.names)
    for number, fields in _records(lines, layout, names_file):
        if fields is None:
            yield InputError(f"line {number:,} has a quotation mark that is not closed")
        elif not any(values := [field.strip() or None for field in fields]):
            continue
        elif len(values) > layout.width or any(values[count:]):
            yield InputError(
                f"line {number:,} has {len(values):,} fields, and the table has {count:,} columns; "
                f"put a value that holds {layout.delimiter!r} in double quotes"
            )
        else:
            yield dict(zip(layout.names, values, strict=False))


def _records(
    lines: Iterable[str], layout: Layout, names_file: NamesFile
) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each record's line number and fields.

    A quote that is never closed would swallow the rows after it. So those lines are read again.
    """
    unread = iter(lines)
    again = deque[str]()
    taken: list[str] = []  # the lines of the record that is being read

    def next_line() -> str:
        taken.append(again.popleft() if again else next(unread, ""))
        return taken[-1]

    def is_row(line: str) -> bool:
        fields = line.split(layout.delimiter)
        return len(fields) == len(layout.names) and any(names_file(f.strip()) for f in fields)

    def has_swallowed_rows() -> bool:
        is_doubtful = is_row(taken[0]) or sum(map(len, taken)) > _LONG_RECORD_CHARACTERS
        return is_doubtful and any(map(is_row, taken[1:]))

    number = 1
    while True:
        source = iter(next_line, "")
        with suppress(csv.Error):
            for fields in csv.reader(
                source, delimiter=layout.delimiter, skipinitialspace=True, strict=True
            ):
                if len(taken) > 1 and has_swallowed_rows():
                    break
                if number > layout.first_line:
                    yield number, fields
                number += len(taken)
                taken.clear()
            else:
                return
        if number > layout.first_line:
            yield number, _verbatim(taken[0], layout)
        number += 1
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def _verbatim(line: str, layout: Layout) -> list[str] | None:
    """Return the fields of a line whose quotes are mere text, as those of a TSV file often are."""
    fields = [field.strip() for field in line.split(layout.delimiter)]
    are_paired = all(field.count('"') % 2 == 0 for field in fields)
    if len(fields) != len(layout.names) or not (are_paired or layout.delimiter == "\t"):
        return None
    return [re.sub(r'^"([^"]*)"$', r"\1", field) for field in fields]
