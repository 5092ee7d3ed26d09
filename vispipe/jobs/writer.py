"""Downloads and packs several batches at once, and commits them in order, in the background."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from vispipe.base.errors import InputError
from vispipe.jobs.batches import processed_batches
from vispipe.jobs.outputs.interface import Packer, ProcessedBatch, Receipt
from vispipe.jobs.parts import JobSettings, Part
from vispipe.pipeline import Pipeline

THREADS = 8
_MAX_BYTES = 256 << 20  # of batches that wait or are being written, unless there is only one
_MAX_UNCOMMITTED = 64


@dataclass
class BatchWriter:
    """Processes parts, and stores their batches as the job's output.

    `name` gives a shard's name, from an index among their inputs that no other shard has.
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

    def run(self, pipe: Pipeline, parts: Sequence[Part]) -> bool:
        """Process and store the parts, and return whether it went through them all."""
        with self._committer, self._writers:  # what was made is kept, also after an interrupt
            is_through = self._add_parts(pipe, parts)
        if self._failure:
            raise self._failure
        return is_through

    def _add_parts(self, pipe: Pipeline, parts: Sequence[Part]) -> bool:
        begun = time.time_ns()
        with closing(processed_batches(pipe, self.settings, parts)) as batches:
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
        pack = self.settings.output.packer(processed, self.settings.folder, self.name)
        written = self._writers.submit(self._write, processed, pack, begun)
        self._writing.append((written, sum(map(_size, processed.batch.values()))))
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

    def _write(self, processed: ProcessedBatch, pack: Packer, begun: int) -> Receipt:
        timings = processed.batch.timings
        before = time.perf_counter()
        outputs = processed.batch.numpy()
        downloaded = time.perf_counter()
        packed = pack(outputs, begun)
        inputs = processed.inputs
        errors = [InputError(x.result, x.name) for x in inputs if isinstance(x.result, str)]
        spent = {"download": downloaded - before, "write": time.perf_counter() - downloaded}
        timings = timings | {"seconds": timings["seconds"] | spent}
        return Receipt(packed, len(inputs) - len(errors), errors, timings)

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
                self.commit(receipts)
        except BaseException as error:
            self._failure = error
            raise


def _size(output: Any) -> int:
    """Return the bytes of an array, or of a list of arrays. Other values are small."""
    if isinstance(output, list):
        return sum(map(_size, output)) if output and hasattr(output[0], "shape") else 0
    if not hasattr(output, "shape"):
        return 0
    return int(getattr(output.dtype, "itemsize", 0) * math.prod(output.shape))
