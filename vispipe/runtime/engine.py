"""A plan on a back end: what all of a pipeline's work shares, and the batches that are pending."""

import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from vispipe.backends.interface import Backend
from vispipe.backends.limits import Limits
from vispipe.base.threads import CancelScope
from vispipe.plan.plan import Plan
from vispipe.runtime import collate
from vispipe.runtime.batch import Batch
from vispipe.runtime.counters import Counters
from vispipe.runtime.executor import PendingBatch, Phase, ProgramStep
from vispipe.runtime.shutdown import ShutdownGuard
from vispipe.runtime.then.step import Function, FunctionStep
from vispipe.runtime.work import Work

_MAX_MERGED_INPUTS = 256
_MAX_MERGED_PIXELS = 1 << 24


def _merged_size(plan: Plan, backend: Backend, limits: Limits) -> int:
    """Return how many inputs may share a batch, or 0 unless their outputs are known to be small."""
    collation = plan.collation
    if not backend.merges_many or limits.max_device_bytes or plan.config.input.kind != "image":
        return 0
    if collation.mixes_sizes or collation.branches or not collation.size:
        return 0
    return min(_MAX_MERGED_PIXELS // math.prod(collation.size), _MAX_MERGED_INPUTS)


class Engine:
    """A plan on a back end. All work happens within `guard` and the back end's `active`."""

    def __init__(
        self, plan: Plan, backend: Backend, limits: Limits, functions: Sequence[Function]
    ) -> None:
        self.plan = plan
        self.backend = backend
        self.merged_size = _merged_size(plan, backend, limits)
        self.function_steps = [FunctionStep(function, backend) for function in functions]
        self.counters = Counters()
        self.guard = ShutdownGuard(self._release)
        self.prefetching = CancelScope()  # holds the loading of every `map`
        self._pending: set[PendingBatch] = set()
        # The batches of a `map` that was dropped, each with its loading. See `prefetch`.
        self.abandoned: deque[tuple[PendingBatch, Future[None]]] = deque()

    def begin(
        self, work: Work, plan: Plan | None = None, program: ProgramStep = collate.batches
    ) -> PendingBatch:
        """Return a new pending batch, which `end` or the closing of the pipeline closes."""
        if self.abandoned:
            self.end_abandoned()
        pending = PendingBatch(plan or self.plan, self.backend, work, program)
        self._pending.add(pending)
        return pending

    def end(self, pending: PendingBatch) -> None:
        if pending in self._pending:
            self._pending.remove(pending)
            pending.close()

    def end_abandoned(self) -> None:
        """End the abandoned batches that have finished loading."""
        with suppress(IndexError):  # another thread has taken the rest
            for _ in range(len(self.abandoned)):
                pending, loading = self.abandoned.popleft()
                if loading.done():
                    self.end(pending)
                else:
                    self.abandoned.append((pending, loading))

    def run(
        self, work: Work, plan: Plan | None = None, program: ProgramStep = collate.batches
    ) -> Any:
        """Take one batch through all its phases on this thread, and return its one result."""
        with self.guard, self.backend.call_slots, self.backend.active():
            pending = self.begin(work, plan, program)
            try:
                pending.advance(Phase.DONE)
                (result,) = pending.results
            finally:
                self.end(pending)
        return result

    def apply_functions(self, batch: Batch) -> Batch:
        """Return what the user's functions make of a finished batch.

        This is called outside the back end's `active`, which would rename their errors.
        """
        for step in self.function_steps:
            batch = step.apply(batch)
        return batch

    def call(
        self, work: Work, plan: Plan | None = None, program: ProgramStep = collate.batches
    ) -> Any:
        """Work as `run` does, apply the user's functions, and count the batch in the statistics."""
        start = time.perf_counter()
        try:
            result = self.run(work, plan, program)
            if self.function_steps and isinstance(result, Batch):
                result = self.apply_functions(result)
        except Exception as error:
            self.counters.count(0, [error])
            raise
        seconds = time.perf_counter() - start
        self.counters.count(len(result.indices), result.errors.values(), [seconds])
        return result

    def _release(self) -> None:
        self.backend.workers.close(wait=False)
        self.abandoned.clear()
        with self.backend.active():
            for pending in list(self._pending):
                self.end(pending)
            self.backend.close()
