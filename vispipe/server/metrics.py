"""What /metrics tells Prometheus. Every label comes from a fixed list."""

from collections.abc import Callable, Collection
from functools import cache, partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from vispipe.pipeline import Pipeline
from vispipe.server.refusals import Cause
from vispipe.server.traffic import Traffic

Families = list[Any]  # of samples, as a registry collects them
CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# Each gauge's name, its attribute of Traffic, and its meaning.
_QUEUE = (
    ("queue_requests", "queued", "Requests that have come whole, and wait for their answer."),
    ("queue_images", "scheduler.images", "Images that wait or are being processed."),
    ("queue_bytes", "held_bytes", "Bytes of the bodies, files and large replies that are held."),
    ("queue_delay_seconds", "delay", "About how long a new request would wait."),
    ("decoding_pixels", "scheduler.decoding_pixels", "Pixels of the images in the pipeline."),
)
_MEMORY = {
    "device_bytes": "The pipeline's working memory on the GPU.",
    "pinned_bytes": "The pipeline's pinned memory.",
    "output_bytes": "The pipeline's memory for outputs.",
}


class Metrics:
    """It has a registry of its own, so that a process can hold several apps."""

    def __init__(self, traffic: Collection[Traffic]) -> None:
        self._registry = CollectorRegistry()
        ours = {"namespace": "vispipe", "registry": self._registry}
        ProcessCollector(registry=self._registry)
        seconds = Histogram(
            "request_seconds",
            "From a request's headers to its reply, with the upload and all waiting.",
            ["route", "status"],
            buckets=_SECONDS,
            **ours,
        )
        self._seconds = cache(seconds.labels)
        errors = Counter("errors", "Requests that got an error.", ["cause"], **ours)
        self._errors = {cause: errors.labels(cause.code) for cause in Cause}
        sizes = Histogram(
            "batch_size", "Images in a call of the model.", buckets=_BATCH_SIZES, **ours
        )
        self.count_batch: Callable[[int], None] = sizes.observe
        for name, attribute, meaning in _QUEUE:
            Gauge(name, meaning, **ours).set_function(partial(_total, traffic, attribute))
        self._memory = {name: Gauge(name, meaning, **ours) for name, meaning in _MEMORY.items()}

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._seconds(route, status).observe(seconds)

    def count_error(self, cause: Cause) -> None:
        self._errors[cause].inc()

    def collect(self, pipeline: Pipeline | None) -> Families:
        if pipeline:
            stats = pipeline.stats()
            for name, gauge in self._memory.items():
                gauge.set(stats[name])
        return list(self._registry.collect())


def text(collect: Callable[[], Families]) -> bytes:
    collector: Any = SimpleNamespace(collect=collect)
    return bytes(generate_latest(collector))


def _total(traffic: Collection[Traffic], attribute: str) -> float:
    return float(sum(map(attrgetter(attribute), list(traffic))))
