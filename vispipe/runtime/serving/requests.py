"""`Pipeline.submit`: runs merged requests as one batch, and gives each its own part."""

import itertools
import math
import time
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from types import NoneType
from typing import Any, NamedTuple, cast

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
from vispipe.runtime.rows import ImageRows
from vispipe.runtime.serving import predictions
from vispipe.runtime.serving.batcher import Batcher, Begun
from vispipe.runtime.serving.lanes import Lane, Moved
from vispipe.runtime.serving.predictions import Pace, Predictions
from vispipe.runtime.then import joining
from vispipe.runtime.work import Tensors, Work

_Outcome = Batch | BaseException | Moved | None


class _Extras(NamedTuple):
    """What may come with an input."""

    rois: Rois = None
    mask: Content | None = None
    tensors: Tensors = None
    waits: Sequence[Callable[[], None]] = ()  # each returns once an array on a GPU has been written


_NO_EXTRAS = _Extras()


class _Request(NamedTuple):
    """One submitted input."""

    item: Any
    content: Content
    extras: _Extras | None  # most have none, and then cost their batch no further look
    start: float
    loaded: Batch | None = None  # its outputs from a lane, which the functions have yet to see


def _columns(given: Sequence[_Extras | None]) -> Iterator[Sequence[Any]]:
    """Return each field of `_Extras`, with an entry for each request."""
    return zip(*[extras or _NO_EXTRAS for extras in given], strict=True)


