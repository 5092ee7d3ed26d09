"""Reads one array from a .npy or .safetensors file.

Nothing is mapped, since a file that shrinks would then kill the process. Nor does the safetensors
library read the values: it copies every tensor, and panics where memory is short.
"""

import io
import math
import os
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

import msgspec
import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError, shape_text
from vispipe.base.files import as_input_errors, open_regular

SUFFIXES = (".npy", ".safetensors")
# The NumPy loader of safetensors refuses fp8, so its types are mapped here.
SAFETENSORS_TYPES = {name.upper(): dtype for name, dtype in dtypes.TYPES.items()} | {
    "F8_E4M3": dtypes.TYPES["f8e4m3"],
    "F8_E5M2": dtypes.TYPES["f8e5m2"],
}
_MAX_NPY_HEADER = 1 << 14  # NumPy takes 10,000 bytes
_MAX_SAFETENSORS_HEADER = 100_000_000  # as the format has it
_MAX_EMPTY = 1 << 20  # a tensor with no values costs nothing to store, but its rows are counted
_NAMES_SHOWN = 10
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Described(msgspec.Struct):
    """A tensor in the header of a .safetensors file."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _Stored(NamedTuple):
    """Where and how a file holds its array."""

    start: int
    dtype: DType
    shape: tuple[int, ...]
    order: Any = "C"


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


def _load(file: Any, suffix: str, key: str | None, untyped_as: DType | None) -> Array:
    length = file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        start, dtype, shape, order = (
            _npy(file, untyped_as) if suffix == ".npy" else _safetensor(file, length, key)
        )
        size = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or (not size and math.prod(filter(None, shape)) > _MAX_EMPTY):
            raise ValueError(f"its shape is {shape_text(shape)}")
        if start + size > length:
            raise ValueError("it is shorter than its header says")
        values = np.empty(size, np.uint8)
        file.seek(start)
        if file.readinto(values) < size:
            raise ValueError("it was cut short while it was read")
        return dtypes.usable(np.ndarray(shape, dtype, values, order=order))
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"not a readable {suffix} file: {error}") from None


def _npy(file: IO[bytes], untyped_as: DType | None) -> _Stored:
    head, npy = io.BytesIO(file.read(_MAX_NPY_HEADER)), np.lib.format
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
    start = 8 + int.from_bytes(file.read(8), "little")
    if start > min(length, _MAX_SAFETENSORS_HEADER):
        raise ValueError("its header is cut or damaged")
    header = msgspec.json.decode(file.read(start - 8), type=dict[str, Any])
    header.pop("__metadata__", None)
    tensors = msgspec.convert(header, dict[str, _Described])
    spans = sorted(tensor.data_offsets for tensor in tensors.values())
    if [*(first for first, _ in spans), length - start] != [0, *(end for _, end in spans)]:
        raise ValueError("its tensors do not fill it exactly")
    names = ", ".join(sorted(tensors)[:_NAMES_SHOWN]) or "none"
    names += ", ..." * (len(tensors) > _NAMES_SHOWN)
    if key is None and len(tensors) != 1:
        raise InputError(f"expected one tensor, but the file has {len(tensors)} ({names})")
    if key is not None and key not in tensors:
        raise InputError(f"the file has no tensor {key!r}; it has {names}")
    tensor = tensors[next(iter(tensors)) if key is None else key]
    if tensor.dtype not in SAFETENSORS_TYPES:
        raise InputError(f"type {tensor.dtype} is not supported")
    dtype, (first, end) = SAFETENSORS_TYPES[tensor.dtype], tensor.data_offsets
    if len(tensor.shape) > 64 or math.prod(tensor.shape) * dtype.itemsize != end - first:
        raise ValueError("a tensor's shape does not suit its size")
    return _Stored(start + first, dtype, tensor.shape)
