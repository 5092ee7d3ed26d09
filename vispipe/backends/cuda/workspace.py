"""A batch's own memory and stream, and the uploads that go through them."""

import ctypes
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from vispipe.backends.cuda.driver import Driver, Kernel
from vispipe.backends.cuda.memory import Arena, Ledger
from vispipe.backends.cuda.staging import COPIERS, Part, Parts
from vispipe.backends.limits import Limits
from vispipe.base.dtypes import Array
from vispipe.base.timings import Timings
from vispipe.decode.arrays import DeviceArray

_MAX_IDLE_WORKSPACES = 4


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
        self.held: list[Any] = []  # objects whose memory queued work still uses
        self.compiling = 0.0  # seconds, within the current span

    def launch(self, argument: bytes, *launches: tuple[Kernel, int]) -> None:
        """Each kernel with its number of blocks, which may be none."""
        wanted = [launch for launch in launches if launch[1]]
        self.compiling += self.driver.launch(wanted, argument, self.stream)

    def timed(self, timings: Timings, phase: str) -> "_Span":
        return _Span(self, timings, phase)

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
            self._stage(target, Parts([(table, len(table))], [0, len(table)]))
            return target
        staged = self._staging_for(len(table))
        ctypes.memmove(staged, table, len(table))
        self.driver.copy(target, staged, len(table), self.stream)
        return target

    def upload(self, parts: Sequence[Part], arena: Arena) -> list[int]:
        """Copy buffers to the device, each to a multiple of 16. They may change on return."""
        laid = Parts.of(parts)
        target = arena.take(laid.offsets[-1])
        self._stage(target, laid)
        return [target + offset for offset in laid.offsets[:-1]]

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
            self.stream.synchronize()
            self.staging.rewind()
        return self.staging.take(size)

    def _stage(self, target: int, parts: Parts) -> None:
        total = parts.offsets[-1]
        for start in range(0, total, self._wave):
            span = range(start, min(start + self._wave, total))
            base = self._staging_for(len(span)) - start
            parts.gather(base, span, self._copiers, partial(self._send_share, target, base))

    def _send_share(self, target: int, base: int, low: int, high: int) -> None:
        self.driver.copy(target + low, base + low, high - low, self.stream)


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
        self.copiers = ThreadPoolExecutor(COPIERS, thread_name_prefix="vispipe-copy")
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
