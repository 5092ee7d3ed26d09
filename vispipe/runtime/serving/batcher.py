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
from typing import Any, Generic, NamedTuple, TypeVar, cast

from vispipe.backends.limits import Limits
from vispipe.base.errors import Error
from vispipe.base.threads import Workers
from vispipe.runtime.serving.wake_chain import ChainedFuture, WakeChain
from vispipe.runtime.shutdown import closed

_IDLE_SECONDS = 1  # then the thread ends, so that a pipeline that nobody closes can be collected
_MAX_PENDING = 2  # while the device works on one batch, the thread starts the next
# A lone client that waits at once does its own work, since two hand-overs would cost it half as
# much again. While that goes on the thread is not woken, but looks at the queue this often.
_AT_ONCE_SECONDS = 200e-6
_POLL_SECONDS = 0.005
_log = logging.getLogger("vispipe")
_serving = threading.local()
Item = TypeVar("Item")


class Aside(NamedTuple):
    """In place of a result: slow work that gives it, and that must not hold up other requests."""

    work: Callable[[], Any]


# Waits for a batch, and gives a result, an exception or an Aside for each of its items.
Finish = Callable[[], Sequence[Any]]


class _RequestFuture(ChainedFuture):
    """A request's future, which leaves the queue when it is cancelled."""

    def __init__(self, item: Any, batcher: "Batcher[Any]", is_lone: bool) -> None:
        super().__init__(batcher.wake_chain)
        self.item = item
        self._batcher = batcher
        # A client that starts to wait before this time may run the request on its own thread.
        self._at_once_until = time.perf_counter() + _AT_ONCE_SECONDS if is_lone else None

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None and self._at_once_until and time.perf_counter() < self._at_once_until:
            self._batcher.serve_here(self)
        return ChainedFuture.result(self, timeout)

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self._batcher.withdraw(self)
        return is_cancelled


