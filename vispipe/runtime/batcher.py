"""Merges concurrent requests into batches, on one thread that lives while there is work."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from vispipe.base.errors import Error

T = TypeVar("T")
_IDLE_SECONDS = 1  # then the thread ends, so that a pipeline that nobody closes can be collected


class _Request(NamedTuple):
    item: Any
    future: Future[Any]


class Batcher(Generic[T]):
    """`process` gives a result or an exception for each item."""

    def __init__(
        self,
        process: Callable[[list[Any]], Sequence[T | Exception]],
        max_size: int,
        max_wait: float,
        max_queue: int,
    ) -> None:
        self._process, self._max_size, self._max_wait = process, max_size, max_wait
        self._max_queue = max_queue
        self._queue: deque[_Request] = deque()
        lock = threading.Lock()
        self._arrival, self._room = threading.Condition(lock), threading.Condition(lock)
        self._thread: threading.Thread | None = None
        self._wanted = 1  # the thread is woken only when this many wait
        self._closed = False

    @property
    def depth(self) -> int:
        return len(self._queue)

    def submit(self, item: Any, timeout: float | None) -> Future[T]:
        future: Future[T] = Future()
        with self._room:
            if not self._room.wait_for(
                lambda: self._closed or self.depth < self._max_queue, timeout
            ):
                raise queue.Full(f"{self.depth} requests are waiting")
            if self._closed:
                raise Error("the pipeline is closed")
            self._queue.append(_Request(item, future))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="vispipe-submit")
                self._thread.start()
            elif self.depth >= self._wanted:
                self._arrival.notify()
        return future

    def close(self) -> None:
        """Finishes the requests that are waiting."""
        with self._room:
            self._closed, thread = True, self._thread
            self._arrival.notify()
            self._room.notify_all()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _wait_for(self, count: int, seconds: float) -> bool:
        self._wanted = count
        return self._arrival.wait_for(lambda: self._closed or self.depth >= count, seconds)

    def _serve(self) -> None:
        clients = 1
        while True:
            with self._arrival:
                # The last batch's clients are likely to return. A lone client waits for nobody.
                self._wait_for(min(clients, self._max_size, self._max_queue), self._max_wait)
                if not (self._wait_for(1, _IDLE_SECONDS) and self._queue):
                    self._thread = None
                    return
                taken = [self._queue.popleft() for _ in range(min(self.depth, self._max_size))]
                self._room.notify(len(taken))
            clients = len(taken)
            self._answer([r for r in taken if r.future.set_running_or_notify_cancel()])
            del taken  # or an idle thread would keep the results alive

    def _answer(self, requests: list[_Request]) -> None:
        try:
            outcomes = self._process([request.item for request in requests]) if requests else []
        except Exception as error:
            outcomes = [error]
        if len(outcomes) < len(requests):  # whose fault it is shows when each runs alone
            for request in requests:
                self._answer([request])
            return
        for (_, future), outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
