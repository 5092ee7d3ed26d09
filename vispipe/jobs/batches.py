"""Runs the parts of a job through the Pipeline. Every run cuts them into the same batches."""

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from vispipe.base.errors import DeviceError, Error, InputError, ResourceError, is_out_of_memory
from vispipe.base.redaction import redacted
from vispipe.jobs import parts
from vispipe.jobs.outputs.interface import Outcome, ProcessedBatch
from vispipe.jobs.parts import JobSettings, Part
from vispipe.models.guard import ModelError
from vispipe.pipeline import Pipeline, map_chunks
from vispipe.plan.rules import collation_of
from vispipe.runtime.batch import forget_sources
from vispipe.sources import containers, downloads, entries
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.selection import Entry

# Limits on the archive members and downloads that one batch holds in memory. The second is for
# configs whose padding depends on the batch: an early cut changes their output, so it is kept rare.
MAX_BYTES = 128 << 20
MAX_PADDED_BYTES = 1 << 30


class _Chunk(NamedTuple):
    """Inputs that go into the Pipeline together."""

    first: int
    entries: list[Entry]

    def following(self) -> "_Chunk":
        return _Chunk(self.first + len(self.entries), [])


def processed_batches(
    pipe: Pipeline, settings: JobSettings, left: Sequence[Part]
) -> Generator[ProcessedBatch, None, None]:
    """Yield the results of the inputs that the manifest lacks. Only the first part has any `done`.

    A batch that was written in part is made whole again, as its padding depends on all of it.
    """
    done = len(left[0].done) if left else 0
    is_padded = collation_of(settings.config).depends_on_batch
    max_bytes = MAX_PADDED_BYTES if is_padded else MAX_BYTES
    chunks = _chunks(settings, left, done - done % settings.batch_size, max_bytes)
    feeder = _Feeder(pipe, settings.retry_policy, is_padded)
    with closing(chunks), closing(feeder.run(chunks)) as processed:
        for batch, first, outcomes in processed:
            if new := outcomes[done - first :]:  # a retry also makes inputs again
                yield ProcessedBatch(batch, done, new)
                done += len(new)


def inputs_of(settings: JobSettings, part: Part, first: int) -> Generator[Entry, None, None]:
    """Yield a part's inputs from the index `first` on."""
    with closing(_listed(settings, part)) as listed:
        wanted = itertools.islice(part.sieve(listed), first, None)
        yield from downloads.fetched(wanted, settings.selection, settings.retry_policy)


def _listed(settings: JobSettings, part: Part) -> Generator[Entry, None, None]:
    """Yield a part's inputs, beginning with those that are done."""
    retry_policy = settings.retry_policy
    pieces = [part.files] if part.is_loose else [[file] for file in part.files]
    done = iter(part.done)
    for index, files in enumerate(pieces):
        listed = entries.listed(files, settings.selection, retry_policy, part.span_of(index))
        with closing(listed):
            if index < len(part.finished):
                yield from _again(listed, itertools.islice(done, part.finished[index]))
            else:
                sieve = part.file_sieves.get(files[0], iter)
                yield from sieve(_checked(listed, files[0], list(done), retry_policy))


def _again(listed: Iterator[Entry], done: Iterable[str]) -> Iterator[Entry]:
    """Yield an entry for each input of a finished file. They only fill a batch, and may be gone."""
    for source in done:
        entry = next(listed, None)
        yield entry if entry and entry.name == source else Entry(source, InputError("it is gone"))


def _checked(
    listed: Iterator[Entry], file: str, done: Sequence[str], retry_policy: RetryPolicy
) -> Iterator[Entry]:
    """Yield the inputs from a file on, which must begin with those that are done."""
    for index, source in enumerate(done):
        entry = next(listed, None)
        if entry and entry.name != source and _is_out_of_reach(entry, file):
            retry_policy.give_up(entry.name, entry.content)
            # If that lets the job go on, the failure is to follow the lines that it has.
            yield from (entry.replace(name=name) for name in done[index:])
            yield entry
            return
        if entry is None or entry.name != source:
            raise parts.changed(source, entry.name if entry else None)
        yield entry
    yield from listed


def _is_out_of_reach(entry: Entry, container: str) -> bool:
    """Return whether an entry says that a container is absent or may not be read."""
    if entry.name != redacted(container) or not isinstance(entry.content, InputError):
        return False
    return containers.is_out_of_reach(entry.content.cause)


def _chunks(
    settings: JobSettings, left: Iterable[Part], first: int, max_bytes: int
) -> Generator[_Chunk, None, None]:
    """Group the parts' inputs into chunks, from the first part's index `first` on.

    A chunk ends with its part, at each multiple of the batch size in that, and once it holds
    `max_bytes`. The indices go on from part to part.
    """
    chunk = _Chunk(first, [])
    for part in left:
        held_bytes = 0
        with closing(inputs_of(settings, part, first)) as inputs:
            for count, entry in enumerate(inputs, 1):
                chunk.entries.append(entry)
                held_bytes += entry.size
                if count % settings.batch_size == 0 or held_bytes >= max_bytes:
                    yield chunk
                    chunk = chunk.following()
                    held_bytes = 0
        if chunk.entries:
            yield chunk
            chunk = chunk.following()
        first = 0


