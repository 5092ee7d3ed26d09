"""Reads .npy and .safetensors files, and writes .safetensors files.

A .safetensors file is the length of its header in 8 bytes, a JSON header, and then the raw values.
This is the package's only code for that format. The safetensors library is not used, because:

- its writer copies the tensors and holds the GIL, where a job writes their own memory from threads;
- its NumPy loader refuses fp8;
- it reads either a mapped file, which kills the process if the file shrinks, or bytes, of which it
  copies every tensor, and it panics where memory is short.

The tests read our files with the library, as an independent check.
"""

import io
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError, shape_text
from vispipe.base.files import as_input_errors, open_regular

SUFFIXES = (".npy", ".safetensors")
_SAFETENSORS_TYPES = {name.upper(): dtype for name, dtype in dtypes.TYPES.items()} | {
    "F8_E4M3": dtypes.TYPES["f8e4m3"],
    "F8_E5M2": dtypes.TYPES["f8e5m2"],
}
_SAFETENSORS_CODES = {dtype: code for code, dtype in _SAFETENSORS_TYPES.items()}
_MAX_AXES = 64  # as NumPy has it
_MAX_NPY_HEADER = 1 << 14  # NumPy takes 10,000 bytes
_MAX_SAFETENSORS_HEADER = 100_000_000  # as the format has it
_MAX_EMPTY = 1 << 20  # a tensor with no values costs nothing to store, but its rows are counted
_NAMES_SHOWN = 10
_Count = Annotated[int, msgspec.Meta(ge=0)]
# What parsing a damaged file raises.
FORMAT_ERRORS = (ValueError, TypeError, RecursionError, msgspec.DecodeError)


class TensorHeader(msgspec.Struct):
    """A tensor in the header of a .safetensors file."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _Stored(NamedTuple):
    """Where and how a file holds its array."""

    start: int
    dtype: DType
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "C"


def read(path: Path, key: str | None = None, untyped_as: DType | None = None) -> Array:
    """Return the array in a file, or the one named `key`.

    `untyped_as` names the type of a .npy file that lost it, as `np.save` does to bf16.
    """
    if path.suffix.lower() not in SUFFIXES:
        raise InputError("a tensor file must end in .npy or .safetensors")
    with as_input_errors(), open_regular(path) as file:
        return _load(file, path.suffix.lower(), key, untyped_as)


def from_bytes(data: bytes, name: str) -> Array:
    """Return the array in a file's content. The ending of its `name` tells the format."""
    if not name.endswith(SUFFIXES):
        raise InputError("a tensor file must end in .npy or .safetensors")
    with as_input_errors():
        return _load(io.BytesIO(data), name[name.rindex(".") :], None, None)


def npy_header(file: IO[bytes]) -> _Stored:
    """Return where a .npy file's values start, and their type, shape and order."""
    try:
        return _npy(file, None)
    except FORMAT_ERRORS as error:
        raise InputError(f"not a readable .npy file: {str(error) or repr(error)}") from None


