"""Downloads and writes several batches at once, and commits them in order, in the background."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.base.redaction import redacted
from vispipe.jobs.batches import Outcome, Stretch, stretches
from vispipe.jobs.parts import JobSettings, Part
from vispipe.jobs.storage import shards
from vispipe.pipeline import Pipeline
from vispipe.runtime.batch import Batch
from vispipe.sources import stamps

THREADS = 8
_MAX_BYTES = 256 << 20  # of batches that wait or are being written, unless there is only one
_MAX_UNCOMMITTED = 64
_Rows = dict[str, tuple[int, int]]  # where an input starts and stops in each tensor


class Receipt(NamedTuple):
    """What the manifest and the summary need to know of a batch whose shards are stored."""

    lines: bytes
    shards: list[str]
    succeeded: int
    errors: list[InputError]
    timings: dict[str, Any]


@dataclass
class ShardWriter:
    """Stores one run of parts. `name` names a shard, from a place in its part that no other has."""

    settings: JobSettings
    name: Callable[[int], str]
    commit: Callable[[list[Receipt]], None]

    def __post_init__(self) -> None:
        self._writers = ThreadPoolExecutor(THREADS, thread_name_prefix="vispipe-write")
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="vispipe-commit")
        self._writing: deque[tuple[Future[Receipt], int]] = deque()
        self._uncommitted: deque[Future[Receipt]] = deque()
        self._commits: deque[Future[None]] = deque()
        self._failure: BaseException | None = None

    def run(self, pipe: Pipeline, parts: Iterable[Part]) -> bool:
        """Process and store the parts, and return whether it went through them all."""
        with self._committer, self._writers:  # what was made is kept, also after an interrupt
            is_through = all(self._add_part(pipe, part) for part in parts)
        if self._failure:
            raise self._failure
        return is_through

    def _add_part(self, pipe: Pipeline, part: Part) -> bool:
        begun = time.time_ns()
        with closing(stretches(pipe, self.settings, part)) as made:
            for stretch in made:
                failed = [k for k, own in enumerate(stretch.inputs) if isinstance(own.fate, str)]
                if failed and self.settings.stop_at_error:
                    self._add(stretch._replace(inputs=stretch.inputs[: failed[0] + 1]), begun)
                    return False
                self._add(stretch, begun)
        return True

    def _add(self, stretch: Stretch, begun: int) -> None:
        """Queue a stretch. This waits while too much is unwritten, and raises earlier failures."""
        size = sum(a.dtype.itemsize * math.prod(a.shape) for a in stretch.batch.values())
        spans = list(self._spans(stretch, size))
        plan = {self.name(stretch.first + span[0] - spans[0][0]): span for span in spans}
        written = self._writers.submit(self._write, stretch, plan, begun)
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

    def _spans(self, stretch: Stretch, size: int) -> Iterator[list[int]]:
        """Yield runs of successes that fit a shard. An input is never divided."""
        batch, good = (
            stretch.batch,
            [own.fate for own in stretch.inputs if isinstance(own.fate, int)],
        )
        widths = {name: a.dtype.itemsize * math.prod(a.shape[1:]) for name, a in batch.items()}
        capacity, start, used = self.settings.max_shard_bytes - shards.header_bytes(widths), 0, 0
        for count, k in enumerate(good) if size > capacity else ():
            need = sum(widths[name] * len(range(*own[k])) for name, own in batch.splits.items())
            if used + need > capacity and count > start:
                yield good[start:count]
                start, used = count, 0
            used += need
        if good:
            yield good[start:]

    def _write(self, stretch: Stretch, plan: dict[str, list[int]], begun: int) -> Receipt:
        batch = stretch.batch
        timings, before = batch.timings, time.perf_counter()
        arrays, downloaded = batch.numpy(), time.perf_counter()
        errors = [
            InputError(own.fate, own.name) for own in stretch.inputs if isinstance(own.fate, str)
        ]
        fields: dict[int, Any] = {}
        for shard, span in plan.items():
            tensors, rows = _cut(batch, arrays, span)
            buffers = shards.encode(tensors, self.settings.fingerprint)
            self.settings.folder.write(shard, buffers)
            crc = shards.checksum(buffers)
            fields |= {k: {"shard": shard, "rows": own, "crc32": crc} for k, own in rows.items()}
        lines = []
        for own in stretch.inputs:
            result = {"error": own.fate} if isinstance(own.fate, str) else fields[own.fate]
            lines.append(json.dumps({"source": own.name} | result | _notes(own, begun)) + "\n")
        spent = {"download": downloaded - before, "write": time.perf_counter() - downloaded}
        timings = timings | {"seconds": timings["seconds"] | spent}
        return Receipt("".join(lines).encode(), [*plan], len(lines) - len(errors), errors, timings)

    def _commit_ready(self) -> None:
        """Commit the stored batches, with one sync for all. Nothing follows a failure."""
        if self._failure:
            raise self._failure
        waiting = self._uncommitted
        try:
            receipts = [waiting.popleft().result()] if waiting else []
            while waiting and waiting[0].done() and not waiting[0].exception():
                receipts.append(waiting.popleft().result())
            if receipts:
                self.settings.folder.sync()
                self.commit(receipts)
        except BaseException as error:
            self._failure = error
            raise


def _notes(outcome: Outcome, begun: int) -> dict[str, Any]:
    """Return a line's kept values and stamps. Its input was read after the nanosecond `begun`."""
    notes: dict[str, Any] = {"columns": outcome.kept, "stamp": outcome.stamp}
    file, stamp = outcome.fetched or (outcome.path, None)
    if outcome.path:
        stamp = stamps.after_reading(outcome.path, begun)
    if file and redacted(file) == outcome.name:
        notes["stamp"] = stamp
    elif file and stamp and redacted(file) == file:  # without its secrets, a URL leads nowhere
        notes |= {"file": file, "file_stamp": stamp}
    return {key: value for key, value in notes.items() if value}


def _cut(
    batch: Batch, arrays: dict[str, Array], span: list[int]
) -> tuple[dict[str, Array], dict[int, _Rows]]:
    """Return the tensors of a shard for a run of successes, and the rows that each has there."""
    tensors, rows = {}, {k: _Rows() for k in span}
    for name, splits in batch.splits.items():
        base = splits[span[0]][0]
        tensors[name] = arrays[name][base : splits[span[-1]][1]]
        for k in span:
            rows[k][name] = splits[k][0] - base, splits[k][1] - base
    for name in (name for name in arrays if name not in batch.splits):
        tensors[name] = arrays[name][None]  # it describes the batch, whose inputs share it
        for k in span:
            rows[k][name] = 0, 1
    return tensors, rows