class Requests:
    """The submitted requests of one engine.

    A slow file leaves its batch for a lane of files like it. If there are functions, it returns
    with its outputs, and joins their next call.
    """

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self._policy = engine.plan.config.input
        with engine.backend.active():
            self._stream = engine.backend.new_stream(is_urgent=True)
        self._idle_streams: list[Any] = []  # of the lanes
        size = limits.max_batch_size or max(engine.merged_size, self._policy.batch_size)
        self._predictions = Predictions(engine)
        # A further thread would only share the GIL, and make the batches smaller.
        self._lanes = {
            Pace.SLOW: Lane(self._merged, 1, size),
            Pace.SLOWEST: Lane(self._merged, 1, size),
            Pace.APART: Lane(self._alone, engine.backend.workers.count, 1),
        }
        lanes = list(self._lanes.values())
        has_function = bool(engine.function_steps)
        self.batcher = Batcher(self._begin, engine.guard.shut, limits, size, lanes, has_function)
        # Elsewhere a batch's time goes to the CPU's decoders or to the function, and not to Python.
        self._lanes_give_way = engine.backend.merges_many and not has_function

    def submit(
        self, item: Any, timeout: float | None, rois: Rois, mask: Content | None, tensors: Tensors
    ) -> Future[Batch]:
        content = content_of(item, self._policy)
        waits: list[Callable[[], None]] = []
        pace = None
        if type(content) is bytes:
            pace = self._predictions.of_file(content)
        else:
            content = self._handed_over(content, waits)
        if tensors:
            tensors = {name: self._handed_over(array, waits) for name, array in tensors.items()}
        has_extras = waits or tensors or rois is not None or mask is not None
        extras = _Extras(rois, mask, tensors, waits) if has_extras else None
        request = _Request(item, content, extras, time.perf_counter())
        return self.batcher.submit(request, timeout, self._lanes[pace] if pace else None)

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

    def _are_apart(self, given: Sequence[_Extras | None]) -> bool:
        """A request's result must not depend on its neighbours, as padding to theirs would."""
        plan = self._engine.plan
        if plan.collation.depends_on_batch:
            return True
        if not any(given):
            return False
        _, masks, tensors, _ = _columns(given)
        if any(tensors):
            return True
        kinds_of_masks = set(map(type, masks))
        if kinds_of_masks == {NoneType}:
            return False
        return NoneType in kinds_of_masks or plan.masks.collation.depends_on_batch

    def _pending(self, requests: list[_Request], stream: Any, max_cpu_time: float) -> PendingBatch:
        items, contents, given, _, _ = zip(*requests, strict=True)
        whole_images = default_rois(self._engine.plan, len(requests))
        work = Work(items, contents, whole_images, stream=stream, max_cpu_time=max_cpu_time)
        work.skips_inputs = work.may_split = True
        if any(given):
            rois, masks, _, waits = _columns(given)
            for wait in itertools.chain(*waits):
                wait()
            if set(map(type, rois)) != {NoneType}:
                work.rois = rois
            if set(map(type, masks)) != {NoneType}:
                work.masks = masks
        if self._are_apart(given):
            _, _, work.tensors_by_input, _ = _columns(given)
        return self._engine.begin(work)

    def _begin(self, requests: list[_Request]) -> Begun:
        """Start a batch of the main queue, in which any requests that have returned come last."""
        engine = self._engine
        fresh = [x for x in requests if x.loaded is None] if engine.function_steps else requests
        if not fresh:
            return Begun(partial(self._finish, None, requests, {}))
        with engine.guard, engine.backend.active():
            pending = self._pending(fresh, self._stream, self._predictions.max_quick_time)
            try:
                moved = self._load_quick(pending, fresh) if self._predictions.applies else {}
                if len(moved) < len(fresh):
                    pending.advance(Phase.ENQUEUED)
                    return Begun(partial(self._finish, pending, requests, moved), moved)
            except BaseException as error:
                engine.end(pending)
                self._count_failure(requests, error)
                raise
            engine.end(pending)
        return Begun(partial(self._finish, None, requests, moved), moved)

    def _load_quick(self, pending: PendingBatch, requests: list[_Request]) -> dict[int, Moved]:
        """Start on the pixels of a batch's quick images, and return where each other one goes."""
        pending.advance(Phase.PLANNED)
        table = cast(ImageRows, pending.loaded).batch.images
        self._predictions.postpone_for_gpu(table)
        if len(table.errors) < len(requests):
            pending.advance(Phase.LOADED)
        if not table.errors:
            return {}
        paces = self._predictions.of_postponed(table)
        return {index: Moved(requests[index], self._lanes[pace]) for index, pace in paces.items()}

    def _finish(
        self, pending: PendingBatch | None, requests: list[_Request], moved: Container[int]
    ) -> list[_Outcome]:
        """Return the outcomes of a batch of the main queue, but for those that have `moved`."""
        engine = self._engine
        outcomes: list[_Outcome] = [None] * len(requests)
        try:
            batches = self._batches_of(pending) if pending else []
            self._note_errors(batches, requests, outcomes)
            if engine.function_steps:
                batches = list(map(engine.apply_functions, self._joined(batches, requests)))
            self._note_results(batches, outcomes)
        except BaseException as error:
            self._count_failure([x for n, x in enumerate(requests) if n not in moved], error)
            raise
        if moved:
            requests = [x for index, x in enumerate(requests) if index not in moved]
            outcomes = [x for index, x in enumerate(outcomes) if index not in moved]
        self._count(requests, outcomes)
        return outcomes

    def _joined(self, batches: list[Batch], requests: list[_Request]) -> list[Batch]:
        """Return the batches for the functions: these, and the requests that have returned."""
        parts = [(x.loaded, [index]) for index, x in enumerate(requests) if x.loaded is not None]
        if not parts:
            return batches
        parts = [(batch, batch.indices) for batch in batches if batch.indices] + parts
        are_apart = self._are_apart([x.extras for x in requests])
        groups = [[part] for part in parts] if are_apart else joining.alike(parts)
        engine = self._engine
        with engine.guard, engine.backend.active():
            return [joining.joined(group, engine.backend, self._stream) for group in groups]

    def _batches_of(self, pending: PendingBatch, gives_way: bool = False) -> list[Batch]:
        """Take a pending batch to its end, and return its results."""
        engine = self._engine
        with engine.guard, engine.backend.active():
            try:
                if gives_way:
                    for phase in (Phase.PLANNED, Phase.LOADED):
                        pending.advance(phase)
                        self.batcher.queues.give_way()
                pending.advance(Phase.DONE)
                return list(pending.results)
            finally:
                engine.end(pending)

    def _merged(self, requests: list[_Request]) -> list[_Outcome]:
        """Run slow requests as one batch. What would keep the CPU long is postponed again."""
        return self._run_aside(requests, is_apart=False)

    def _alone(self, requests: list[_Request]) -> list[_Outcome]:
        """Run a request that keeps the CPU long as a batch of its own."""
        return self._run_aside(requests, is_apart=True)

    def _run_aside(self, requests: list[_Request], is_apart: bool) -> list[_Outcome]:
        outcomes: list[_Outcome] = [None] * len(requests)
        try:
            if is_apart:  # decoding comes first, so that it holds none of the device's call slots
                batches = self._loaded_aside(list(map(self._decoded, requests)), math.inf)
            else:
                batches = self._loaded_aside(requests, predictions.MAX_MERGED_TIME)
            self._note_errors(batches, requests, outcomes)
            self._note_results(batches, outcomes)
        except BaseException as error:
            self._count_failure(requests, error)
            raise
        if self._engine.function_steps:
            outcomes = [
                Moved(request._replace(loaded=outcome)) if isinstance(outcome, Batch) else outcome
                for request, outcome in zip(requests, outcomes, strict=True)
            ]
        self._count(requests, outcomes)
        return outcomes

    def _decoded(self, request: _Request) -> _Request:
        if request.extras and request.extras.mask is not None:
            return request  # it needs the orientation that only the file has
        pixels = attempt(host.pixels, request.content, self._policy)
        content = host.as_input(pixels) if isinstance(pixels, np.ndarray) else pixels
        return request._replace(content=content)

    def _loaded_aside(self, requests: list[_Request], max_cpu_time: float) -> list[Batch]:
        """Take a lane's batch to its end on a stream of its own, and return its results."""
        engine = self._engine
        backend = engine.backend
        if self._lanes_give_way:
            self.batcher.queues.give_way()
        with backend.call_slots:
            with engine.guard, backend.active():
                try:
                    stream = self._idle_streams.pop()
                except IndexError:
                    stream = backend.new_stream()
                pending = self._pending(requests, stream, max_cpu_time)
            try:
                return self._batches_of(pending, self._lanes_give_way)
            finally:
                self._idle_streams.append(stream)

    def _note_errors(
        self, batches: list[Batch], requests: list[_Request], outcomes: list[_Outcome]
    ) -> None:
        for batch in batches:
            for index, error in batch.errors.items():
                if isinstance(error, Postponed):
                    outcomes[index] = Moved(requests[index], self._lanes[Pace.APART])
                else:
                    outcomes[index] = error.named(name_of(requests[index].item, 0))

    def _note_results(self, batches: list[Batch], outcomes: list[_Outcome]) -> None:
        are_awaited = 2 * self.batcher.wake_chain.sleepers > len(outcomes)
        for batch in batches:
            for index, single in zip(batch.indices, single_inputs(batch, are_awaited), strict=True):
                outcomes[index] = single

    def _count_failure(self, requests: list[_Request], error: BaseException) -> None:
        """Count a batch that failed as a whole. Of several requests, each is tried again alone."""
        if len(requests) == 1:
            self._count(requests, [error])

    def _count(self, requests: list[_Request], outcomes: list[_Outcome]) -> None:
        now = time.perf_counter()
        pairs = zip(requests, outcomes, strict=True)
        if latencies := [now - x.start for x, outcome in pairs if type(outcome) is not Moved]:
            errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
            self._engine.counters.count(len(latencies) - len(errors), errors, latencies)
