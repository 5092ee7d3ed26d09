"""Gathers buffers in pinned memory, from where they cross the bus."""

import bisect
import ctypes
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

COPIERS = 8
_SHARE_BYTES = 4 << 20  # less is not worth waking a thread for
_SMALL_BYTES = 256 << 10
_PADDING = [bytes(size) for size in range(16)]
# A buffer and its size. An address stands for memory that the caller keeps alive.
Part = tuple[bytes | int, int]


class Parts(NamedTuple):
    """Buffers laid end to end, each at a multiple of 16."""

    parts: Sequence[Part]
    offsets: list[int]

    @staticmethod
    def of(parts: Sequence[Part]) -> "Parts":
        return Parts(parts, [0, *itertools.accumulate([(size + 15) & -16 for _, size in parts])])

    def gather(
        self, base: int, span: range, copiers: Executor, send: Callable[[int, int], None]
    ) -> None:
        """Copies the bytes at the offsets in `span` to `base` plus those.

        Each share is sent on while the later ones are still being gathered.
        """
        count = len(span) // _SHARE_BYTES or 1
        if count > COPIERS:
            count = min(count // COPIERS, 3) * COPIERS
        inner = (self._edge(span.start + len(span) * n // count) for n in range(1, count))
        edges = [span.start, *(edge for edge in inner if edge > span.start), span.stop]
        first, *later = itertools.pairwise(dict.fromkeys(edges))
        others = [copiers.submit(self._copy, base, *share) for share in later]
        try:
            self._copy(base, *first)
            send(*first)
            for other, share in zip(others, later, strict=True):
                other.result()
                send(*share)
        finally:
            for other in others:  # none may outlive the memory that it copies
                other.exception()

    def _edge(self, offset: int) -> int:
        """A part's start, if one is near: every cut costs a turn at the interpreter's lock."""
        start = self.offsets[bisect.bisect_right(self.offsets, offset) - 1]
        return start if offset - start < _SHARE_BYTES // 4 else offset

    def _copy(self, base: int, low: int, high: int) -> None:
        parts, offsets = self
        first, stop = bisect.bisect_right(offsets, low) - 1, bisect.bisect_left(offsets, high)
        files = [source for source, _ in parts[first:stop] if isinstance(source, bytes)]
        is_whole = (offsets[first], offsets[stop], len(files)) == (low, high, stop - first)
        if is_whole and high - low < _SMALL_BYTES * (len(files) - 1):
            # Copying twice is quicker than taking the interpreter's lock back after each file.
            joined = b"".join([x for data in files for x in (data, _PADDING[-len(data) % 16])])
            ctypes.memmove(base + low, joined, high - low)
            return
        for (source, size), start in zip(parts[first:stop], offsets[first:], strict=False):
            if start < low:
                if isinstance(source, bytes):
                    source = np.frombuffer(source, np.uint8).ctypes.data
                source, size, start = source + low - start, size - (low - start), low
            ctypes.memmove(base + start, source, max(min(size, high - start), 0))
