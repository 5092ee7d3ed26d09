"""Runs a job's parts on Ray Data. Names go out, actors pack the batches, and receipts come back.

Tensors never enter Ray's tables, which would turn bf16 into pickled lists. Ray restarts an actor
that dies, and gives it its task again, without end: `fatal_inputs` sets the bound.
"""

import bisect
import itertools
import logging
import math
import os
import pickle
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError, DeviceError, Error, unknown
from vispipe.jobs import fatal_inputs
from vispipe.jobs.journal import Journal
from vispipe.jobs.outputs.interface import Backlog
from vispipe.jobs.parts import JobSettings, Part
from vispipe.jobs.storage import layout
from vispipe.jobs.writer import BatchWriter
from vispipe.pipeline import Pipeline
from vispipe.sources import containers
from vispipe.sources.kinds import LeftOut
from vispipe.sources.remote import urls
from vispipe.sources.selection import Span

_CONNECT_SECONDS = 30
_CORES_FOR_AN_ACTOR = 4
_TASKS_FOR_AN_ACTOR = 8
_MAX_TASK_BATCHES = 64
_TASK_LOG = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}


class Cluster(NamedTuple):
    """A connection to Ray, with the number of actors to start and what each reserves."""

    ray: Any
    device: str
    limits: dict[str, Any]  # of each actor's Pipeline
    actors: int
    resources: dict[str, float]

    def run(self, journal: Journal, settings: JobSettings, parts: Sequence[Part]) -> bool:
        """Do the parts on the actors, and return whether they went through them all."""
        journal.summary.device = self.device
        if not parts:
            return True
        task_rows = [{"part": pickle.dumps(task)} for task in tasks(settings, parts, self.actors)]
        task_log = self.ray.remote(fatal_inputs.TaskLog).options(**_TASK_LOG).remote()
        details = self.device, self.limits, os.getcwd()
        results = self.ray.data.from_items(task_rows, override_num_blocks=len(task_rows)).map(
            _Actor,
            fn_constructor_args=(settings, *details, task_log),
            compute=self.ray.data.ActorPoolStrategy(size=min(self.actors, len(task_rows))),
            **self.resources,
        )
        is_through = False
        try:
            for result_row in results.iter_rows():
                device, receipts, left_out, may_go_on = pickle.loads(result_row["result"])
                journal.summary.device = device
                journal.commit(receipts)
                _count(left_out, settings)
                if isinstance(may_go_on, Exception):
                    raise may_go_on
                if not may_go_on:
                    break
            else:
                is_through = True
        finally:
            if not is_through:
                self.ray.shutdown()  # tasks must not go on once the folder is unlocked
        journal.sweep()  # of what killed actors left, or those that ran past a stop
        return is_through


def _count(left_out: LeftOut, settings: JobSettings) -> None:
    if settings.selection.left_out is not None:
        settings.selection.left_out.update(left_out)


def tasks(settings: JobSettings, parts: Sequence[Part], actors: int) -> Iterator[Part]:
    """Cut the parts into tasks of whole batches. Many containers give enough tasks as they are."""
    batch_size = settings.batch_size
    container_count = sum(not part.is_loose for part in parts)
    splits_containers = container_count < 2 * actors
    file_count = sum(len(part.files) for part in parts)
    files_per_task = batch_size * _batches_per_task(math.ceil(file_count / batch_size), actors)
    for part in parts:
        if part.is_loose:
            for start in range(0, len(part.files), files_per_task):
                done = () if start else part.done
                yield Part(part.first + start, part.files[start : start + files_per_task], done)
        elif not splits_containers or part.sieve is not iter or part.file_sieves:
            yield part
        elif part.is_group:
            yield from _split_group(settings, part, actors)
        else:
            yield from _split_container(settings, part, actors)


def _batches_per_task(batches: int, actors: int) -> int:
    return min(math.ceil(batches / (actors * _TASKS_FOR_AN_ACTOR)), _MAX_TASK_BATCHES)


