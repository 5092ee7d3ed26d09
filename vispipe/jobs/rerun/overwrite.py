"""What must hold before `--overwrite` deletes an earlier job."""

from collections.abc import Sequence
from contextlib import closing

from vispipe.base.errors import ConfigError, Error, InputError
from vispipe.jobs import parts
from vispipe.jobs.batches import processed_batches
from vispipe.jobs.parts import JobSettings
from vispipe.jobs.storage import layout
from vispipe.jobs.storage.folders import successes
from vispipe.jobs.storage.formats import format_of
from vispipe.jobs.storage.layout import MANIFEST
from vispipe.pipeline import Pipeline
from vispipe.sources.remote.retries import UnavailableError


def check(pipe: Pipeline, settings: JobSettings, files: Sequence[str]) -> None:
    """Raise an error unless the folder's shards are vispipe's, and an input succeeds."""
    folder = settings.folder
    sizes = folder.sizes()
    stored = {name for name in sizes if layout.is_shard(name) and sizes[name]}
    if not stored:
        return
    named = {name for name, _ in successes(folder)} if MANIFEST in sizes else set()
    for name in sorted(stored - named):
        with folder.stream(name, reads_ahead=False) as file:
            if not format_of(name).is_vispipes(file):
                raise ConfigError(
                    f"{folder.name} holds {name}, which vispipe did not write, so --overwrite "
                    "will not touch it; move that file, or choose another folder"
                )
    untouched = f"the earlier job in {folder.name} is as it was"
    try:
        failure = _failure_of_all(pipe, settings, files)
    except UnavailableError as error:
        raise Error(f"{error}; {untouched}") from None
    if failure:
        raise InputError(f"{failure.cause}; no input succeeded, so {untouched}", failure.source)


def _failure_of_all(
    pipe: Pipeline, settings: JobSettings, files: Sequence[str]
) -> InputError | None:
    """Go through the inputs, and store nothing. Return the first failure if none succeeds."""
    first = None
    uncounted = settings._replace(selection=settings.selection.uncounted)
    divided = list(parts.divide(files, settings.batch_size))
    with closing(processed_batches(pipe, uncounted, divided)) as batches:
        for processed in batches:
            for outcome in processed.inputs:
                if isinstance(outcome.result, int):
                    return None
                if first is None:
                    first = InputError(outcome.result, outcome.name)
                if settings.stop_at_error:
                    return first
    return first
