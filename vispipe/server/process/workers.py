"""Further processes that serve the same socket, each with its own copy of the model.

With a small model on a GPU, one interpreter is the limit long before the GPU is.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from vispipe.base.errors import Error
from vispipe.base.threads import cores
from vispipe.server.model import Model

_MAX_BY_DEFAULT = 3  # their batches grow smaller, and they take turns on the GPU
_CORES_EACH = 4
_SHARE_OF_MEMORY = 1 / 64  # of what is free. A larger model keeps the GPU busy by itself.


def default_count(model: Model) -> int:
    """Return how many processes should serve a model. A user's function may keep state."""
    device = model.pipeline.device
    if not (model.is_checkpoint and device.startswith("cuda")):
        return 1
    cuda = sys.modules["torch"].cuda
    free_bytes, _ = cuda.mem_get_info(device)
    if cuda.memory_allocated(device) > _SHARE_OF_MEMORY * free_bytes:
        return 1
    return max(min(cores() // _CORES_EACH, _MAX_BY_DEFAULT), 1)


class FirstWorker:
    """The process that the user has started, as one of the others sees it."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def meet(self, address: Any) -> list[Any]:
        """Say that this worker is warm. Once all are, return each one's address."""
        self._pipe.send(address)
        return list(self._pipe.recv())

    def is_stopping(self) -> bool:
        """It sends nothing more, so this can only be the pipe's end."""
        return self._pipe.poll()


class FurtherWorkers:
    """Calls `work(first_worker, *arguments)` in each of `count` new processes."""

    def __init__(self, count: int, work: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_run, args=(theirs, work, *arguments))
            with theirs:
                process.start()
            self._pipes.append(ours)
            self._processes.append(process)

    def addresses(self) -> list[Any]:
        """Wait until all are warm, and return what each has given to `meet`."""
        addresses = []
        for pipe in self._pipes:
            try:
                message = pipe.recv()
            except EOFError:
                message = Error("it has crashed")
            if isinstance(message, Error):
                raise Error(f"a further worker cannot start, so try --workers 1: {message}")
            addresses.append(message)
        return addresses

    def let_serve(self, addresses: list[Any]) -> None:
        for pipe in self._pipes:
            pipe.send(addresses)

    def has_any_ended(self) -> bool:
        return not all(process.is_alive() for process in self._processes)

    def stop(self) -> None:
        """Have each finish what it has accepted."""
        for pipe in self._pipes:
            pipe.close()

    def join(self) -> list[int]:
        """Wait for all to end, and return the exit codes of those that have failed."""
        self.stop()
        for process in self._processes:
            process.join()
        return [process.exitcode for process in self._processes if process.exitcode]


def _run(pipe: Connection, work: Callable[..., None], *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the first worker too
    threading.Thread(target=_end_with_the_first, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the first worker has given the start up
        try:
            work(FirstWorker(pipe), *arguments)
        except Error as error:
            pipe.send(Error(str(error)))
            sys.exit(1)


def _end_with_the_first() -> None:
    """It waits for the others unless it is killed, and then none may keep the port."""
    first = multiprocessing.parent_process()
    assert first
    first.join()
    os._exit(1)