def _split_container(settings: JobSettings, part: Part, actors: int) -> Iterator[Part]:
    """Cut what is left of one archive, table or video into tasks."""
    left_out = LeftOut()
    selection = settings.selection._replace(left_out=left_out)
    spans, group_rows = containers.split_points(part.files[0], selection, settings.batch_size)
    spans = [span for span in spans if span.start > part.span.start + len(part.done)]
    # Each task reads its first row group from the start, so large ones call for few tasks.
    at_least = min(group_rows // settings.batch_size, math.ceil(len(spans) / actors))
    task_batches = max(_batches_per_task(len(spans) + 1, actors), at_least)
    later_spans = spans[task_batches - 1 :: task_batches]
    if later_spans:  # else its one task counts them
        _count(left_out, settings)
    stops = [span.start for span in later_spans]
    for span, stop in itertools.zip_longest([part.span, *later_spans], stops):
        done = part.done if span is part.span else ()
        yield Part(part.first, part.files, done, span._replace(stop=stop))


def _split_group(settings: JobSettings, part: Part, actors: int) -> Iterator[Part]:
    """Cut what is left of a group of documents into tasks."""
    size = settings.batch_size
    counts = list(part.finished)
    for index, file in enumerate(part.files[len(counts) :], len(counts)):
        counts.append(containers.input_count(file, settings.selection) - part.span_of(index).start)
    offsets = list(itertools.accumulate(counts, initial=0))
    batches = math.ceil(offsets[-1] / size)
    # Each task downloads all of a remote document, so those call for few tasks.
    is_remote = any(map(urls.is_url, filter(containers.is_document, part.files)))
    task_batches = math.ceil(batches / actors) if is_remote else _batches_per_task(batches, actors)
    step = size * max(task_batches, 1)
    rest = part
    for start in range(step, offsets[-1], step):
        index = bisect.bisect_right(offsets, start) - 1
        page = start - offsets[index] + part.span_of(index).start
        files = part.files[rest.first - part.first : index + 1 if page else index]
        yield rest._replace(files=files, span=rest.span._replace(stop=page or None))
        rest = Part(part.first + index, part.files[index:], span=Span(page))
    yield rest


def require(device: str) -> Any:
    """Return Ray, or raise ConfigError if it is missing or cannot be given this device."""
    if device not in ("auto", "cpu", "cuda"):
        raise unknown("device for --ray", device, ("auto", "cpu", "cuda"))
    try:
        import ray
        import ray.data
    except ImportError:
        raise ConfigError('--ray needs another package: pip install "ray[data]"') from None
    return ray


@contextmanager
def connect(address: str, device: str, limits: dict[str, Any]) -> Iterator[Cluster]:
    ray = require(device)
    with redirect_stdout(sys.stderr):  # stdout is for --json
        try:
            _check_listening(address)
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="error")
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(f"cannot reach a Ray cluster at {address}: {error}") from None
        try:
            context = ray.data.DataContext.get_current()
            context.execution_options.preserve_order = True  # the manifest is in input order
            context.enable_progress_bars = False
            context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
            yield Cluster(ray, device, limits, *_actors(ray.nodes(), device))
        except ray.exceptions.RayError as error:
            raise Error(f"the cluster failed: {str(error).strip().splitlines()[-1]}") from None
        finally:
            ray.shutdown()


def _check_listening(address: str) -> None:
    """Check that something listens. Ray itself would try a wrong HOST:PORT for many minutes."""
    if match := re.fullmatch(r"([\w.-]+):(\d{1,5})", address):
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()


def _actors(nodes: list[dict[str, Any]], device: str) -> tuple[int, dict[str, float]]:
    """Return the number of actors, and what each reserves."""
    alive = [node["Resources"] for node in nodes if node["Alive"]]
    gpus = int(sum(resources.get("GPU", 0) for resources in alive))
    if gpus and device != "cpu":
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    if device == "cuda":
        raise DeviceError("the Ray cluster has no GPU")
    count = sum(math.ceil(resources.get("CPU", 0) / _CORES_FOR_AN_ACTOR) for resources in alive)
    return max(count, 1), {"num_cpus": 0.5}  # whole cores would starve Ray Data on a small machine


@dataclass
class _Actor:
    settings: JobSettings
    device: str
    limits: dict[str, Any]
    directory: str
    task_log: Any

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Do one task. A failure is part of its result, so that the work before it is kept."""
        part = pickle.loads(row["part"])
        backlog = Backlog(self.settings.folder)
        receipts = backlog.receipts
        selection = self.settings.selection
        left_out = LeftOut()
        selection = selection._replace(left_out=left_out).expecting(part.files)
        counting = self.settings._replace(selection=selection)

        def name(input_index: int) -> str:  # the same at every try
            return layout.shard_name(part.first, part.span.start + input_index)

        try:
            part = fatal_inputs.marked_as_failed(part, self.settings, lambda: self.pipe, self._ask)
            may_go_on = BatchWriter(counting, name, backlog.extend).run(self.pipe, [part])
        except (Error, OSError, MemoryError) as error:
            return {"result": pickle.dumps((self.device, receipts, left_out, error))}
        return {"result": pickle.dumps((self.pipe.device, receipts, left_out, may_go_on))}

    def _ask(self, method: str, *arguments: Any) -> Any:
        import ray

        return ray.get(getattr(self.task_log, method).remote(*arguments))

    @cached_property
    def pipe(self) -> Pipeline:
        with suppress(OSError):  # a job of URLs and absolute paths does not need it
            os.chdir(self.directory)
        _, fingerprint, folder, *_ = self.settings
        with suppress(FileNotFoundError):
            if layout.decode_job(folder.read(layout.JOB), folder.name).fingerprint == fingerprint:
                return self.settings.source.open(self.device, **self.limits)
        raise ConfigError(f"a worker cannot see {folder.name}; use a shared folder or a URL")
