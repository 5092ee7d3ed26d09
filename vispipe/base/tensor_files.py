"""Reads one array from a .npy or .safetensors file."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError

SUFFIXES = (".npy", ".safetensors")
# The NumPy loader of safetensors refuses fp8, so its types are mapped here.
SAFETENSORS_TYPES = {name.upper(): dtype for name, dtype in dtypes.TYPES.items()} | {
    "F8_E4M3": dtypes.TYPES["f8e4m3"],
    "F8_E5M2": dtypes.TYPES["f8e5m2"],
}


def read(path: Path, key: str | None = None, untyped_as: DType | None = None) -> Array:
    """`untyped_as` names the type of a .npy file that lost it, as `np.save` does to bf16."""
    try:
        if path.suffix.lower() == ".npy":
            return _npy(path, untyped_as)
        if path.suffix.lower() == ".safetensors":
            return _safetensor(path, key)
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    except (ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"not a readable {path.suffix} file: {error}") from None
    raise InputError("a tensor file must end in .npy or .safetensors")


def _npy(path: Path, untyped_as: DType | None) -> Array:
    # Mapping checks the header's shape against the file's size before anything is allocated.
    array = np.array(np.lib.format.open_memmap(os.fspath(path), mode="r"))
    if array.dtype.kind == "V" and array.dtype not in dtypes.NAMES and not array.dtype.names:
        if untyped_as is None or untyped_as.itemsize != array.itemsize:
            raise InputError("the file has no element type (np.save loses bf16); use .safetensors")
        return array.view(untyped_as)
    return native(array)


def _safetensor(path: Path, key: str | None) -> Array:
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    names = ", ".join(sorted(tensors)) or "none"
    if key is None and len(tensors) != 1:
        raise InputError(f"expected one tensor, but the file has {len(tensors)} ({names})")
    if key is not None and key not in tensors:
        raise InputError(f"the file has no tensor {key!r}; it has {names}")
    tensor = tensors[next(iter(tensors)) if key is None else key]
    return from_safetensors(tensor)


def from_safetensors(tensor: dict[str, Any]) -> Array:
    """One of the tensors that `safetensors.deserialize` gives."""
    if tensor["dtype"] not in SAFETENSORS_TYPES:
        raise InputError(f"type {tensor['dtype']} is not supported")
    return np.frombuffer(tensor["data"], SAFETENSORS_TYPES[tensor["dtype"]]).reshape(
        tensor["shape"]
    )


def native(array: Array) -> Array:
    """The array in the machine's byte order and alignment, if its type is one of ours."""
    if not array.dtype.isnative or not array.flags.aligned:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in dtypes.NAMES:
        raise InputError(f"type {array.dtype} is not supported")
    return array
