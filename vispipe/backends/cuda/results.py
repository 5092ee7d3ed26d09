"""Outputs on the GPU: their memory, and handing it to other libraries without a copy or a race.

A memory pool reuses a freed block at once on the stream that it was allocated on, and knows of no
other. So each output notes the streams that it was handed to, and goes back only behind their work.
"""

import math
import os
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from vispipe.backends.cuda.driver import Driver, Event, no_cuda_in
from vispipe.base import _native
from vispipe.base.dtypes import TYPES, Array, DType
from vispipe.inputs.arrays import DeviceArray

_SPARE_BYTES = 256 << 20  # freed outputs are kept for reuse up to this, or to twice the latest size
# The usual types. Others go as integers and are relabelled, since older torch imports few of them.
_DLPACK_CODES = {TYPES["u8"]: 1, TYPES["f16"]: 2, TYPES["f32"]: 2, TYPES["bf16"]: 4}


class _PoolBlock(Protocol):
    """What is used of `cupy.cuda.MemoryPointer`."""

    mem: Any


class Outputs:
    """A pipeline's own pool, so that CuPy's shared one is left alone and `close` can empty it."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.pool = driver.new_pool()
        # Blocks that JAX has read, on streams that it does not name.
        self.quarantine: list[_PoolBlock] = []

    @property
    def size(self) -> int:
        return int(self.pool.total_bytes())

    def new(self, shape: tuple[int, ...], dtype: DType, stream: Any) -> "DeviceResult":
        size = dtype.itemsize * math.prod(shape)
        before = self.pool.total_bytes()
        with stream:
            lease = _Lease(self, self.pool.malloc(size), stream, is_ours=True)
        if self.pool.total_bytes() > before:
            spare = self.pool.free_bytes() + sum(block.mem.size for block in self.quarantine[:])
            if spare > max(_SPARE_BYTES, 2 * size):
                self.release()
        return DeviceResult(lease, lease.block.ptr, shape, dtype)

    def within(self, buffer: DeviceArray, shape: tuple[int, ...], stream: Any) -> "DeviceResult":
        """Return an output in the caller's own memory."""
        lease = _Lease(self, buffer.owner, stream, is_ours=False)
        return DeviceResult(lease, buffer.address, shape, buffer.dtype)

    def joined(self, parts: Sequence["DeviceResult"], stream: Any) -> "DeviceResult":
        """Return a new output with the rows of several, which are copied on this stream."""
        first = parts[0]
        whole = self.new((sum(x.shape[0] for x in parts), *first.shape[1:]), first.dtype, stream)
        target = whole.address
        for part in parts:
            if size := part.dtype.itemsize * math.prod(part.shape):
                part._lease.lend(stream)
                self.driver.copy(target, part.address, size, stream)
                target += size
        whole.finish(self.driver.record(stream))
        return whole

    def release(self) -> None:
        if count := len(self.quarantine):
            self.driver.synchronize()
            del self.quarantine[:count]
        self.pool.free_all_blocks()


class _Lease:
    """Holds an output's memory until it is dropped and its readers have finished."""

    def __init__(self, outputs: Outputs, block: Any, stream: Any, is_ours: bool) -> None:
        self.outputs = outputs
        self.block = block
        self.stream = stream
        self.is_ours = is_ours
        self.readers: dict[int, Any] = {}
        self.has_unknown_readers = False
        self.ready: Event | None = None

    def lend(self, reader: Any) -> None:
        if reader.ptr != self.stream.ptr and reader.ptr not in self.readers:
            self.readers[reader.ptr] = reader
            if (ready := self.ready) is not None:
                with self.outputs.driver.active():
                    reader.wait_event(ready)
            # Unlike `__del__`, this keeps the streams and the block alive until it has run.
            details = self.outputs.driver, self.stream, reader, self.block
            weakref.finalize(self, _behind, *details).atexit = False

    def __del__(self) -> None:
        if self.has_unknown_readers and self.is_ours:
            self.outputs.quarantine.append(self.block)


def _behind(driver: Driver, stream: Any, reader: Any, block: Any) -> None:
    """Put the stream on which a block is reused behind the work of one that has read it."""
    if driver.process == os.getpid():
        with driver.active():
            stream.wait_event(driver.record(reader))


class DeviceResult:
    """An output in the GPU's memory."""

    def __init__(
        self, lease: _Lease, address: int, shape: tuple[int, ...], dtype: DType, owner: Any = None
    ) -> None:
        self._lease = lease
        self._driver = lease.outputs.driver
        self._owner = owner or _native.shared_reference(lease)  # one for all of an output's parts
        self.address = address
        self.shape = shape
        self.dtype = dtype

    def finish(self, event: Event) -> None:
        """Say that the work which writes it has been queued, and ends at this event."""
        self._lease.ready = event

    def wait(self) -> None:
        if (ready := self._lease.ready) is not None:
            with self._driver.active():
                ready.synchronize()
            self._lease.ready = None  # so that nobody need wait again

    def rows(self, start: int, stop: int) -> "DeviceResult":
        inner = self.shape[1:]
        return self.part(start * math.prod(inner), (stop - start, *inner))

    def part(
        self, first: int, shape: tuple[int, ...], dtype: DType | None = None
    ) -> "DeviceResult":
        """Return the memory from the element `first` on, in another shape or also another type."""
        address = self.address + first * self.dtype.itemsize
        return DeviceResult(self._lease, address, shape, dtype or self.dtype, self._owner)

    @cached_property
    def _array(self) -> Any:
        return self._driver.array(self.address, self.shape, self.dtype, self._lease)

    @property
    def array(self) -> Any:
        with self._driver.active():
            self._lease.lend(self._driver.stream())
            return self._array

    def numpy(self) -> Array:
        host = np.empty(self.shape, self.dtype)
        if host.size:
            self.wait()
            with self._driver.active():
                self._driver.download(host.ctypes.data, self.address, host.nbytes)
        return host

    def torch(self) -> Any:
        import torch

        # Nothing here frees the GIL needlessly: among many clients that is slow.
        driver = self._driver
        code = _DLPACK_CODES.get(self.dtype)
        self._lease.lend(driver.torch_stream())
        kind = code or 0, self.dtype.itemsize
        device = driver.dlpack_device, driver.index
        tensor = torch.from_dlpack(
            _native.to_dlpack(self.address, self.shape, *kind, *device, self._owner)
        )
        return tensor if code else tensor.view(getattr(torch, self.dtype.name))

    def jax(self) -> Any:
        import jax

        if jax.default_backend() == "cpu":
            raise no_cuda_in(f"JAX {jax.__version__}")
        self._lease.has_unknown_readers = True
        is_fp8 = self.dtype.name.startswith("float8")  # CuPy exports none, so JAX relabels bytes
        with self._driver.active(), self._lease.stream:
            array = jax.dlpack.from_dlpack(self._array.view(np.uint8) if is_fp8 else self._array)
        return array.view(self.dtype) if is_fp8 else array
