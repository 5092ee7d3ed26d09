"""A stand-in for `vispipe.backends.cuda.driver.Driver` that runs the real kernels on the CPU.

Fresh memory is poisoned and guarded at both ends, and launches alternate between running threads
and blocks forwards and backwards, since a missing barrier may show in one order only. All
streams but the current one put their work off: see `streams`.
"""

import contextlib
import ctypes
import itertools
import math
import os
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np

from shim.building import SANITIZE, build
from shim.streams import BY_HANDLE, LOCK, Event, Stream
from vispipe.backends.cuda.driver import Memory
from vispipe.inputs import arrays

GUARD, POISON = 256, 0xA5


class ShimArray:
    """A NumPy array that claims to be on the GPU."""

    def __init__(self, array):
        self.array, self.shape, self.ndim = array, array.shape, array.ndim

    def __dlpack__(self):
        raise NotImplementedError

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __iter__(self):
        return map(ShimArray, self.array)

    def __getitem__(self, key):
        return ShimArray(self.array[key])


class ShimPool:
    """Stands for a memory pool of CuPy's, and keeps nothing."""

    def __init__(self, driver):
        self.driver = driver

    def malloc(self, size):
        memory = self.driver.allocate(size)
        return SimpleNamespace(ptr=memory.address, mem=memory)

    def total_bytes(self):
        return 0

    def free_all_blocks(self):
        pass


class ShimDriver:
    index, context, dlpack_device, process = 0, 0, 1, os.getpid()
    multiprocessors, max_shared_bytes = 2, 227 << 10

    def __init__(self):
        self.libraries = {}
        self.live = weakref.WeakValueDictionary()
        self.orders = itertools.cycle([False, True, True, False, True])
        self.streams = weakref.WeakSet()
        self.current_stream = Stream(eager=True)
        self._copy_async = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 4)(
            lambda *span: self.copy(*span[:3], BY_HANDLE[span[3]]) or 0
        )
        self.copy_function = ctypes.cast(self._copy_async, ctypes.c_void_p).value

    def active(self):
        return contextlib.nullcontext()

    def push_range(self, name):
        pass

    def pop_range(self):
        pass

    def allocate(self, size):
        guard = 0 if SANITIZE else GUARD
        buffer = np.full(size + 2 * guard, POISON, np.uint8)
        with LOCK:
            self.live[buffer.ctypes.data] = buffer
        return Memory(buffer.ctypes.data + guard, size, buffer)

    allocate_pinned = allocate

    def free_bytes(self):
        return 1 << 32

    def _buffers(self):
        """All the memory, by address. Queued work holds it, as CUDA waits before it frees any."""
        with LOCK:
            return dict(self.live.items())

    def copy(self, target, source, size, stream):
        buffers = self._buffers()
        if not any(0 <= source - address < buffer.size for address, buffer in buffers.items()):
            source = ctypes.string_at(source, size)  # CUDA reads pageable memory at once
        stream.enqueue(lambda held=buffers: ctypes.memmove(target, source, size))

    def new_stream(self, is_urgent=False):
        with LOCK:
            self.streams.add(stream := Stream())
        return stream

    def stream(self, given=None):
        return given or self.current_stream

    def stream_of(self, array):
        return self.current_stream

    def torch_stream(self):
        return self.current_stream

    def record(self, stream):
        return Event(stream)

    def seconds(self, start, stop):
        stop.synchronize()
        return 0.0

    def synchronize(self):
        with LOCK:
            for stream in list(self.streams):
                stream.synchronize()

    def compile(self, source):
        """`load` compiles it, since a test's workers leave no core idle."""

    def load(self, kernel):
        with LOCK:
            if kernel.source not in self.libraries:
                self.libraries[kernel.source] = build(kernel.source)
            return getattr(self.libraries[kernel.source], f"run_{kernel.name}")

    def launch(self, launch, stream):
        for kernel, blocks in zip(launch.kernels, launch.blocks, strict=True):
            if blocks:
                stream.enqueue(partial(self._run, kernel, blocks, launch.argument, self._buffers()))
        return 0.0

    def _run(self, kernel, blocks, argument, buffers):
        self.load(kernel)(argument, blocks, kernel.threads, next(self.orders))
        for buffer in () if SANITIZE else buffers.values():
            ends = buffer[:GUARD].tobytes() + buffer[-GUARD:].tobytes()
            assert ends == bytes([POISON]) * 2 * GUARD, f"{kernel.name} wrote out of bounds"

    def describe(self, item):
        array = item.array
        return arrays.DeviceArray(array.ctypes.data, array.shape, array.strides, array.dtype, item)

    def new_pool(self):
        return ShimPool(self)

    def array(self, address, shape, dtype, owner):
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        memory.owner = owner
        return np.ndarray(shape, dtype, memory)

    def download(self, target, source, size):
        ctypes.memmove(target, source, size)

    def check(self, status, action):
        assert not status
