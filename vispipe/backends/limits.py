"""A pipeline's limits on memory, threads and waiting requests."""

import threading
from dataclasses import dataclass
from numbers import Real
from typing import Any

from vispipe.base.errors import ConfigError

# Calls that work on the GPU at once. More would only hold memory while they wait for each other.
CONCURRENT_CALLS = 4
MAX_THREADS = 1024
_MOST = 1 << 60


def whole_number(name: str, value: Any, most: int = _MOST) -> int:
    """Return an argument as a positive int of at most `most`, which nothing could ever reach."""
    if not _is_number(value) or not value >= 1:
        raise ConfigError(f"{name} must be positive, a number of at least 1, not {value!r:.60}")
    return int(min(value, most))


def seconds(name: str, value: Any) -> float:
    """Return an argument as a time that a thread can wait for."""
    if not _is_number(value) or not value >= 0:
        raise ConfigError(f"{name} must be positive or zero, in seconds, not {value!r:.60}")
    return float(min(value, threading.TIMEOUT_MAX / 2))


def _is_number(value: object) -> bool:
    # `submit` checks each request's timeout, and asking an abstract class is slow.
    return type(value) is int or (isinstance(value, Real) and not isinstance(value, bool))


@dataclass(kw_only=True)
class Limits:
    """The keyword arguments of a Pipeline."""

    max_scratch_bytes: int = 2 << 30
    max_device_bytes: int | None = None
    max_pinned_bytes: int = 2 << 30
    max_batch_size: int | None = None
    max_wait: float = 0.002
    max_queue: int = 1024
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "max_wait":
                self.max_wait = seconds(name, value)
            elif value is not None or getattr(Limits, name) is not None:
                most = MAX_THREADS if name == "threads" else _MOST
                setattr(self, name, whole_number(name, value, most))

    @property
    def scratch_bytes(self) -> int:
        """The most for decoding and resizing. Each call may upload as much again."""
        if self.max_device_bytes is None:
            return self.max_scratch_bytes
        share = self.max_device_bytes // (2 * CONCURRENT_CALLS)
        return min(self.max_scratch_bytes, share) if share else self.max_scratch_bytes

    @property
    def staging_bytes(self) -> int:
        """The most that is uploaded in one wave."""
        return max(min(self.max_pinned_bytes // (2 * CONCURRENT_CALLS), 256 << 20), 4096)
