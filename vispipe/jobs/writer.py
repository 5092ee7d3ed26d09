"""Downloads and writes several batches at once, and commits them in order, in the background."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from vispipe.base.errors import InputError
from vispipe.jobs import layout, shards
from vispipe.jobs.batches import Outcome
from vispipe.jobs.folders import Folder

THREADS = 8
_MAX_BYTES = 256 << 20  # of batches that wait or are being written, unless there is only one
_MAX_UNCOMMITTED = 64


class Record(NamedTuple):
    """A batch whose shards are stored."""

    lines: bytes
    shards: list[str]
    succeeded: int
    errors: list[InputError]
    timings: dict[str, Any]


class _Shard(NamedTuple):
    name: str
    start: int  # among the batch's successes
    stop: int


@dataclass
class Writer:
    """`name` gives a shard's name, from a place in its part that no other shard has."""

    folder: Folder
    fingerprint: str
    max_shard_bytes: int
    name: Callable[[int], str]
    commit: Callable[[list[Record]], None]

    def __post_init__(self) -> None:
        self._writers = ThreadPoolExecutor(THREADS, thread_name_prefix="vispipe-write")
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="vispipe-commit")
        self._writing: deque[tuple[Future[Record], int]] = deque()
        self._uncommitted: deque[Future[Record]] = deque()
        self._commits: deque[Future[None]] = deque()
        self._failure: BaseException | None = None

    def add(self, outcome: Outcome) -> None:
        """Waits while too much is unwritten, and raises the failure of any earlier write."""
        batch = outcome.batch
        widths = {name: a.dtype.itemsize * math.prod(a.shape[1:]) for name, a in batch.items()}
        size = sum(width * batch[name].shape[0] for name, width in widths.items())
        plan = [
            _Shard(self.name(outcome.first + start - outcome.skipped), start, stop)
            for start, stop in self._spans(outcome, widths, size)
        ]
        written = self._writers.submit(self._write, outcome, plan)
        self._writing.append((written, size))
        self._uncommitted.append(written)
        self._commits.append(self._committer.submit(self._commit_ready))
        while self._is_full():
            self._writing.popleft()[0].result()
        while self._commits and (self._commits[0].done() or len(self._commits) > _MAX_UNCOMMITTED):
            self._commits.popleft().result()

    def _is_full(self) -> bool:
        count, size = len(self._writing), sum(size for _, size in self._writing)
        return count > 2 * THREADS or (count > 1 and size > _MAX_BYTES)

    def _spans(
        self, outcome: Outcome, widths: dict[str, int], size: int
    ) -> Iterator[tuple[int, int]]:
        """Runs of successes that fit a shard. An input is never divided."""
        start = outcome.skipped
        stop = start + len(outcome.sources) - len(outcome.causes)
        room, used = self.max_shard_bytes - shards.header_bytes(widths), 0
        for k in range(start, stop) if size > room else ():
            rows = {name: splits[k] for name, splits in outcome.batch.splits.items()}
            need = sum(widths[name] * (end - first) for name, (first, end) in rows.items())
            if used + need > room and k > start:
                yield start, k
                start, used = k, 0
            used += need
        if start < stop:
            yield start, stop

    def _write(self, outcome: Outcome, plan: list[_Shard]) -> Record:
        batch, sources, causes, skipped, _ = outcome
        timings, before = batch.timings, time.perf_counter()
        arrays, downloaded = batch.numpy(), time.perf_counter()
        good = [source for place, source in enumerate(sources) if place not in causes]
        lines: list[str] = []
        for name, start, stop in plan:
            tensors, rows = {}, {}
            for output, splits in batch.splits.items():
                base, own = splits[start][0], splits[start:stop]
                tensors[output] = arrays[output][base : own[-1][1]]
                rows[output] = [(a - base, b - base) for a, b in own] if base else own
            self.folder.write(name, shards.encode(tensors, self.fingerprint))
            lines += layout.shard_lines(good[start - skipped : stop - skipped], name, rows)
        errors = []
        for place, cause in sorted(causes.items()):
            lines.insert(place, layout.error_line(sources[place], cause))
            errors.append(InputError(cause, sources[place]))
        spent = {"download": downloaded - before, "write": time.perf_counter() - downloaded}
        timings = timings | {"seconds": timings["seconds"] | spent}
        return Record("".join(lines).encode(), [s.name for s in plan], len(good), errors, timings)

    def _commit_ready(self) -> None:
        """All that are ready share one sync. Nothing is committed after a failure."""
        if self._failure:
            raise self._failure
        waiting = self._uncommitted
        try:
            records = [waiting.popleft().result()] if waiting else []
            while waiting and waiting[0].done() and not waiting[0].exception():
                records.append(waiting.popleft().result())
            if records:
                self.folder.sync()
                self.commit(records)
        except BaseException as error:
            self._failure = error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        """What was made is kept, also after an interrupt."""
        self._writers.shutdown()
        self._committer.shutdown()
        if self._failure and kind is None:
            raise self._failure
