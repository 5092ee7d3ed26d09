"""Runs a job's parts on Ray Data. Names go out, actors write the shards, and records come back.

Tensors never enter Ray's tables, which would turn bf16 into pickled lists. Ray restarts an actor
that dies, and gives it its task again.
"""

import logging
import math
import os
import pickle
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError, DeviceError, Error, unknown
from vispipe.jobs import layout
from vispipe.jobs.output import Output, Settings
from vispipe.jobs.parts import Part
from vispipe.jobs.run import write_part
from vispipe.jobs.writer import Record, Writer
from vispipe.pipeline import Pipeline

_CONNECT_SECONDS = 30
_CORES_FOR_AN_ACTOR = 4
_TASKS_FOR_AN_ACTOR, _MAX_TASK_BATCHES = 8, 64


class Cluster(NamedTuple):
    ray: Any
    device: str
    max_scratch_bytes: int
    actors: int
    resources: dict[str, float]

    def run(self, settings: Settings, parts: Sequence[Part], output: Output) -> bool:
        """Gives whether it went through them all."""
        output.summary.device = self.device
        tasks = list(self._tasks(parts, settings.batch_size))
        if not tasks:
            return True
        try:
            for device, records, may_go_on in self._in_order(tasks, settings, output.fingerprint):
                output.summary.device = device
                output.commit(records)
                if not may_go_on:
                    break
        finally:
            self.ray.shutdown()  # while the folder is still locked
        output.sweep()  # of what killed actors left, or those that ran past a stop
        return bool(may_go_on)

    def _tasks(self, parts: Sequence[Part], batch_size: int) -> Iterator[Part]:
        batches = sum(len(part.files) for part in parts) / batch_size
        each = min(math.ceil(batches / (self.actors * _TASKS_FOR_AN_ACTOR)), _MAX_TASK_BATCHES)
        for part in parts:
            yield from part.split(each * batch_size)

    def _in_order(self, tasks: list[Part], settings: Settings, fingerprint: str) -> Iterator[Any]:
        data = self.ray.data
        rows = [{"task": number, "part": pickle.dumps(part)} for number, part in enumerate(tasks)]
        arguments = (settings, fingerprint, self.device, self.max_scratch_bytes, os.getcwd())
        results = data.from_items(rows, override_num_blocks=len(rows)).map(
            _Actor,
            fn_constructor_args=arguments,
            compute=data.ActorPoolStrategy(size=min(self.actors, len(tasks))),
            **self.resources,
        )
        early: dict[int, bytes] = {}
        arriving = iter(results.iter_rows())
        for number in range(len(tasks)):
            while number not in early:
                row = next(arriving)
                early[row["task"]] = row["result"]
            if isinstance(result := pickle.loads(early.pop(number)), Exception):
                raise result
            yield result


@contextmanager
def connect(address: str, device: str, max_scratch_bytes: int) -> Iterator[Cluster]:
    if device not in ("auto", "cpu", "cuda"):
        raise unknown("device for --ray", device, ("auto", "cpu", "cuda"))
    try:
        import ray
        import ray.data
    except ImportError:
        raise ConfigError('--ray needs another package: pip install "ray[data]"') from None
    with redirect_stdout(sys.stderr):  # stdout is for --json
        try:
            _knock(address)
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="error")
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(f"cannot reach a Ray cluster at {address}: {error}") from None
        try:
            _quieten(ray.data.DataContext.get_current())
            yield Cluster(ray, device, max_scratch_bytes, *_actors(ray.nodes(), device))
        except ray.exceptions.RayError as error:
            raise Error(f"the cluster failed: {str(error).strip().splitlines()[-1]}") from None
        finally:
            ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself would try a wrong HOST:PORT for many minutes."""
    if found := re.fullmatch(r"([\w.-]+):(\d{1,5})", address):
        socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()


def _quieten(context: Any) -> None:
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _actors(nodes: list[dict[str, Any]], device: str) -> tuple[int, dict[str, float]]:
    """How many there are, and what each reserves."""
    alive = [node["Resources"] for node in nodes if node["Alive"]]
    gpus = int(sum(resources.get("GPU", 0) for resources in alive))
    if gpus and device != "cpu":
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    if device == "cuda":
        raise DeviceError("the Ray cluster has no GPU")
    count = sum(math.ceil(resources.get("CPU", 0) / _CORES_FOR_AN_ACTOR) for resources in alive)
    return max(count, 1), {"num_cpus": 0.5}  # whole cores would starve Ray Data on a small machine


class _Actor:
    def __init__(
        self, settings: Settings, fingerprint: str, device: str, scratch: int, directory: str
    ) -> None:
        self.settings, self.fingerprint = settings, fingerprint
        self.device, self.scratch = device, scratch
        self.pipe: Pipeline | None = None
        with suppress(OSError):  # a job of URLs and absolute paths does not need it
            os.chdir(directory)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        result = self._attempt(pickle.loads(row["part"]))
        return {"task": row["task"], "result": pickle.dumps(result)}

    def _attempt(self, part: Part) -> tuple[str, list[Record], bool] | Exception:
        """A failure that a retry would not cure is a result, so that it arrives as it is."""
        settings, records = self.settings, list[Record]()

        def name(place: int) -> str:
            return layout.shard_name(part.first, place)  # the same at every try

        try:
            self.pipe = pipe = self.pipe or self._start()
            limit = settings.max_shard_bytes
            with Writer(settings.folder, self.fingerprint, limit, name, records.extend) as writer:
                may_go_on = write_part(pipe, settings, part, writer)
        except (Error, OSError, MemoryError) as error:
            return error
        return pipe.device, records, may_go_on

    def _start(self) -> Pipeline:
        folder = self.settings.folder
        try:
            job = layout.decode_job(folder.read(layout.JOB), folder.name)
        except FileNotFoundError:
            job = None
        if job is None or job.fingerprint != self.fingerprint:
            raise ConfigError(f"a worker cannot see {folder.name}; use a shared folder or a URL")
        return Pipeline(self.settings.config, self.device, max_scratch_bytes=self.scratch)
