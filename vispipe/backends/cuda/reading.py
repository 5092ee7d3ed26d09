"""Reads a batch's files, on one thread if they are in memory and on several if they are slow.

Every system call hands over the interpreter's lock. Among many threads that costs ten times as
much as reading a cached file, so threads are worth it only for waiting.
"""

import os
import threading
import time
from collections.abc import Sequence

from vispipe.base.errors import InputError, attempt
from vispipe.base.files import read_file
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings

QUICK_SECONDS = 150e-6  # for each file
_GRACE_FILES, _THREADS = 16, 8
Paths = Sequence[str | os.PathLike[str]]


class Reader:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._turn = threading.Lock()  # batches that load at once would be several threads too

    def read(self, paths: Paths, timings: Timings) -> list[bytes | InputError]:
        found = []
        if self._turn.acquire(timeout=QUICK_SECONDS * (len(paths) + _GRACE_FILES)):
            try:
                with timings.span("read"):
                    found = _while_quick(paths)
            finally:
                self._turn.release()
        rest = paths[len(found) :]
        size = -(-len(rest) // _THREADS) or 1

        def share(start: int) -> list[bytes | InputError]:
            with timings.span("read"):
                return [attempt(read_file, path) for path in rest[start : start + size]]

        return found + [
            x for own in self._workers.map(share, range(0, len(rest), size)) for x in own
        ]


def _while_quick(paths: Paths) -> list[bytes | InputError]:
    found, deadline = [], time.perf_counter() + QUICK_SECONDS * _GRACE_FILES
    for path in paths:
        found.append(attempt(read_file, path))
        if time.perf_counter() > (deadline := deadline + QUICK_SECONDS):
            break
    return found
