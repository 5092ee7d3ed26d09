"""Runs concurrent requests as batches, on threads that live while there is work.

It knows nothing of images. Whatever goes wrong, every request that it has taken gets an answer.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from vispipe.backends.limits import Limits
from vispipe.base.errors import Error
from vispipe.base.threads import Workers
from vispipe.runtime.serving.lanes import Lane, Moved, RequestFuture
from vispipe.runtime.serving.queues import Queues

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
        self._lanes = lanes
        self._finisher = Workers(1) if finish_slowly else None
        self.queues = Queues(limits, size, lanes, self._start_thread, finish_slowly)
        self.wake_chain = self.queues.wake_chain

    def submit(self, item: Item, timeout: float | None, lane: Lane | None) -> Future[Any]:
        """Queue an item, in a lane or else in the main queue."""
        future = RequestFuture(item, self, is_lone=self.queues.clients == 1 and not lane)
        # A callback cannot wait for space, since its own thread would have to make it.
        self.queues.put(future, lane, timeout, may_exceed=self.is_serving)
        if lane and lane.idle_threads:
            self._start_lanes()
        return future

    def serve_here(self, future: RequestFuture) -> None:
        """Run a request on this thread, if it is still waiting and no other is about."""
        if self.queues.take_if_alone(future):
            self._as_server(self._answer_here, future)

    def _answer_here(self, future: RequestFuture) -> None:
        try:
            outcome = _outcome(self._result_of, future.item)
            future.answer(outcome)
            if isinstance(outcome, KeyboardInterrupt):
                raise outcome
        finally:
            self.queues.end_aside(1)

    def _result_of(self, item: Item) -> Any:
        (outcome,) = self._run_here([item])
        while type(outcome) is Moved:
            run = outcome.lane.run if outcome.lane else self._run_here
            (outcome,) = run([outcome.item])
        return outcome

    def withdraw(self, future: RequestFuture) -> bool:
        """Take a request out of its queue. Return whether it was in one."""
        was_waiting = self.queues.withdraw(future)
        self._start_lanes()  # they may have paused for it
        return was_waiting

    def close(self) -> None:
        """Take no more requests. Those that wait are still answered."""
        if not self.queues.close():
            self._on_closed()

    def is_serving(self) -> bool:
        """Return whether this thread is one of those that answer the requests."""
        return getattr(_serving, "batcher", None) is self

    def join(self) -> None:
        if thread := self.queues.thread:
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

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._serve, name="vispipe-submit")
        try:
            thread.start()
        except RuntimeError as error:
            raise Error(f"no thread can serve the request: {error}") from None
        return thread

    def _serve(self) -> None:
        _serving.batcher = self
        pending: deque[_Unfinished] = deque()
        taken: list[RequestFuture] = []
        try:
            while self.queues.take_batch(taken, len(pending)):
                if taken:
                    self._start_lanes()  # they may have paused for what had returned
                    self._dispatch(taken, pending)
                    taken = []
                else:
                    self._finish(*pending[0], self._run_here)
                    pending.popleft()
        except BaseException as error:  # a fault of this loop itself, such as a MemoryError
            taken += self.queues.take_all()
            for futures, _ in pending:
                taken += futures
            _fail(taken, error)
            self._start_lanes()
        if self.queues.is_closed:
            self._on_closed()

    def _dispatch(self, taken: list[RequestFuture], pending: deque[_Unfinished]) -> None:
        """Begin a batch, and leave it to the finisher or else in `pending`.

        Nothing else may hold it, or its results would outlive their clients' use of them.
        """
        futures, finish = self._started(taken)
        self.queues.note_begun(len(futures))
        finish = partial(self._noted, futures, finish)
        if futures and self._finisher:
            self.queues.count_finishing(1)
            self._finisher.submit(self._finish_beside, futures, finish)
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

    def _noted(self, futures: list[RequestFuture], finish: Finish) -> Sequence[Any]:
        """Return a batch's outcomes, and tell the queues that its clients will have them."""
        outcomes = finish()
        self.queues.note_answers(futures)
        return outcomes

    def _run_here(self, items: list[Item]) -> Sequence[Any]:
        """Take one item through a batch of its own, and return its outcome."""
        finish, moved = self._begin(items)
        return [*moved.values(), *finish()]

    def _finish_beside(self, futures: list[RequestFuture], finish: Finish) -> None:
        try:
            self._as_server(self._finish, futures, finish, self._run_here)
        except BaseException as error:  # a fault of this class itself, as in `_serve`
            _fail(futures, error)
        finally:
            self.queues.count_finishing(-1)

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
        self.queues.move(moves)
        self._start_lanes()

    def _start_lanes(self) -> None:
        for lane in self._lanes:
            while lane.queue and (futures := self.queues.start_lane(lane)) is not None:
                lane.workers.submit(self._as_server, self._work_aside, lane, futures)

    def _work_aside(self, lane: Lane, futures: list[RequestFuture] | None) -> None:
        """Run a batch of a lane, and then others for as long as any wait."""
        while futures is not None:
            try:
                if futures:
                    items = [future.item for future in futures]
                    self._finish(futures, partial(lane.run, items), lane.run)
            except BaseException as error:  # a fault of this class itself, as in `_serve`
                _fail(futures, error)
            futures = self.queues.continue_lane(lane, len(futures))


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
