"""Work that waits for a pool's threads, in the order that has each batch done by its turn."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vispipe.base.threads import HURRIED_THREADS, CancelScope, Workers, current_scope, hurried

T = TypeVar("T")
MAX_LATENESS = 40e6  # nanoseconds, as all the times are
_START_SECONDS = 0.003
_LOADER_SHARE = 8  # a thread that feeds the GPU is left one of so many cores


class _Task(NamedTuple):
    """One function call. The first two fields put the tasks in order."""

    latest_start: float
    number: int
    time: float
    batch_end: float  # if the threads share all the work evenly
    scope: CancelScope
    function: Callable[[], Any]
    future: Future[Any]


class Backlog:
    """A batch is due once the threads have had time for those before it.

    The task that must start soonest to end by then comes first. So a long one passes the short
    ones of many batches before its own. One that would still end far too late is `hurried`.

    It counts the cores in use, since a thread that wakes to find none idle waits for milliseconds.
    """

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._tasks: list[_Task] = []  # a heap
        self._numbers = itertools.count()
        self._next_due = 0.0
        self._now = 0.0  # each thread's share of the time of all the tasks that have begun
        self._idle_cores = workers.count
        self._claimed = 0  # of the tasks that wait, those for which a thread is on its way
        self._lock = threading.Lock()
        self._all_taken = threading.Condition(self._lock)

    def waiting_time(self) -> float:
        """Return each thread's share of the time of the tasks that have not begun."""
        with self._lock:
            return sum(task.time for task in self._tasks) / self.workers.count

    def add(self, functions: Sequence[Callable[[], T]], times: Sequence[float]) -> list[Future[T]]:
        """Queue a batch of calls, each with its predicted time, in this thread's CancelScope."""
        scope = CancelScope(current_scope())
        futures = [Future[T]() for _ in functions]
        with self._lock:
            was_idle = self._idle_cores == self.workers.count
            end = self._next_due + sum(times) / self.workers.count
            for function, time, future in zip(functions, times, futures, strict=True):
                start = self._next_due - time
                task = _Task(start, next(self._numbers), time, end, scope, function, future)
                heapq.heappush(self._tasks, task)
            self._next_due = end
        self._call_threads(0)
        if was_idle:  # the first batch waits for these tasks, so they get the GIL before its loader
            with self._lock:
                self._all_taken.wait_for(lambda: not self._claimed, _START_SECONDS)
        return futures

    @contextmanager
    def leaving_cores(self) -> Iterator[None]:
        """Leave a few cores to this thread and its copies, as the running tasks end."""
        cores = self.workers.count // _LOADER_SHARE
        with self._lock:
            self._idle_cores -= cores
        try:
            yield
        finally:
            self._call_threads(cores)

    def _call_threads(self, freed_cores: int) -> None:
        """Have a thread work on each core that is now idle."""
        with self._lock:
            count = self._claim(freed_cores)
        self._submit(count)

    def _claim(self, freed_cores: int) -> int:
        """Return how many more tasks can begin. Each then has a core, and needs a thread."""
        self._idle_cores += freed_cores
        count = max(min(self._idle_cores, len(self._tasks) - self._claimed), 0)
        self._idle_cores -= count
        self._claimed += count
        return count

    def _submit(self, count: int) -> None:
        # A thread may take another batch's task, so cancelling this batch must not stop it.
        for _ in range(count):
            CancelScope().run(self.workers.submit, self._work)

    def _work(self) -> None:
        """Run a task that has been claimed, and then others for as long as cores are idle."""
        count = 1
        while count:
            self._submit(count - 1)
            cores = self._run_next()
            with self._lock:
                count = self._claim(cores)

    def _run_next(self) -> int:
        """Run the most urgent task, and return the cores that it took."""
        with self._lock:
            task = heapq.heappop(self._tasks)
            self._claimed -= 1
            if not self._claimed:
                self._all_taken.notify_all()
            is_late = self._now + task.time - task.batch_end > MAX_LATENESS
            self._now += task.time / self.workers.count
            cores = HURRIED_THREADS if is_late else 1
            self._idle_cores -= cores - 1
        function = partial(hurried, task.function) if is_late else task.function
        if task.future.set_running_or_notify_cancel():
            try:
                task.future.set_result(task.scope.run(function))
            except BaseException as error:
                task.future.set_exception(error)
        return cores
