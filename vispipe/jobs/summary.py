"""What a job has done, and where its time went."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vispipe.base.errors import InputError
from vispipe.base.threads import cores
from vispipe.jobs import writer
from vispipe.runtime.counters import Causes

_KEPT_ERRORS = 20  # the manifest has them all


@dataclass
class Summary:
    """The counts of a whole job, and the times of this run, which began after `resumed` inputs."""

    device: str
    succeeded: int = 0
    failed: int = 0
    elapsed: float = 0
    resumed: int = 0
    succeeded_earlier: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    routes: Counter[str] = field(default_factory=Counter)
    errors: list[InputError] = field(default_factory=list)
    causes: Causes = field(default_factory=Causes)
    batches: int = 0

    def add_timings(self, timings: Mapping[str, Any]) -> None:
        for phase, seconds in timings["seconds"].items():
            if phase != "download" or self.device != "cpu":
                self.seconds[phase] = self.seconds.get(phase, 0) + seconds
        self.routes.update(timings["routes"])
        self.batches += 1

    def add_errors(self, errors: Iterable[InputError]) -> None:
        for error in errors:
            self.failed += 1
            self.causes.add(error.cause)
            if len(self.errors) < _KEPT_ERRORS:
                self.errors.append(error)

    def add_redone(self, redone: "Summary") -> None:
        """Count as this run's work the inputs that it did again, which are among those resumed."""
        self.resumed -= redone.inputs
        self.succeeded_earlier -= redone.succeeded
        self.seconds = redone.seconds
        self.routes = redone.routes
        self.batches = redone.batches

    @property
    def inputs(self) -> int:
        return self.succeeded + self.failed

    @property
    def rate(self) -> float:
        return (self.succeeded - self.succeeded_earlier) / self.elapsed if self.elapsed else 0

    @property
    def bottleneck(self) -> str | None:
        """The phase that would take longest by itself, given that some run on several threads."""
        shared = self.seconds if self.device == "cpu" else ("decode",)
        threads = dict.fromkeys(shared, min(cores(), self.inputs))
        threads["function"] = 1
        threads |= dict.fromkeys(("download", "write"), min(writer.THREADS, self.batches))
        return max(self.seconds, key=lambda p: self.seconds[p] / threads.get(p, 1), default=None)

    def as_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "inputs": self.inputs,
            "succeeded": self.succeeded,
            "failed": self.failed,
            "elapsed_seconds": self.elapsed,
            "images_per_second": self.rate,
            "seconds": self.seconds,
            "bottleneck": self.bottleneck,
            "routes": dict(self.routes),
        }
