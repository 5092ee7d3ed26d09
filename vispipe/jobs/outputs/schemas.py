"""Finds the one schema that holds all of a job's batches, and gives a table that schema.

A batch may say little of a type: its lists are all empty, or its labels all null. So a later one
may widen the schema. Nothing ever narrows it.
"""

import io
import json
from collections.abc import Iterable
from functools import cache
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from vispipe.base.errors import Error, quoted
from vispipe.sources.data_sets import kept

# Keys of a field's metadata.
KEPT = b"vispipe_kept"  # the column's name in the inputs
PER_TILE = b"vispipe_per_tile"  # a row is a list, with an entry for each of the input's tiles
# What pyarrow raises for values or types that do not go together.
INCOMPATIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


def widened(schema: Any, other: Any) -> Any:
    """Return the narrowest schema that holds the rows of two others. The first may be None."""
    if schema is None:
        return _as_stored(other)
    if sorted(schema.names) != sorted(other.names):
        raise Error(
            f"the model must give the same outputs for every batch, but the columns "
            f"{', '.join(schema.names)} are followed by {', '.join(other.names)}"
        )
    return _as_stored(pa.schema(_widened_field(x, other.field(x.name)) for x in schema))


def is_same(schema: Any, other: Any) -> bool:
    return bool(schema.equals(other)) and all(
        _has(field, PER_TILE) == _has(other.field(field.name), PER_TILE) for field in schema
    )


def conformed(table: Any, schema: Any) -> Any:
    """Return a table in a schema that was `widened` for it."""
    columns = []
    for field in schema:
        column = table[field.name]
        if _has(field, PER_TILE) and not _has(table.field(field.name), PER_TILE):
            column = pa.ListArray.from_arrays(range(len(column) + 1), column.combine_chunks())
        columns.append(column if column.type == field.type else _cast(column, field))
    return pa.Table.from_arrays(columns, schema=schema)


def as_texts(values: Iterable[Any]) -> Any:
    """Return an Arrow array of kept values as texts. Those of other types become JSON."""
    return pa.array(map(_text, values), pa.string())


def escaped(text: str) -> str:
    r"""Return a name with `\udc80` to `\udcff` spelt out, since Parquet's texts are UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        return escaped(value)
    return escaped(json.dumps(kept.to_json(value), ensure_ascii=False))


@cache
def stored_type(arrow_type: Any) -> Any:
    """Return the type that a column has when it is read back, or None if Parquet lacks it."""
    file = io.BytesIO()
    try:
        parquet.ParquetWriter(file, pa.schema({"column": arrow_type})).close()
        return parquet.read_schema(file).field(0).type
    except INCOMPATIBLE:
        return None


def _as_stored(schema: Any) -> Any:
    """Return a schema as a resumed job will read it, such as with milliseconds for seconds."""
    fields = []
    for field in schema:
        if (stored := stored_type(field.type)) is None:
            raise Error(f"Parquet cannot hold {quoted(field.name)}, whose type is {field.type}")
        fields.append(field.with_type(stored))
    return pa.schema(fields)


def _has(field: Any, key: bytes) -> bool:
    return key in (field.metadata or ())


def _widened_field(field: Any, other: Any) -> Any:
    if _has(other, PER_TILE) and not _has(field, PER_TILE):
        field = other.with_type(pa.list_(field.type))
    elif _has(field, PER_TILE) and not _has(other, PER_TILE):
        other = other.with_type(pa.list_(other.type))
    try:
        return field.with_type(_common(field.type, other.type))
    except INCOMPATIBLE:
        if _has(field, KEPT):
            return field.with_type(pa.string())
        raise Error(
            f"the model's output {quoted(field.name)} must keep its type, "
            f"but {field.type} is followed by {other.type}"
        ) from None


def _common(first: Any, second: Any) -> Any:
    """Return the type that holds the values of two others, or raise one of INCOMPATIBLE."""
    if first == second:
        return first
    if pa.types.is_null(second):
        first, second = second, first
    if pa.types.is_null(first):
        return nullable(second)
    if _is_list(first) and _is_list(second):
        inner = _common(first.value_type, second.value_type)
        size = getattr(first, "list_size", -1)
        return pa.list_(inner, size if size == getattr(second, "list_size", -1) else -1)
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        members = [{field.name: field.type for field in struct} for struct in (first, second)]
        return pa.struct(
            (name, _common(*(types.get(name, pa.null()) for types in members)))
            for name in members[0] | members[1]
        )
    both = [pa.schema({"column": arrow_type}) for arrow_type in (first, second)]
    return pa.unify_schemas(both, promote_options="permissive").field(0).type


def nullable(arrow_type: Any) -> Any:
    """Return a type for a column with nulls. pyarrow cannot read a null list of fixed size back."""
    is_fixed = pa.types.is_fixed_size_list(arrow_type)
    return pa.list_(arrow_type.value_type) if is_fixed else arrow_type


def _is_list(arrow_type: Any) -> bool:
    return bool(pa.types.is_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type))


def _cast(column: Any, field: Any) -> Any:
    if _has(field, KEPT) and pa.types.is_string(field.type):
        return as_texts(column.to_pylist())
    try:
        try:
            return column.cast(field.type)
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError):  # as for a struct's new members
            return pa.array(column.to_pylist(), field.type)
    except INCOMPATIBLE as error:
        raise Error(f"the column {quoted(field.name)} has no one type: {error}") from None
