"""Wakes a batch's waiting clients one after another.

Only one thread can run Python at a time. Woken together, the others would queue for the
interpreter's lock, and take it from the running one each time that it calls into torch.

A thread wakes on a core with cold caches, where code is several times as slow. So a client's way
to its result is short, and leaves the standard future's locking to the thread that answers it.
"""

import threading
import time
from concurrent.futures import Future
from typing import Any


class Relay:
    """A line of threads whose futures are done. Each wakes the next as soon as it runs."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may cancel a future within it
        # Each thread sleeps on a lock of its own. Of those in the line, the first has been woken.
        self._sleepers: dict[Relayed, threading.Lock] = {}
        self._line: list[threading.Lock] = []
        self._main = threading.main_thread().ident  # a signal could make it break the line

    @property
    def is_running(self) -> bool:
        return bool(self._line)

    @property
    def sleepers(self) -> int:
        return len(self._sleepers)

    def wait(self, future: "Relayed", timeout: float | None) -> float | None:
        """Sleep until the future is called and it is this thread's turn. Return the time left.

        A thread that cannot take part returns at once, and must wait in the usual way.
        """
        if future.is_called or threading.get_ident() == self._main:
            return timeout
        (bell := threading.Lock()).acquire()
        end = None if timeout is None else time.monotonic() + timeout
        try:
            if self._sleepers.setdefault(future, bell) is bell and not future.is_called:
                bell.acquire(True, -1 if timeout is None else max(timeout, 0))
        finally:
            self._leave(future, bell)
        return None if end is None else end - time.monotonic()

    def call(self, future: "Relayed") -> None:
        """Put the thread that sleeps on a future, if any does, at the end of the line."""
        future.is_called = True
        with self._lock:
            if bell := self._sleepers.pop(future, None):
                self._line.append(bell)
                if self._line[0] is bell:
                    bell.release()

    def _leave(self, future: "Relayed", bell: threading.Lock) -> None:
        with self._lock:
            if self._sleepers.get(future) is bell:
                del self._sleepers[future]
            elif bell in self._line:
                was_first = self._line[0] is bell
                self._line.remove(bell)
                if was_first and self._line:
                    self._line[0].release()


class Relayed(Future[Any]):
    """A future whose client sleeps in a relay. Callbacks may block, so they follow the call."""

    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay, self.is_called = relay, False
        self._value: Any = None

    def result(self, timeout: float | None = None) -> Any:
        timeout = self._relay.wait(self, timeout)
        return super().result(timeout) if self._value is None else self._value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._relay.wait(self, timeout))

    def set_result(self, result: Any) -> None:
        self._relay.call(self)
        super().set_result(result)
        self._value = result

    def set_exception(self, exception: BaseException | None) -> None:
        self._relay.call(self)
        super().set_exception(exception)

    def cancel(self) -> bool:
        self._relay.call(self)
        return super().cancel()
