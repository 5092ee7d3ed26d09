"""Work that waits for a pool's threads, in the order that has each batch done by its turn."""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vispipe.base.threads import CancelScope, Workers, current_scope, hurried

T = TypeVar("T")
MAX_LATENESS = 20e6  # nanoseconds, as all the times are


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
    """

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._tasks: list[_Task] = []  # a heap
        self._numbers = itertools.count()
        self._next_due = 0.0
        self._now = 0.0  # each thread's share of the time of all the tasks that have begun
        self._lock = threading.Lock()

    def waiting_time(self) -> float:
        """Return each thread's share of the time of the tasks that have not begun."""
        with self._lock:
            return sum(task.time for task in self._tasks) / self.workers.count

    def add(self, functions: Sequence[Callable[[], T]], times: Sequence[float]) -> list[Future[T]]:
        """Queue a batch of calls, each with its predicted time, in this thread's CancelScope."""
        scope = CancelScope(current_scope())
        futures = [Future[T]() for _ in functions]
        with self._lock:
            end = self._next_due + sum(times) / self.workers.count
            for function, time, future in zip(functions, times, futures, strict=True):
                start = self._next_due - time
                task = _Task(start, next(self._numbers), time, end, scope, function, future)
                heapq.heappush(self._tasks, task)
            self._next_due = end
        # A thread may take another batch's task, so cancelling this batch must not stop it.
        uncancelled = CancelScope()
        for _ in functions:
            uncancelled.run(self.workers.submit, self._run_next)
        return futures

    def _run_next(self) -> None:
        with self._lock:
            task = heapq.heappop(self._tasks)
            is_late = self._now + task.time - task.batch_end > MAX_LATENESS
            self._now += task.time / self.workers.count
        function = partial(hurried, task.function) if is_late else task.function
        if task.future.set_running_or_notify_cancel():
            try:
                task.future.set_result(task.scope.run(function))
            except BaseException as error:
                task.future.set_exception(error)
