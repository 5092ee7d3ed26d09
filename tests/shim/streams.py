"""Streams that put their work off for as long as CUDA would be allowed to.

Work runs only when the host waits for it, or for something that waits for it. So where a wait is
missing, the reader runs before the writer, and finds poison.
"""

import collections
import contextlib
import itertools
import threading
import weakref

# One lock serves all drivers, since they share the compiled kernels' static memory.
LOCK = threading.RLock()
BY_HANDLE = weakref.WeakValueDictionary()
_handles = itertools.count(3)  # CUDA's own default streams have the first three


class Stream(contextlib.nullcontext):
    """Runs its work in order. An `eager` one runs it at once, so the host may read its results."""

    def __init__(self, eager=False):
        super().__init__()
        self.ptr, self.eager = next(_handles), eager
        self.queued = self.finished = 0
        self._work = collections.deque()
        BY_HANDLE[self.ptr] = self

    def enqueue(self, work):
        with LOCK:
            self._work.append(work)
            self.queued += 1
            if self.eager:
                self.synchronize()

    def run_until(self, count):
        with LOCK:
            while self.finished < count:
                work = self._work.popleft()
                self.finished += 1
                work()

    def synchronize(self):
        self.run_until(self.queued)

    def wait_event(self, event):
        self.enqueue(event.synchronize)


class Event:
    """The point that a stream's queue has reached."""

    def __init__(self, stream):
        self._stream, self._count = stream, stream.queued

    def is_done(self):
        return self._stream.finished >= self._count

    def synchronize(self):
        self._stream.run_until(self._count)
