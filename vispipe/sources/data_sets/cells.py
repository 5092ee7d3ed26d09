"""Finds the column of a table that holds the inputs, and turns its cells into items."""

import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError, InputError, attempt, quoted, unknown
from vispipe.base.redaction import redacted
from vispipe.inputs.columns import Column
from vispipe.sources.data_sets import kept
from vispipe.sources.remote import urls
from vispipe.sources.selection import Entry, Selection

_BYTES = ("binary", "large_binary", "binary_view")
_TEXTS = ("string", "large_string", "string_view")
_LISTS = ("list<", "large_list<", "fixed_size_list<", "list_view<", "large_list_view<")
_log = logging.getLogger("vispipe")


def choose(table: str, reader: Any, selection: Selection) -> "Chosen":
    """Return the columns to read, or raise ConfigError."""
    column = input_column(reader, selection)
    present = reader.schema.names
    for name in selection.keep:
        if name not in present:
            _log.warning(f"{redacted(table)} has no column {quoted(name)}, so null is kept for it")
    names = list(dict.fromkeys([column, *(name for name in selection.keep if name in present)]))
    if twice := [name for name in names if present.count(name) > 1]:
        raise ConfigError(f"several columns are named {quoted(twice[0])}")
    return Chosen(table, selection, names, holds_lists(reader, column))


def input_column(reader: Any, selection: Selection) -> str:
    """Return the column that was named or is the only candidate, or raise ConfigError."""
    kinds = {field.name: _kind(field.type) for field in reader.schema}
    if (column := selection.column) is not None:
        if column not in kinds:
            raise unknown("column", column, kinds)
        if not kinds[column]:
            column_type = next(field.type for field in reader.schema if field.name == column)
            raise ConfigError(
                f"the column {quoted(column)} holds {column_type}, and not bytes or paths"
            )
        return column
    candidates = _candidates(reader, kinds, selection.kind.suffixes)
    if len(candidates) > 1:
        raise ConfigError(
            f"give --column, since the inputs may be in any of {', '.join(candidates)}"
        )
    if not candidates:
        raise ConfigError(f"no column holds bytes or paths; there are {', '.join(kinds) or 'none'}")
    return str(candidates[0])


def holds_lists(reader: Any, column: str) -> bool:
    """Return whether each cell of a column is a list of inputs."""
    return _is_list(next(field.type for field in reader.schema if field.name == column))


def _candidates(reader: Any, kinds: dict[str, str | None], suffixes: tuple[str, ...]) -> list[str]:
    """Return the columns of the likeliest kind: files, paths, lists of these, and any text."""

    def columns(wanted: str) -> list[str]:
        return [name for name, kind in kinds.items() if kind == wanted]

    if files := columns("bytes"):
        return files
    texts = columns("text")
    lists_of_files = columns("list of bytes")
    lists_of_texts = columns("list of text")
    if len(texts) == 1 and not lists_of_files and not lists_of_texts:
        return texts
    return (
        _naming_files(reader, texts, suffixes)
        or lists_of_files
        or _naming_files(reader, lists_of_texts, suffixes)
        or texts
    )


def _is_list(arrow_type: Any) -> bool:
    return str(arrow_type).startswith(_LISTS)


def _kind(arrow_type: Any) -> str | None:
    """Return "bytes" for a type that may hold files, and "text" for one that may name them.

    For a list of either, "list of " comes before the word.
    """
    import pyarrow as pa

    if _is_list(arrow_type):
        inner = _kind(arrow_type.value_type)
        return f"list of {inner}" if inner in ("bytes", "text") else None
    if pa.types.is_dictionary(arrow_type):
        return _kind(arrow_type.value_type)
    if pa.types.is_struct(arrow_type):
        return "bytes" if {"bytes", "path"} & {field.name for field in arrow_type} else None
    if str(arrow_type) in _BYTES:
        return "bytes"
    return "text" if str(arrow_type) in _TEXTS else None


def _naming_files(reader: Any, names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """Return the text columns whose first cells look like paths, and not like ids or captions."""
    if not names:
        return []
    _, batch = next(reader.pieces(names, 0), (0, None))
    if batch is None or isinstance(batch, InputError):
        return []

    def names_a_file(cell: str | list[str | None] | None) -> bool:
        texts = cell if isinstance(cell, list) else [cell]
        return any(urls.plain_name(text or "").endswith(suffixes) for text in texts)

    return [name for name, cells in batch.to_pydict().items() if any(map(names_a_file, cells))]


class Chosen(NamedTuple):
    """The columns to read from a table. The first of the `names` holds the inputs."""

    table: str
    selection: Selection
    names: list[str]
    has_lists: bool

    def entries(self, first: int, batch: Any) -> Iterator[Entry]:
        """Yield the inputs of an Arrow record batch, which begins at the table row `first`.

        A cell that cannot be converted fails its table row alone.
        """
        keep = self.selection.keep
        table = redacted(self.table)
        folder = os.path.dirname(urls.without_query(self.table))
        others = {name: batch.column(name) for name in keep if name in self.names}
        inputs = batch.column(self.names[0])
        files = Column(inputs).files()
        contents = files.copies() if files else [None] * len(inputs)
        for batch_row, data in enumerate(contents):
            row_name = f"{table}/{first + batch_row}"
            values = dict.fromkeys(keep)
            try:
                for name, column in others.items():
                    values[name] = kept.to_json(column[batch_row].as_py())
                name = self.names[0]
                cell = data or inputs[batch_row].as_py()
            except (ValueError, ArithmeticError) as error:
                cause = f"a value cannot be read: {quoted(name)}: {str(error) or repr(error)}"
                yield Entry(row_name, InputError(cause), values)
                continue
            if isinstance(cell, list) and cell:
                for index, value in enumerate(cell):
                    yield Entry(f"{row_name}/{index}", attempt(self._item, value, folder), values)
            else:
                yield Entry(row_name, attempt(self._item, cell, folder), values)

    def _item(self, value: Any, folder: str) -> Any:
        if isinstance(value, dict):  # as the datasets library stores an image
            value = value.get("bytes") or value.get("path") or value.get("bytes")
        if isinstance(value, bytes):
            is_npy = value.startswith(b"\x93NUMPY")
            return self.selection.item(value, ".npy" if is_npy else ".safetensors")
        if not value or not isinstance(value, str):
            shown = "null" if value is None else quoted(value)
            raise InputError(f"the row has no input: {quoted(self.names[0])} is {shown}")
        if urls.is_in_zip(value):
            member, archive = urls.zip_parts(value)
            return f"zip://{member}::{_located(archive, folder)}"
        if urls.is_url(value.strip()):
            value = value.strip()
        return _located(urls.localized(value), folder)


def _located(path: str, folder: str) -> str:
    """Return where a cell's path leads. People save them relative to the table or to their work."""
    if not folder or os.path.isabs(path) or urls.is_url(path) or path.startswith("data:"):
        return path
    beside = urls.join(folder, path)
    if urls.is_url(folder) or not os.path.exists(path):
        return beside
    if os.path.exists(beside) and not os.path.samefile(beside, path):
        raise InputError(f"the path is ambiguous: both {beside} and {path} exist")
    return path
