"""The threads that work on a batch's inputs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    def __init__(self) -> None:
        self.count = cores()
        self.pool = ThreadPoolExecutor(self.count, thread_name_prefix="vispipe")

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        if len(items) <= 1:
            return [function(item) for item in items]  # a hand-over would only add latency
        return list(self.pool.map(function, items))

    def submit(self, function: Callable[..., T], *args: Any, inline: bool = False) -> Future[T]:
        if not inline:
            return self.pool.submit(function, *args)
        future: Future[T] = Future()
        future.set_result(function(*args))
        return future

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
