"""Memory for the CPU's outputs, which is used again once the caller has let go of it."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from vispipe.base.dtypes import U8, Array, DType
from vispipe.expr.program import Shape

# The allocator keeps smaller blocks itself, and a larger one is too much to hold idle.
_KEPT_BYTES = range(1 << 22, 1 << 29)


class Outputs:
    """Keeps the last block that was freed, since touching new pages costs a tenth of a batch."""

    def __init__(self) -> None:
        self._spare = deque[Array](maxlen=1)

    @property
    def size(self) -> int:
        return sum(block.size for block in self._spare.copy())

    def new(self, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size not in _KEPT_BYTES:
            return np.empty(shape, dtype)
        block = None
        with suppress(IndexError):
            block = self._spare.pop()
        if block is None or not size <= block.size < 2 * size:
            block = np.empty(size, U8)
        # Through a memoryview, `lent` and not the block is what all further views keep alive.
        lent = np.frombuffer(block.data, U8, size)
        weakref.finalize(lent, self._spare.append, block).atexit = False
        return lent.view(dtype).reshape(shape)

    def release(self) -> None:
        self._spare.clear()
        self._spare = deque(maxlen=0)
