"""`Pipeline.map`: a series of batches, of which the next ones load while the caller works."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, NamedTuple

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
from vispipe.runtime.work import Tensors, Work

# Batches that load at once: while one is on the GPU, the CPU prepares the other.
_LOADERS = 2
MAX_PREFETCHED_BYTES = 512 << 20  # no further batch is taken while those in flight hold this much


class _Prefetched(NamedTuple):
    """A batch that has been taken from the caller's iterator."""

    pending: PendingBatch
    loading: Future[None]
    input_bytes: int  # in its files, its frames of videos, and the arrays that a reader made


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
        self._loaders = Workers(_LOADERS)
        self._loading = CancelScope(engine.prefetching)
        self._queue: deque[_Prefetched] = deque()
        self._has_more = True
        self._unusable: InputError | None = None  # the first input's error, while all are such

    def batches(self) -> Generator[Batch, None, None]:
        """Yield the batches in order, and then raise any failure of the caller's iterator."""
        engine = self._engine
        try:
            while self._fill_queue():
                pending, loading, _ = self._queue[0]
                try:
                    loading.result()
                except CancelledError:
                    raise closed() from None
                with engine.guard, engine.backend.active():
                    pending.advance(Phase.DONE)  # a loader would idle here while the GPU works
                while (batch := self._next_of(pending)) is not None:
                    engine.counters.count(len(batch.indices), batch.errors.values())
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
            self._loaders.close()
            with suppress(Error), engine.guard, engine.backend.active():
                engine.end_abandoned()
            raise
        self._loaders.close()
        if self._intake.failure:
            raise self._intake.failure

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
            pending, loading, _ = self._queue.popleft()
            self._engine.abandoned.append((pending, loading))

    def _fill_queue(self) -> bool:
        """Start loading as many batches as may be in flight. Return whether there is any."""
        queue = self._queue
        while self._has_more and len(queue) <= _LOADERS:
            if queue and sum(entry.input_bytes for entry in queue) >= MAX_PREFETCHED_BYTES:
                break
            self._take_chunk()
        has_ended = not self._has_more and not self._intake.failure
        if self._unusable and self._skips and has_ended:
            count = self._intake.count
            raise InputError(f"none of the {count:,} item(s) is of a usable type: {self._unusable}")
        return bool(queue)

    def _take_chunk(self) -> None:
        """Take the next chunk. If the caller's iterator fails, what it gave is still processed."""
        try:
            work = self._intake.take(next(self._chunks, ()))
        except Exception as error:
            self._intake.failure = error
            self._has_more = False
            return
        self._has_more = bool(work.items) and not self._intake.failure
        if work.items:
            self._start_loading(work)

    def _start_loading(self, work: Work) -> None:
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
            pending = engine.begin(work)
            loading = self._loaders.submit(self._loading.run, self._load, pending)
            self._queue.append(_Prefetched(pending, loading, input_bytes))

    def _load(self, pending: PendingBatch) -> None:
        with self._engine.guard, self._engine.backend.active():
            pending.advance(Phase.LOADED)


def _held_bytes(parts: Sequence[Any], items: Sequence[Any]) -> int:
    """Return the bytes of a batch's files, frames and pages. The caller holds its arrays anyway."""
    types = set(map(type, parts))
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
