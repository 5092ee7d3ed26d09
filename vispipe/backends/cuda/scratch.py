"""The one block in which all of a pipeline's batches decode and resize, in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vispipe.backends.cuda.driver import Event, Memory
from vispipe.backends.cuda.memory import Ledger
from vispipe.backends.cuda.workspace import Workspace


class Scratch:
    """Threads take turns through a lock, and their streams through an event."""

    def __init__(self, ledger: Ledger, limit: int) -> None:
        self._ledger, self.limit = ledger, limit
        self._memory: Memory | None = None
        self._user: Workspace | None = None
        self._free: Event | None = None
        self._lock = threading.Lock()

    @contextmanager
    def lease(self, size: int) -> Iterator[int]:
        """Give the memory's address, for work that is queued within, after `wait_for_turn`."""
        with self._lock:
            if self._memory is None or self._memory.size < size:
                self.release()
                spare = max(min(size // 4, self.limit - size), 0)
                self._memory = self._ledger.allocate(max(size, 1), spare)
            try:
                yield self._memory.address
            finally:
                if self._user:
                    self._free, self._user = self._user.mark(), None

    def wait_for_turn(self, space: Workspace) -> None:
        """Put a workspace's further work behind that of the last lease."""
        if self._free:
            space.wait_for(self._free)
        self._user = space

    def release(self) -> None:
        if self._free:
            self._free.synchronize()
        self._memory = self._free = None
