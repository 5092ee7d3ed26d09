"""Wakes a batch's waiting clients one after another.

Only one thread can run Python at a time. Woken together, the others would queue for the
GIL, and take it from the running one each time that it calls into torch.

A thread wakes on a core with cold caches, where code is several times as slow. So a client's way
to its result is short, and leaves the standard future's locking to the thread that answers it.
"""

import threading
import time
from concurrent.futures import Future
from typing import Any


class WakeChain:
    """A line of threads whose futures are done. Each wakes the next as soon as it runs."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may cancel a future within it
        # Each thread sleeps on a lock of its own. Of those in the line, the first has been woken.
        self._sleepers: dict[ChainedFuture, threading.Lock] = {}
        self._line: list[threading.Lock] = []
        # The main thread takes no part, since a signal could make it break the line.
        self._main_thread = threading.main_thread().ident

    @property
    def waking(self) -> int:
        return len(self._line)

    @property
    def sleepers(self) -> int:
        return len(self._sleepers)

    def wait(self, future: "ChainedFuture", timeout: float | None) -> float | None:
        """Sleep until the future ends and those ahead in the line have woken. Return the time left.

        A thread that cannot take part returns at once, and must wait in the usual way.
        """
        if future.is_ending or threading.get_ident() == self._main_thread:
            return timeout
        waiter = threading.Lock()
        waiter.acquire()
        end = None if timeout is None else time.monotonic() + timeout
        try:
            is_first_sleeper = self._sleepers.setdefault(future, waiter) is waiter
            if is_first_sleeper and not future.is_ending:
                waiter.acquire(True, -1 if timeout is None else max(timeout, 0))
        finally:
            self._leave(future, waiter)
        return None if end is None else end - time.monotonic()

    def wake(self, future: "ChainedFuture") -> None:
        """Put the thread that sleeps on a future, if any does, at the end of the line."""
        future.is_ending = True
        with self._lock:
            if waiter := self._sleepers.pop(future, None):
                self._line.append(waiter)
                if self._line[0] is waiter:
                    waiter.release()

    def _leave(self, future: "ChainedFuture", waiter: threading.Lock) -> None:
        with self._lock:
            if self._sleepers.get(future) is waiter:
                del self._sleepers[future]
            elif waiter in self._line:
                was_first = self._line[0] is waiter
                self._line.remove(waiter)
                if was_first and self._line:
                    self._line[0].release()


class ChainedFuture(Future[Any]):
    """A future whose client sleeps in a wake-up chain.

    Callbacks may block, so the client is put in the line before they run.
    """

    def __init__(self, wake_chain: WakeChain) -> None:
        super().__init__()
        self._wake_chain = wake_chain
        self.is_ending = False  # once it is set, no client starts to sleep in the chain
        self._value: Any = None

    def result(self, timeout: float | None = None) -> Any:
        timeout = self._wake_chain.wait(self, timeout)
        return super().result(timeout) if self._value is None else self._value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._value is not None:
            return None
        return super().exception(self._wake_chain.wait(self, timeout))

    def set_result(self, result: Any) -> None:
        self._wake_chain.wake(self)
        super().set_result(result)
        self._value = result

    def set_exception(self, exception: BaseException | None) -> None:
        self._wake_chain.wake(self)
        super().set_exception(exception)

    def cancel(self) -> bool:
        self._wake_chain.wake(self)
        return super().cancel()
