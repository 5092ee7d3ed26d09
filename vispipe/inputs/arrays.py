"""Describes callers' arrays (NumPy, torch, CuPy, anything with DLPack) without copying them."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self, cast

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError

_DLPACK_HOST = (1, 3)  # plain and pinned memory


@dataclass(slots=True, eq=False, repr=False)
class DeviceArray:
    """Elements in GPU memory. Strides are in bytes, and `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    owner: Any = None

    def __getitem__(self, index: int) -> "DeviceArray":
        address = self.address + index * self.strides[0]
        return DeviceArray(address, self.shape[1:], self.strides[1:], self.dtype, self.owner)


Tensor = Array | DeviceArray


class DeviceRows(NamedTuple):
    """Arrays of one shape and type in GPU memory, each with its own address and strides."""

    places: Array  # i64 [arrays, 1 + axes]: for each, its address, and then its strides
    shape: tuple[int, ...]
    dtype: DType


class Bundle:
    """An input that is made of several arrays."""

    parts: tuple[Any, ...]

    def mapped(self, function: Callable[[Any], Any]) -> Self:
        """Return a copy in which each array is replaced by the function's result."""
        other = copy.copy(self)
        other.parts = tuple(map(function, self.parts))
        return other


def each(function: Callable[[Any], Any], item: Any) -> Any:
    """Return the function's result for an array, or a bundle of its results for a bundle."""
    return item.mapped(function) if isinstance(item, Bundle) else function(item)


def lead(item: Any) -> Any:
    """Return an array itself, or the first part of a bundle."""
    return item.parts[0] if isinstance(item, Bundle) else item


def is_array(item: Any) -> bool:
    return hasattr(item, "__dlpack__")


def is_torch(item: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


def on_device(item: Any) -> bool:
    if type(item) in (np.ndarray, DeviceArray):  # a DeviceArray is described already
        return False
    if is_torch(item):
        return bool(item.is_cuda)
    if isinstance(item, Bundle):
        return on_device(item.parts[0])
    return is_array(item) and item.__dlpack_device__()[0] not in _DLPACK_HOST


def torch_dtype(tensor: Any) -> DType:
    return _from_torch(tensor.dtype)


@cache
def _from_torch(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in dtypes.LONG_NAMES:
        raise InputError(f"type {name} is not supported")
    return dtypes.LONG_NAMES[name]


def dtype_of(item: Any) -> DType:
    return torch_dtype(item) if is_torch(item) else placeholder_of(item).dtype


def placeholder_of(item: Any) -> Array:
    """Return an array with the shape and type of one on a GPU, and with no memory of its own."""
    if not hasattr(item, "shape") or not hasattr(item, "dtype"):
        return to_host(item)
    dtype = torch_dtype(item) if is_torch(item) else item.dtype
    return np.broadcast_to(dtypes.usable(np.zeros((), dtype)), item.shape)


def to_host(item: Any) -> Array:
    """Return a NumPy view with an array's shape and type. One on a GPU is downloaded."""
    if type(item) is np.ndarray:
        return dtypes.usable(item)
    if is_torch(item):
        dtype = torch_dtype(item)
        if dtype.isbuiltin == 1:
            return cast(Array, item.numpy(force=True))
        # torch hands NumPy no bf16 or fp8.
        bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
        return np.asarray(item.detach().cpu().resolve_neg().view(bits).numpy().view(dtype))
    if hasattr(item, "__cuda_array_interface__") and hasattr(item, "get"):
        item = item.get()
    elif is_array(item) and not hasattr(item, "__array__"):
        item = np.from_dlpack(item, device="cpu")
    try:
        return dtypes.usable(np.asarray(item))
    except ValueError as error:
        raise InputError(f"not an array: {str(error) or repr(error)}") from None


def to_torch(array: Array) -> Any:
    """Return a torch tensor with an array's shape, type and memory."""
    import torch

    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


@lru_cache(maxsize=256)
def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def is_dense(tensor: Tensor) -> bool:
    """Return whether the values lie in order with no gaps. An axis of one has any stride."""
    dense = dense_strides(tensor.shape, tensor.dtype.itemsize)
    axes = zip(tensor.shape, tensor.strides, dense, strict=True)
    return not any(size > 1 and stride != dense_stride for size, stride, dense_stride in axes)
