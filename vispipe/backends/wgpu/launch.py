"""Lays all that one kernel reads end to end, so that any number of tensors takes one binding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.backends.wgpu.kernels import Kernel
from vispipe.backends.wgpu.tensors import Strided
from vispipe.base.dtypes import I64, U8, Array
from vispipe.expr.program import Shape

ALIGNMENT = 8


class Piece(NamedTuple):
    """Some bytes of the source buffer."""

    address: int
    size: int
    tensor: Strided
    start: int | None  # in the tensor's memory, or None if its elements must be gathered

    def data(self) -> Array:
        """Return the bytes of a piece that is on the host."""
        if self.start is None:
            return np.ravel(self.tensor.array()).view(U8)
        return np.asarray(self.tensor.memory[self.start : self.start + self.size])


class Launch:
    """One kernel's work, which copies nothing until it is run. An element takes `cost` operations.

    The source buffer starts with the values of the kernel's arguments, which its maker sets.
    """

    def __init__(self, kernel: Kernel, shape: Shape, cost: int) -> None:
        self.kernel = kernel
        self.shape = shape
        self.cost = cost
        self.pieces: list[Piece] = []
        self.arguments = {"first_thread": 0, "count": math.prod(shape)}
        self.head = self.source_bytes = aligned(4 * len(kernel.arguments), 16)
        self.target_bytes = aligned(math.prod(shape) * kernel.dtype.itemsize)

    def set(self, **arguments: int) -> None:
        self.arguments |= arguments

    def packed_arguments(self) -> Array:
        return words([self.arguments[name] for name in self.kernel.arguments]).view(U8)

    def place(self, tensor: Strided) -> tuple[int, ...]:
        """Add a tensor. Return its address and its strides, which are zero where it broadcasts."""
        low, high = tensor.span
        address = self.source_bytes
        shape = [n if step else 1 for n, step in zip(tensor.shape, tensor.strides, strict=True)]
        tensor = tensor._replace(shape=tuple(shape))
        if tensor.is_on_host and high - low > 2 * tensor.nbytes:
            piece = Piece(address, tensor.nbytes, tensor, None)
            placed = tensor.reshaped(tensor.shape)
        else:
            low -= low % ALIGNMENT
            piece = Piece(address, high - low, tensor, low)
            placed = tensor._replace(address=tensor.address - low)
        self.pieces.append(piece)
        self.source_bytes += aligned(piece.size)
        strides = (step if n > 1 else 0 for n, step in zip(shape, placed.strides, strict=True))
        return address + placed.address, *strides

    def put(self, array: Array) -> int:
        """Add an array, densely, and return its address."""
        return self.place(Strided.of(np.ravel(array)))[0]


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def words(numbers: Sequence[int] | Array) -> Array:
    """Return numbers as a kernel's u32 words, in which the negative ones wrap."""
    return np.asarray(numbers, I64).astype(np.uint32)