def encode_safetensors(
    tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> list[memoryview]:
    """Return the pieces of a .safetensors file: its header, and then each tensor's bytes.

    The tensors may have any shape and supported type. A contiguous one is not copied.
    """
    header: dict[str, object] = {}
    if metadata:
        header["__metadata__"] = metadata
    buffers = []
    offset = 0
    # The widest types go first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):
        header[name] = {
            "dtype": _SAFETENSORS_CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
        buffers.append(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *buffers]


def decode_safetensors(data: bytes) -> dict[str, Array]:
    """Return a writable copy of each tensor in a file, or raise InputError or a FORMAT_ERRORS."""
    values_start, headers = safetensors_header(io.BytesIO(data), len(data))
    tensors = {}
    for name, header in headers.items():
        stored = _locate(header, values_start)
        tensors[name] = np.ndarray(stored.shape, stored.dtype, data, stored.start).copy()
    return tensors


def safetensors_header(file: IO[bytes], length: int) -> tuple[int, dict[str, TensorHeader]]:
    """Return the byte at which the values begin, and each tensor's entry in the header.

    `file` is at its start, and has `length` bytes. Damage raises one of FORMAT_ERRORS.
    """
    values_start = 8 + int.from_bytes(file.read(8), "little")
    if values_start > min(length, _MAX_SAFETENSORS_HEADER):
        raise ValueError("its header is cut or damaged")
    table = msgspec.json.decode(file.read(values_start - 8), type=dict[str, Any])
    table.pop("__metadata__", None)
    headers = msgspec.convert(table, dict[str, TensorHeader])
    spans = sorted(header.data_offsets for header in headers.values())
    starts = [start for start, _ in spans]
    ends = [end for _, end in spans]
    if [*starts, length - values_start] != [0, *ends]:
        raise ValueError("its tensors do not fill it exactly")
    return values_start, headers


def _load(file: Any, suffix: str, key: str | None, untyped_as: DType | None) -> Array:
    length = file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        stored = _npy(file, untyped_as) if suffix == ".npy" else _safetensor(file, length, key)
        start, dtype, shape, order = stored
        size = math.prod(shape) * dtype.itemsize
        is_negative = min(shape, default=0) < 0
        is_vast_and_empty = size == 0 and math.prod(filter(None, shape)) > _MAX_EMPTY
        if is_negative or is_vast_and_empty:
            raise ValueError(f"its shape is {shape_text(shape)}")
        if start + size > length:
            raise ValueError("it is shorter than its header says")
        values = np.empty(size, np.uint8)
        file.seek(start)
        if file.readinto(values) < size:
            raise ValueError("it was cut short while it was read")
        return dtypes.usable(np.ndarray(shape, dtype, values, order=order))
    except FORMAT_ERRORS as error:
        raise InputError(f"not a readable {suffix} file: {str(error) or repr(error)}") from None


def _npy(file: IO[bytes], untyped_as: DType | None) -> _Stored:
    npy = np.lib.format
    head = io.BytesIO(file.read(_MAX_NPY_HEADER))
    version = npy.read_magic(head)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its version is {version}")
    # Version 3 differs from 2 only in the names of fields, which no supported type has.
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read_header(head)
    except Exception:  # it is parsed as Python, which fails in many ways
        raise ValueError("its header is damaged") from None
    if dtype.kind == "V" and dtype not in dtypes.NAMES and not dtype.names:
        if untyped_as is None or untyped_as.itemsize != dtype.itemsize:
            raise InputError("the file has no element type (np.save loses bf16); use .safetensors")
        dtype = untyped_as
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    return _Stored(head.tell(), dtype, shape, "F" if is_fortran else "C")


def _safetensor(file: IO[bytes], length: int, key: str | None) -> _Stored:
    values_start, tensors = safetensors_header(file, length)
    names = ", ".join(sorted(tensors)[:_NAMES_SHOWN]) or "none"
    if len(tensors) > _NAMES_SHOWN:
        names += ", ..."
    if key is None and len(tensors) != 1:
        raise InputError(f"expected one tensor, but the file has {len(tensors)} ({names})")
    if key is not None and key not in tensors:
        raise InputError(f"the file has no tensor {key!r}; it has {names}")
    if key is None:
        (key,) = tensors
    return _locate(tensors[key], values_start)


def _locate(header: TensorHeader, values_start: int) -> _Stored:
    if header.dtype not in _SAFETENSORS_TYPES:
        raise InputError(f"type {header.dtype} is not supported")
    dtype = _SAFETENSORS_TYPES[header.dtype]
    start, end = header.data_offsets
    if len(header.shape) > _MAX_AXES or math.prod(header.shape) * dtype.itemsize != end - start:
        raise ValueError("a tensor's shape does not suit its size")
    return _Stored(values_start + start, dtype, header.shape)
