"""Runs a pipeline over files, writing each batch while the next ones are being made."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from vispipe.backend import cores
from vispipe.batch import Batch
from vispipe.errors import InputError
from vispipe.jobs.shards import Writer
from vispipe.pipeline import Pipeline

_KEPT_ERRORS = 20  # the manifest has them all


@dataclass
class Summary:
    device: str
    succeeded: int = 0
    failed: int = 0
    elapsed: float = 0
    seconds: dict[str, float] = field(default_factory=dict)
    routes: Counter[str] = field(default_factory=Counter)
    errors: list[InputError] = field(default_factory=list)

    def spend(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds

    def add_timings(self, batch: Batch) -> None:
        for phase, seconds in batch.timings["seconds"].items():
            self.spend(phase, seconds)
        self.routes.update(batch.timings["routes"])

    @property
    def rate(self) -> float:
        return self.succeeded / self.elapsed if self.elapsed else 0

    @property
    def bottleneck(self) -> str | None:
        """The phase that would take longest by itself, given that some run on every core."""

        def alone(phase: str) -> float:
            shared = phase in ("read", "decode", "resize")
            return self.seconds[phase] / (
                min(cores(), self.succeeded + self.failed) if shared else 1
            )

        return max(self.seconds, key=alone, default=None)

    def as_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "inputs": self.succeeded + self.failed,
            "succeeded": self.succeeded,
            "failed": self.failed,
            "elapsed_seconds": self.elapsed,
            "images_per_second": self.rate,
            "seconds": self.seconds,
            "bottleneck": self.bottleneck,
            "routes": dict(self.routes),
        }


def run(
    pipe: Pipeline,
    files: Sequence[str],
    writer: Writer,
    batch_size: int,
    stop_at_error: bool,
    advance: Callable[[int], None],
) -> Summary:
    summary, start = Summary(pipe.device), time.perf_counter()

    def save(batch: Batch, positions: list[int]) -> None:
        summary.add_timings(batch)
        lines: dict[int, dict[str, Any]] = {}
        count = sum(position not in batch.errors for position in positions)
        if count:
            before = time.perf_counter()
            tensors = {
                name: a[: batch.splits[name][count - 1][1]] for name, a in batch.numpy().items()
            }
            downloaded = time.perf_counter()
            shard = writer.shard(tensors)
            if pipe.device != "cpu":
                summary.spend("download", downloaded - before)
            summary.spend("write", time.perf_counter() - downloaded)
            for k, position in enumerate(batch.indices):
                rows = {name: splits[k] for name, splits in batch.splits.items()}
                lines[position] = {"shard": shard, "rows": rows}
        lines |= {position: {"error": error.cause} for position, error in batch.errors.items()}
        writer.record({"source": files[position], **lines[position]} for position in positions)
        errors = [batch.errors[position] for position in positions if position in batch.errors]
        summary.errors += errors[: _KEPT_ERRORS - len(summary.errors)]
        summary.succeeded += count
        summary.failed += len(errors)
        advance(len(positions))

    with ThreadPoolExecutor(1, thread_name_prefix="vispipe-write") as thread:
        saving: Future[None] | None = None
        for batch in pipe.map(files, batch_size, "skip"):
            positions = sorted([*batch.indices, *batch.errors])
            if stopping := stop_at_error and bool(batch.errors):
                positions = positions[: positions.index(min(batch.errors)) + 1]
            if saving:
                saving.result()
            saving = thread.submit(save, batch, positions)
            if stopping:
                break
        if saving:
            saving.result()
    summary.elapsed = time.perf_counter() - start
    return summary
