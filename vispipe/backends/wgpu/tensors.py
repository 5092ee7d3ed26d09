"""Strided tensors, whose bytes may be on the host or in a buffer on the adapter."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from vispipe.base.dtypes import U8, Array, DType
from vispipe.expr.program import Shape
from vispipe.inputs.arrays import dense_strides

# A part of a tensor: a slice with a start and a stop for each axis.
Box = tuple[slice, ...]


class Strided(NamedTuple):
    """A view of `memory`, a buffer or an array of bytes. The address and strides are in bytes."""

    memory: Any
    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def dense(memory: Any, shape: Shape, dtype: DType) -> "Strided":
        return Strided(memory, 0, shape, dense_strides(shape, dtype.itemsize), dtype)

    @staticmethod
    def of(array: Array) -> "Strided":
        """Return a view of an array's own memory, unless a kernel could not step through that."""
        if array.flags.c_contiguous or any(step % array.itemsize for step in array.strides):
            return Strided.dense(np.ravel(array).view(U8), array.shape, array.dtype)
        low, high = Strided(None, 0, array.shape, array.strides, array.dtype).span
        lowest = array[tuple(slice(-1, None) if step < 0 else slice(1) for step in array.strides)]
        memory = as_strided(lowest.reshape(1).view(U8), (high - low,), (1,), writeable=False)
        return Strided(memory, -low, array.shape, array.strides, array.dtype)

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.memory, np.ndarray)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The start and the end of the bytes that it touches."""
        low = high = self.address
        for size, step in zip(self.shape, self.strides, strict=True):
            reach = (size - 1) * step
            low += min(reach, 0)
            high += max(reach, 0)
        return low, high + self.dtype.itemsize

    def array(self) -> Array:
        """Return a tensor that is on the host as an array."""
        return np.ndarray(self.shape, self.dtype, self.memory, self.address, self.strides)

    def cut(self, *box: slice) -> "Strided":
        """Return what NumPy would, for slices of the first axes."""
        address = self.address
        shape = list(self.shape)
        strides = list(self.strides)
        for axis, span in enumerate(box):
            kept = range(shape[axis])[span]
            address += kept.start * strides[axis]
            shape[axis] = len(kept)
            strides[axis] *= kept.step
        return Strided(self.memory, address, tuple(shape), tuple(strides), self.dtype)

    def reshaped(self, shape: Shape) -> "Strided":
        """Return a dense tensor in another shape."""
        return Strided.dense(self.memory, shape, self.dtype)

    def as_row(self) -> "Strided":
        return self._replace(shape=(1, *self.shape), strides=(0, *self.strides))


class Stack(NamedTuple):
    """Tensors that follow each other along their first axis, each in memory of its own."""

    parts: Sequence[Strided]

    @property
    def shape(self) -> Shape:
        return sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]

    def cut(self, rows: slice, *box: slice) -> "Stack":
        kept = []
        first = 0
        start, stop, _ = rows.indices(self.shape[0])
        for part in self.parts:
            if max(start, first) < min(stop, first + part.shape[0]):
                kept.append(part.cut(slice(max(start - first, 0), stop - first), *box))
            first += part.shape[0]
        return Stack(kept)


def whole_box(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of_box(box: Box) -> Shape:
    return tuple(span.stop - span.start for span in box)