class _Feeder(NamedTuple):
    """Gives chunks to the Pipeline, and after a transient error retries them one at a time."""

    pipe: Pipeline
    retry_policy: RetryPolicy
    is_padded: bool

    def run(self, chunks: Iterator[_Chunk]) -> Generator[ProcessedBatch, None, None]:
        failures: list[Exception] = []

        def until_failure() -> Iterator[_Chunk]:
            try:
                yield from chunks
            except (Error, MemoryError) as error:  # the chunks before it are finished first
                failures.append(error)

        usable = until_failure()
        unfinished = deque[_Chunk]()
        while (yield from self._try(usable, unfinished)):
            while unfinished:
                yield from self._alone(unfinished.popleft(), self.retry_policy.pauses())
        if failures:
            raise failures[0]

    def _alone(self, chunk: _Chunk, pauses: Iterator[float]) -> Iterator[ProcessedBatch]:
        """Retry a chunk with no other in flight.

        It is halved at once if that cannot change the output. Otherwise it is tried again after
        each pause, and only then halved or given up.
        """
        first, inputs = chunk
        while error := (yield from self._try([chunk], deque())):
            is_single = len(inputs) == 1
            pause = next(pauses, None) if is_single or self.is_padded else None
            if pause is not None:
                time.sleep(pause)
            elif not is_single and (self.retry_policy.skips or not self.is_padded):
                half = len(inputs) // 2
                for smaller in _Chunk(first, inputs[:half]), _Chunk(first + half, inputs[half:]):
                    pauses_left = pauses if self.is_padded else self.retry_policy.pauses()
                    yield from self._alone(smaller, pauses_left)
                return
            else:
                failure = self.retry_policy.give_up(error.source or _name_of(inputs), error)
                if isinstance(inputs[0].content, InputError):
                    raise MemoryError  # there is no room even to record it
                inputs[0] = inputs[0].replace(content=failure)

    def _try(
        self, chunks: Iterable[_Chunk], unfinished: deque[_Chunk]
    ) -> Generator[ProcessedBatch, None, ResourceError | None]:
        """Yield results up to the first transient error, and return that."""

        def items() -> Iterator[list[object]]:
            for chunk in chunks:
                unfinished.append(chunk)
                yield [entry.for_pipeline for entry in chunk.entries]

        batches = map_chunks(self.pipe, items())
        start = 0  # in the oldest unfinished chunk, which the Pipeline may give as several batches
        try:
            for batch in batches:
                forget_sources(batch)  # it may wait long to be written
                count = len(batch.indices) + len(batch.errors)
                batch_entries = unfinished[0].entries[start : start + count]
                results: list[int | str] = list(range(len(batch.indices)))
                first_position = min([*batch.indices[:1], *batch.errors], default=0)
                for position, error in sorted(batch.errors.items()):
                    entry = batch_entries[position - first_position]
                    if isinstance(error, ResourceError):
                        return ResourceError(error.cause, entry.name)
                    results.insert(position - first_position, _cause(error, entry))
                inputs = list(map(_outcome, batch_entries, results))
                yield ProcessedBatch(batch, unfinished[0].first + start, inputs)
                start += count
                if start == len(unfinished[0].entries):
                    unfinished.popleft()
                    start = 0
        except (MemoryError, DeviceError) as fault:
            if not (unfinished and is_out_of_memory(fault)):
                raise
            memory = "memory" if isinstance(fault, MemoryError) else "GPU memory"
            return ResourceError(f"there is not enough {memory} to process it")
        except ModelError as error:
            raise ModelError(f"{_name_of(unfinished[0].entries[start:])}: {error}") from None
        finally:
            batches.close()
        return None


def _name_of(inputs: list[Entry]) -> str:
    first = inputs[0].name
    return first if len(inputs) == 1 else f"the batch from {first} to {inputs[-1].name}"


def _cause(error: InputError, entry: Entry) -> str:
    """Return why an input failed. If a table's cell named its file, that path is added."""
    item = entry.content
    if isinstance(item, str) and error.source == item and item != entry.name:
        return InputError(f"{error.cause} ({item})").cause  # shortened, and with no secrets
    return error.cause


def _outcome(entry: Entry, result: int | str) -> Outcome:
    is_path = isinstance(entry.content, str) and not entry.content.startswith("data:")
    path = str(entry.content) if is_path else None
    return Outcome(entry.name, entry.columns, entry.types, result, entry.stamp, path, entry.fetched)
