"""A batch's own memory and stream, and the uploads that go through them."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vispipe.backends.cuda.driver import Driver, Event, Launch, Memory
from vispipe.backends.cuda.memory import Arena, MemoryBudget
from vispipe.backends.limits import CONCURRENT_CALLS, Limits
from vispipe.base import _native
from vispipe.base.dtypes import I64, Array
from vispipe.base.timings import Timings
from vispipe.inputs.arrays import DeviceArray, dense_strides

# `submit` has two batches of its own beside those in the call slots. Freeing waits for the GPU.
_MAX_IDLE_WORKSPACES = CONCURRENT_CALLS + 2
_MAX_TABLE_BYTES = 8 << 20  # of those that stay for the next batch


def runs_within(limit: int, needs: Sequence[int]) -> Iterator[slice]:
    """Yield runs of the needs that add up to the limit or less, or else hold only one."""
    start = 0
    if sum(needs) > limit:
        free_bytes = limit
        for index, need in enumerate(needs):
            if need > free_bytes and index > start:
                yield slice(start, index)
                start = index
                free_bytes = limit
            free_bytes -= need
    if needs:
        yield slice(start, len(needs))


@dataclass(slots=True)
class _Unsent:
    """Records in pinned memory that have yet to be copied."""

    source: int
    target: int
    size: int
    blocks: tuple[Memory, Memory]


class Workspace:
    """One batch's memory, and the stream that its work currently goes to."""

    def __init__(self, pool: "Workspaces") -> None:
        self.driver = pool.driver
        self.threads = pool.threads
        self._scratch_bytes = pool.limits.scratch_bytes
        self._wave = pool.limits.staging_bytes  # the most that is staged at once
        self.own_stream = self.stream = self.driver.new_stream()
        self._staging = Arena(pool.pinned)
        self._host_records = Arena(pool.pinned)  # for the kernels, and what they report back
        self._records = Arena(pool.device)
        self.group_inputs = Arena(pool.device)  # what one group of images needs until it is resized
        self.kept = Arena(pool.device)  # what the batch needs until it is done
        self.arenas = self._staging, self._host_records, self._records, self.group_inputs, self.kept
        # The filters' tables for kept samples outlast the batch, since sizes tend to come again.
        self._tables = Arena(pool.device)
        self.resident_tables = _native.ResidentTables()
        self.held: list[object] = []  # objects whose memory queued work still uses
        self._unsent: list[_Unsent] = []
        self._mark: Event | None = None  # an event that no work has been queued behind
        self._apart: list[Event] = []  # the ends of work that `stream` does not yet wait for

    def move_to(self, stream: Any) -> None:
        """Queue further work on this stream, behind all that has been queued."""
        if stream.ptr != self.stream.ptr:
            stream.wait_event(self.mark())
            self._mark = None
        self.stream = stream

    def return_to(self, stream: Any) -> None:
        """Undo `move_to`. Further work runs beside what was queued meanwhile, until `join`."""
        if stream is not self.stream:
            self._apart.append(self.mark())
            self.stream = stream
            self._mark = None

    def join(self) -> None:
        while self._apart:
            self.wait_for(self._apart.pop())

    def wait_for(self, event: Event) -> None:
        self.stream.wait_event(event)
        self._mark = None

    def mark(self) -> Event:
        """Return an event that follows all the queued work."""
        if self._mark is None:
            self._mark = self.driver.record(self.stream)
        return self._mark

    def reset(self, stream: Any, is_done: bool = False) -> None:
        """Take all the memory back for a new batch, once the GPU has finished the last one."""
        if self._mark and not is_done:
            self._mark.synchronize()
        self.stream = stream
        self._mark = None
        if self._unsent or self._tables.taken > _MAX_TABLE_BYTES:  # a failure leaves some unsent
            self._forget_tables()
        self._unsent = []
        self.held = []
        for arena in self.arenas:
            if arena.taken:
                arena.rewind()

    def free(self) -> None:
        """Free the memory at once, since a traceback may keep the workspace itself alive."""
        self.reset(self.own_stream)
        self._forget_tables()
        for arena in (*self.arenas, self._tables):
            arena.free()

    def _forget_tables(self) -> None:
        self._tables.rewind()
        self.resident_tables = _native.ResidentTables()

    def launch(
        self, launches: Sequence[Launch], timings: Timings | None, phase: str, follows: bool = False
    ) -> None:
        """Queue kernels as one phase, which starts where the last one ended if it `follows`."""
        if launches:
            if self._unsent:
                self.flush()
            start = self._begin(phase, follows)
            compiling = 0.0
            try:
                for launch in launches:
                    compiling += self.driver.launch(launch, self.stream)
            finally:
                self._end(timings, phase, start, compiling)

    def reserve_table(self, size: int) -> tuple[int, int]:
        """Work as `reserve` does, with memory that lasts as long as `resident_tables`."""
        return self.reserve(size, self._tables)

    def reserve(self, size: int, arena: Arena | None = None) -> tuple[int, int]:
        """Return where to write some records, and where the next `flush` puts them on the GPU."""
        arena = arena or self._records
        source = self._host_records.take(size)
        target = arena.take(size)
        blocks = self._host_records.blocks[-1], arena.blocks[-1]
        last = self._unsent[-1] if self._unsent else None
        if last and last.blocks == blocks:
            last.size = source + size - last.source  # one copy serves both
        else:
            self._unsent.append(_Unsent(source, target, size, blocks))
        return source, target

    def put(self, records: bytes) -> int:
        """Return the address that some records have on the GPU at the next launch."""
        source, target = self.reserve(len(records))
        ctypes.memmove(source, records, len(records))
        return target

    def put_array(self, array: Array) -> DeviceArray:
        """Return a dense copy of a small array, which is sent at once.

        It goes on the workspace's own stream, since a copy between two kernels holds both up.
        """
        address = self.put(array.tobytes())
        stream = self.stream
        self.stream = self.own_stream
        try:
            self.flush()
        finally:
            self.move_to(stream)
        strides = dense_strides(array.shape, array.itemsize)
        return DeviceArray(address, array.shape, strides, array.dtype)

    def flush(self) -> None:
        while self._unsent:
            unsent = self._unsent.pop()
            self.driver.copy(unsent.target, unsent.source, unsent.size, self.stream)
            self._mark = None

    def upload_spans(self, spans: bytes, arena: Arena, timings: Timings | None) -> list[int]:
        """Copy spans of the host's memory, and return their new addresses and then the end.

        Each is a multiple of 16. The memory may change on return.
        """
        addresses = _native.lay_out(spans, 0)
        total = addresses[-1]
        if not total:
            return addresses
        if arena is self.group_inputs and arena.taken > max(self._scratch_bytes - total, 0):
            self.join()
            self.stream.synchronize()  # the groups before have been queued
            arena.rewind()
        target = arena.take(total)
        start = self._begin("upload", follows=False)
        try:
            self.send(spans, total, target)
        finally:
            self._end(timings, "upload", start)
        return _native.lay_out(spans, target)

    def upload_arrays(
        self, hosts: Sequence[Array], timings: Timings | None, arena: Arena | None = None
    ) -> list[DeviceArray]:
        """Return copies, by default for the whole batch. Strides are kept if they waste little."""
        located = [_span(array) for array in hosts]
        spans = np.array([span for _, *span in located], I64).tobytes()
        addresses = self.upload_spans(spans, arena or self.kept, timings)[:-1]
        return [
            DeviceArray(address + a.ctypes.data - low, a.shape, a.strides, a.dtype)
            for address, (a, low, _) in zip(addresses, located, strict=True)
        ]

    def send(self, spans: bytes, total: int, target: int) -> None:
        """Gather spans in pinned memory, a wave at a time, and queue their copies to `target`."""
        for start in range(0, total, self._wave):
            size = min(self._wave, total - start)
            if self._staging.taken + size > self._wave:
                self.stream.synchronize()
                self._staging.rewind()
            staged = self._staging.take(size)
            self._mark = None
            copy = staged, target + start, self.driver.copy_function, self.stream.ptr
            self.driver.check(_native.upload(spans, start, size, *copy, self.threads), "upload")

    def _begin(self, phase: str, follows: bool) -> Event:
        """Start a timed phase, and return the event at its start."""
        start = self._mark if follows and self._mark else self.driver.record(self.stream)
        self._mark = None
        self.driver.push_range(phase)
        return start

    def _end(self, timings: Timings | None, phase: str, start: Event, compiling: float = 0) -> None:
        driver = self.driver
        stop = self.mark()
        driver.pop_range()
        if timings:
            timings.add(phase, lambda: max(driver.seconds(start, stop) - compiling, 0))
            if compiling:
                timings.add("compile", compiling)


