"""What all of a pipeline's work shares, and the way of one call through it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, cast

from vispipe.backends.interface import Backend
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Wanted
from vispipe.decode.arrays import is_array
from vispipe.decode.columns import Column
from vispipe.decode.excerpts import Argument
from vispipe.decode.inputs import Content, contents_of
from vispipe.plan.plan import Plan
from vispipe.runtime.assemble import Assembly, named_errors
from vispipe.runtime.batch import Batch
from vispipe.runtime.call import Call, Source
from vispipe.runtime.counters import Counters
from vispipe.runtime.decoded import Decoded
from vispipe.runtime.flight import Flight, PerCall
from vispipe.runtime.gate import Gate
from vispipe.runtime.images import Images

Made = TypeVar("Made", Batch, Decoded)


class Engine:
    """A plan on a back end. All work happens within `gate` and the back end's `active`."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend, self.counters = plan, backend, Counters()
        self.gate = Gate(self._release)
        self._flights: set[Flight] = set()
        # The batches of a `map` that was dropped, each with its loading. See `ahead`.
        self.abandoned: deque[tuple[Flight, Future[None]]] = deque()

    def begin(
        self,
        items: Sequence[Any],
        contents: Sequence[Content],
        stream: Any,
        ahead: bool = False,
        wanted: Sequence[Wanted] | None = None,
        plan: Plan | None = None,
    ) -> Flight:
        """Return a new flight, which `end` or the closing of the pipeline closes."""
        if self.abandoned:
            self.end_abandoned()
        flight = Flight(plan or self.plan, self.backend, items, contents, stream, ahead, wanted)
        self._flights.add(flight)
        return flight

    def end(self, flight: Flight) -> None:
        if flight in self._flights:
            self._flights.remove(flight)
            flight.close()

    def end_abandoned(self) -> None:
        """End the abandoned flights that have finished loading."""
        with suppress(IndexError):  # another thread has taken the rest
            for _ in range(len(self.abandoned)):
                flight, loading = entry = self.abandoned.popleft()
                if loading.done():
                    self.end(flight)
                else:
                    self.abandoned.append(entry)

    def call(
        self,
        items: Any,
        inputs: PerCall,
        skip: bool,
        stream: Any,
        out: Mapping[str, Any],
        excerpts: Argument | None,
    ) -> Batch:
        """Process some inputs, or an array that is a stack of them, as one batch."""
        return self._counted(self._call, items, inputs, skip, stream, out, excerpts)

    def decode(self, items: Any, skip: bool, stream: Any) -> Decoded:
        """Take inputs through the first three steps of a plan that has no stages."""
        return self._counted(self._decode, items, skip, stream)

    def _counted(self, work: Callable[..., Made], *arguments: Any) -> Made:
        start = time.perf_counter()
        try:
            made = work(*arguments)
        except Exception as error:
            self.counters.count(0, [error])
            raise
        self.counters.count(len(made.indices), made.errors.values(), [time.perf_counter() - start])
        return made

    def _call(
        self,
        items: Any,
        inputs: PerCall,
        skip: bool,
        stream: Any,
        out: Mapping[str, Any],
        excerpts: Argument | None,
    ) -> Batch:
        is_stack = is_array(items) and not excerpts
        if is_stack and (batch := self._stack(items, inputs, stream, out)) is not None:
            return batch
        items = items if type(items) is Column else list(items)
        contents = contents_of(items, self.plan.config.input)
        wanted = excerpts.of_batch(len(items)) if excerpts else None
        return self.batch(items, contents, inputs, skip, stream, out, wanted)

    def _decode(self, items: Any, skip: bool, stream: Any) -> Decoded:
        items = items if type(items) is Column else list(items)
        contents = contents_of(items, self.plan.config.input)
        with self.gate, self.backend.turn, self.backend.active():
            flight = self.begin(items, contents, stream, plan=self.plan.bare)
            try:
                flight.load()
                flight.run.settle()
                table = cast(Images, flight.loaded).table
                errors, good = named_errors(table.errors, items, skip), table.alive()
                results = flight.run.images(good, table.size[good]) if good else []
            finally:
                self.end(flight)
            return Decoded(results, good, errors)

    def batch(
        self,
        items: Sequence[Any],
        contents: Sequence[Content],
        inputs: PerCall,
        skip: bool,
        stream: Any,
        out: Mapping[str, Any],
        wanted: Sequence[Wanted] | None = None,
    ) -> Batch:
        """Take inputs through the four steps: probe, plan, pixels and program."""
        with self.gate, self.backend.turn, self.backend.active():
            flight = self.begin(items, contents, stream, wanted=wanted)
            try:
                call = Call(self.plan, flight.run, inputs, len(items), complete=True, out=out)
                flight.load()
                if out:  # a first attempt could write to rows of the buffer that the result leaves
                    flight.run.settle()
                flight.queue_outputs(call, skip, Assembly.single)
                return flight.outputs()[0]
            finally:
                self.end(flight)

    def _stack(
        self, array: Any, inputs: PerCall, stream: Any, out: Mapping[str, Any]
    ) -> Batch | None:
        """Process inputs that need no geometry whole, at no cost for each row."""
        plan, (count, *shape) = self.plan, array.shape
        if count == 0 or not plan.takes_stacks_of(shape):
            return None
        with self.gate, self.backend.turn, self.backend.active():
            flight = self.begin([], [], stream)
            try:
                call = Call(plan, flight.run, inputs, count, True, out)
                adopted = attempt(flight.run.adopt, [array])
                if isinstance(adopted, InputError) or not plan.takes_type(adopted[0].dtype):
                    return None
                if call.mismatch(form := (adopted[0].dtype, adopted[0].shape[1:])):
                    return None
                source = Source(adopted[0], form, range(count), range(count + 1))
                result, name = call.execute(source, flight.timings), plan.config.output.name
            finally:
                self.end(flight)
        splits = list(itertools.pairwise(source.edges))
        return Batch(
            {name: result},
            {name: splits},
            list(range(count)),
            lambda: list(array),
            {},
            flight.timings,
        )

    def _release(self) -> None:
        self.backend.workers.close(wait=False)
        self.abandoned.clear()
        with self.backend.active():
            for flight in list(self._flights):
                self.end(flight)
            self.backend.close()
