"""The three ways through a back end: one call, a stream of batches, and merged requests."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

from vispipe.backends.interface import Backend, Run
from vispipe.backends.limits import Limits
from vispipe.base.errors import Error, InputError, attempt
from vispipe.base.timings import Timings
from vispipe.decode import arrays
from vispipe.decode.inputs import name_of
from vispipe.plan.plan import Plan
from vispipe.runtime.assemble import Assembly
from vispipe.runtime.batch import Batch, single_inputs, wait_for
from vispipe.runtime.batcher import Batcher
from vispipe.runtime.call import Call
from vispipe.runtime.counters import Counters

T = TypeVar("T")
Inputs = Mapping[str, Any] | None
# Batches that `map` loads at once: while one is on the GPU, the CPU prepares the other.
_AHEAD = 2


class _Loading(NamedTuple):
    run: Run
    items: list[Any]
    timings: Timings
    loaded: Future[list[Any]]


class _Request(NamedTuple):
    item: Any
    wait_until_written: Callable[[], None]
    start: float


def _hopefully(run: Run, assemble: Callable[[list[Any]], T]) -> T:
    """The GPU seldom gives a file up, so the host need not wait to hear before it goes on."""
    loaded = run.load(early=True)
    try:
        result = assemble(loaded)
    except Error:
        if (amended := run.amended()) is None:
            raise
    else:
        if (amended := run.amended()) is None:
            return result
        del result  # frees its memory for the next
    return assemble(amended)


class Engine:
    def __init__(self, plan: Plan, backend: Backend, limits: Limits) -> None:
        self.plan, self.backend, self.stats = plan, backend, Counters()
        self.batcher = Batcher[Batch](
            self._merged, limits.max_batch_size, limits.max_wait, limits.max_queue
        )

    def call(
        self, items: Any, inputs: Inputs, skip: bool, stream: Any, out: Mapping[str, Any]
    ) -> Batch:
        """`items` is a list, or an array that is a stack of them."""
        start = time.perf_counter()
        try:
            with self.backend.turn:
                batch = None if isinstance(items, list) else self._stack(items, inputs, stream, out)
                if batch is None:
                    batch = self._list(list(items), inputs, skip, stream, out)
        except Exception as error:
            self.stats.count(0, [error])
            raise
        self.stats.count(len(batch.indices), batch.errors.values(), [time.perf_counter() - start])
        return batch

    def _list(
        self, items: list[Any], inputs: Inputs, skip: bool, stream: Any, out: Mapping[str, Any]
    ) -> Batch:
        timings = Timings()
        with self.backend.begin(items, timings, stream, ahead=False) as run:
            call = Call(self.plan, run, inputs, len(items), complete=True, out=out)

            def assemble(loaded: list[Any]) -> Batch:
                return Assembly(call, items, loaded, timings, skip).single()

            # A first attempt could write to rows of the caller's buffer that the result leaves.
            return assemble(run.load()) if out else _hopefully(run, assemble)

    def _stack(
        self, array: Any, inputs: Inputs, stream: Any, out: Mapping[str, Any]
    ) -> Batch | None:
        """Inputs that need no geometry are done whole, at no cost for each row."""
        plan, timings, (count, *shape) = self.plan, Timings(), array.shape
        if count == 0 or not plan.takes_stacks_of(shape):
            return None
        with self.backend.begin([], timings, stream, ahead=False) as run:
            call, tensor = Call(plan, run, inputs, count, True, out), attempt(run.adopt, array)
            if isinstance(tensor, InputError) or not plan.takes_type(tensor.dtype):
                return None
            form, name = (tensor.dtype, tensor.shape[1:]), plan.config.output.name
            if call.mismatch(form):
                return None
            result = call.execute(tensor, form, range(count), timings)
        splits = list(itertools.pairwise(range(count + 1)))
        return Batch({name: result}, {name: splits}, list(range(count)), {}, timings)

    def map(
        self, chunks: Iterator[list[Any]], skip: bool, inputs: Inputs, stream: Any
    ) -> Iterator[Batch]:
        queue: deque[_Loading] = deque()
        first = 0
        with ThreadPoolExecutor(_AHEAD, thread_name_prefix="vispipe-map") as loaders:
            try:
                while True:
                    while len(queue) <= _AHEAD and (chunk := next(chunks, None)):
                        timings = Timings()
                        run = self.backend.begin(chunk, timings, stream, ahead=True)
                        queue.append(_Loading(run, chunk, timings, loaders.submit(run.load)))
                    if not queue:
                        return
                    run, chunk, timings, future = queue[0]
                    loaded = future.result()
                    call = Call(self.plan, run, inputs, first + len(chunk), complete=False)
                    for batch in Assembly(call, chunk, loaded, timings, skip, first).split():
                        self.stats.count(len(batch.indices), batch.errors.values())
                        yield batch
                    queue.popleft().run.close()
                    first += len(chunk)
            finally:
                wait([entry.loaded for entry in queue if not entry.loaded.cancel()])
                for entry in queue:
                    entry.run.close()

    def submit(self, item: Any, timeout: float | None) -> Future[Batch]:
        written = self.backend.writers(item) if arrays.on_device(item) else lambda: None
        return self.batcher.submit(_Request(item, written, time.perf_counter()), timeout)

    def _merged(self, requests: list[_Request]) -> list[Batch | Exception]:
        items = [request.item for request in requests]
        outcomes: dict[int, Batch | Exception] = {}
        try:
            for request in requests:
                request.wait_until_written()
            batches = self._batches(items)
            for batch in batches:
                wait_for(batch)  # so that it is ready on every stream
                outcomes.update(zip(batch.indices, single_inputs(batch), strict=True))
                for index, error in batch.errors.items():
                    outcomes[index] = InputError(error.cause, name_of(items[index], 0))
        except Exception as error:
            if len(requests) > 1:
                raise
            outcomes[0] = error
        errors = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
        now = time.perf_counter()
        self.stats.count(len(items) - len(errors), errors, [now - r.start for r in requests])
        return [outcomes[index] for index in range(len(items))]

    def _batches(self, items: list[Any]) -> list[Batch]:
        backend, timings = self.backend, Timings()
        with backend.turn, backend.begin(items, timings, backend.own_stream, False) as run:
            call = Call(self.plan, run, None, len(items), complete=True)
            # A request's result must not depend on its neighbours, as padding to theirs would.
            divide = Assembly.apart if self.plan.framing.depends_on_batch else Assembly.split
            return _hopefully(run, lambda x: list(divide(Assembly(call, items, x, timings, True))))

    def close(self) -> None:
        self.batcher.close()
        self.backend.close()
