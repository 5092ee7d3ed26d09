"""`Pipeline.submit`: runs merged requests as one batch, and gives each its own part."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.interface import Postponed
from vispipe.backends.limits import Limits
from vispipe.base.errors import attempt
from vispipe.base.table import Rois
from vispipe.decode import host
from vispipe.inputs import arrays
from vispipe.inputs.items import Content, content_of, name_of
from vispipe.inputs.video import VideoInput
from vispipe.runtime.batch import Batch, single_inputs
from vispipe.runtime.engine import Engine
from vispipe.runtime.executor import PendingBatch, Phase
from vispipe.runtime.intake import default_rois
from vispipe.runtime.serving.batcher import Aside, Batcher, Finish
from vispipe.runtime.work import Tensors, Work

# An image with more pixels that the CPU must decode gets a thread and a batch of its own.
MAX_MERGED_CPU_PIXELS = 1 << 20
# On the CPU, a model takes longer than decoding any but the largest image.
_MAX_MERGED_BEFORE_CPU_MODEL = 1 << 24
# Where the output's size is fixed, a batch takes requests up to both of these limits.
_MAX_MERGED_REQUESTS = 256
_MAX_MERGED_PIXELS = 1 << 24
_Outcome = Batch | BaseException | Aside | None


class _Request(NamedTuple):
    """One submitted input."""

    item: Any
    content: Content
    rois: Rois
    mask: Content | None
    tensors: Tensors
    waits: list[Callable[[], None]]  # each returns once an array on a GPU has been written
    start: float


def _batch_size(engine: Engine, limits: Limits) -> int:
    """Return how many requests share a batch. More do if their outputs are known to be small."""
    collation = engine.plan.collation
    policy = engine.plan.config.input
    if not engine.backend.merges_many or limits.max_device_bytes:
        return policy.batch_size
    if policy.kind != "image" or collation.mixes_sizes or collation.branches or not collation.size:
        return policy.batch_size
    fitting = min(_MAX_MERGED_PIXELS // math.prod(collation.size), _MAX_MERGED_REQUESTS)
    return max(fitting, policy.batch_size)


def _max_cpu_pixels(engine: Engine) -> float:
    """Return the pixels of the largest image that the CPU may decode for a merged batch."""
    if engine.plan.is_video:  # all the requests for clips are slow
        return math.inf
    if engine.function_steps and not engine.backend.merges_many:
        return _MAX_MERGED_BEFORE_CPU_MODEL
    return MAX_MERGED_CPU_PIXELS


class Requests:
    """The submitted requests of one engine."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        with engine.backend.active():
            self._stream = engine.backend.new_stream(is_urgent=True)
        size = limits.max_batch_size or _batch_size(engine, limits)
        has_function = bool(engine.function_steps)
        self.batcher = Batcher(self._begin, engine.guard.shut, limits, size, has_function)

    def submit(
        self, item: Any, timeout: float | None, rois: Rois, mask: Content | None, tensors: Tensors
    ) -> Future[Batch]:
        content = content_of(item, self._engine.plan.config.input)
        waits: list[Callable[[], None]] = []
        if type(content) is not bytes:
            content = self._handed_over(content, waits)
        if tensors:
            tensors = {name: self._handed_over(array, waits) for name, array in tensors.items()}
        request = _Request(item, content, rois, mask, tensors, waits, time.perf_counter())
        return self.batcher.submit(request, timeout)

    def _handed_over(self, content: Any, waits: list[Callable[[], None]]) -> Any:
        """Return an input or a tensor as another thread may read it, after the added `waits`."""
        if isinstance(content, VideoInput):
            return content._replace(parts=[self._handed_over(x, waits) for x in content.parts])
        if not arrays.on_device(content):
            return content
        with self._engine.backend.active():
            content, wait = self._engine.backend.hand_over(content)
        waits.append(wait)
        return content

    def _work(self, requests: list[_Request]) -> Work:
        plan = self._engine.plan
        items, contents, rois, masks, tensors, *_ = zip(*requests, strict=True)
        work = Work(items, contents, rois, stream=self._stream)
        if set(map(type, rois)) == {NoneType}:
            work.rois = default_rois(plan, len(requests))
        # A request's result must not depend on its neighbours, as padding to theirs would.
        are_apart = plan.collation.depends_on_batch or any(tensors)
        kinds_of_masks = set(map(type, masks))
        if kinds_of_masks != {NoneType}:
            work.masks = masks
            are_apart |= NoneType in kinds_of_masks or plan.masks.collation.depends_on_batch
        if are_apart:
            work.tensors_by_input = tensors
        return work

    def _begin(self, requests: list[_Request]) -> Finish:
        engine = self._engine
        work = self._work(requests)
        work.skips_inputs = work.may_split = True
        work.max_cpu_time = 10 * _max_cpu_pixels(engine)
        with engine.guard, engine.backend.active():
            for request in requests:
                for wait in request.waits:
                    wait()
            pending = engine.begin(work)
            try:
                pending.advance(Phase.ENQUEUED)
            except BaseException as error:
                engine.end(pending)
                self._count_failure(requests, error)
                raise
        return partial(self._finish, pending, requests)

    def _finish(self, pending: PendingBatch, requests: list[_Request]) -> list[_Outcome]:
        outcomes: list[_Outcome] = [None] * len(requests)
        try:
            for batch in map(self._engine.apply_functions, self._batches_of(pending)):
                are_awaited = 2 * self.batcher.wake_chain.sleepers > len(requests)
                singles = single_inputs(batch, are_awaited)
                for index, single in zip(batch.indices, singles, strict=True):
                    outcomes[index] = single
                for index, error in batch.errors.items():
                    outcomes[index] = error.named(name_of(requests[index].item, 0))
        except BaseException as error:
            self._count_failure(requests, error)
            raise
        answered = []
        for index, request in enumerate(requests):
            if isinstance(outcomes[index], Postponed):
                outcomes[index] = Aside(partial(self._alone, request))
            else:
                answered.append((request, outcomes[index]))
        if answered:
            self._count(answered)
        return outcomes

    def _batches_of(self, pending: PendingBatch) -> list[Batch]:
        """Take a pending batch to its end, and return its results."""
        engine = self._engine
        with engine.guard, engine.backend.active():
            try:
                pending.advance(Phase.DONE)
                return list(pending.results)
            finally:
                engine.end(pending)

    def _alone(self, request: _Request) -> Batch | Exception:
        """Run a postponed request as a batch of its own."""
        engine = self._engine
        outcome: Batch | Exception
        try:
            # Decoding comes first, so that it holds none of the device's call slots. But a mask
            # needs the orientation that only the file has.
            content = request.content
            if request.mask is None:
                content = attempt(host.pixels, content, engine.plan.config.input)
                if isinstance(content, np.ndarray):
                    content = host.as_input(content)
            batch = engine.run(self._work([request._replace(content=content)]))
            (outcome,) = single_inputs(engine.apply_functions(batch))
        except Exception as error:
            outcome = error
        self._count([(request, outcome)])
        return outcome

    def _count_failure(self, requests: list[_Request], error: BaseException) -> None:
        """Count a batch that failed as a whole. Of several requests, each is tried again alone."""
        if len(requests) == 1:
            self._count([(requests[0], error)])

    def _count(self, answered: list[tuple[_Request, _Outcome]]) -> None:
        errors = [outcome for _, outcome in answered if isinstance(outcome, BaseException)]
        now = time.perf_counter()
        latencies = [now - request.start for request, _ in answered]
        self._engine.counters.count(len(answered) - len(errors), errors, latencies)