class Batcher(Generic[Item]):
    """`begin` starts a batch of up to `size` items. `on_closed` follows the last one's answer.

    If batches `finish_slowly`, a second thread finishes each while the first begins the next.
    """

    def __init__(
        self,
        begin: Callable[[list[Item]], Finish],
        on_closed: Callable[[], None],
        limits: Limits,
        size: int,
        finish_slowly: bool = False,
    ) -> None:
        self._begin = begin
        self._on_closed = on_closed
        self._limits = limits
        self._batch_size = size
        self._queue: dict[_RequestFuture, None] = {}  # in order, and quick to remove from
        self._aside_workers = Workers(limits.threads)
        self._running_aside = 0  # the requests that run on those threads, or on their client's
        self._finisher = Workers(1) if finish_slowly else None
        self._finishing = 0  # the batches that it has been given and has not answered
        self.wake_chain = WakeChain()
        self._lock = threading.RLock()  # a finaliser may close the pipeline within it
        self._arrival = threading.Condition(self._lock)
        self._not_full = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._wake_at = 1  # the thread is woken only when this many wait
        self._clients = 1  # in the last batch
        self._is_closed = False
        self._has_lone_client = False  # whether a client has lately run its own request
        self._is_polling = False

    @property
    def depth(self) -> int:
        return len(self._queue)

    def submit(self, item: Item, timeout: float | None) -> Future[Any]:
        future = _RequestFuture(item, self, is_lone=self._clients == 1)
        with self._lock:
            # A callback cannot wait for space, since its own thread would have to make it.
            may_enter = self._has_space() or self.is_serving()
            if not may_enter and not self._not_full.wait_for(self._has_space, timeout):
                raise queue.Full(f"{self.depth + self._running_aside} requests are waiting")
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
            is_lone = self._is_polling and len(self._queue) + self._running_aside == 1
            if len(self._queue) >= self._wake_at and not is_lone:
                self._arrival.notify()
        return future

    def serve_here(self, future: _RequestFuture) -> None:
        """Run a request on this thread, if it is still waiting and no other is about."""
        with self._lock:
            others = len(self._queue) - 1 + self._running_aside + self._finishing
            if others > 0 or self._clients > 1 or future not in self._queue:
                return
            del self._queue[future]
            if not future.set_running_or_notify_cancel():
                return
            self._running_aside = 1
            self._has_lone_client = True
        self._work_aside(future, lambda: self._result_of(future.item))

    def _result_of(self, item: Item) -> Any:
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
            self._is_closed = True
            is_idle = self._thread is None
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
        if self._finisher:
            self._finisher.close()
        self._aside_workers.close()

    def _has_space(self) -> bool:
        return self._is_closed or len(self._queue) + self._running_aside < self._limits.max_queue

    def _wait_for_many(self, count: int) -> None:
        """Wait for so many requests, for `max_wait` and while clients are still being woken."""
        self._wake_at = count
        seconds = self._limits.max_wait
        # Those clients keep the interpreter busy, and a small batch would only delay them.
        while not self._arrival.wait_for(lambda: self._is_closed or self.depth >= count, seconds):
            if not (seconds and self.wake_chain.is_running):
                return

    def _wait_for_finisher(self, count: int) -> None:
        """Wait until the finisher is idle, or has room and so many requests wait.

        A batch that is begun sooner would only wait, and later requests could not join it.
        """

        def may_begin() -> bool:
            has_room = self._finishing < _MAX_PENDING
            return not self._finishing or (has_room and self.depth >= count)

        self._wake_at = count
        self._arrival.wait_for(may_begin)

    def _wait_for_any(self) -> bool:
        """Wait for a request, for a while. Return whether there is one."""
        if not self._queue:
            self._is_polling = self._has_lone_client
            self._has_lone_client = False
            self._wake_at = 1
            if self._is_polling:
                self._arrival.wait(_POLL_SECONDS)
                self._is_polling = False
            self._arrival.wait_for(self._has_news, _IDLE_SECONDS)
        return bool(self._queue)

    def _has_news(self) -> bool:
        """Return whether the idle thread has something to do, which may be to end."""
        if self._queue or self._has_lone_client:
            return True
        return self._is_closed and not self._running_aside

    def _serve(self) -> None:
        _serving.batcher = self
        pending: deque[tuple[list[_RequestFuture], Finish]] = deque()
        taken: list[_RequestFuture] = []
        try:
            while self._take(taken, len(pending)):
                if not taken:
                    self._finish(*pending[0])
                    pending.popleft()
                    continue
                self._clients = len(taken)
                finish = self._started(taken)
                if self._finisher:
                    self._hand_to(self._finisher, taken, finish)
                else:
                    pending.append((taken, finish))
                taken = []
        except BaseException as error:  # a fault of this loop itself, such as a MemoryError
            with self._lock:
                waiting = self._queue
                self._queue = {}
                self._thread = None
                self._not_full.notify_all()
            unanswered = [*taken, *waiting]
            for futures, _ in pending:
                unanswered += futures
            for future in unanswered:
                _answer(future, error)
        if self._is_closed:
            self._on_closed()

    def _take(self, taken: list[_RequestFuture], pending: int) -> bool:
        """Fill `taken` with the next batch, unless one in flight is due. False ends the thread."""
        limits = self._limits
        with self._lock:
            # The last batch's clients are likely to return. A lone client waits for nobody.
            expected = min(self._clients, self._batch_size, limits.max_queue)
            if pending and (pending >= _MAX_PENDING or len(self._queue) < expected):
                return True
            while not taken:
                if self._finishing:
                    self._wait_for_finisher(expected)
                if not pending and expected > 1:
                    self._wait_for_many(expected)
                if not pending and not self._wait_for_any():
                    if self._running_aside or (self._has_lone_client and not self._is_closed):
                        continue
                    self._thread = None
                    return False
                for future in list(itertools.islice(self._queue, self._batch_size)):
                    if future.done() and not future.cancelled():
                        pass  # its owner has set a result
                    elif future.set_running_or_notify_cancel():
                        taken.append(future)
                    del self._queue[future]
                self._not_full.notify(self._batch_size)
                if pending:
                    break
        return True

    def _started(self, futures: list[_RequestFuture]) -> Finish:
        """Begin a batch. What it raises is kept for `_finish`, like a failure at its end."""
        finish = _outcome(self._begin, [future.item for future in futures])
        if isinstance(finish, BaseException):
            return cast(Finish, lambda: finish)
        return cast(Finish, finish)

    def _hand_to(self, finisher: Workers, futures: list[_RequestFuture], finish: Finish) -> None:
        with self._lock:
            self._finishing += 1
        finisher.submit(self._finish_beside, futures, finish)

    def _finish_beside(self, futures: list[_RequestFuture], finish: Finish) -> None:
        outer_batcher = getattr(_serving, "batcher", None)
        _serving.batcher = self
        try:
            self._finish(futures, finish)
        except BaseException as error:  # a fault of this class itself, as in `_serve`
            for future in futures:
                if not future.done():
                    _answer(future, error)
        finally:
            _serving.batcher = outer_batcher
            with self._lock:
                self._finishing -= 1
                self._arrival.notify()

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
                    self._running_aside += 1
                self._aside_workers.submit(self._work_aside, future, outcome.work)
            else:
                _answer(future, outcome)

    def _work_aside(self, future: _RequestFuture, work: Callable[[], Any]) -> None:
        outer_batcher = getattr(_serving, "batcher", None)
        _serving.batcher = self
        try:
            outcome = _outcome(work)
            _answer(future, outcome)
            if isinstance(outcome, KeyboardInterrupt):
                raise outcome
        finally:
            _serving.batcher = outer_batcher
            with self._lock:
                self._running_aside -= 1
                self._not_full.notify()
                if self._is_closed:
                    self._arrival.notify()


def _outcome(function: Callable[..., Any], *args: Any) -> Any:
    """Return what a function returns, or else the exception that it raises."""
    try:
        return function(*args)
    except BaseException as error:
        return error


def _answer(future: _RequestFuture, outcome: Any) -> None:
    """Complete a future with a result or an exception. This never raises."""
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
