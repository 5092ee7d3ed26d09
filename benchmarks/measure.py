"""Clocks, and the rows of the report."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_LONG_SECONDS = 0.2


class Row(NamedTuple):
    measure: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None

    @property
    def ratio(self) -> float:
        """Our speed over the peer's, whether the unit is a rate or a time."""
        return self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours

    def line(self) -> str:
        def number(value: float) -> str:
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

        cells = [self.measure, f"{number(self.ours)} {self.unit}", self.peer, "", ""]
        if self.theirs is not None:
            cells[3:] = number(self.theirs), f"{self.ratio:.2f}x"
        return "| " + " | ".join(cells) + " |"


def once(function: Callable[[], Any]) -> float:
    """Seconds from the call until the GPU is idle, Python included."""
    start = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def cpu_seconds(function: Callable[[], Any]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def median(function: Callable[[], Any], budget: float = 0.4) -> float:
    """Of at least five calls, after two to warm up. Of three after one, if they are long."""
    once(function)
    second = once(function)
    times, least = ([second], 3) if second > _LONG_SECONDS else ([], 5)
    while len(times) < least or sum(times) < budget:
        times.append(once(function))
    return statistics.median(times)


def queued(function: Callable[[], Any], depth: int = 10) -> float:
    """Seconds for each of several calls in a row, so that the GPU never waits for Python."""

    def several() -> None:
        for _ in range(depth):
            function()

    return median(several, 0.1) / depth


def kernel_seconds(function: Callable[[], Any], repeats: int = 5) -> dict[str, float]:
    """Each kernel's time on the GPU in one call, from CUPTI."""
    once(function)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            once(function)
    seconds: dict[str, float] = defaultdict(float)
    for event in profile.key_averages():
        if event.device_time_total:
            seconds[event.key] += event.device_time_total / 1e6 / repeats
    return dict(seconds)


def python_calls(function: Callable[[], Any]) -> int:
    """The Python functions that a warm call enters, which no host's speed changes."""
    events: list[str] = []
    function()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call")


def require(condition: Any, what: str) -> None:
    if not condition:
        raise SystemExit(f"wrong output, so no figure: {what}")
