"""A batch's own memory and stream, and the uploads that go through them."""

import bisect
import ctypes
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from vispipe.cuda.driver import Driver, Kernel
from vispipe.cuda.memory import Arena, Ledger
from vispipe.decode.arrays import DeviceArray
from vispipe.dtypes import Array
from vispipe.limits import Limits
from vispipe.timings import Timings

_COPIERS = 8
_SHARE_BYTES = 4 << 20  # less is not worth waking a thread for
_MAX_IDLE_WORKSPACES = 4
_PADDING = [bytes(size) for size in range(16)]
# A buffer and its size. An address stands for memory that the caller keeps alive.
Part = tuple[bytes | int, int]


class _Span:
    """Times the work that is queued within it, and names it for profilers."""

    __slots__ = ("phase", "space", "start", "stop", "timings")

    def __init__(self, space: "Workspace", timings: Timings, phase: str) -> None:
        self.space, self.timings, self.phase = space, timings, phase

    def __enter__(self) -> "_Span":
        space = self.space
        space.compiling = 0.0
        self.start = space.driver.record(space.stream, timed=True)
        space.driver.push_range(self.phase)
        return self

    def __exit__(self, *details: object) -> None:
        driver, compiling, start = self.space.driver, self.space.compiling, self.start
        driver.pop_range()
        stop = self.stop = driver.record(self.space.stream, timed=True)
        if compiling:
            self.timings.add("compile", compiling)
        self.timings.add(self.phase, lambda: max(driver.seconds(start, stop) - compiling, 0))


class Workspace:
    """One batch's memory, and the stream that its work currently goes to."""

    def __init__(self, pool: "Workspaces") -> None:
        self.driver, self._copiers, self._wave = pool.driver, pool.copiers, pool.staging_bytes
        self.own_stream = self.stream = self.driver.new_stream()
        self.staging = Arena(pool.pinned)
        self.mailbox = Arena(pool.pinned)  # what the GPU reports back
        self.inbox = Arena(pool.device)  # what one group of images needs until it is resized
        self.kept = Arena(pool.device)  # what the batch needs until it is done
        self.done: Any = None
        self._sides: list[Any] = []  # streams for `fork`
        self.held: list[Any] = []  # objects whose memory queued work still uses
        self.compiling = 0.0  # seconds, within the current span

    def launch(self, kernel: Kernel, blocks: int, argument: bytes) -> None:
        if blocks:
            self.compiling += self.driver.launch(kernel, blocks, argument, self.stream)

    def timed(self, timings: Timings, phase: str) -> "_Span":
        return _Span(self, timings, phase)

    @contextmanager
    def fork(self) -> Iterator[Callable[[], None]]:
        """Each call of the function starts a branch of work, on a stream of its own."""
        main, start = self.stream, self.driver.record(self.stream)
        branches: list[Any] = []

        def branch() -> None:
            if len(branches) == len(self._sides):
                self._sides.append(self.driver.new_stream())
            self.stream = self._sides[len(branches)]
            self.stream.wait_event(start)
            branches.append(self.stream)

        try:
            yield branch
        finally:
            self.stream = main
            for stream in branches:
                main.wait_event(self.driver.record(stream))

    def drain(self) -> None:
        """Wait for the queued work, and so win back the memory that fed it."""
        self.stream.synchronize()
        self.staging.rewind()
        self.inbox.rewind()

    def free(self) -> None:
        """At once: a traceback may keep the workspace itself alive."""
        self.done.synchronize()
        self.held.clear()
        for arena in (self.staging, self.mailbox, self.inbox, self.kept):
            arena.free()

    def put(self, table: bytes, arena: Arena) -> int:
        return self.send(table, arena.take(len(table)))

    def send(self, table: bytes, target: int) -> int:
        if len(table) > self._wave:
            self._stage(target, [(table, len(table))], [0, len(table)])
            return target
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
        if self.staging.taken + size > self._wave:
            for stream in (self.stream, *self._sides):
                stream.synchronize()
            self.staging.rewind()
        return self.staging.take(size)

    def _stage(self, target: int, parts: Sequence[Part], offsets: list[int]) -> None:
        total = offsets[-1]
        for start in range(0, total, self._wave):
            stop = min(start + self._wave, total)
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

    def __init__(self, driver: Driver, limits: Limits) -> None:
        self.driver, self.staging_bytes = driver, limits.staging_bytes
        self.device = Ledger(
            driver.allocate, limits.max_device_bytes, "max_device_bytes", self.reclaim
        )
        self.pinned = Ledger(
            driver.allocate_pinned, limits.max_pinned_bytes, "max_pinned_bytes", self.reclaim
        )
        self.copiers = ThreadPoolExecutor(_COPIERS, thread_name_prefix="vispipe-copy")
        self._idle: list[Workspace] = []
        self._lock = threading.Lock()

    def acquire(self) -> Workspace:
        with self._lock:
            if self._idle and self._idle[-1].done.done:
                space = self._idle.pop()  # the latest is the likeliest to have the right sizes
            elif len(self._idle) >= 2:  # enough to keep the GPU fed
                space = self._idle.pop(-2)
            else:
                return Workspace(self)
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
            surplus.free()

    def reclaim(self) -> None:
        """Free the idle workspaces."""
        with self._lock:
            idle, self._idle = self._idle, []
        for space in idle:
            space.free()
