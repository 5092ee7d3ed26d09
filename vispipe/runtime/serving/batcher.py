"""Merges concurrent requests into batches, on one thread that lives while there is work.

It knows nothing of images. Whatever goes wrong, every request that it has taken gets an answer.
"""

import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

from vispipe.backends.limits import Limits
from vispipe.base.errors import Error
from vispipe.base.threads import Workers
from vispipe.runtime.serving.wake_chain import ChainedFuture, WakeChain
from vispipe.runtime.shutdown import closed

_IDLE_SECONDS = 1  # then the thread ends, so that a pipeline that nobody closes can be collected
_MAX_PENDING = 2  # while the device works on one batch, the thread starts the next
# A lone client that waits at once does its own work, since two hand-overs would cost it half as
# much again. While that goes on the thread is not woken, but looks at the queue this often.
_AT_ONCE_SECONDS, _POLL_SECONDS = 200e-6, 0.005
_log = logging.getLogger("vispipe")
_serving = threading.local()


class Aside(NamedTuple):
    """In place of a result: slow work that gives it, and that must not hold up other requests."""

    work: Callable[[], Any]


# Waits for a batch, and gives a result, an exception or an Aside for each of its items.
Finish = Callable[[], Sequence[Any]]


class _RequestFuture(ChainedFuture):
    """A request's future, which gives up its place in the queue when it is cancelled."""

    def __init__(self, item: Any, batcher: "Batcher", is_lone: bool) -> None:
        super().__init__(batcher.wake_chain)
        self.item, self._batcher = item, batcher
        self._at_once_until = is_lone and time.perf_counter() + _AT_ONCE_SECONDS

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None and self._at_once_until and time.perf_counter() < self._at_once_until:
            self._batcher.serve_here(self)
        return ChainedFuture.result(self, timeout)

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self._batcher.withdraw(self)
        return is_cancelled


