"""Reusable pinned and device memory, and the uploads that go through it."""

import bisect
import ctypes
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from vispipe.cuda.driver import Driver, Kernel, Memory
from vispipe.cuda.records import aligned
from vispipe.decode.arrays import DeviceArray
from vispipe.dtypes import Array
from vispipe.timings import Timings

STAGING_BYTES = 256 << 20  # more than this is uploaded in waves
_IDLE_BYTES = 1 << 30  # a larger block is freed once batches stop needing it
_COPIERS = 8
_SHARE_BYTES = 4 << 20  # less is not worth waking a thread for
_MAX_IDLE_WORKSPACES = 4
_PADDING = [bytes(size) for size in range(16)]
# A buffer and its size. An address stands for memory that the caller keeps alive.
Part = tuple[bytes | int, int]


class Arena:
    """Hands out memory by moving a mark. After a few batches it is one block that never changes."""

    def __init__(self, allocate: Callable[[int], Memory]) -> None:
        self._allocate = allocate
        self._blocks: list[Memory] = []
        self._mark = 0
        self._wanted = 0
        self.taken = 0

    def take(self, size: int) -> int:
        size = aligned(max(size, 1), 256)
        self.taken += size
        if not self._blocks or self._mark + size > self._blocks[-1].size:
            if self._mark == 0:
                self._blocks.clear()
            # Batches vary, and allocating is slow: pinned memory takes a millisecond a megabyte.
            wanted = max(size, self._wanted)
            self._blocks.append(self._allocate(wanted + min(wanted // 4, 64 << 20) + (1 << 20)))
            self._mark = self._wanted = 0
        self._mark += size
        return self._blocks[-1].address + self._mark - size

    def rewind(self) -> None:
        """Only when the GPU has finished with everything taken."""
        sizes = [block.size for block in self._blocks]
        if len(sizes) > 1 or sum(sizes) > _IDLE_BYTES >= 2 * self.taken:
            self._blocks, self._wanted = [], self.taken
        self._mark = self.taken = 0


class Scratch:
    """The one block in which all of a pipeline's batches decode and resize, in turn."""

    def __init__(self, driver: Driver, limit: int) -> None:
        self.limit = limit
        self._driver = driver
        self._memory: Memory | None = None
        self._free: Any = None
        self._lock = threading.Lock()

    @contextmanager
    def lease(self, size: int, stream: Any) -> Iterator[int]:
        """The memory is for work that is queued on `stream` within the block."""
        with self._lock:
            if self._memory is None or self._memory.size < size:
                self.release()
                self._memory = self._driver.allocate(max(min(size + size // 4, self.limit), size))
            elif self._free is not None:
                stream.wait_event(self._free)
            try:
                yield self._memory.address
            finally:
                self._free = self._driver.record(stream)

    def release(self) -> None:
        if self._free is not None:
            self._free.synchronize()
        self._memory = self._free = None


class Workspace:
    """One batch's memory, and the stream that its work currently goes to."""

    def __init__(self, driver: Driver, copiers: ThreadPoolExecutor) -> None:
        self.driver = driver
        self.own_stream = self.stream = driver.new_stream()
        self.staging = Arena(driver.allocate_pinned)
        self.mailbox = Arena(driver.allocate_pinned)  # what the GPU reports back
        self.inbox = Arena(driver.allocate)  # what one group of images needs until it is resized
        self.kept = Arena(driver.allocate)  # what the batch needs until it is done
        self.done: Any = None
        self.held: list[Any] = []  # objects whose memory queued work still uses
        self._copiers = copiers
        self._compiling = 0.0

    def launch(self, kernel: Kernel, blocks: int, argument: bytes) -> None:
        if blocks:
            self._compiling += self.driver.launch(kernel, blocks, argument, self.stream)

    @contextmanager
    def timed(self, timings: Timings, phase: str) -> Iterator[None]:
        driver, self._compiling = self.driver, 0.0
        start = driver.record(self.stream, timed=True)
        yield
        stop = driver.record(self.stream, timed=True)
        if compiling := self._compiling:
            timings.add("compile", compiling)
        timings.add(phase, lambda: max(driver.seconds(start, stop) - compiling, 0))

    def drain(self) -> None:
        """Wait for the queued work, and so win back the memory that fed it."""
        self.stream.synchronize()
        self.staging.rewind()
        self.inbox.rewind()

    def put(self, table: bytes, arena: Arena) -> int:
        return self.send(table, arena.take(len(table)))

    def send(self, table: bytes, target: int) -> int:
        staged = self._staging_for(len(table))
        ctypes.memmove(staged, table, len(table))
        self.driver.copy(target, staged, len(table), self.stream)
        return target

    def upload(self, parts: Sequence[Part], arena: Arena) -> list[int]:
        """Copy buffers to the device, each to a multiple of 16. They may change on return."""
        offsets = [0, *itertools.accumulate([(size + 15) & -16 for _, size in parts])]
        target = arena.take(offsets[-1])
        self._stage(target, parts, offsets)
        return [target + offset for offset in offsets[:-1]]

    def upload_arrays(self, hosts: Sequence[Array], arena: Arena) -> list[DeviceArray]:
        """Strides are kept where they waste little, so that no array is rearranged on the CPU."""
        spans = [_span(array) for array in hosts]
        addresses = self.upload([(low, size) for _, low, size in spans], arena)
        return [
            DeviceArray(address + a.ctypes.data - low, a.shape, a.strides, a.dtype)
            for address, (a, low, _) in zip(addresses, spans, strict=True)
        ]

    def _staging_for(self, size: int) -> int:
        if self.staging.taken + size > STAGING_BYTES:
            self.stream.synchronize()
            self.staging.rewind()
        return self.staging.take(size)

    def _stage(self, target: int, parts: Sequence[Part], offsets: list[int]) -> None:
        total = offsets[-1]
        for start in range(0, total, STAGING_BYTES):
            stop = min(start + STAGING_BYTES, total)
            base = self._staging_for(stop - start) - start
            # Each share crosses the bus while the later ones are still being gathered.
            shares = (stop - start) // _SHARE_BYTES or 1
            if shares > _COPIERS:
                shares = min(shares // _COPIERS, 3) * _COPIERS
            edges = [start + (stop - start) * share // shares for share in range(shares + 1)]
            jobs = [(base, parts, offsets, *ends) for ends in itertools.pairwise(edges)]
            others = [self._copiers.submit(_gather, job) for job in jobs[1:]]
            try:
                done = itertools.chain([_gather(jobs[0])], (other.result() for other in others))
                for low, high in done:
                    self.driver.copy(target + low, base + low, high - low, self.stream)
            finally:
                for other in others:  # none may outlive the memory that it copies
                    other.exception()


def _gather(job: tuple[int, Sequence[Part], list[int], int, int]) -> tuple[int, int]:
    """Copy to `base` whatever of the parts falls between two offsets."""
    base, parts, offsets, low, high = job
    first, stop = bisect.bisect_right(offsets, low) - 1, bisect.bisect_left(offsets, high)
    pieces = [(*parts[i], offsets[i]) for i in range(first, stop)]
    inner = pieces[1:-1]
    if len(inner) > 4 and {type(source) for source, _, _ in inner} == {bytes}:
        # Copying twice is quicker than taking the interpreter's lock back after each small file.
        joined = b"".join([x for data, size, _ in inner for x in (data, _PADDING[-size % 16])])  # type: ignore[misc]
        pieces[1:-1] = [(joined, len(joined), inner[0][2])]
    for source, size, start in pieces:
        if start < low:
            if isinstance(source, bytes):
                source = np.frombuffer(source, np.uint8).ctypes.data
            source, size, start = source + low - start, size - (low - start), low
        ctypes.memmove(base + start, source, max(min(size, high - start), 0))
    return low, high


def _span(array: Array) -> tuple[Array, int, int]:
    """The array or a dense copy, and the address and size of the memory that it covers."""
    if array.size == 0:
        return array, array.ctypes.data, 0
    low, high = np.lib.array_utils.byte_bounds(array)
    if high - low > 2 * array.nbytes:
        return _span(array.copy(order="K"))
    return array, low, high - low


class Workspaces:
    """A pool. A workspace is reused only when the GPU has finished its last batch."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._copiers = ThreadPoolExecutor(_COPIERS, thread_name_prefix="vispipe-copy")
        self._idle: list[Workspace] = []
        self._lock = threading.Lock()

    def acquire(self) -> Workspace:
        with self._lock:
            space = next((space for space in reversed(self._idle) if space.done.done), None)
            if space is None and len(self._idle) >= 2:  # enough to keep the GPU fed
                space = self._idle[-2]
            if space is None:
                return Workspace(self._driver, self._copiers)
            self._idle.remove(space)
        space.done.synchronize()
        space.held.clear()
        for arena in (space.staging, space.mailbox, space.inbox, space.kept):
            arena.rewind()
        return space

    def release(self, space: Workspace) -> None:
        with self._lock:
            self._idle.append(space)
            surplus = self._idle.pop(0) if len(self._idle) > _MAX_IDLE_WORKSPACES else None
        if surplus:
            surplus.done.synchronize()

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for space in idle:
            space.done.synchronize()
        self._copiers.shutdown()
