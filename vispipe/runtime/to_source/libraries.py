"""What NumPy, CuPy and torch spell differently, so that arrays can be worked on where they are."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array, DType
from vispipe.inputs import arrays


class Library(NamedTuple):
    """An array library on one device. Each operation rounds once, so all give the same bits."""

    module: Any  # for the functions that all three have
    take: Callable[[Any], Any]  # gives one of the caller's arrays as this library's
    upload: Callable[[Array], Any]
    cast: Callable[[Any, DType], Any]
    full: Callable[[tuple[int, ...], Any, DType], Any]
    dtype_of: Callable[[Any], DType]
    device: AbstractContextManager[Any] = nullcontext()  # is entered around all work


def _astype(array: Any, dtype: DType) -> Any:
    return array.astype(dtype, copy=False)


def _dtype(array: Any) -> DType:
    dtype: DType = array.dtype
    return dtype


_NUMPY = Library(np, arrays.to_host, np.asarray, _astype, np.full, _dtype)


def library_of(array: Any) -> Library:
    """Return an array's library. Lists and the arrays of any other are taken to NumPy."""
    if arrays.is_torch(array):
        return _torch(sys.modules["torch"], array.device)
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(array, cupy.ndarray):
        return Library(cupy, cupy.asarray, cupy.asarray, _astype, cupy.full, _dtype, array.device)
    return _NUMPY


def _torch(torch: Any, device: Any) -> Library:
    def take(array: Any) -> Any:
        return torch.as_tensor(array, device=device).detach()

    def upload(array: Array) -> Any:
        return torch.tensor(array, device=device)

    def cast(tensor: Any, dtype: DType) -> Any:
        return tensor.to(getattr(torch, dtype.name))

    def full(shape: tuple[int, ...], value: Any, dtype: DType) -> Any:
        return torch.full(shape, value, dtype=getattr(torch, dtype.name), device=device)

    return Library(torch, take, upload, cast, full, arrays.torch_dtype)
