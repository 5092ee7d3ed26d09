"""`Pipeline.map`: a stream of batches, of which the next ones load while the caller works."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, cast

from vispipe.base.errors import Error, InputError
from vispipe.base.table import Wanted
from vispipe.base.threads import CancelScope, Workers
from vispipe.decode.columns import Column
from vispipe.decode.excerpts import Series
from vispipe.decode.inputs import Content, UnusableType, content_of, contents_of, name_of
from vispipe.runtime.batch import Batch
from vispipe.runtime.call import Call
from vispipe.runtime.clips import parts_of
from vispipe.runtime.engine import Engine
from vispipe.runtime.flight import Flight, PerCall

# Batches that load at once: while one is on the GPU, the CPU prepares the other.
_AHEAD = 2
MAX_AHEAD_BYTES = 512 << 20  # no further batch is taken while those in flight hold this much


class _Ahead(NamedTuple):
    """A batch that has been taken from the caller's iterator."""

    flight: Flight
    loading: Future[None]
    rows: Sequence[Any]  # as the caller gave them
    size: int  # of the files that it holds, in bytes


class _Chunk(NamedTuple):
    """The inputs of one batch, in each of their forms."""

    rows: Sequence[Any]
    items: Sequence[Any]
    contents: Sequence[Content]
    wanted: Sequence[Wanted]


class Stream:
    """One use of `map`. `chunks` gives each batch's items, which are taken one at a time."""

    def __init__(
        self,
        engine: Engine,
        chunks: Iterator[Iterable[Any]],
        stream: Any = None,
        inputs: PerCall = None,
        key: Callable[[Any], Any] | None = None,
        excerpts: Series | None = None,
    ) -> None:
        self._engine, self._chunks, self._stream, self._inputs = engine, chunks, stream, inputs
        self._key, self._excerpts = key, excerpts
        self._loaders, self._ahead = Workers(_AHEAD), deque[_Ahead]()
        self._loading = CancelScope()
        self._taken, self._is_open = 0, True
        self._failure: Exception | None = None  # of the caller's iterator
        self._unusable: InputError | None = None  # the first input's error, while all are such

    def batches(self, skip: bool) -> Generator[Batch, None, None]:
        engine, done = self._engine, 0
        try:
            while self._take_more(skip):
                flight, loading, rows, _ = self._ahead[0]
                loading.result()
                done += len(flight.items)
                with engine.gate, engine.backend.active():
                    flight.run.settle()  # not on a loader, which would idle while the GPU works
                    call = Call(engine.plan, flight.run, self._inputs, done, complete=False)
                    made = flight.assembly(call, skip, rows).split()
                while (batch := self._next(flight, made)) is not None:
                    engine.counters.count(len(batch.indices), batch.errors.values())
                    yield batch
                self._ahead.popleft()
        except GeneratorExit:
            # The garbage collector may raise this on any thread, one of ours included, and within
            # any lock. So nothing here may wait: the engine's next batch ends what is in flight.
            self._drop()
            raise
        except BaseException:
            self._drop()
            self._loaders.close()
            with suppress(Error), engine.gate, engine.backend.active():
                engine.end_abandoned()
            raise
        self._loaders.close()
        if self._failure:
            raise self._failure

    def _next(self, flight: Flight, made: Iterator[Batch]) -> Batch | None:
        with self._engine.gate, self._engine.backend.active():
            if (batch := next(made, None)) is None:
                self._engine.end(flight)
        return batch

    def _drop(self) -> None:
        self._loading.cancel()
        while self._ahead:
            self._engine.abandoned.append(self._ahead.popleft()[:2])

    def _take_more(self, skip: bool) -> bool:
        """Start loading as many batches as may be in flight. Return whether there is any."""
        ahead = self._ahead
        while self._is_open and len(ahead) <= _AHEAD:
            if ahead and sum(entry.size for entry in ahead) >= MAX_AHEAD_BYTES:
                break
            self._take()
        if self._unusable and skip and not self._is_open and not self._failure:
            cause = f"none of the {self._taken:,} item(s) is of a usable type: {self._unusable}"
            raise InputError(cause)
        return bool(ahead)

    def _read(self, chunk: Iterable[Any]) -> _Chunk:
        """Return a chunk's inputs, up to any failure of the caller's code."""
        policy, excerpts = self._engine.plan.config.input, self._excerpts
        if type(chunk) is Column and not (self._key or excerpts):
            return _Chunk(chunk, chunk, contents_of(chunk, policy), [])
        rows, items, contents, wanted = list[Any](), list[Any](), list[Content](), list[Wanted]()
        try:
            for row in chunk:
                item = self._key(row) if self._key else row
                content = content_of(item, policy)
                if excerpts:
                    wanted.append(excerpts.take(row))
                contents.append(content)
                items.append(item)
                rows.append(row)
            if excerpts and not rows and not self._failure:
                excerpts.check_end()
        except Exception as error:
            self._failure = error
        return _Chunk(rows, items, contents, wanted)

    def _take(self) -> None:
        """Take the next chunk. If the caller's iterator fails, what it gave is still processed."""
        engine, chunk = self._engine, cast(Iterable[Any], ())
        try:
            chunk = next(self._chunks, chunk)
        except Exception as error:
            self._failure = error
        rows, items, contents, wanted = self._read(chunk)
        self._is_open = bool(items) and not self._failure
        if not items:
            return
        own = contents if type(contents) is list else []  # a column's files take no more memory
        if not own or not all(type(content) is UnusableType for content in own):
            self._unusable = None
        elif not self._taken and isinstance(own[0], InputError):
            self._unusable = own[0].named(name_of(items[0], 0))
        self._taken += len(items)
        parts = parts_of(own) if engine.plan.is_video else own
        size = sum([len(part) for part in parts if type(part) is bytes])
        with engine.gate, engine.backend.active():
            flight = engine.begin(items, contents, self._stream, ahead=True, wanted=wanted)
            loading = self._loaders.submit(self._loading.run, self._load, flight)
            self._ahead.append(_Ahead(flight, loading, rows, size))

    def _load(self, flight: Flight) -> None:
        with self._engine.gate, self._engine.backend.active():
            flight.load()


def chunks_of(items: Iterable[Any], size: int) -> Iterator[Iterable[Any]]:
    """Return an endless series of chunks, which are empty once the items have run out."""
    if isinstance(items, Column):
        return (items[start : start + size] for start in itertools.count(0, size))
    return map(itertools.islice, itertools.repeat(iter(items)), itertools.repeat(size))
