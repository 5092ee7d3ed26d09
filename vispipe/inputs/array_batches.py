"""A batch of a caller's arrays on a GPU, which the steps take with no Python call for each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, Self

import numpy as np

from vispipe.base.dtypes import I64, Array, DType
from vispipe.base.errors import InputError, attempt
from vispipe.inputs import arrays
from vispipe.inputs.arranged import Arranged
from vispipe.inputs.arrays import DeviceArray


@dataclass(frozen=True, eq=False, repr=False)
class GivenArrays(Sequence[Any]):
    """Arrays of one library, with three axes each. An item is one of them, `Arranged`."""

    owners: Sequence[Any]
    is_bgr: bool
    is_chw: bool

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, index: Any) -> Any:
        return Arranged(self.owners[index], self.is_bgr, self.is_chw)


@dataclass(frozen=True, eq=False, repr=False)
class DescribedArrays(Sequence[Any]):
    """Given arrays of one type that a back end has seen. An item's part is a `DeviceArray`."""

    given: GivenArrays
    dtype: DType
    addresses: Array  # i64 [arrays]
    shapes: Array  # i64 [arrays, 3]
    strides: Array  # i64 [arrays, 3], in bytes

    @classmethod
    def of_torch(cls, given: GivenArrays, device: int) -> Self | None:
        """Describe torch's tensors, if all are on this device and have one type that we know."""
        tensors = given.owners
        tensor = type(tensors[0])
        dtype = attempt(arrays.torch_dtype, tensors[0])
        if isinstance(dtype, InputError) or len(set(map(attrgetter("dtype"), tensors))) > 1:
            return None
        if set(map(tensor.get_device, tensors)) != {device}:
            return None
        addresses = np.fromiter(map(tensor.data_ptr, tensors), I64, len(tensors))
        shapes = _triples(map(attrgetter("shape"), tensors))
        strides = _triples(map(tensor.stride, tensors)) * dtype.itemsize
        return cls(given, dtype, addresses, shapes, strides)

    @classmethod
    def of_each(cls, given: GivenArrays, described: Sequence[Any]) -> Self | None:
        """Gather each array's description, if none is an error and all have one type."""
        if set(map(type, described)) != {DeviceArray} or len({x.dtype for x in described}) > 1:
            return None
        return cls(
            replace(given, owners=[array.owner for array in described]),
            described[0].dtype,
            np.array([array.address for array in described], I64),
            _triples([array.shape for array in described]),
            _triples([array.strides for array in described]),
        )

    def __len__(self) -> int:
        return len(self.given)

    def __getitem__(self, index: Any) -> Any:
        given = self.given
        shape, strides = tuple(self.shapes[index].tolist()), tuple(self.strides[index].tolist())
        owner = given.owners[index]
        array = DeviceArray(self.addresses.item(index), shape, strides, self.dtype, owner)
        return Arranged(array, given.is_bgr, given.is_chw)


def are_device_images(items: Sequence[Any]) -> bool:
    """Return whether these are arrays of one library, each on a GPU and with three axes."""
    if len(set(map(type, items))) != 1 or not arrays.is_array(items[0]):
        return False
    is_on_device = attrgetter("is_cuda") if arrays.is_torch(items[0]) else arrays.on_device
    return all(map(is_on_device, items)) and {getattr(x, "ndim", None) for x in items} == {3}


def _triples(triples: Iterable[Sequence[int]]) -> Array:
    return np.fromiter(chain.from_iterable(triples), I64).reshape(-1, 3)
