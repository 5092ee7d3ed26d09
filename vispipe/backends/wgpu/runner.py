"""Runs launches within the adapter's limits, and moves their data across the bus."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from vispipe.backends.limits import CONCURRENT_CALLS, Limits
from vispipe.backends.wgpu.driver import Driver
from vispipe.backends.wgpu.kernels import THREADS
from vispipe.backends.wgpu.launch import Launch, aligned, words
from vispipe.backends.wgpu.tensors import Box, Strided, whole_box
from vispipe.base.dtypes import U8, Array
from vispipe.base.errors import DeviceError, out_of_memory
from vispipe.base.threads import Slots, Workers, cores
from vispipe.base.timings import Timings
from vispipe.expr.program import Shape

_MAX_BINDING = 256 << 20  # larger ones are no faster, and integrated GPUs have little memory
_MAX_WORK = 1 << 30  # operations in one dispatch, since a driver resets a GPU after some seconds
_CHUNK = 8 << 20  # one thread copies this much at a time
_COPIERS = 8
_SMALL = 64 << 10  # less than this is gathered on the host, since a call to wgpu costs more
Describe = Callable[[Box], Launch]  # gives the launch that makes a part of a target


class Runner:
    """A pipeline's use of an adapter. A tensor that does not fit a binding stays on the host."""

    def __init__(self, driver: Driver, limits: Limits) -> None:
        self.driver = driver
        self._cap = limits.max_device_bytes
        self._capacity = min(driver.adapter.binding_bytes, limits.scratch_bytes, _MAX_BINDING)
        self._chunk = min(_CHUNK, limits.staging_bytes // 8 * 8)
        self._copiers = Workers(min(limits.threads or cores(), _COPIERS))
        self._launching = Slots(CONCURRENT_CALLS)
        self._lock = threading.Lock()
        self._buffers = weakref.WeakSet[Any]()
        self._readable = deque[Any](maxlen=_COPIERS)

    def memory(self) -> dict[str, int]:
        with self._lock:
            held = sum(buffer.size for buffer in self._buffers)
        return {"device_bytes": held, "pinned_bytes": len(self._readable) * self._chunk}

    def close(self) -> None:
        self._copiers.close(wait=False)
        self._readable.clear()

    def make(self, shape: Shape, describe: Describe, timings: Timings, name: str) -> Strided:
        """Return the dense target of some work. If that has to be split, it is on the host."""
        box = whole_box(shape)
        launch = describe(box)
        if self._fits(launch):
            return self._run(launch, timings, name)
        target = np.empty(shape, launch.kernel.dtype)
        waiting = [(box, launch)]
        while waiting:
            box, launch = waiting.pop()
            if self._fits(launch):
                self.fetch(self._run(launch, timings, name), timings, target[box])
            else:
                waiting += self._halves(box, launch, describe)
        return Strided.of(target)

    def resident(self, tensor: Strided, timings: Timings) -> Strided:
        """Return a tensor that several launches will read, on the adapter if that pays."""
        if not tensor.is_on_host or not _SMALL <= len(tensor.memory) <= self._capacity:
            return tensor
        with timings.span("upload"), self.driver.errors():
            buffer = self._allocate(len(tensor.memory))
            self._upload(buffer, [(0, tensor.memory)])
        return tensor._replace(memory=buffer)

    def fetch(self, tensor: Strided, timings: Timings, into: Array | None = None) -> Array:
        """Return a tensor as an array. One that goes `into` an array must be a launch's target."""
        if tensor.is_on_host:
            return tensor.array()
        direct = into if into is not None and into.flags.c_contiguous else None
        data = np.empty(tensor.span[1], U8) if direct is None else np.ravel(direct).view(U8)

        def download(start: int) -> None:
            try:
                through = self._readable.pop()
            except IndexError:
                through = self.driver.allocate_readable(self._chunk)
            self.driver.read(tensor.memory, start, data[start : start + self._chunk], through)
            self._readable.append(through)

        with timings.span("download"), self.driver.errors():
            self._copiers.map(download, range(0, len(data), self._chunk))
            array = tensor._replace(memory=data).array()
            if into is not None and direct is None:
                into[...] = array
        return array

    def _fits(self, launch: Launch) -> bool:
        return max(launch.source_bytes, launch.target_bytes) <= self._capacity

    def _halves(self, box: Box, launch: Launch, describe: Describe) -> list[tuple[Box, Launch]]:
        """Halve the first axis that saves a fair share of the bytes, or else the best one."""
        choices = []
        for axis, span in enumerate(box):
            if span.stop - span.start > 1:
                middle = (span.start + span.stop) // 2
                sides = slice(middle, span.stop), slice(span.start, middle)
                parts = [(*box[:axis], side, *box[axis + 1 :]) for side in sides]
                choices.append([(part, describe(part)) for part in parts])
                if _bytes(choices[-1][0][1]) < 0.8 * _bytes(launch):
                    return choices[-1]
        if not choices:
            raise DeviceError(
                f"{self.driver.name}: one element needs {launch.source_bytes:,} bytes, "
                f"but the adapter and the pipeline's limits allow {self._capacity:,}"
            )
        return min(choices, key=lambda halves: _bytes(halves[0][1]))

    def _allocate(self, size: int) -> Any:
        with self._lock:
            if self._cap and sum(buffer.size for buffer in self._buffers) + size > self._cap:
                raise out_of_memory(
                    f"out of memory: a buffer of {size:,} bytes would pass max_device_bytes = "
                    f"{self._cap:,}; raise it, or use smaller batches"
                )
            buffer = self.driver.allocate(aligned(size))
            self._buffers.add(buffer)
        return buffer

    def _upload(self, buffer: Any, pieces: list[tuple[int, Array]]) -> None:
        """Copy pieces into a buffer. Each is an address there, and u8 [n]."""
        chunks = []
        for address, data in pieces:
            for start in range(0, len(data), self._chunk):
                chunks.append((address + start, data[start : start + self._chunk]))
        self._copiers.map(lambda chunk: self.driver.write(buffer, *chunk), chunks)

    def _fill(self, source: Any, launch: Launch) -> None:
        """Bring a launch's pieces into its source buffer. Small neighbours travel together."""
        runs = [(0, [launch.packed_arguments()])]  # each has an address, and arrays to join there
        copies = []
        end = 4 * len(launch.arguments)  # of the last run, if a small piece may join it
        for piece in launch.pieces:
            if not piece.tensor.is_on_host:
                size = aligned(piece.size)
                copies.append((piece.tensor.memory, piece.start or 0, source, piece.address, size))
            elif piece.size >= _SMALL:
                runs.append((piece.address, [piece.data()]))
                end = -_SMALL
            else:
                if 0 <= piece.address - end < 16:
                    runs[-1][1].extend([np.zeros(piece.address - end, U8), piece.data()])
                else:
                    runs.append((piece.address, [piece.data()]))
                end = piece.address + piece.size
        self._upload(source, [(at, np.concatenate(run) if run[1:] else run[0]) for at, run in runs])
        if copies:
            self.driver.copy(copies)

    def _run(self, launch: Launch, timings: Timings, name: str) -> Strided:
        driver = self.driver
        dtype = launch.kernel.dtype
        per_group = max(4 // dtype.itemsize, 1) * THREADS  # a thread writes at least a whole word
        groups = math.ceil(math.prod(launch.shape) / per_group)
        most = min(driver.adapter.workgroups, max(_MAX_WORK // (launch.cost * per_group), 1))
        with self._launching, driver.errors():
            shader = driver.shader(launch.kernel)
            with timings.span("upload"):
                source = self._allocate(launch.source_bytes)
                self._fill(source, launch)
            with timings.span(f"kernel: {name}"):
                target = self._allocate(launch.target_bytes)
                for first in range(0, groups, most):
                    if first:
                        driver.write(source, 0, words([first * THREADS]).view(U8))
                    driver.dispatch(shader, launch.head, source, target, min(most, groups - first))
        return Strided.dense(target, launch.shape, dtype)


def _bytes(launch: Launch) -> int:
    return launch.source_bytes + launch.target_bytes
