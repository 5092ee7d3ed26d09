"""Integers that sort as the values do, so that values of any type can be put into bins."""

from typing import Any

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import F32, F64, U8, Array, DType


def countable(dtype: DType) -> DType:
    """Return the type in which the pipeline is to give values of this one."""
    if dtype == dtypes.BOOL:
        return U8
    return dtype if dtype.itemsize <= 2 or dtype == F32 else F64


class SortKeys:
    """The keys of one type. Only a narrow float's bits are used, since CuPy lacks its sums."""

    def __init__(self, dtype: DType, xp: Any) -> None:
        self.dtype = dtype
        self.bits = 8 * dtype.itemsize
        self._is_float = dtypes.is_float(dtype)
        self.raw = np.dtype(f"i{dtype.itemsize}") if self._is_float else dtype
        self.first, self.last = dtypes.limits(self.raw)
        ends = self.of(np.array(dtypes.limits(dtype), dtype).view(self.raw))
        self.lowest, self.highest = ends.tolist()  # of finite values
        self._table = None
        if dtypes.is_narrow(dtype):
            self._table = xp.asarray(self.to_values(np.arange(self.first, self.last + 1)))

    def of(self, raw: Any) -> Any:
        """Return the keys of an array of the type `self.raw`, in its shape and at least 32 bits."""
        wide = raw if self.bits >= 32 else raw.astype(np.int32)
        # Among negative floats, greater bits mean a lower value.
        return wide ^ ((wide >> (self.bits - 1)) & self.last) if self._is_float else wide

    def values(self, raw: Any, keys: Any) -> Any:
        """Return the values as f64, on the arrays' own device."""
        if self._table is not None:
            return self._table.take(keys - self.first)
        with np.errstate(invalid="ignore"):
            return raw.view(self.dtype).astype(F64)

    def to_values(self, keys: Array) -> Array:
        """Return the values of keys on the host, as f64."""
        raw = self.of(keys.astype(self.raw)).astype(self.raw)
        with np.errstate(invalid="ignore"):
            return np.asarray(raw.view(self.dtype).astype(F64))
