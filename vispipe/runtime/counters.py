"""Running counts of a pipeline's work, in bounded memory."""

import re
import threading
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

_WINDOW = 4096
_MAX_CAUSES = 64
# What follows a cause's first words, and its numbers, differ from file to file.
_DETAILS = re.compile(r"(: | \(|; ).*", re.DOTALL)
_NUMBERS = re.compile(r"\d[\d,.]*")


class Causes:
    """Counts failures by their kind."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def add(self, text: str) -> None:
        cause = _NUMBERS.sub("N", _DETAILS.sub("", text))
        is_listed = cause in self.counts or len(self.counts) < _MAX_CAUSES
        self.counts[cause if is_listed else "other"] += 1


def _cause_of(error: BaseException) -> str:
    return getattr(error, "cause", type(error).__name__)


class Counters:
    """The counts and the recent latencies that `Pipeline.stats` gives."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(("batches", "succeeded", "failed"), 0)
        self._causes = Causes()
        self._latencies: deque[float] = deque(maxlen=_WINDOW)

    def count(
        self, succeeded: int, errors: Iterable[BaseException], seconds: Iterable[float] = ()
    ) -> None:
        texts = list(map(_cause_of, errors))
        with self._lock:
            self._counts["batches"] += 1
            self._counts["succeeded"] += succeeded
            self._counts["failed"] += len(texts)
            self._latencies.extend(seconds)
            for text in texts:
                self._causes.add(text)

    def summary(self) -> dict[str, Any]:
        with self._lock:
            counts = dict(self._counts)
            causes = dict(self._causes.counts)
            latencies = list(self._latencies)
        quantiles = {
            f"p{p}": float(np.percentile(latencies, p)) if latencies else None for p in (50, 90, 99)
        }
        return {**counts, "errors": causes, "latency_seconds": quantiles}
