"""Takes a part of a job through the Pipeline, keeping each input's name beside it."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from vispipe.base.errors import InputError
from vispipe.jobs import parts
from vispipe.pipeline import Pipeline
from vispipe.runtime.batch import Batch
from vispipe.sources import entries as reading
from vispipe.sources.entries import Entry


class Outcome(NamedTuple):
    """Consecutive inputs of one batch."""

    batch: Batch
    sources: list[str]
    causes: dict[int, str]  # by place in `sources`
    skipped: int = 0  # the batch's successes before these
    first: int = 0  # the place of the first in its part

    def between(self, start: int, stop: int) -> "Outcome":
        causes = {place - start: c for place, c in self.causes.items() if start <= place < stop}
        skipped = self.skipped + start - sum(place < start for place in self.causes)
        return Outcome(self.batch, self.sources[start:stop], causes, skipped, self.first + start)


def outcomes(
    pipe: Pipeline, part: parts.Part, suffixes: tuple[str, ...], size: int, stop_at_error: bool
) -> Generator[Outcome, None, None]:
    """A batch that was written in part is made whole again, as its padding depends on all of it."""
    done = len(part.done)
    first = done - done % size
    entries = _checked(reading.entries(part.files, suffixes), part.done)
    for whole in _batches(pipe, itertools.islice(entries, first, None), size):
        outcome = whole._replace(first=first)
        if first < done:
            outcome = outcome.between(done - first, size)
        first += len(whole.sources)
        if stop_at_error and outcome.causes:
            yield outcome.between(0, min(outcome.causes) + 1)
            return
        if outcome.sources:
            yield outcome


def _checked(entries: Iterator[Entry], done: Sequence[str]) -> Iterator[Entry]:
    for source in done:
        entry = next(entries, None)
        if entry is None or entry[0] != source:
            raise parts.changed(source, entry[0] if entry else None)
        yield entry
    yield from entries


def _batches(pipe: Pipeline, entries: Iterator[Entry], size: int) -> Iterator[Outcome]:
    waiting: deque[Entry] = deque()

    def items() -> Iterator[Any]:
        for entry in entries:
            waiting.append(entry)
            # An empty file fails too, and so keeps the place of one that could not be fetched.
            yield b"" if isinstance(entry[1], InputError) else entry[1]

    first = 0
    for batch in pipe.map(items(), size, "skip"):
        taken = [waiting.popleft() for _ in range(len(batch.indices) + len(batch.errors))]
        causes = {}
        for position, error in batch.errors.items():
            item = taken[position - first][1]
            causes[position - first] = (item if isinstance(item, InputError) else error).cause
        yield Outcome(batch, [name for name, _ in taken], causes)
        first += len(taken)
