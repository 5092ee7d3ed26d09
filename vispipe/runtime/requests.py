"""`Pipeline.submit`: runs merged requests as one batch, and gives each its own part."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from vispipe.backends.interface import Postponed
from vispipe.backends.limits import Limits
from vispipe.base.errors import attempt
from vispipe.base.table import Wanted
from vispipe.decode import arrays, host
from vispipe.decode.footage import Footage
from vispipe.decode.inputs import Content, content_of, name_of
from vispipe.runtime.assemble import Assembly
from vispipe.runtime.batch import Batch, single_inputs
from vispipe.runtime.batcher import Aside, Batcher, Finish
from vispipe.runtime.call import Call
from vispipe.runtime.engine import Engine
from vispipe.runtime.flight import Flight

# An image with more pixels that the CPU must decode gets a thread and a batch of its own.
PATIENCE_PIXELS = 1 << 20
_MOST_MERGED, _MERGED_PIXELS = 256, 1 << 24


class _Request(NamedTuple):
    """One submitted input."""

    item: Any
    content: Content
    when_written: Callable[[], Content] | None  # for an array on a GPU
    start: float
    wanted: Wanted


def _wanted(requests: list[_Request]) -> list[Wanted] | None:
    wanted = [request.wanted for request in requests]
    return None if all(own is None for own in wanted) else wanted


def _batch_size(engine: Engine, limits: Limits) -> int:
    """Return how many requests share a batch. More do where their rows are known to be small."""
    framing, policy = engine.plan.framing, engine.plan.config.input
    is_known = policy.kind == "image" and not (framing.mixes_sizes or framing.branches)
    if not (is_known and framing.size and engine.backend.merges_many) or limits.max_device_bytes:
        return policy.batch_size
    return max(min(_MERGED_PIXELS // math.prod(framing.size), _MOST_MERGED), policy.batch_size)


class Requests:
    """The submitted requests of one engine."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        size = limits.max_batch_size or _batch_size(engine, limits)
        self.batcher = Batcher(self._begin, engine.gate.shut, limits, size)
        # A request's result must not depend on its neighbours, as padding to theirs would.
        self._divide = Assembly.apart if engine.plan.framing.depends_on_batch else Assembly.split

    def submit(self, item: Any, timeout: float | None, wanted: Wanted) -> Future[Batch]:
        content = content_of(item, self._engine.plan.config.input)
        written = None if type(content) is bytes else self._when_written(content)
        request = _Request(item, content, written, time.perf_counter(), wanted)
        return self.batcher.submit(request, timeout)

    def _when_written(self, content: Content) -> Callable[[], Content] | None:
        """Return a function that gives an input on a GPU, once this thread's work on it is done."""
        backend = self._engine.backend
        if isinstance(content, Footage):
            parts = [(part, self._when_written(part)) for part in content.parts]
            return lambda: content._replace(parts=[wait() if wait else own for own, wait in parts])
        if not arrays.on_device(content):
            return None
        with backend.active():
            return backend.when_written(content)

    def _begin(self, requests: list[_Request]) -> Finish:
        engine, backend = self._engine, self._engine.backend
        with engine.gate, backend.active():
            contents = [r.when_written() if r.when_written else r.content for r in requests]
            items, wanted = [r.item for r in requests], _wanted(requests)
            flight = engine.begin(items, contents, backend.own_stream, wanted=wanted)
            try:
                flight.load(PATIENCE_PIXELS)
                call = Call(engine.plan, flight.run, None, len(requests), complete=True)
                flight.queue_outputs(call, True, self._divide)
            except BaseException as error:
                self._failed(flight, requests, error)
                raise
        return partial(self._finish, flight, requests, contents)

    def _finish(
        self, flight: Flight, requests: list[_Request], contents: list[Content]
    ) -> list[Any]:
        engine = self._engine
        outcomes: dict[int, Any] = {}
        with engine.gate, engine.backend.active():
            try:
                for batch in flight.outputs():
                    singles = single_inputs(batch, 2 * self.batcher.relay.sleepers > len(requests))
                    outcomes.update(zip(batch.indices, singles, strict=True))
                    for place, error in batch.errors.items():
                        outcomes[place] = error.named(name_of(requests[place].item, 0))
            except BaseException as error:
                self._failed(flight, requests, error)
                raise
            engine.end(flight)
        answered = []
        for place, request in enumerate(requests):
            if isinstance(outcomes[place], Postponed):
                outcomes[place] = Aside(partial(self._alone, request, contents[place]))
            else:
                answered.append((request, outcomes[place]))
        if answered:
            self._count(answered)
        return [outcomes[place] for place in range(len(requests))]

    def _alone(self, request: _Request, content: Content) -> Batch | Exception:
        engine = self._engine
        outcome: Batch | Exception
        try:
            # Decoding comes first, so that it holds none of the device's turns.
            pixels = attempt(host.pixels, content, engine.plan.config.input)
            stream, wanted = engine.backend.own_stream, _wanted([request])
            batch = engine.batch([request.item], [pixels], None, False, stream, {}, wanted)
            (outcome,) = single_inputs(batch)
        except Exception as error:
            outcome = error
        self._count([(request, outcome)])
        return outcome

    def _failed(self, flight: Flight, requests: list[_Request], error: BaseException) -> None:
        """End a flight that failed as a whole. Of several requests, each is tried again alone."""
        self._engine.end(flight)
        if len(requests) == 1:
            self._count([(requests[0], error)])

    def _count(self, answered: list[tuple[_Request, Any]]) -> None:
        errors = [outcome for _, outcome in answered if isinstance(outcome, BaseException)]
        now = time.perf_counter()
        latencies = [now - request.start for request, _ in answered]
        self._engine.counters.count(len(answered) - len(errors), errors, latencies)