class Batcher:
    """`begin` starts a batch of up to `size` items. `on_closed` follows the last one's answer."""

    def __init__(
        self,
        begin: Callable[[list[Any]], Finish],
        on_closed: Callable[[], None],
        limits: Limits,
        size: int,
    ) -> None:
        self._begin, self._on_closed, self._limits, self._size = begin, on_closed, limits, size
        self._queue: dict[_RequestFuture, None] = {}  # in order, and quick to remove from
        self._side, self._aside, self.wake_chain = Workers(limits.threads), 0, WakeChain()
        self._lock = threading.RLock()  # a finaliser may close the pipeline within it
        self._arrival = threading.Condition(self._lock)
        self._not_full = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._wanted = 1  # the thread is woken only when this many wait
        self._clients = 1  # in the last batch
        self._is_closed = self._has_lone_client = self._is_polling = False

    @property
    def depth(self) -> int:
        return len(self._queue)

    def submit(self, item: Any, timeout: float | None) -> Future[Any]:
        future = _RequestFuture(item, self, is_lone=self._clients == 1)
        with self._lock:
            # A callback cannot wait for room, since its own thread would have to make it.
            if not (
                self._has_room()
                or self.is_serving()
                or self._not_full.wait_for(self._has_room, timeout)
            ):
                raise queue.Full(f"{self.depth + self._aside} requests are waiting")
            if self._is_closed:
                raise closed()
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="vispipe-submit")
                try:
                    thread.start()
                except RuntimeError as error:
                    raise Error(f"no thread can serve the request: {error}") from None
                self._thread = thread
            self._queue[future] = None
            is_lone = self._is_polling and len(self._queue) + self._aside == 1
            if len(self._queue) >= self._wanted and not is_lone:
                self._arrival.notify()
        return future

    def serve_here(self, future: _RequestFuture) -> None:
        """Run a request on this thread, if it is still waiting and no other is about."""
        with self._lock:
            if len(self._queue) + self._aside > 1 or self._clients > 1 or future not in self._queue:
                return
            del self._queue[future]
            if not future.set_running_or_notify_cancel():
                return
            self._aside, self._has_lone_client = 1, True
        self._work_aside(future, lambda: self._result_of(future.item))

    def _result_of(self, item: Any) -> Any:
        (outcome,) = self._begin([item])()
        return outcome.work() if type(outcome) is Aside else outcome

    def withdraw(self, future: _RequestFuture) -> None:
        with self._lock:
            if future in self._queue:
                del self._queue[future]
                future.set_running_or_notify_cancel()  # this tells those in `futures.wait`
                self._not_full.notify()

    def close(self) -> None:
        """Take no more requests. Those that wait are still answered."""
        with self._lock:
            self._is_closed, is_idle = True, self._thread is None
            self._arrival.notify()
            self._not_full.notify_all()
        if is_idle:
            self._on_closed()

    def is_serving(self) -> bool:
        """Return whether this thread is one of those that answer the requests."""
        return getattr(_serving, "batcher", None) is self

    def join(self) -> None:
        if thread := self._thread:
            thread.join()
        self._side.close()

    def _has_room(self) -> bool:
        return self._is_closed or len(self._queue) + self._aside < self._limits.max_queue

    def _wait_for_many(self, count: int) -> None:
        """Wait for so many requests, for `max_wait` and while clients are still being woken."""
        self._wanted, seconds = count, self._limits.max_wait
        # Those clients keep the interpreter busy, and a small batch would only delay them.
        while not self._arrival.wait_for(lambda: self._is_closed or self.depth >= count, seconds):
            if not (seconds and self.wake_chain.is_running):
                return

    def _wait_for_any(self) -> bool:
        """Wait for a request, for a while. Return whether there is one."""
        if not self._queue:
            self._is_polling, self._has_lone_client, self._wanted = self._has_lone_client, False, 1
            if self._is_polling:
                self._arrival.wait(_POLL_SECONDS)
                self._is_polling = False
            self._arrival.wait_for(
                lambda: (
                    self._queue or self._has_lone_client or (self._is_closed and not self._aside)
                ),
                _IDLE_SECONDS,
            )
        return bool(self._queue)

    def _serve(self) -> None:
        _serving.batcher = self
        pending: deque[tuple[list[_RequestFuture], Finish]] = deque()
        taken: list[_RequestFuture] = []
        try:
            while self._take(taken, len(pending)):
                if taken:
                    self._clients = len(taken)
                    pending.append((taken, self._started(taken)))
                else:
                    self._finish(*pending[0])
                    pending.popleft()
                taken = []
        except BaseException as error:  # a fault of this loop itself, such as a MemoryError
            with self._lock:
                waiting, self._queue, self._thread = self._queue, {}, None
                self._not_full.notify_all()
            for future in (*taken, *waiting, *(own for futures, _ in pending for own in futures)):
                _answer(future, error)
        if self._is_closed:
            self._on_closed()

    def _take(self, taken: list[_RequestFuture], pending: int) -> bool:
        """Fill `taken` with the next batch, unless one in flight is due. False ends the thread."""
        limits = self._limits
        with self._lock:
            # The last batch's clients are likely to return. A lone client waits for nobody.
            expected = min(self._clients, self._size, limits.max_queue)
            if pending and (pending >= _MAX_PENDING or len(self._queue) < expected):
                return True
            while not taken:
                if not pending and expected > 1:
                    self._wait_for_many(expected)
                if not pending and not self._wait_for_any():
                    if self._aside or (self._has_lone_client and not self._is_closed):
                        continue
                    self._thread = None
                    return False
                for future in list(itertools.islice(self._queue, self._size)):
                    if future.done() and not future.cancelled():
                        pass  # its owner has set a result
                    elif future.set_running_or_notify_cancel():
                        taken.append(future)
                    del self._queue[future]
                self._not_full.notify(self._size)
                if pending:
                    break
        return True

    def _started(self, futures: list[_RequestFuture]) -> Finish:
        """Begin a batch. What it raises is kept for `_finish`, like a failure at its end."""
        finish = _outcome(self._begin, [future.item for future in futures])
        return cast(Finish, (lambda: finish) if isinstance(finish, BaseException) else finish)

    def _finish(self, futures: list[_RequestFuture], finish: Finish) -> None:
        outcomes = _outcome(finish)
        if isinstance(outcomes, BaseException):
            if len(futures) > 1:  # whose fault it is shows when each runs alone
                for future in futures:
                    self._finish([future], self._started([future]))
                return
            outcomes = [outcomes]
        for future, outcome in zip(futures, outcomes, strict=True):
            if type(outcome) is Aside:
                with self._lock:
                    self._aside += 1
                self._side.submit(self._work_aside, future, outcome.work)
            else:
                _answer(future, outcome)

    def _work_aside(self, future: _RequestFuture, work: Callable[[], Any]) -> None:
        before, _serving.batcher = getattr(_serving, "batcher", None), self
        try:
            _answer(future, outcome := _outcome(work))
            if isinstance(outcome, KeyboardInterrupt):
                raise outcome
        finally:
            _serving.batcher = before
            with self._lock:
                self._aside -= 1
                self._not_full.notify()
                if self._is_closed:
                    self._arrival.notify()


def _outcome(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except BaseException as error:
        return error


def _answer(future: _RequestFuture, outcome: Any) -> None:
    future.item = None  # or a result that is kept would keep its input
    try:
        if not isinstance(outcome, BaseException):
            future.set_result(outcome)
        elif isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:  # such as SystemExit, which would end the thread that reads the result
            future.set_exception(Error(f"the request was interrupted by {outcome!r}"))
    except BaseException:  # its owner has answered it, or a callback tried to end this thread
        _log.exception("a request's future could not be completed as usual")
