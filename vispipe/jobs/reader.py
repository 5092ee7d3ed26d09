"""Reads a job's output back."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error
from vispipe.jobs import layout, shards
from vispipe.jobs.folders import Folder, folder_at
from vispipe.jobs.layout import JOB, MANIFEST, Job, Line
from vispipe.sources import urls

_log = logging.getLogger("vispipe")


def read_output(folder: str | os.PathLike[str]) -> Iterator[tuple[str, dict[str, Array]]]:
    """Yield each source that succeeded in `vispipe run`, in order, with its rows of every output.

    `folder` is a path or a URL. One shard is in memory at a time. Of an unfinished job this gives
    what is done, and logs a warning. Missing or damaged files raise `vispipe.Error`.
    """
    found = folder_at(os.fspath(folder))
    with _reading(found, JOB):
        job = layout.decode_job(found.read(JOB), found.name)
    if job.complete is False:
        _log.warning(f"{found.name} holds an unfinished job; `vispipe run --resume` finishes it")
    return _sources(found, job)


def _sources(folder: Folder, job: Job) -> Iterator[tuple[str, dict[str, Array]]]:
    held, tensors = None, dict[str, Array]()
    for line in _lines(folder, job):
        if line.shard is None:
            continue
        if line.shard != held:
            held, tensors = line.shard, {}
            with _reading(folder, held):
                tensors = shards.decode(folder.read(held))
        for name, (start, stop) in line.rows.items():
            if name not in tensors or not 0 <= start <= stop <= len(tensors[name]):
                raise Error(f"{folder.name}: {held} lacks the rows of {line.source}")
        yield line.source, {name: tensors[name][slice(*span)] for name, span in line.rows.items()}


def _lines(folder: Folder, job: Job) -> Iterator[Line]:
    count = 0
    with _reading(folder, MANIFEST), folder.open(MANIFEST) as file:
        for text, line in layout.decode_lines(file):
            if line is None:
                if job.complete or text.endswith(b"\n"):
                    raise Error(f"{folder.name}: line {count + 1:,} of {MANIFEST} is damaged")
                _log.warning(f"{folder.name}: the last line of {MANIFEST} was cut short")
                return
            count += 1
            yield line
    if count < (job.inputs or 0):
        raise Error(f"{folder.name}: {MANIFEST} has {count:,} of its {job.inputs:,} lines")


@contextmanager
def _reading(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot read {urls.join(folder.name, name)}: {cause}") from None
