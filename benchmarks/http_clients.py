"""Clients in processes of their own, which cost little since their requests are written once."""

import asyncio
import multiprocessing
import random
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.base.threads import cores

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_PROCESSES = max(min(cores() // 4, 4), 1)
_MAX_CONNECTIONS = 1000  # of a process, which may have only so many files open
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Outcome = tuple[int, float]  # a status, and the seconds until it came


class Load(NamedTuple):
    statuses: np.ndarray  # [requests]
    seconds: np.ndarray  # [requests]
    elapsed: float

    @property
    def rate(self) -> float:
        """Of the requests that were answered."""
        return float((self.statuses == 200).sum() / self.elapsed)

    def milliseconds(self, percentile: int, status: int = 200) -> float:
        return 1000 * float(np.percentile(self.seconds[self.statuses == status], percentile))


def request(body: bytes, path: str = "/predict", kind: str = "application/octet-stream") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def waiting(
    port: int, requests: Sequence[bytes], clients: int, seconds: float = 1e9, count: int = 10**9
) -> Load:
    """Each client waits for its reply before it sends again, for so long or so many in all."""
    processes = min(_PROCESSES, clients)
    shares = [len(range(number, clients, processes)) for number in range(processes)]
    return _run(_waiting, [(port, requests, n, seconds, count * n // clients) for n in shares])


def arriving(port: int, requests: Sequence[bytes], rate: float, seconds: float) -> Load:
    """Requests come at a rate, whatever the server does. Each is timed from when it was due."""
    return _run(_arriving, [(port, requests, rate / _PROCESSES, seconds)] * _PROCESSES)


def _run(clients, shares: list[tuple]) -> Load:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(len(shares))
    with context.Pool(len(shares), _keep, (barrier,)) as pool:
        results = pool.starmap(_timed, [(clients, *pair) for pair in enumerate(shares)], 1)
    statuses, seconds = np.concatenate([outcomes for outcomes, _ in results]).T
    return Load(statuses, seconds, max(elapsed for _, elapsed in results))


def _keep(barrier) -> None:
    global _barrier
    _barrier = barrier


def _timed(clients, seed: int, share: tuple) -> tuple[list[Outcome], float]:
    import uvloop

    _barrier.wait()
    start = time.perf_counter()
    outcomes = uvloop.run(clients(random.Random(seed), *share))
    return outcomes, time.perf_counter() - start


async def _exchange(connection: Connection, data: bytes, start: float) -> Outcome:
    reader, writer = connection
    writer.write(data)
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(_LENGTH.search(head)[1]))
    return int(head[9:12]), time.perf_counter() - start


async def _waiting(rng, port, requests, clients, seconds, count) -> list[Outcome]:
    outcomes = []
    end = time.perf_counter() + seconds
    turns = iter(range(count))
    order = rng.sample(requests, len(requests))

    async def client() -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        for turn in turns:
            if (now := time.perf_counter()) > end:
                break
            outcomes.append(await _exchange(connection, order[turn % len(order)], now))
        connection[1].close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


async def _arriving(rng, port, requests, rate, seconds) -> list[Outcome]:
    idle: list[Connection] = []
    slots = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def one(due: float) -> Outcome:
        async with slots:
            connection = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
            outcome = await _exchange(connection, rng.choice(requests), due)
            idle.append(connection)
        return outcome

    start = time.perf_counter()
    tasks = []
    for due in start + np.arange(0, seconds, 1 / rate):
        if (early := due - time.perf_counter()) > 0:
            await asyncio.sleep(early)
        tasks.append(asyncio.create_task(one(due)))
    outcomes = await asyncio.gather(*tasks)
    for _, writer in idle:
        writer.close()
    return outcomes
