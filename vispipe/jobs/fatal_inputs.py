"""Finds the inputs that kill a cluster's actors, and bounds the tries at a task.

A first death may be the machine's doing, so the task is simply repeated. After a second, its
inputs are tried one at a time, while a task log in another process is told which. One that two
actors die of is recorded as failed. The task then runs in its usual batches, with the usual bits.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vispipe.base.errors import DeviceError, Error, InputError, is_out_of_memory
from vispipe.jobs.batches import inputs_of
from vispipe.jobs.parts import JobSettings, Part, Sieve
from vispipe.pipeline import Pipeline
from vispipe.sources.selection import Entry

_PLAIN_TRIES = 2
_MAX_TRIES = 6
_DEATHS_TO_BLAME = 2
_Task = tuple[int, int]  # the index of its first file, and of its first input in a container


@dataclass
class _Record:
    tries: int = 0  # not counting those after a death that an input accounts for
    input_index: int = 0  # the inputs before it have been tried alone
    is_trying: bool = False
    deaths: Counter[int] = field(default_factory=Counter)


class TaskLog:
    """What became of the earlier tries at each task."""

    def __init__(self) -> None:
        self.records: dict[_Task, _Record] = defaultdict(_Record)

    def begin(self, task: _Task) -> _Record:
        record = self.records[task]
        if record.is_trying:
            record.deaths[record.input_index] += 1
        else:
            record.tries += 1
        record.is_trying = False
        return record

    def note(self, task: _Task, input_index: int, is_trying: bool) -> None:
        record = self.records[task]
        record.input_index = input_index
        record.is_trying = is_trying


def marked_as_failed(
    part: Part, settings: JobSettings, pipeline: Callable[[], Pipeline], ask: Callable[..., Any]
) -> Part:
    """Return the part with its fatal inputs as failures. `ask` calls a method of the task log."""
    task = part.first, part.span.start
    record: _Record = ask("begin", task)
    if record.tries > _MAX_TRIES:
        raise Error(
            f"{_MAX_TRIES} actors died in the task that begins in {part.files[0]}, and no single "
            "input is the cause; if memory is short, --resume with a smaller --batch-size"
        )
    if record.tries <= _PLAIN_TRIES:
        return part
    fatal = {
        input_index for input_index, count in record.deaths.items() if count >= _DEATHS_TO_BLAME
    }
    part = part._replace(sieve=partial(_without, fatal, part.sieve))
    pipe = pipeline()
    if settings.config.input.kind != "tensor":
        pipe.warmup()  # a machine that dies of any image must not have the inputs blamed
    batch_start = len(part.done) - len(part.done) % settings.batch_size
    first = max(record.input_index, batch_start)
    with closing(inputs_of(settings, part, first)) as inputs:
        for input_index, entry in enumerate(inputs, first):
            if not isinstance(entry.content, InputError):
                ask("note", task, input_index, True)
                try:
                    pipe([entry.for_pipeline], on_error="skip").numpy()
                except (MemoryError, DeviceError) as fault:
                    if not is_out_of_memory(fault):
                        raise
                ask("note", task, input_index + 1, False)
    return part


def _without(fatal: set[int], sieve: Sieve, inputs: Iterator[Entry]) -> Iterator[Entry]:
    failure = InputError("it killed the actor that worked on it, twice")
    for input_index, entry in enumerate(sieve(inputs)):
        yield entry.replace(content=failure) if input_index in fatal else entry
