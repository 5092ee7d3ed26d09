"""Wakes a batch's waiting clients one after another.

Only one thread can run Python at a time. Woken together, the others would queue for the
interpreter's lock, and take it from the running one each time that it calls into torch.
"""

import threading
from concurrent.futures import Future
from typing import Any


class Relay:
    """A line of threads whose futures are done. Each wakes the next as soon as it runs."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may cancel a future within it
        # Each thread sleeps on a lock of its own. Of those that are due, the first has been woken.
        self._waiting: set[threading.Lock] = set()
        self._due: list[threading.Lock] = []

    def wait(self, future: Future[Any], timeout: float | None) -> None:
        """Wait until the future is done and it is this thread's turn, or for `timeout` seconds."""
        (bell := threading.Lock()).acquire()
        self._waiting.add(bell)
        try:
            future.add_done_callback(lambda _: self._join(bell))
            bell.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self._leave(bell)

    def _join(self, bell: threading.Lock) -> None:
        with self._lock:
            if bell in self._waiting:
                self._waiting.remove(bell)
                self._due.append(bell)
                if self._due[0] is bell:
                    bell.release()

    def _leave(self, bell: threading.Lock) -> None:
        with self._lock:
            if bell in self._waiting:
                self._waiting.remove(bell)
                return
            was_first = self._due[0] is bell
            self._due.remove(bell)
            if was_first and self._due:
                self._due[0].release()
