"""Clients in processes of their own, which cost little since their requests are written once."""

import asyncio
import multiprocessing
import pickle
import random
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vispipe.base.threads import cores

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_PROCESSES = max(min(cores() // 4, 4), 1)
_MAX_CONNECTIONS = 1000  # of a process, which may have only so many files open
_LEAD = 0.2  # the share of its time by which a timed load begins early
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Outcome = tuple[int, float, float]  # a status, and when its request began and ended


class Load(NamedTuple):
    statuses: np.ndarray  # [requests]
    seconds: np.ndarray  # [requests]
    rate: float  # of the requests that were answered

    def milliseconds(self, percentile: int, status: int = 200) -> float:
        return 1000 * float(np.percentile(self.seconds[self.statuses == status], percentile))


def request(body: bytes, path: str = "/predict", kind: str = "application/octet-stream") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Clients:
    """Sends a workload's requests, by its name, to a port of this machine."""

    def __init__(self, pool) -> None:
        self._pool = pool

    def waiting(self, port: int, name: str, clients: int, seconds: float) -> Load:
        """Each client waits for its reply before it sends again.

        A server first fills its queue and at last empties it, so only the time between counts.
        """
        lead = _LEAD * seconds
        shares = [(port, name, n, lead + seconds, 10**9) for n in _shares(clients)]
        statuses, starts, ends = self._run(_waiting, shares)
        answered = (statuses == 200) & (lead < ends) & (ends <= lead + seconds)
        is_timed = (ends > lead) | (statuses != 200)
        return Load(statuses[is_timed], (ends - starts)[is_timed], answered.sum() / seconds)

    def counted(self, port: int, name: str, clients: int, count: int) -> Load:
        """Work as `waiting` does, for so many requests in all."""
        shares = [(port, name, n, 1e9, count * n // clients) for n in _shares(clients)]
        return _whole(*self._run(_waiting, shares))

    def arriving(self, port: int, name: str, rate: float, seconds: float) -> Load:
        """Requests come at a rate, whatever the server does. Each is timed from when it was due."""
        return _whole(
            *self._run(_arriving, [(port, name, rate / _PROCESSES, seconds)] * _PROCESSES)
        )

    def _run(self, clients, shares: list[tuple]) -> np.ndarray:
        """Return the statuses, the starts and the ends [3, requests]."""
        padded = [*shares, *[None] * (_PROCESSES - len(shares))]
        outcomes = self._pool.starmap(_timed, [(clients, *pair) for pair in enumerate(padded)], 1)
        return np.concatenate(outcomes).T


@contextmanager
def started(workloads: Mapping[str, Sequence[bytes]]) -> Iterator[Clients]:
    """Start the clients' processes, each with a copy of all the requests."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "requests.pickle")
        with path.open("wb") as file:
            pickle.dump(workloads, file)
        with context.Pool(_PROCESSES, _keep, (context.Barrier(_PROCESSES), path)) as pool:
            yield Clients(pool)


def _shares(clients: int) -> list[int]:
    return [len(range(number, clients, _PROCESSES)) for number in range(min(_PROCESSES, clients))]


def _whole(statuses: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Load:
    return Load(statuses, ends - starts, (statuses == 200).sum() / ends.max())


def _keep(barrier, path: Path) -> None:
    global _barrier, _workloads
    _barrier = barrier
    with path.open("rb") as file:
        _workloads = pickle.load(file)


def _timed(clients, seed: int, share: tuple | None) -> np.ndarray:
    """Return a process's outcomes [requests, 3], with times from the start of all."""
    import uvloop

    _barrier.wait()
    if share is None:
        return np.empty((0, 3))
    port, name, *rest = share
    start = time.perf_counter()
    outcomes = uvloop.run(clients(random.Random(seed), port, _workloads[name], *rest))
    return np.reshape(outcomes, (-1, 3)) - [0, start, start]


async def _exchange(connection: Connection, data: bytes, start: float) -> Outcome:
    reader, writer = connection
    writer.write(data)
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(_LENGTH.search(head)[1]))
    return int(head[9:12]), start, time.perf_counter()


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
