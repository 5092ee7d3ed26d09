"""Which clients the next batch should wait for, since they are about to send a request.

One that just misses a batch waits for two, and under load those are the slowest requests.
"""

import threading
import time
from collections.abc import Sequence

from vispipe.runtime.serving.lanes import RequestFuture


class Regulars:
    """A regular is a thread that has sent a request within `patience` seconds of an answer."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.answered: set[int] = set()  # the last batch's threads that have sent nothing since
        self._awaited: set[int] = set()  # the regulars among those
        self._deadline = 0.0

    def note_answers(self, futures: Sequence[RequestFuture]) -> None:
        """Note that a batch is about to be answered."""
        self.answered = {future.waiter for future in futures if future.waiter}
        self._awaited = {future.waiter for future in futures if future.waiter and future.is_regular}
        self._deadline = time.perf_counter() + self._patience

    def note_request(self, future: RequestFuture) -> bool:
        """Note this thread's request. Return whether it is from the last that was awaited."""
        thread = threading.get_ident()
        if thread not in self.answered:
            return False
        self.answered.remove(thread)
        future.is_regular = time.perf_counter() < self._deadline
        if thread not in self._awaited:
            return False
        self._awaited.remove(thread)
        return not self._awaited

    def seconds_to_wait(self) -> float:
        """Return for how much longer any regular is awaited, which is 0 if none is."""
        return max(self._deadline - time.perf_counter(), 0) if self._awaited else 0
