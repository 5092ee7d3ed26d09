"""Runs a job's parts in this process."""

import itertools
from collections.abc import Iterable
from contextlib import closing

from vispipe.jobs import batches, layout
from vispipe.jobs.output import Output, Settings
from vispipe.jobs.parts import Part
from vispipe.jobs.writer import Writer
from vispipe.pipeline import Pipeline


def run(pipe: Pipeline, settings: Settings, parts: Iterable[Part], output: Output) -> bool:
    """Gives whether it went through them all."""
    output.summary.device = pipe.device
    numbers = itertools.count(len(output.shards))

    def name(place: int) -> str:
        return layout.shard_name(next(numbers))

    limit = settings.max_shard_bytes
    with Writer(output.folder, output.fingerprint, limit, name, output.commit) as writer:
        return all(write_part(pipe, settings, part, writer) for part in parts)


def write_part(pipe: Pipeline, settings: Settings, part: Part, writer: Writer) -> bool:
    """Gives whether the job may go on."""
    stops = settings.stop_at_error
    made = batches.outcomes(pipe, part, settings.suffixes, settings.batch_size, stops)
    with closing(made):
        for outcome in made:
            writer.add(outcome)
            if stops and outcome.causes:
                return False
    return True