def _span(array: Array) -> tuple[Array, int, int]:
    """Return the array or a dense copy, with its memory's address and size."""
    if array.size == 0:
        return array, array.ctypes.data, 0
    low, high = np.lib.array_utils.byte_bounds(array)
    if high - low > 2 * array.nbytes:
        return _span(array.copy(order="K"))
    return array, low, high - low


class Workspaces:
    """A pool of workspaces, each reused only when the GPU has finished its last batch."""

    def __init__(self, driver: Driver, limits: Limits, threads: int) -> None:
        self.driver = driver
        self.limits = limits
        self.threads = threads
        self.device = MemoryBudget(
            driver.allocate, limits.max_device_bytes, "max_device_bytes", self.reclaim
        )
        self.pinned = MemoryBudget(
            driver.allocate_pinned, limits.max_pinned_bytes, "max_pinned_bytes", self.reclaim
        )
        self._idle: list[Workspace] = []
        self._lock = threading.Lock()

    def acquire(self, stream: Any) -> Workspace:
        """Return a workspace that works on this stream or, given None, on its own."""
        with self._lock:
            is_done = bool(self._idle) and self._idle[-1].mark().is_done()
            if is_done:
                space = self._idle.pop()  # the latest is the likeliest to have the right sizes
            elif len(self._idle) >= 2:  # enough to keep the GPU fed
                space = self._idle.pop(-2)
            else:
                space = Workspace(self)
        space.reset(space.own_stream if stream is None else stream, is_done)
        return space

    def release(self, space: Workspace) -> None:
        space.join()
        space.mark()
        with self._lock:
            self._idle.append(space)
            surplus = self._idle.pop(0) if len(self._idle) > _MAX_IDLE_WORKSPACES else None
        if surplus:
            surplus.free()

    def reclaim(self) -> None:
        """Free the idle workspaces."""
        with self._lock:
            idle = self._idle
            self._idle = []
        for space in idle:
            space.free()
