"""The queues beside the batcher's own, for slow requests, and a request's future."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from vispipe.base.errors import Error
from vispipe.base.threads import Workers
from vispipe.runtime.serving.wake_chain import ChainedFuture, WakeChain

# A lone client that waits so soon does its own work, which saves it two hand-overs.
_AT_ONCE_SECONDS = 200e-6
_log = logging.getLogger("vispipe")
Queue = dict["RequestFuture", None]  # in order, and quick to remove from


class Lane:
    """Each of so many threads takes up to `size` waiting items, and `run` gives their outcomes."""

    def __init__(self, run: Callable[[list[Any]], Sequence[Any]], threads: int, size: int) -> None:
        self.run = run
        self.size = size
        self.workers = Workers(threads)
        self.queue: Queue = {}
        self.idle_threads = self.workers.count


class Moved(NamedTuple):
    """In place of a result: the request goes on as this item, in a lane or else the main queue."""

    item: Any
    lane: Lane | None = None


class _Batcher(Protocol):
    """What a future asks of the batcher that has made it."""

    wake_chain: WakeChain

    def serve_here(self, future: "RequestFuture") -> None: ...
    def withdraw(self, future: "RequestFuture") -> bool: ...


class RequestFuture(ChainedFuture):
    """It can be cancelled whenever it waits in a queue, which it may do more than once."""

    def __init__(self, item: Any, batcher: _Batcher, is_lone: bool) -> None:
        super().__init__(batcher.wake_chain)
        self.item = item
        self.queue: Queue | None = None
        self.waiter: int | None = None  # the thread that has asked for its result
        self.is_regular = False  # whether it has come from one of the `Regulars`
        self._batcher = batcher
        # A client that starts to wait before this time may run the request on its own thread.
        self._at_once_until = time.perf_counter() + _AT_ONCE_SECONDS if is_lone else None

    def result(self, timeout: float | None = None) -> Any:
        self.waiter = threading.get_ident()
        if timeout is None and self._at_once_until and time.perf_counter() < self._at_once_until:
            self._batcher.serve_here(self)
        return ChainedFuture.result(self, timeout)

    def running(self) -> bool:
        return self.queue is None and not self.done()

    def cancel(self) -> bool:
        if self._batcher.withdraw(self) and super().cancel():
            self.item = None
            self.set_running_or_notify_cancel()  # this tells those in `futures.wait`
        return self.cancelled()

    def enter(self, queue: Queue) -> None:
        queue[self] = None
        self.queue = queue

    def answer(self, outcome: Any) -> None:
        """Complete it with a result or an exception. This never raises."""
        self.item = None  # or a result that is kept would keep its input
        try:
            if not isinstance(outcome, BaseException):
                self.set_result(outcome)
            elif isinstance(outcome, Exception):
                self.set_exception(outcome)
            else:  # such as SystemExit, which would end the thread that reads the result
                self.set_exception(Error(f"the request was interrupted by {outcome!r}"))
        except BaseException:  # its owner has answered it, or a callback tried to end this thread
            _log.exception("a request's future could not be completed as usual")


def take(queue: Queue, count: int) -> list[RequestFuture]:
    """Remove a queue's first futures, and return those to which no owner has given a result."""
    futures = list(itertools.islice(queue, count))
    for future in futures:
        del queue[future]
        future.queue = None
    return [future for future in futures if not future.is_ending]
