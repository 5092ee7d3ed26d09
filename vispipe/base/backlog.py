"""Work that waits for a pool's threads, in the order that has each batch done by its turn."""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vispipe.base.threads import HURRIED_THREADS, CancelScope, Workers, current_scope, hurried

T = TypeVar("T")
MAX_LATENESS = 40e6  # nanoseconds, as all the times are
_START_SECONDS = 0.003  # in which idle threads take their tasks, unless the pool has other work


class _Task(NamedTuple):
    """One function call. The first three fields put the tasks in order."""

    may_be_passed: bool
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
    ones of many batches before its own, but none of a batch that found the threads idle, for which
    its caller is waiting. One that would still end far too late is `hurried`. Its second thread
    counts as a task, since it would else wait for a core.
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
                order = not was_idle, self._next_due - time, next(self._numbers)
                task = _Task(*order, time, end, scope, function, future)
                heapq.heappush(self._tasks, task)
            self._next_due = end
            count = self._claim(0)
        self._begin(count)
        if was_idle:  # the first batch waits for these tasks, so they get the GIL before its loader
            with self._lock:
                self._all_taken.wait_for(lambda: not self._claimed, _START_SECONDS)
        return futures

    def _claim(self, freed_cores: int) -> int:
        """Return how many more tasks can begin. Each then has a core, and needs a thread."""
        self._idle_cores += freed_cores
        count = max(min(self._idle_cores, len(self._tasks) - self._claimed), 0)
        self._idle_cores -= count
        self._claimed += count
        return count

    def _begin(self, count: int) -> None:
        """Have the pool run so many claimed tasks. If it has closed, this thread runs them all."""
        while count:
            count -= 1
            # A thread may take another batch's task, so cancelling this batch must not stop it.
            if not CancelScope().run(self.workers.offer, self._work):
                count += self._run_next()

    def _work(self) -> None:
        # The next tasks queue behind the pool's other work, which a long backlog would else starve.
        self._begin(self._run_next())

    def _run_next(self) -> int:
        """Run the most urgent task, and return how many it then claims."""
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
        with self._lock:
            return self._claim(cores)
