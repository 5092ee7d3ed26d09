"""Outputs on the GPU: their memory, and handing it to other libraries without a copy or a race.

A memory pool reuses a freed block at once on the stream that it was allocated on, and knows of no
other. So each output notes the streams that it was handed to, and goes back only behind their work.
"""

import math
import os
import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from vispipe.base.dtypes import Array, DType
from vispipe.decode.arrays import DeviceArray

if TYPE_CHECKING:
    from vispipe.backends.cuda.driver import Driver

_SPARE_BYTES = 256 << 20  # freed outputs are kept for reuse up to this, or to twice the latest size


class Outputs:
    """A pipeline's own pool, so that CuPy's shared one is left alone and `close` can empty it."""

    def __init__(self, driver: "Driver") -> None:
        self.driver, self.pool = driver, driver.cuda.MemoryPool()
        # Blocks that JAX has read, on streams that it does not name.
        self.quarantine: list[Any] = []

    @property
    def size(self) -> int:
        return int(self.pool.total_bytes())

    def new(self, shape: tuple[int, ...], dtype: DType, stream: Any) -> "DeviceResult":
        size, before = dtype.itemsize * math.prod(shape), self.pool.total_bytes()
        with stream:
            lease = _Lease(self, self.pool.malloc(size), stream)
        if self.pool.total_bytes() > before:
            spare = self.pool.free_bytes() + sum(block.mem.size for block in self.quarantine[:])
            if spare > max(_SPARE_BYTES, 2 * size):
                self.release()
        return DeviceResult(lease, lease.block.ptr, shape, dtype)

    def within(self, buffer: DeviceArray, shape: tuple[int, ...], stream: Any) -> "DeviceResult":
        """An output in the caller's own memory."""
        return DeviceResult(_Lease(self, buffer.owner, stream), buffer.address, shape, buffer.dtype)

    def release(self) -> None:
        if count := len(self.quarantine):
            self.driver.cuda.runtime.deviceSynchronize()
            del self.quarantine[:count]
        self.pool.free_all_blocks()


class _Lease:
    def __init__(self, outputs: Outputs, block: Any, stream: Any) -> None:
        self.outputs, self.block, self.stream = outputs, block, stream
        self.readers: dict[int, Any] = {}
        self.has_unknown_readers = False
        self.ready: Any = None

    def lend(self, reader: Any) -> None:
        if reader.ptr != self.stream.ptr and reader.ptr not in self.readers:
            self.readers[reader.ptr] = reader
            if (ready := self.ready) is not None:
                reader.wait_event(ready)

    def __del__(self) -> None:
        driver = self.outputs.driver
        if self.has_unknown_readers and isinstance(self.block, driver.cuda.MemoryPointer):
            self.outputs.quarantine.append(self.block)
        elif self.readers and not sys.is_finalizing() and driver.process == os.getpid():
            with driver.active():
                for reader in self.readers.values():
                    self.stream.wait_event(driver.record(reader))


class DeviceResult:
    def __init__(self, lease: _Lease, address: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._lease, self._driver = lease, lease.outputs.driver
        self.address, self.shape, self.dtype = address, shape, dtype

    def finish(self, event: Any = None) -> None:
        """Say that the work which writes it has been queued. `event` may mark its end."""
        self._lease.ready = event or self._driver.record(self._lease.stream)

    def wait(self) -> None:
        if (ready := self._lease.ready) is not None:
            ready.synchronize()
            self._lease.ready = None  # so that nobody need wait again

    def rows(self, start: int, stop: int) -> "DeviceResult":
        address = self.address + start * self.dtype.itemsize * math.prod(self.shape[1:])
        return DeviceResult(self._lease, address, (stop - start, *self.shape[1:]), self.dtype)

    def _view(self, dtype: Any) -> Any:
        cuda, size = self._driver.cuda, self.dtype.itemsize * math.prod(self.shape)
        memory = cuda.UnownedMemory(self.address, size, self._lease, self._driver.index)
        return self._driver.cupy.ndarray(self.shape, dtype, cuda.MemoryPointer(memory, 0))

    @cached_property
    def _cupy(self) -> Any:
        return self._view(self.dtype)

    @property
    def array(self) -> Any:
        with self._driver.active():
            self._lease.lend(self._driver.stream())
            return self._cupy

    def numpy(self) -> Array:
        host = np.empty(self.shape, self.dtype)
        if host.size:
            with self._driver.active():
                self.wait()
                stream = self._driver.cuda.Stream.ptds  # not behind later batches, or other threads
                self._driver.copy(host.ctypes.data, self.address, host.nbytes, stream)
                stream.synchronize()
        return host

    def torch(self) -> Any:
        import torch

        with self._driver.active():
            reader = self._driver.stream(torch.cuda.current_stream(self._driver.index))
            self._lease.lend(reader)
            with reader:  # so that the export finds nothing more to wait for
                bits = torch.from_dlpack(
                    self._view(f"i{self.dtype.itemsize}")
                )  # CuPy exports no fp8
        return bits.view(getattr(torch, self.dtype.name))

    def jax(self) -> Any:
        import jax

        self._lease.has_unknown_readers = True
        with self._driver.active(), self._lease.stream:
            return jax.dlpack.from_dlpack(self._cupy)
