"""Takes a part of a job through the Pipeline, keeping each input's name beside it."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from vispipe.base.errors import InputError
from vispipe.jobs import parts
from vispipe.jobs.parts import JobSettings, Part
from vispipe.pipeline import Pipeline
from vispipe.runtime.batch import Batch
from vispipe.sources.entries import Entry, entries
from vispipe.sources.search import suffixes_of


class Stretch(NamedTuple):
    """Consecutive inputs of one batch."""

    batch: Batch
    first: int  # the place of the first in its part
    # Each one's name, with its number among the batch's successes or the cause of its failure.
    inputs: list[tuple[str, int | str]]


def stretches(pipe: Pipeline, settings: JobSettings, part: Part) -> Generator[Stretch, None, None]:
    """Yield the results of a part's inputs that the manifest lacks.

    A batch that was written in part is made whole again, as its padding depends on all of it.
    """
    done = len(part.done)
    first = done - done % settings.batch_size
    found = entries(part.files, suffixes_of(settings.config.input.kind == "tensor"))
    waiting: deque[Entry] = deque()

    def items() -> Iterator[Any]:
        for entry in itertools.islice(_checked(found, part.done), first, None):
            waiting.append(entry)
            # An empty file fails too, and so keeps the place of one that could not be fetched.
            yield b"" if isinstance(entry[1], InputError) else entry[1]

    for batch in pipe.map(items(), settings.batch_size, "skip"):
        inputs, numbers = [], itertools.count()
        for position in sorted([*batch.indices, *batch.errors]):
            name, item = waiting.popleft()
            error = item if isinstance(item, InputError) else batch.errors.get(position)
            inputs.append((name, error.cause if error else next(numbers)))
        if new := inputs[max(done - first, 0) :]:
            yield Stretch(batch, max(done, first), new)
        first += len(inputs)


def _checked(found: Iterator[Entry], done: Sequence[str]) -> Iterator[Entry]:
    for source in done:
        entry = next(found, None)
        if entry is None or entry[0] != source:
            raise parts.changed(source, entry[0] if entry else None)
        yield entry
    yield from found
