"""Finds the column of a table that holds the inputs, and turns its cells into items."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import chain, count
from typing import Any

from vispipe.base.errors import ConfigError, InputError, attempt, quoted, unknown
from vispipe.base.redaction import redacted
from vispipe.inputs.columns import Column
from vispipe.sources.data_sets import kept
from vispipe.sources.remote import urls
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.selection import Entry, Selection
from vispipe.sources.tables.pieces import PIECE_ROWS

_BYTES = ("binary", "large_binary", "binary_view")
_TEXTS = ("string", "large_string", "string_view")
_LISTS = ("list<", "large_list<", "fixed_size_list<", "list_view<", "large_list_view<")
_log = logging.getLogger("vispipe")


def wanted_columns(table: str, present: list[str], column: str, selection: Selection) -> list[str]:
    """Return the column of the inputs and then those that are kept, or raise ConfigError."""
    for name in selection.keep:
        if name not in present:
            _log.warning(f"{redacted(table)} has no column {quoted(name)}, so null is kept for it")
    names = [column, *(name for name in selection.keep if name in present)]
    if twice := [name for name in names if present.count(name) > 1]:
        raise ConfigError(f"several columns are named {quoted(twice[0])}")
    return names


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
    return only_candidate(_candidates(reader, kinds, selection.kind.suffixes), kinds)


def only_candidate(candidates: list[str], names: Iterable[str]) -> str:
    """Return the one column that may hold the inputs, or raise ConfigError."""
    if len(candidates) > 1:
        raise ConfigError(
            f"give --column, since the inputs may be in any of {', '.join(candidates)}"
        )
    if not candidates:
        raise ConfigError(f"no column holds bytes or paths; there are {', '.join(names) or 'none'}")
    return candidates[0]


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
    with closing(reader.pieces(names, 0, PIECE_ROWS)) as pieces:
        _, batch = next(pieces, (0, None))
    if batch is None or isinstance(batch, InputError):
        return []

    def names_a_file(cell: str | list[str | None] | None) -> bool:
        texts = cell if isinstance(cell, list) else [cell]
        return any(urls.plain_name(text or "").endswith(suffixes) for text in texts)

    return [name for name, cells in batch.to_pydict().items() if any(map(names_a_file, cells))]


class Rows:
    """Turns the rows of any table into entries. `column` holds the inputs."""

    def __init__(
        self,
        table: str,
        selection: Selection,
        column: str,
        stamp: Stamp | None,
        types: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = redacted(table)
        self.folder = folder_of(table)
        self.selection = selection
        self.column = column
        self.stamp = stamp
        self.types = types

    def entry(self, row: int | str, content: Any, values: Mapping[str, Any] | None = None) -> Entry:
        columns = values or dict.fromkeys(self.selection.keep)
        return Entry(f"{self.name}/{row}", content, columns, self.stamp, self.types)

    def entries(self, row: int, cell_of: Callable[[str], Any]) -> list[Entry]:
        """Return a table row's inputs. A cell that cannot be converted fails the row alone."""
        values = dict.fromkeys(self.selection.keep)
        try:
            for name in values:
                values[name] = kept.public(cell_of(name))
            name = self.column
            cell = cell_of(name)
        except (ValueError, ArithmeticError) as error:
            cause = f"a value cannot be read: {quoted(name)}: {str(error) or repr(error)}"
            return [self.entry(row, InputError(cause), values)]
        if isinstance(cell, list) and cell:
            return [
                self.entry(f"{row}/{index}", attempt(self._content, value), values)
                for index, value in enumerate(cell)
            ]
        return [self.entry(row, attempt(self._content, cell), values)]

    def of_batch(self, first: int, batch: Any) -> list[Entry]:
        """Return the inputs of an Arrow record batch, which begins at the table row `first`."""
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        files = Column(arrays[self.column]).files()
        if files and not self.selection.takes_tensors:
            contents = files.copies()
            with suppress(ValueError, ArithmeticError):  # each row then speaks for itself
                if all(contents):
                    return self._of_files(first, contents, arrays)

        def cell_of(batch_row: int, name: str) -> Any:
            return arrays[name][batch_row].as_py() if name in arrays else None

        rows = (self.entries(first + n, partial(cell_of, n)) for n in range(len(batch)))
        return list(chain.from_iterable(rows))

    def _of_files(self, first: int, contents: list[bytes], arrays: dict[str, Any]) -> list[Entry]:
        """Return rows that each hold a file. Their kept values are converted by the column."""
        rows = [dict.fromkeys(self.selection.keep) for _ in contents]
        for name in arrays.keys() & self.selection.keep:
            for values, value in zip(rows, arrays[name].to_pylist(), strict=True):
                values[name] = kept.public(value)
        return list(map(self.entry, count(first), contents, rows))

    def _content(self, value: Any) -> Any:
        if isinstance(value, dict):  # as the datasets library stores an image
            value = value.get("bytes") or value.get("path") or value.get("bytes")
        if isinstance(value, bytes):
            is_npy = value.startswith(b"\x93NUMPY")
            return self.selection.item(value, ".npy" if is_npy else ".safetensors")
        if not value or not isinstance(value, str):
            shown = "null" if value is None else quoted(value)
            raise InputError(f"the row has no input: {quoted(self.column)} is {shown}")
        if urls.is_in_zip(value):
            member, archive = urls.zip_parts(value)
            return f"zip://{member}::{_located(archive, self.folder)}"
        if urls.is_url(value.strip()):
            value = value.strip()
        return _located(urls.localized(value), self.folder)


def folder_of(table: str) -> str:
    return os.path.dirname(urls.without_query(table))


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
