"""Lets a pipeline close while other threads are working in it."""

import threading
from collections.abc import Callable

from vispipe.base.errors import Error


def closed() -> Error:
    return Error("the pipeline is closed")


class ShutdownGuard:
    """Admits work until it is shut. Whoever leaves last after that calls `release`.

    It holds no lock, since a finaliser or a signal handler may shut it on a thread that is inside.
    """

    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release
        self._is_shut = False
        self._inside: list[int] = []  # the threads that are at work, once for each entry
        self._once = threading.Lock()
        self._released = threading.Event()

    def __enter__(self) -> None:
        self._inside.append(threading.get_ident())
        if self._is_shut:
            self.__exit__()
            raise closed()

    def __exit__(self, *details: object) -> None:
        self._inside.remove(threading.get_ident())
        if self._is_shut:
            self.shut()

    def shut(self) -> None:
        self._is_shut = True
        if not self._inside and self._once.acquire(blocking=False):
            try:
                self._release()
            finally:
                self._released.set()

    def is_inside(self) -> bool:
        """Return whether this thread is at work, and so must not wait for the release."""
        return threading.get_ident() in self._inside

    def wait(self) -> None:
        self._released.wait()
