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
from vispipe.jobs.batches import Outcome, ProcessedBatch, processed_batches
from vispipe.jobs.parts import JobSettings, Part
from vispipe.jobs.storage import shards
from vispipe.pipeline import Pipeline
from vispipe.runtime.batch import Batch
from vispipe.sources import stamps
from vispipe.sources.data_sets import kept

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
    """Processes parts, and stores their shards.

    `name` gives a shard's name, from an index in its part that no other shard has.
    """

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
        with closing(processed_batches(pipe, self.settings, part)) as batches:
            for processed in batches:
                if self.settings.stop_at_error:
                    for count, outcome in enumerate(processed.inputs, 1):
                        if isinstance(outcome.result, str):
                            self._add(processed._replace(inputs=processed.inputs[:count]), begun)
                            return False
                self._add(processed, begun)
        return True

    def _add(self, processed: ProcessedBatch, begun: int) -> None:
        """Queue a batch. This waits while too much is unwritten, and raises earlier failures."""
        size = sum(a.dtype.itemsize * math.prod(a.shape) for a in processed.batch.values())
        spans = list(self._spans(processed, size))
        plan = {self.name(processed.first + span[0] - spans[0][0]): span for span in spans}
        written = self._writers.submit(self._write, processed, plan, begun)
        self._writing.append((written, size))
        self._uncommitted.append(written)
        self._commits.append(self._committer.submit(self._commit_ready))
        while self._is_full():
            self._writing.popleft()[0].result()
        while self._commits and (self._commits[0].done() or len(self._commits) > _MAX_UNCOMMITTED):
            self._commits.popleft().result()

    def _is_full(self) -> bool:
        count = len(self._writing)
        size = sum(size for _, size in self._writing)
        return count > 2 * THREADS or (count > 1 and size > _MAX_BYTES)

    def _spans(self, processed: ProcessedBatch, size: int) -> Iterator[list[int]]:
        """Yield the indices of the successes in each shard. An input is never divided."""
        batch = processed.batch
        results = [outcome.result for outcome in processed.inputs]
        successes = [result for result in results if isinstance(result, int)]
        row_bytes = {name: a.dtype.itemsize * math.prod(a.shape[1:]) for name, a in batch.items()}
        capacity = self.settings.max_shard_bytes - shards.header_bytes(row_bytes)
        start = 0
        if size > capacity:
            used = 0
            for count, index in enumerate(successes):
                needed = sum(
                    row_bytes[name] * len(range(*splits[index]))
                    for name, splits in batch.splits.items()
                )
                if used + needed > capacity and count > start:
                    yield successes[start:count]
                    start = count
                    used = 0
                used += needed
        if successes:
            yield successes[start:]

    def _write(self, processed: ProcessedBatch, plan: dict[str, list[int]], begun: int) -> Receipt:
        batch = processed.batch
        timings = batch.timings
        before = time.perf_counter()
        arrays = batch.numpy()
        downloaded = time.perf_counter()
        fields: dict[int, dict[str, object]] = {}  # of each success's line
        for shard, span in plan.items():
            tensors, rows = _cut(batch, arrays, span)
            buffers = shards.encode(tensors, self.settings.fingerprint)
            self.settings.folder.write(shard, buffers)
            crc = shards.checksum(buffers)
            for index, input_rows in rows.items():
                fields[index] = {"shard": shard, "rows": input_rows, "crc32": crc}
        lines = []
        errors = []
        for outcome in processed.inputs:
            line: dict[str, object] = {"source": outcome.name}
            if isinstance(outcome.result, str):
                errors.append(InputError(outcome.result, outcome.name))
                line["error"] = outcome.result
            else:
                line |= fields[outcome.result]
            lines.append(json.dumps(line | _notes(outcome, begun)) + "\n")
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
    notes: dict[str, Any] = {
        "columns": kept.columns_to_json(outcome.columns),
        "stamp": outcome.stamp,
    }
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
    """Return one shard's tensors, and the output rows that each input has in them.

    `arrays` are the batch's outputs, each [output rows, ...]. `span` has the indices of consecutive
    successes. An output that describes the whole batch becomes [1, ...], which its inputs share.
    """
    tensors = {}
    rows = {index: _Rows() for index in span}
    for name, splits in batch.splits.items():
        first_row = splits[span[0]][0]
        end_row = splits[span[-1]][1]
        tensors[name] = arrays[name][first_row:end_row]
        for index in span:
            start, stop = splits[index]
            rows[index][name] = start - first_row, stop - first_row
    for name, array in arrays.items():
        if name not in batch.splits:
            tensors[name] = array[None]
            for index in span:
                rows[index][name] = 0, 1
    return tensors, rows
