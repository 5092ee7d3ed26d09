"""Merges concurrent requests into batches, on one thread that lives while there is work.

It knows nothing of images. Whatever goes wrong, every request that it has taken gets an answer.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from vispipe.backends.limits import Limits
from vispipe.base.errors import Error
from vispipe.base.threads import Workers
from vispipe.runtime.serving.lanes import Lane, Moved, Queue, RequestFuture, take
from vispipe.runtime.serving.wake_chain import WakeChain
from vispipe.runtime.shutdown import closed

_IDLE_SECONDS = 1  # then the thread ends, so that a pipeline that nobody closes can be collected
_MAX_PENDING = 2  # while the device works on one batch, the thread starts the next
_MIN_OVERLAPPED = 8  # for fewer requests, that would only delay the answers of the one before
# While a lone client runs its own requests, waking the thread for each would cost it a fifth more.
# So the thread then only looks at the queue this often.
_POLL_SECONDS = 0.005
_RETURN_SECONDS = 0.0005  # in which a client that has been answered sends its next request
_serving = threading.local()
Item = TypeVar("Item")
# Waits for a batch, and gives a result, an exception or a Moved for each item that is still in it.
Finish = Callable[[], Sequence[Any]]
_Unfinished = tuple[list[RequestFuture], Finish]


class Begun(NamedTuple):
    """A batch that has been started. One that all its items have left need not be finished."""

    finish: Finish
    moved: Mapping[int, Moved] = {}  # the items that have left it at once, by their positions


class Batcher(Generic[Item]):
    """`begin` starts a batch of up to `size` items. `on_closed` follows the last one's answer.

    An item may move to one of the `lanes`, and return from there. If batches `finish_slowly`, a
    second thread finishes each while the first begins the next.
    """

    def __init__(
        self,
        begin: Callable[[list[Item]], Begun],
        on_closed: Callable[[], None],
        limits: Limits,
        size: int,
        lanes: Sequence[Lane],
        finish_slowly: bool,
    ) -> None:
        self._begin = begin
        self._on_closed = on_closed
        self._limits = limits
        self._batch_size = size
        self._lanes = lanes
        self._queue: Queue = {}
        self._returned: Queue = {}  # from the lanes; they are taken before the others
        self._aside = 0  # the requests that are in a lane, or run on their client's thread
        self._finisher = Workers(1) if finish_slowly else None
        self._finishing = 0  # the batches that it has been given and has not answered
        self.wake_chain = WakeChain()
        self._lock = threading.RLock()  # a finaliser may close the pipeline within it
        self._arrival = threading.Condition(self._lock)
        self._not_full = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._wake_at = 1  # the thread is woken only when this many wait
        self._clients = 1  # in the last batch
        self._diverted = 0  # the requests since then that no batch should wait for
        self._is_closed = False
        self._has_lone_client = False  # whether a client has lately run its own request
        self._is_polling = False

    @property
    def depth(self) -> int:
        """The requests that wait, in any queue."""
        return self._ready + sum(len(lane.queue) for lane in self._lanes)

    @property
    def _ready(self) -> int:
        return len(self._queue) + len(self._returned)

    def submit(self, item: Item, timeout: float | None, lane: Lane | None) -> Future[Any]:
        """Queue an item, in a lane or else in the main queue."""
        future = RequestFuture(item, self, is_lone=self._clients == 1 and not lane)
        with self._lock:
            # A callback cannot wait for space, since its own thread would have to make it.
            may_enter = self._has_space() or self.is_serving()
            if not may_enter and not self._not_full.wait_for(self._has_space, timeout):
                raise queue.Full(f"{self._ready + self._aside} requests are waiting")
            if self._is_closed:
                raise closed()
            if self._thread is None:
                self._start_thread()
            if lane:
                future.enter(lane.queue)
                self._aside += 1
                if not self._finisher:  # with one, it will return from the lane
                    self._diverted += 1
            else:
                future.enter(self._queue)
            is_lone = self._is_polling and self._ready + self._aside == 1
            if not is_lone and self._has_come(self._wake_at):
                self._arrival.notify()
        if lane and lane.idle_threads:
            self._start_lanes()
        return future

    def serve_here(self, future: RequestFuture) -> None:
        """Run a request on this thread, if it is still waiting and no other is about."""
        with self._lock:
            others = self._ready - 1 + self._aside + self._finishing
            is_alone = others == 0 and self._clients == 1 and future in self._queue
            if not (is_alone and take(self._queue, 1)):
                return
            self._aside = 1
            self._has_lone_client = True
        self._as_server(self._answer_here, future)

    def _answer_here(self, future: RequestFuture) -> None:
        try:
            outcome = _outcome(self._result_of, future.item)
            future.answer(outcome)
            if isinstance(outcome, KeyboardInterrupt):
                raise outcome
        finally:
            self._end_aside(1)

    def _result_of(self, item: Item) -> Any:
        (outcome,) = self._run_here([item])
        while type(outcome) is Moved:
            run = outcome.lane.run if outcome.lane else self._run_here
            (outcome,) = run([outcome.item])
        return outcome

    def withdraw(self, future: RequestFuture) -> bool:
        """Take a request out of its queue. Return whether it was in one."""
        with self._lock:
            waits_in = future.queue
            if waits_in is None:
                return False
            del waits_in[future]
            future.queue = None
            if waits_in is self._queue or waits_in is self._returned:
                self._not_full.notify()
            else:
                self._end_aside(1)
        if waits_in is self._returned:
            self._start_lanes()
        return True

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
        for lane in self._lanes:
            lane.workers.close()

    def _as_server(self, function: Callable[..., None], *args: Any) -> None:
        """Call a function, during which this thread `is_serving`."""
        outer_batcher = getattr(_serving, "batcher", None)
        _serving.batcher = self
        try:
            function(*args)
        finally:
            _serving.batcher = outer_batcher

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="vispipe-submit")
        try:
            thread.start()
        except RuntimeError as error:
            raise Error(f"no thread can serve the request: {error}") from None
        self._thread = thread

    def _has_space(self) -> bool:
        return self._is_closed or self._ready + self._aside < self._limits.max_queue

    def _has_come(self, count: int) -> bool:
        """Return whether so many requests have come, of which at least one waits for a batch."""
        ready = self._ready
        return ready > 0 and ready + self._diverted >= count

    def _wait_until_come(self, count: int, seconds: float) -> bool:
        """Wait for so many requests, or for the closing. Return False if the time runs out."""
        self._wake_at = count
        return self._arrival.wait_for(lambda: self._is_closed or self._has_come(count), seconds)

    def _wait_for_many(self, count: int) -> None:
        """Wait for so many requests, for `max_wait` and while clients are still being woken."""
        seconds = self._limits.max_wait
        # Those clients keep the interpreter busy, and a small batch would only delay them.
        while not self._wait_until_come(count, seconds):
            if not (seconds and self.wake_chain.waking):
                return

    def _wait_for_answered(self) -> None:
        """Give the clients that are being woken a moment to join the requests that wait.

        Otherwise the two groups would take turns, and each request would last for two batches.
        """
        count = self._ready + self._diverted + self.wake_chain.waking
        count = min(count, self._batch_size, self._limits.max_queue)
        self._wait_until_come(count, min(self._limits.max_wait, _RETURN_SECONDS))

    def _wait_for_finisher(self, count: int) -> None:
        """Wait until the finisher is idle, or has room and so many requests wait.

        A batch that is begun sooner would only wait, and later requests could not join it.
        """

        def may_begin() -> bool:
            has_room = self._finishing < _MAX_PENDING
            return not self._finishing or (has_room and self._ready >= count)

        self._wake_at = count
        self._arrival.wait_for(may_begin)

    def _wait_for_any(self) -> bool:
        """Wait for a request, for a while. Return whether there is one."""
        if not self._ready:
            self._is_polling = self._has_lone_client
            self._has_lone_client = False
            self._wake_at = 1
            if self._is_polling:
                self._arrival.wait(_POLL_SECONDS)
                self._is_polling = False
            self._arrival.wait_for(self._has_news, _IDLE_SECONDS)
        return bool(self._ready)

    def _has_news(self) -> bool:
        """Return whether the idle thread has something to do, which may be to end."""
        if self._ready or self._has_lone_client:
            return True
        return self._is_closed and not self._aside

    def _serve(self) -> None:
        _serving.batcher = self
        pending: deque[_Unfinished] = deque()
        taken: list[RequestFuture] = []
        try:
            while self._take(taken, len(pending)):
                if taken:
                    self._dispatch(taken, pending)
                    taken = []
                else:
                    self._finish(*pending[0], self._run_here)
                    pending.popleft()
        except BaseException as error:  # a fault of this loop itself, such as a MemoryError
            with self._lock:
                for waiting in (self._queue, self._returned):
                    taken += take(waiting, len(waiting))
                self._thread = None
                self._not_full.notify_all()
            for futures, _ in pending:
                taken += futures
            _fail(taken, error)
            self._start_lanes()
        if self._is_closed:
            self._on_closed()

    def _take(self, taken: list[RequestFuture], pending: int) -> bool:
        """Fill `taken` with the next batch, unless one in flight is due. False ends the thread."""
        size = self._batch_size
        with self._lock:
            # The last batch's clients are likely to return. A lone client waits for nobody.
            expected = min(self._clients, size, self._limits.max_queue)
            is_worth_overlap = self._ready >= max(expected, min(_MIN_OVERLAPPED, size))
            if pending and (pending >= _MAX_PENDING or not is_worth_overlap):
                return True
            while not taken:
                if self._finishing:
                    self._wait_for_finisher(expected)
                if not pending and self._ready and self.wake_chain.waking:
                    self._wait_for_answered()
                if not pending and expected > 1:
                    self._wait_for_many(expected)
                if not pending and not self._wait_for_any():
                    will_return = self._has_lone_client and not self._is_closed
                    if self._aside or self._finishing or will_return:
                        continue
                    self._thread = None
                    return False
                returned = take(self._returned, size)
                taken += take(self._queue, size - len(returned)) + returned
                self._diverted = 0
                self._not_full.notify(size)
                if pending:
                    break
        if returned:
            self._start_lanes()
        return True

    def _dispatch(self, taken: list[RequestFuture], pending: deque[_Unfinished]) -> None:
        """Begin a batch, and leave it to the finisher or else in `pending`.

        Nothing else may hold it, or its results would outlive their clients' use of them.
        """
        futures, finish = self._started(taken)
        self._clients = len(futures) or 1
        if futures and self._finisher:
            self._hand_to(self._finisher, futures, finish)
        elif futures:
            pending.append((futures, finish))

    def _started(self, futures: list[RequestFuture]) -> _Unfinished:
        """Begin a batch, and return who stays in it. What it raises is kept for `_finish`."""
        begun = _outcome(self._begin, [future.item for future in futures])
        if isinstance(begun, BaseException):
            return futures, partial(_raise, begun)
        finish, moved = begun
        if moved:
            self._move([(futures[position], move) for position, move in moved.items()])
            futures = [x for position, x in enumerate(futures) if position not in moved]
        return futures, finish

    def _run_here(self, items: list[Item]) -> Sequence[Any]:
        """Take one item through a batch of its own, and return its outcome."""
        finish, moved = self._begin(items)
        return [*moved.values(), *finish()]

    def _hand_to(self, finisher: Workers, futures: list[RequestFuture], finish: Finish) -> None:
        with self._lock:
            self._finishing += 1
        finisher.submit(self._finish_beside, futures, finish)

    def _finish_beside(self, futures: list[RequestFuture], finish: Finish) -> None:
        try:
            self._as_server(self._finish, futures, finish, self._run_here)
        except BaseException as error:  # a fault of this class itself, as in `_serve`
            _fail(futures, error)
        finally:
            with self._lock:
                self._finishing -= 1
                self._arrival.notify()

    def _finish(
        self, futures: list[RequestFuture], finish: Finish, run: Callable[[list[Any]], Any]
    ) -> None:
        """Answer or move each request of a batch. If it fails as a whole, `run` tries each."""
        outcomes = _outcome(finish)
        if isinstance(outcomes, BaseException):
            if len(futures) > 1:  # whose fault it is shows when each runs alone
                for future in futures:
                    self._finish([future], partial(run, [future.item]), run)
                return
            outcomes = [outcomes]
        moves = []
        for future, outcome in zip(futures, outcomes, strict=True):
            if type(outcome) is Moved:
                moves.append((future, outcome))
            else:
                future.answer(outcome)
        if moves:
            self._move(moves)

    def _move(self, moves: list[tuple[RequestFuture, Moved]]) -> None:
        with self._lock:
            if self._thread is None:  # it has ended with a fault
                self._start_thread()
            for future, (item, lane) in moves:
                future.item = item
                future.enter(lane.queue if lane else self._returned)
                self._aside += bool(lane)
            if self._returned and self._ready >= self._wake_at:
                self._arrival.notify()
        self._start_lanes()

    def _may_take(self, lane: Lane) -> bool:
        """What has returned holds its outputs, so the lanes pause once that fills a batch."""
        return bool(lane.queue) and len(self._returned) < self._batch_size

    def _start_lanes(self) -> None:
        for lane in self._lanes:
            while lane.queue:
                with self._lock:
                    if not (lane.idle_threads and self._may_take(lane)):
                        break
                    lane.idle_threads -= 1
                    futures = self._take_aside(lane)
                lane.workers.submit(self._as_server, self._work_aside, lane, futures)

    def _take_aside(self, lane: Lane) -> list[RequestFuture]:
        count = len(lane.queue)
        futures = take(lane.queue, lane.size)
        self._end_aside(count - len(lane.queue) - len(futures))
        return futures

    def _work_aside(self, lane: Lane, futures: list[RequestFuture]) -> None:
        """Run a batch of a lane, and then others for as long as any wait."""
        while True:
            try:
                if futures:
                    items = [future.item for future in futures]
                    self._finish(futures, partial(lane.run, items), lane.run)
            except BaseException as error:  # a fault of this class itself, as in `_serve`
                _fail(futures, error)
            with self._lock:
                self._end_aside(len(futures))
                if not self._may_take(lane):
                    lane.idle_threads += 1
                    return
                futures = self._take_aside(lane)

    def _end_aside(self, count: int) -> None:
        with self._lock:
            self._aside -= count
            self._not_full.notify(count)
            if self._is_closed:
                self._arrival.notify()


def _outcome(function: Callable[..., Any], *args: Any) -> Any:
    """Return what a function returns, or else the exception that it raises."""
    try:
        return function(*args)
    except BaseException as error:
        return error


def _raise(error: BaseException) -> Sequence[Any]:
    raise error


def _fail(futures: list[RequestFuture], error: BaseException) -> None:
    """Answer those requests with an error that would otherwise have no answer."""
    for future in futures:
        if future.running():
            future.answer(error)
