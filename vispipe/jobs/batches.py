"""Takes a part of a job through the Pipeline, in batches of bounded size that every run shares."""

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from vispipe.base.errors import DeviceError, Error, InputError, ResourceError, is_out_of_memory
from vispipe.base.redaction import redacted
from vispipe.jobs import parts
from vispipe.jobs.parts import JobSettings, Part
from vispipe.pipeline import Pipeline, map_chunks
from vispipe.plan.rules import collation_of
from vispipe.runtime.batch import Batch, forget_sources
from vispipe.sources import containers, entries
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.selection import Entry

# Of the members and downloads in a batch. Where a cut changes the padding, cuts are kept rare.
MAX_BYTES, MAX_PADDED_BYTES = 128 << 20, 1 << 30


class Outcome(NamedTuple):
    name: str
    kept: Mapping[str, Any]
    fate: int | str  # its number among the batch's successes, or the cause of its failure
    stamp: Stamp | None  # of its archive or table
    path: str | None  # of the local file that the Pipeline read
    fetched: tuple[str, Stamp] | None  # the URL that it came from, with its stamp


class Stretch(NamedTuple):
    """Consecutive inputs of one batch."""

    batch: Batch
    first: int  # the place of the first in its part
    inputs: list[Outcome]


class _Chunk(NamedTuple):
    """Inputs that go into the Pipeline together."""

    first: int
    entries: list[Entry]


def stretches(pipe: Pipeline, settings: JobSettings, part: Part) -> Generator[Stretch, None, None]:
    """Yield the results of a part's inputs that the manifest lacks.

    A batch that was written in part is made whole again, as its padding depends on all of it.
    """
    size, done = settings.batch_size, len(part.done)
    is_padded = collation_of(settings.config).depends_on_batch
    found = inputs_of(settings, part, done - done % size)
    limit = MAX_PADDED_BYTES if is_padded else MAX_BYTES
    chunks = _chunks(found, done - done % size, size, limit)
    with (
        closing(found),
        closing(_Feeder(pipe, settings.retry_policy, is_padded).run(chunks)) as made,
    ):
        for batch, first, inputs in made:
            if new := inputs[done - first :]:  # a retry also makes inputs again
                yield Stretch(batch, done, new)
                done += len(new)


def inputs_of(settings: JobSettings, part: Part, first: int) -> Generator[Entry, None, None]:
    """Yield a part's inputs from the place `first` on."""
    selection, retry_policy = settings.selection, settings.retry_policy
    with closing(entries.listed(part.files, selection, retry_policy, part.span)) as listed:
        wanted = itertools.islice(part.sieve(_checked(listed, part, retry_policy)), first, None)
        yield from entries.fetched(wanted, selection, retry_policy)


def _checked(found: Iterator[Entry], part: Part, retry_policy: RetryPolicy) -> Iterator[Entry]:
    """Yield a part's inputs, which must begin with those that are done."""
    for place, source in enumerate(part.done):
        entry = next(found, None)
        if entry and entry.name != source and _is_out_of_reach(entry, part):
            retry_policy.give_up(entry.name, entry.item)
            # If that lets the job go on, the failure is to follow the lines that it has.
            yield from (entry._replace(name=name) for name in part.done[place:])
            yield entry
            return
        if entry is None or entry.name != source:
            raise parts.changed(source, entry.name if entry else None)
        yield entry
    yield from found


def _is_out_of_reach(entry: Entry, part: Part) -> bool:
    is_own_fault = entry.name == redacted(part.files[0]) and isinstance(entry.item, InputError)
    return is_own_fault and containers.is_out_of_reach(entry.item.cause)


def _chunks(found: Iterator[Entry], first: int, size: int, limit: int) -> Iterator[_Chunk]:
    """Cut inputs that begin at the place `first` at each multiple of `size`, and at `limit`."""
    chunk, held = _Chunk(first, []), 0
    for count, entry in enumerate(found, first + 1):
        chunk.entries.append(entry)
        held += entry.size
        if count % size == 0 or held >= limit:
            yield chunk
            chunk, held = _Chunk(count, []), 0
    if chunk.entries:
        yield chunk


class _Feeder(NamedTuple):
    """Gives chunks to the Pipeline, and asks less of the machine after a transient error."""

    pipe: Pipeline
    retry_policy: RetryPolicy
    is_padded: bool

    def run(self, chunks: Iterator[_Chunk]) -> Generator[Stretch, None, None]:
        failures: list[Exception] = []

        def until_failure() -> Iterator[_Chunk]:
            try:
                yield from chunks
            except (Error, MemoryError) as error:  # the chunks before it are finished first
                failures.append(error)

        usable, unfinished = until_failure(), deque[_Chunk]()
        while (yield from self._try(usable, unfinished)):
            while unfinished:
                yield from self._alone(unfinished.popleft(), self.retry_policy.pauses())
        if failures:
            raise failures[0]

    def _alone(self, chunk: _Chunk, pauses: Iterator[float]) -> Iterator[Stretch]:
        """Try a chunk with no other in flight: in halves if that changes nothing, else later."""
        first, own = chunk
        while error := (yield from self._try([chunk], deque())):
            if (len(own) == 1 or self.is_padded) and (pause := next(pauses, None)) is not None:
                time.sleep(pause)
            elif len(own) > 1 and (self.retry_policy.skips or not self.is_padded):
                half = len(own) // 2
                for smaller in _Chunk(first, own[:half]), _Chunk(first + half, own[half:]):
                    yield from self._alone(
                        smaller, pauses if self.is_padded else self.retry_policy.pauses()
                    )
                return
            else:
                name = own[0].name
                name = name if len(own) == 1 else f"the batch from {name} to {own[-1].name}"
                failure = self.retry_policy.give_up(error.source or name, error)
                if isinstance(own[0].item, InputError):
                    raise MemoryError  # there is no room even to record it
                own[0] = own[0]._replace(item=failure)

    def _try(
        self, chunks: Iterable[_Chunk], unfinished: deque[_Chunk]
    ) -> Generator[Stretch, None, ResourceError | None]:
        """Yield results up to the first transient error, and return that."""

        def items() -> Iterator[list[Any]]:
            for chunk in chunks:
                unfinished.append(chunk)
                yield [entry.item for entry in chunk.entries]

        start, batches = 0, map_chunks(self.pipe, items())
        try:
            for batch in batches:
                forget_sources(batch)  # it may wait long to be written
                inputs, numbers = list[Outcome](), itertools.count()
                for place, position in enumerate(sorted([*batch.indices, *batch.errors]), start):
                    entry = unfinished[0].entries[place]
                    name, item = entry.name, entry.item
                    if isinstance(error := batch.errors.get(position), ResourceError):
                        return ResourceError(error.cause, name)
                    if error and isinstance(item, str) and error.source == item != name:
                        error = InputError(f"{error.cause} ({item})")  # the path in a table's cell
                    fate = error.cause if error else next(numbers)
                    path = item if isinstance(item, str) and not item.startswith("data:") else None
                    inputs.append(Outcome(name, entry.kept, fate, entry.stamp, path, entry.fetched))
                yield Stretch(batch, unfinished[0].first + start, inputs)
                start += len(inputs)
                if start == len(unfinished[0].entries):
                    unfinished.popleft()
                    start = 0
        except (MemoryError, DeviceError) as fault:
            if not (unfinished and is_out_of_memory(fault)):
                raise
            memory = "memory" if isinstance(fault, MemoryError) else "GPU memory"
            return ResourceError(f"there is not enough {memory} to process it")
        finally:
            batches.close()
        return None
