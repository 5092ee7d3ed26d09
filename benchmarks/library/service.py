"""Clients that each send one image at a time and wait for it, as a server's handlers do."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import vispipe
from benchmarks.inputs import workloads
from benchmarks.library.images import (
    RATE,
    as_tensors,
    check,
    fastest_decoder,
    new_sizes,
    reference,
    torchvision_files,
)
from benchmarks.measure import Row, median

_SECONDS, _ROUNDS = 1.5, 3


def load(request: Callable[[int], None], clients: int, seconds: float) -> list[float]:
    """Requests a second, and the median and 99th percentile of their milliseconds."""

    def client(number: int) -> list[float]:
        latencies: list[float] = []
        while (before := time.perf_counter()) < start + seconds:
            request((37 * number + len(latencies)) % 256)
            latencies.append(time.perf_counter() - before)
        return latencies

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies = np.concatenate(list(pool.map(client, range(clients))))
    return [
        len(latencies) / (time.perf_counter() - start),
        *1000 * np.percentile(latencies, [50, 99]),
    ]


def clients(folder: Path) -> Iterator[Row]:
    """A waiting client's request ends with a torch tensor that is ready on the device."""
    pipe, files = vispipe.Pipeline("clip", "cuda"), workloads.build(folder, "web")
    tensors = as_tensors(files)
    for index, future in enumerate([pipe.submit(data) for data in files]):
        check(future.result(), reference(folder, "web")[index : index + 1])

    def ours(index: int) -> None:
        pipe.submit(files[index]).result().torch()

    def theirs(index: int) -> None:
        torchvision_files(tensors[index : index + 1])
        torch.cuda.current_stream().synchronize()

    def many(pipe: vispipe.Pipeline) -> None:
        pending: deque[Future[vispipe.Batch]] = deque()
        for data in files * 32:
            if len(pending) == 1024:
                pending.popleft().result()
            pending.append(pipe.submit(data))
        for future in pending:
            future.result()

    peer, smaller = fastest_decoder(files), vispipe.Pipeline("clip", "cuda", max_batch_size=64)
    for label, pipeline in {"": pipe, ", `max_batch_size=64`": smaller}.items():
        with new_sizes():
            rate = 32 * len(files) / median(partial(many, pipeline))
        yield Row(f"one thread, 1,024 in flight{label}", RATE, rate, *peer)
    for count in (1, 8, 64):
        with new_sizes():
            # They take turns, since the host's speed drifts. The first round is the warm-up.
            lengths = 0.3, *[_SECONDS] * _ROUNDS
            rounds = [[load(f, count, seconds) for f in (ours, theirs)] for seconds in lengths]
        results = np.median(rounds[1:], axis=0).tolist()
        for (name, unit), a, b in zip(
            [("", RATE), (", p50", "ms"), (", p99", "ms")], *results, strict=True
        ):
            yield Row(f"{count} at once{name}", unit, a, "torchvision", b)
