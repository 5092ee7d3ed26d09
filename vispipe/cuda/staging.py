"""Gathers buffers in pinned memory, from where they cross the bus."""

import bisect
import ctypes
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

COPIERS = 8
# Pieces are at least this large, and there are at most so many: for each one, a thread must
# queue for the interpreter's lock.
_PIECE_BYTES, _MAX_PIECES = 3 << 19, 3 * COPIERS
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
        """Copies the bytes at the offsets in `span` to `base` plus those, sending each piece on."""
        count = min(len(span) // _PIECE_BYTES, _MAX_PIECES) or 1
        threads = min(count // 2, COPIERS) or 1
        count -= count % threads
        edges = [span.start + len(span) * number // count for number in range(count + 1)]

        def share(first: int) -> None:
            for number in range(first, count, threads):
                self._copy(base, edges[number], edges[number + 1])
                send(edges[number], edges[number + 1])

        others = [copiers.submit(share, first) for first in range(1, threads)]
        try:
            share(0)
        finally:
            for other in others:  # none may outlive the memory that it copies
                other.exception()
        for other in others:
            other.result()

    def _copy(self, base: int, low: int, high: int) -> None:
        parts, offsets = self
        first, stop = bisect.bisect_right(offsets, low) - 1, bisect.bisect_left(offsets, high)
        pieces = [(*parts[i], offsets[i]) for i in range(first, stop)]
        whole = [source for source, _, _ in pieces[1:-1] if isinstance(source, bytes)]
        if len(whole) == len(pieces) - 2 and high - low < _SMALL_BYTES * len(whole):
            # Copying twice is quicker than taking the interpreter's lock back after each file.
            joined = b"".join([x for data in whole for x in (data, _PADDING[-len(data) % 16])])
            pieces[1:-1] = [(joined, len(joined), pieces[1][2])]
        for source, size, start in pieces:
            if start < low:
                if isinstance(source, bytes):
                    source = np.frombuffer(source, np.uint8).ctypes.data
                source, size, start = source + low - start, size - (low - start), low
            ctypes.memmove(base + start, source, max(min(size, high - start), 0))
