"""How far `map` reads ahead of the batches that load, so that their stragglers can start early."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Lock

from vispipe.runtime.executor import PendingBatch

# It must last as long as the largest file takes, so it grows with the threads that drain it.
WINDOW_INPUTS = 256  # for each thread
WINDOW_BYTES = 64 << 20  # likewise
_MAX_THREADS = 16
MAX_WINDOW_BATCHES = 64
QUICK_SOURCE = 0.001  # seconds for each input. A slower source has nothing ready.
MAX_MERGED_BATCHES = 4


@dataclass(slots=True)
class Prefetched:
    """Some of the caller's batches that have been taken from its iterator, and load as one."""

    pending: PendingBatch
    input_bytes: int  # in its files, its frames of videos, and the arrays that a reader made
    planning: Future[None] = field(default_factory=Future)
    planner_claim: Lock = field(default_factory=Lock)  # the thread that plans it takes this
    is_with_planner: bool = False
    loading: Future[None] | None = None

    def held_bytes(self) -> int:
        """Return the memory that it holds once planned, with the files that were read for it."""
        return max(self.input_bytes, self.pending.file_bytes) + self.pending.started.held_bytes


class Window:
    """Batches of up to `merged_size` inputs together share their launches.

    It opens only once the first batch is out. That one's files would otherwise share the cores
    with later ones', and taking more from an iterator might block.
    """

    def __init__(self, threads: int, merged_size: int) -> None:
        self._threads = min(threads, _MAX_THREADS)
        self._merged_size = merged_size
        self.is_open = False
        self._is_source_quick = False

    def note_taking(self, inputs: int, seconds: float) -> None:
        self._is_source_quick = inputs > 0 and seconds <= QUICK_SOURCE * inputs

    @property
    def is_source_ready(self) -> bool:
        return self.is_open and self._is_source_quick

    def batches_to_take(self, queue: Sequence[Prefetched]) -> int:
        """Return how many more batches to take now, as one. That needs stragglers, and room."""
        if not (self.is_source_ready and queue[-1].planning.done()):
            return 0
        if not any(entry.pending.started.has_stragglers for entry in queue):
            return 0
        sizes = [size for entry in queue for size in entry.pending.work.batch_sizes]
        count = max(min(self._merged_size // max(sizes), MAX_MERGED_BATCHES), 1)
        has_room = (
            len(sizes) + count <= MAX_WINDOW_BATCHES
            and sum(sizes) + count * max(sizes) <= self._threads * WINDOW_INPUTS
            and sum(entry.held_bytes() for entry in queue) < self._threads * WINDOW_BYTES
        )
        return count if has_room else 0
