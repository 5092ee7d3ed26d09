"""Where a batch's time went."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class Timings:
    """Collects spans from any thread. Device spans are read only when someone asks."""

    def __init__(self) -> None:
        # Lists, because appending to one needs no lock.
        self._spans: list[tuple[str, float | Callable[[], float]]] = []
        self._routes: list[tuple[str, int]] = []

    @classmethod
    def of_all(cls, parts: Iterable["Timings"]) -> "Timings":
        """Return the spans and the routes of several batches. Each counts once."""
        whole = cls()
        for part in dict.fromkeys(parts):
            whole._spans += part._spans
            whole._routes += part._routes
        return whole

    def add(self, phase: str, seconds: float | Callable[[], float]) -> None:
        self._spans.append((phase, seconds))

    def route(self, name: str, images: int = 1) -> None:
        self._routes.append((name, images))

    @contextmanager
    def span(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(phase, time.perf_counter() - start)

    def summary(self) -> dict[str, Any]:
        seconds: dict[str, float] = defaultdict(float)
        for phase, span in self._spans:
            seconds[phase] += span() if callable(span) else span
        routes: Counter[str] = Counter()
        for name, images in self._routes:
            routes[name] += images
        taken = {name: images for name, images in routes.items() if images > 0}
        return {"seconds": dict(seconds), "routes": taken}
