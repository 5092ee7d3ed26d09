"""The threads that work on a batch's inputs, and the way to stop their work early."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
HURRIED_THREADS = 2  # a lossy WebP is no quicker with more
_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The files that hold a quota and its period, in the two versions of Linux's control groups.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_quotas(_MEMBERSHIP, _GROUPS)])


@cache  # every new pipeline asks, and the files are slow to read
def _quotas(membership: Path, groups: Path) -> list[int]:
    """Return the quota, in cores, of each control group around this process that has one."""
    quotas = []
    with suppress(OSError):
        for line in membership.read_bytes().splitlines():
            _, controllers, group = os.fsdecode(line).split(":", 2)
            for controller in _QUOTA_FILES.keys() & controllers.split(","):
                innermost = Path(group.lstrip("/"))
                for level in (innermost, *innermost.parents):
                    if quota := _quota_in(groups / controller / level, _QUOTA_FILES[controller]):
                        quotas.append(quota)
    return quotas


def _quota_in(folder: Path, names: list[str]) -> int | None:
    """Return the quota, in cores, that these files of a control group set, if they set one."""
    try:
        texts = [(folder / name).read_text() for name in names]
        quota, period = map(int, " ".join(texts).split())
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return None
    return math.ceil(quota / period) if quota > 0 else None


class _Load(NamedTuple):
    """The size of a pool, and how many of its threads are at work."""

    threads: int
    busy: list[None]  # an entry for each, because changing a list needs no lock

    def run(self, function: Callable[..., T], *args: Any) -> T:
        _running.load = self
        self.busy.append(None)
        try:
            return function(*args)
        finally:
            self.busy.pop()


class _Running(threading.local):
    """The scope that a thread is working in, if any, and the pool that it last worked for."""

    scope: "CancelScope | None" = None
    load = _Load(cores(), [])  # outside any pool, the whole machine
    min_threads = 1  # that its task may use, however busy the pool is


_running = _Running()


class CancelScope:
    """Work that any thread can cancel. That includes what it hands to `Workers`."""

    def __init__(self, parent: "CancelScope | None" = None) -> None:
        self.parent = parent
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function in this scope, on this thread."""
        outer = _running.scope
        _running.scope = self
        try:
            checkpoint()
            return function(*args)
        finally:
            _running.scope = outer


def current_scope() -> CancelScope | None:
    return _running.scope


def checkpoint() -> None:
    """Raise CancelledError if this thread's work has been cancelled. Long loops call it."""
    scope = _running.scope
    while scope:
        if scope.is_cancelled:
            raise CancelledError
        scope = scope.parent


def spare_threads() -> int:
    """Return how many threads the task on this thread may use now: its even share of its pool.

    That is one while the pool is busy, and grows as the other tasks end.
    """
    threads, busy = _running.load
    return max(threads // (len(busy) or 1), min(_running.min_threads, threads))


def hurried(function: Callable[[], T]) -> T:
    """Call a function that others wait for, and let it use a second thread in a busy pool."""
    _running.min_threads = HURRIED_THREADS
    try:
        return function()
    finally:
        _running.min_threads = 1


class Slots:
    """A semaphore that is made of a queue, since the standard one takes ten times as long."""

    def __init__(self, count: int) -> None:
        self._free: SimpleQueue[None] = SimpleQueue()
        for _ in range(count):
            self._free.put(None)

    def __enter__(self) -> None:
        self._free.get()

    def __exit__(self, *details: object) -> None:
        self._free.put(None)


class Workers:
    """A pool of threads, which start when they are first needed."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or cores()
        self._load = _Load(self.count, [])
        self._pool = ThreadPoolExecutor(self.count, thread_name_prefix="vispipe")

    @property
    def are_all_busy(self) -> bool:
        return len(self._load.busy) >= self.count

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Return each item's result. The threads share one iterator: a future each costs more."""
        if len(items) <= 1:  # a hand-over would only add latency
            _running.load = self._load
            return [function(items[0])] if len(items) else []
        remaining = enumerate(items)
        results: dict[int, T] = {}
        scope = CancelScope(_running.scope)

        def work() -> None:
            for index, item in remaining:
                checkpoint()
                results[index] = function(item)

        shares: list[Future[None]] = []
        try:
            for _ in range(min(self.count, len(items))):
                shares.append(self.submit(scope.run, work))
            for share in shares:
                share.result()
        except BaseException:
            scope.cancel()
            wait([share for share in shares if not share.cancel()])
            raise
        return [results[index] for index in range(len(items))]

    def submit(self, function: Callable[..., T], *args: Any, inline: bool = False) -> Future[T]:
        """Run a function on the pool; or here, if no thread can start, as when Python exits."""
        if not inline and (offered := self.offer(function, *args)):
            return offered
        _running.load = self._load
        future: Future[T] = Future()
        future.set_result(function(*args))
        return future

    def offer(self, function: Callable[..., T], *args: Any) -> Future[T] | None:
        """Run a function on the pool, or return None if no thread can start."""
        with suppress(RuntimeError):
            if scope := _running.scope:
                return self._pool.submit(self._load.run, scope.run, function, *args)
            return self._pool.submit(self._load.run, function, *args)
        return None

    def close(self, wait: bool = True) -> None:
        self._pool.shutdown(wait)
