"""`Pipeline.map`: a series of batches, of which the next ones load while the caller works.

Once a batch is planned, its files for the CPU start. While some of those are stragglers, the queue
grows into a `Window`, so that they are done when their turn comes.
"""

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

import numpy as np

from vispipe.base.errors import Error, InputError
from vispipe.base.threads import CancelScope, Workers
from vispipe.inputs.columns import Column
from vispipe.inputs.items import Item, UnusableType, name_of
from vispipe.inputs.video import FrameReference
from vispipe.runtime.batch import Batch
from vispipe.runtime.clips import parts_of
from vispipe.runtime.engine import Engine
from vispipe.runtime.executor import PendingBatch, Phase
from vispipe.runtime.intake import Intake
from vispipe.runtime.shutdown import closed
from vispipe.runtime.window import Prefetched, Window
from vispipe.runtime.work import Tensors, Work, is_mergeable, merged

# Batches that load at once: while one is on the GPU, the CPU prepares the other.
_LOADERS = 2
_PLANNERS = 2  # while one reads files, the other has the GIL
_LOADED = 3  # the batches at the front of the queue, which may have device memory
MAX_PREFETCHED_BYTES = 512 << 20  # no further batch is taken while those in flight hold this much


class Prefetcher:
    """One use of `map`. `chunks` gives each batch's sources, and an empty chunk at the end."""

    def __init__(
        self,
        engine: Engine,
        chunks: Iterator[Iterable[Any]],
        intake: Intake,
        skips: bool,
        tensors: Tensors = None,
        stream: Any = None,
    ) -> None:
        self._engine = engine
        self._chunks = chunks
        self._intake = intake
        self._skips = skips
        self._tensors = tensors
        self._stream = stream
        self._planners = Workers(_PLANNERS)
        self._loaders = Workers(_LOADERS)
        self._waiting_loaders = Workers(_LOADED)  # for batches that may wait for stragglers
        self._loading = CancelScope(engine.prefetching)
        self._queue: deque[Prefetched] = deque()
        self._straggling = Future[None]()  # done once any batch has had stragglers
        self._first_planning: Future[None] | None = None
        self._has_more = True
        merged_size = 0 if tensors else engine.merged_size
        self._window = Window(engine.backend.workers.count, merged_size)
        self._unusable: InputError | None = None  # the first input's error, while all are such

    def batches(self) -> Generator[Batch, None, None]:
        """Yield the batches in order, and then raise any failure of the caller's iterator."""
        engine = self._engine
        try:
            while self._fill_queue():
                pending = self._queue[0].pending
                try:
                    self._wait_until_loaded()
                except CancelledError:
                    raise closed() from None
                with engine.guard, engine.backend.active():
                    pending.advance(Phase.DONE)  # a loader would idle here while the GPU works
                while (batch := self._next_of(pending)) is not None:
                    engine.counters.count(len(batch.indices), batch.errors.values())
                    self._window.is_open = True
                    yield batch
                self._queue.popleft()
                del pending  # or its inputs would stay in memory while the next ones are taken
        except GeneratorExit:
            # The garbage collector may raise this on any thread, one of ours included, and within
            # any lock. So nothing here may wait: the engine's next batch ends what is in flight.
            self._abandon()
            raise
        except BaseException as error:
            if isinstance(error, InputError):
                engine.counters.count(0, [error])
            self._abandon()
            self._close_threads()
            with suppress(Error), engine.guard, engine.backend.active():
                engine.end_abandoned()
            raise
        self._close_threads()
        if self._intake.failure:
            raise self._intake.failure

    def _wait_until_loaded(self) -> None:
        """Wait for the queue's first batch. Meanwhile, widen the window as its last is planned."""
        loading = self._queue[0].loading
        assert loading
        if not loading.done():
            wait([loading, self._straggling], return_when=FIRST_COMPLETED)
        if self._straggling.done():
            self._hand_out()
            while self._has_more and self._window.is_source_ready and not loading.done():
                wait([loading, self._queue[-1].planning], return_when=FIRST_COMPLETED)
                if loading.done() or not self._widen():
                    break
        loading.result()

    def _close_threads(self) -> None:
        self._planners.close()
        self._loaders.close()
        self._waiting_loaders.close()

    def _next_of(self, pending: PendingBatch) -> Batch | None:
        with self._engine.guard, self._engine.backend.active():
            batch: Batch | None = next(pending.results, None)
            if batch is None:
                self._engine.end(pending)
                return None
        return self._engine.apply_functions(batch)

    def _abandon(self) -> None:
        self._loading.cancel()
        self._chunks = iter(())  # a loader may yet hold this object, and a reader reads ahead
        while self._queue:
            entry = self._queue.popleft()
            self._engine.abandoned.append((entry.pending, entry.loading or entry.planning))

    def _fill_queue(self) -> bool:
        """Start loading as many batches as may be in flight. Return whether there is any."""
        queue = self._queue
        self._hand_out()
        while self._has_more and len(queue) < _LOADED:
            if queue and sum(entry.input_bytes for entry in queue) >= MAX_PREFETCHED_BYTES:
                break
            self._take_chunks(1)
        self._widen()
        has_ended = not self._has_more and not self._intake.failure
        if self._unusable and self._skips and has_ended:
            count = self._intake.count
            raise InputError(f"none of the {count:,} item(s) is of a usable type: {self._unusable}")
        return bool(queue)

    def _widen(self) -> bool:
        """Take further batches if the window has room for them. Return whether it had."""
        count = self._window.batches_to_take(self._queue) if self._has_more else 0
        if count:
            self._take_chunks(count)
        return bool(count)

    def _take_chunks(self, count: int) -> None:
        """Take the next chunk, and up to `count` in all while the source has them ready."""
        works: list[Work] = []
        while work := self._next_work():
            works.append(work)
            may_go_on = self._has_more and self._window.is_source_ready and is_mergeable(work)
            if len(works) == count or not may_go_on:
                break
        if works:
            self._begin(merged(works))
            self._hand_out()

    def _next_work(self) -> Work | None:
        """Return the next chunk's. If the caller's iterator fails, that has what it gave."""
        start = time.perf_counter()
        try:
            work = self._intake.take(next(self._chunks, ()))
        except Exception as error:
            self._intake.failure = error
            self._has_more = False
            return None
        self._has_more = bool(work.items) and not self._intake.failure
        self._window.note_taking(len(work.items), time.perf_counter() - start)
        return work if work.items else None

    def _begin(self, work: Work) -> None:
        engine = self._engine
        work.tensors = self._tensors
        work.stream = self._stream
        work.skips_inputs = work.skips_rois = self._skips
        work.may_split = work.is_prefetched = True
        # The files of a column take no more memory, and are all usable.
        contents = work.contents if type(work.contents) is list else []
        if not contents or not all(type(content) is UnusableType for content in contents):
            self._unusable = None
        elif not work.first_position and isinstance(contents[0], InputError):
            self._unusable = contents[0].named(name_of(work.items[0], 0))
        parts = parts_of(contents) if engine.plan.is_video else contents
        input_bytes = _held_bytes(parts, work.items)
        with engine.guard, engine.backend.active():
            self._queue.append(Prefetched(engine.begin(work), input_bytes))
        self._first_planning = self._first_planning or self._queue[0].planning

    def _hand_out(self) -> None:
        """Give the front of the queue to the loaders and, once needed, all of it to the planners.

        Even traffic is quicker if a loader plans its own batch, since fewer threads want the GIL.
        With stragglers, each batch at the front gets a loader, or the third would wait for theirs.
        """
        has_stragglers = self._straggling.done()
        loaders = self._waiting_loaders if has_stragglers else self._loaders
        for position, entry in enumerate(itertools.islice(self._queue, _LOADED)):
            may_be_stuck = has_stragglers and position >= _LOADERS and not entry.is_with_planner
            if not entry.loading or (may_be_stuck and entry.loading.cancel()):
                entry.loading = loaders.submit(self._load, entry)
        if has_stragglers:
            for entry in self._queue:
                if not entry.is_with_planner:
                    entry.is_with_planner = True
                    self._planners.submit(self._plan, entry)

    def _plan(self, entry: Prefetched) -> None:
        """Plan a batch, unless another thread has begun to."""
        if not entry.planner_claim.acquire(blocking=False):
            return
        # Nothing decodes until the first batch is planned, so that one has the GIL to itself.
        if self._first_planning and entry.planning is not self._first_planning:
            self._first_planning.exception()
        try:
            self._advance(entry.pending, Phase.PLANNED)
        except BaseException as error:
            entry.planning.set_exception(error)
            return
        entry.planning.set_result(None)
        if entry.pending.started.has_stragglers:
            with suppress(InvalidStateError):  # an earlier batch has had some
                self._straggling.set_result(None)

    def _load(self, entry: Prefetched) -> None:
        self._plan(entry)
        entry.planning.result()
        self._advance(entry.pending, Phase.LOADED)

    def _advance(self, pending: PendingBatch, goal: Phase) -> None:
        with self._engine.guard, self._engine.backend.active():
            self._loading.run(pending.advance, goal)


def _held_bytes(parts: Sequence[Any], items: Sequence[Any]) -> int:
    """Return the bytes of a batch's files, frames and pages. The caller holds its arrays anyway."""
    types = set(map(type, parts))
    if types == {bytes}:
        return sum(map(len, parts))
    size = sum([len(part) for part in parts if type(part) is bytes])
    if FrameReference in types:
        size += sum([x.video.clip.frame_bytes for x in parts if type(x) is FrameReference])
    if np.ndarray in types and type(items) is list:  # a column would make its items again
        read = [item.content for item in items if isinstance(item, Item)]
        size += sum([x.nbytes for x in read if type(x) is np.ndarray])
    return size


def chunks_of(items: Iterable[Any], size: int) -> Iterator[Iterable[Any]]:
    """Return an endless series of chunks, which are empty once the items have run out."""
    if isinstance(items, Column):
        return (items[start : start + size] for start in itertools.count(0, size))
    return map(itertools.islice, itertools.repeat(iter(items)), itertools.repeat(size))
