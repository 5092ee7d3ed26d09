"""Turns a batch into an Arrow table: the sources, the kept columns and the model's outputs."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, quoted
from vispipe.jobs.outputs import schemas
from vispipe.jobs.outputs.interface import Outcome
from vispipe.jobs.outputs.schemas import INCOMPATIBLE, KEPT, PER_TILE
from vispipe.sources.selection import FOLDER, TIME

SOURCE = "source"
# What a batch's own values cannot tell, by task and output.
_TASK_TYPES: dict[tuple[str | None, str], Any] = {
    ("detect", "boxes"): pa.list_(pa.list_(pa.float32(), 4)),
    ("detect", "labels"): pa.list_(pa.string()),
}
_Splits = Sequence[tuple[int, int]]

# pyarrow imports pandas at its first conversion, which would stall a job's first batches.
pa.array([])


def table_of(
    successes: Sequence[Outcome],
    keep: Mapping[str, Any],
    outputs: Mapping[str, Any],
    splits: Mapping[str, _Splits],
    task: str | None,
) -> Any:
    """Return a row for each of some consecutive successes of a batch with these outputs.

    `keep` has the `empty_types` of the kept columns.
    """
    if not outputs:
        raise Error(f"the model was given no rows for {successes[0].name}, so it has no result")
    fields = [pa.field(SOURCE, pa.string())]
    arrays = [_texts([outcome.name for outcome in successes])]
    for name, column_name in kept_names(keep, outputs).items():
        values = [outcome.columns.get(name) for outcome in successes]
        array = _kept(name, values, (successes[0].types or {}).get(name))
        arrays.append(array.cast(keep[name]) if pa.types.is_null(array.type) else array)
        fields.append(_kept_field(column_name, name, arrays[-1].type))
    first = int(successes[0].result)
    for name, output in outputs.items():
        array, is_per_tile = _output(name, output, splits[name][first : first + len(successes)])
        if known_type := _TASK_TYPES.get((task, name)):
            array = array.cast(known_type)
        arrays.append(array)
        fields.append(pa.field(name, array.type, metadata={PER_TILE: "1"} if is_per_tile else None))
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def empty_types(keep: Sequence[str], has_frames: bool) -> dict[str, Any]:
    """Return the type of each kept column while it has no value. A shard may get no frame."""
    return {name: pa.float64() if has_frames and name == TIME else pa.null() for name in keep}


def without_outputs(keep: Mapping[str, Any]) -> Any:
    """Return the schema of a job in which the model has not run."""
    names = kept_names(keep, ()).items()
    kept = [_kept_field(column_name, name, keep[name]) for name, column_name in names]
    return pa.schema([pa.field(SOURCE, pa.string()), *kept])


def kept_names(keep: Collection[str], outputs: Iterable[str]) -> dict[str, str]:
    """Return the column of each kept name. Case does not tell columns apart in SQL."""
    taken = {name.casefold() for name in outputs}
    if SOURCE in taken:
        raise Error(f"the results have a column {SOURCE!r}, so give that output another name")
    taken.add(SOURCE)
    names = {}
    for name in sorted(keep):  # a resumed job may list them in another order
        column_name = schemas.escaped(name)
        while column_name.casefold() in taken or (column_name != name and column_name in keep):
            column_name = f"kept_{column_name}"
        taken.add(column_name.casefold())
        names[name] = column_name
    return {name: names[name] for name in keep}


def _kept_field(column_name: str, name: str, arrow_type: Any) -> Any:
    return pa.field(column_name, arrow_type, metadata={KEPT: schemas.escaped(name)})


def _texts(values: list[Any]) -> Any:
    try:
        return pa.array(values, pa.string())
    except UnicodeEncodeError:
        return schemas.as_texts(values)


def _kept(name: str, values: list[Any], table_type: Any) -> Any:
    """Return kept values in the type that their table gives them, or else in their own."""
    if table_type is not None:
        if pa.types.is_dictionary(table_type):
            # A file may gather the categories of many tables, in the order of its own rows.
            table_type = pa.dictionary(pa.int32(), table_type.value_type)
        if None in values:
            table_type = schemas.nullable(table_type)
        if schemas.stored_type(table_type) is not None:
            with suppress(*INCOMPATIBLE):
                return pa.array(values, table_type)
    with suppress(*INCOMPATIBLE):
        array = pa.array(values)
        # Objects of JSON may each have other keys, so a struct would never be settled.
        is_settled = "struct<" not in str(array.type)
        if is_settled and not (name == FOLDER and pa.types.is_null(array.type)):
            return array
    return schemas.as_texts(values)


def _output(name: str, output: Any, splits: _Splits) -> tuple[Any, bool]:
    """Return a value for each input, and whether that is a list of the entries of its tiles."""
    first = splits[0][0]
    entries = output[first : splits[-1][1]]
    try:
        array = _of_list(entries) if isinstance(entries, list) else _of_array(entries)
    except INCOMPATIBLE as error:
        raise Error(f"the model's output {quoted(name)} cannot be stored: {error}") from None
    if len(array) == len(splits) and all(start < stop for start, stop in splits):
        return array, False
    offsets = [0, *(stop - first for _, stop in splits)]
    return pa.ListArray.from_arrays(offsets, array), True


def _of_array(array: Array) -> Any:
    """Return an entry for each of [n, ...], as lists of fixed size."""
    if array.dtype.kind in "OSUT":
        return _of_list(array.tolist())
    values = _flat(array)
    for axis in reversed(range(1, array.ndim)):
        if size := array.shape[axis]:
            values = pa.FixedSizeListArray.from_arrays(values, size)
        else:  # Parquet has no lists that are always empty
            values = _lists(values, np.zeros(math.prod(array.shape[:axis]), int))
    return values


def _of_list(entries: list[Any]) -> Any:
    if entries and all(_is_like(entry, entries[0]) for entry in entries):
        return _of_arrays(entries)
    with suppress(*INCOMPATIBLE):
        array = pa.array(entries)
        if schemas.stored_type(array.type) is not None and "halffloat" not in str(array.type):
            return array
    return pa.array(_plain(entries))


def _is_like(entry: Any, first: Any) -> bool:
    """Return whether two entries are arrays of numbers, of one type and number of axes."""
    if not isinstance(entry, np.ndarray) or entry.dtype.kind in "OSUT":
        return False
    return bool((entry.dtype, entry.ndim) == (first.dtype, first.ndim))


def _of_arrays(arrays: list[Array]) -> Any:
    """Return arrays of any shapes, as lists of any lengths."""
    values = _flat(np.concatenate([array.reshape(-1) for array in arrays]))
    shapes = np.array([array.shape for array in arrays], int)
    for axis in reversed(range(arrays[0].ndim)):
        values = _lists(values, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    return values


def _lists(values: Any, lengths: Array) -> Any:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values)


def _flat(array: Array) -> Any:
    return pa.array(_readable(array).reshape(-1))


def _readable(array: Array) -> Array:
    """Return floats of under 32 bits, which few readers know, as f32. That loses nothing."""
    is_small_float = "float" in array.dtype.name and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_small_float else array


def _plain(value: Any) -> Any:
    """Return a value with lists for its arrays, UTF-8 texts, and None for an empty mapping."""
    if isinstance(value, np.ndarray | np.generic):
        value = _readable(np.asarray(value)).tolist()
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(member) for key, member in value.items()} or None
    return schemas.escaped(value) if isinstance(value, str) else value
