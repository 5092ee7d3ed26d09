"""The processes that render PDFs, since PDFium is not thread-safe and a file may crash or hang it.

They are new programs and no forks, so they inherit no thread and import no `__main__`. All of a
process's readers share them. One that has been idle for a while ends.
"""

import atexit
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError, ResourceError
from vispipe.base.files import as_input_errors
from vispipe.base.threads import cores
from vispipe.sources.remote.urls import Stamp

MAX_SECONDS = 60.0  # to open a file, or to render a page
MAX_BYTES = 4 << 30  # of a process's address space
_IDLE_SECONDS = 10.0
_TICK_SECONDS = 0.25
_PROGRAM = Path(__file__).with_name("pdf_worker.py")


class Request(NamedTuple):
    """Asks for a file's number of pages, and perhaps for one of them."""

    path: str
    stamp: Stamp
    reading: int  # the same for all requests that may share the opened file
    page: int | None = None
    scale: float = 1
    room: int = 0  # a page with more pixels is only measured


class Reply(NamedTuple):
    pages: int
    size: tuple[int, int] = (0, 0)  # the page's rows and columns
    pixels: Array | None = None  # RGB, u8 [rows, columns, 3]


class _CrashError(InputError):
    pass


class _Worker:
    """One process. It serves one thread at a time."""

    def __init__(self) -> None:
        self.reading: int | None = None  # of the last request
        self.seconds = 0.0  # for which it has been busy, or idle
        self.is_overdue = False
        self._mapped: Array | None = None  # the canvas, u8 [3 * room], once a page has been drawn
        if hasattr(os, "memfd_create"):
            self._canvas: Any = open(os.memfd_create("vispipe-page"), "r+b", buffering=0)  # noqa: SIM115
        else:
            self._canvas = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        try:
            self.process: Any = subprocess.Popen(
                [sys.executable, "-P", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=self._canvas,
                stderr=subprocess.PIPE,
                start_new_session=True,  # a Ctrl-C must not look like a page's fault
            )
        except BaseException:
            self._canvas.close()
            raise

    def ask(self, request: Request) -> Reply:
        if self.reading is None:
            self._set_up()
        self.reading = request.reading
        if request.room and self._mapped is not None and len(self._mapped) != 3 * request.room:
            self._mapped = None  # the worker resizes the canvas, which Windows refuses while mapped
        self._send(request._asdict())
        line = self.process.stderr.readline(1 << 16)
        if not line.endswith(b"\n"):
            self.process.kill()
            self.process.wait()
            if self.is_overdue:
                raise InputError(f"the PDF renderer took more than {MAX_SECONDS:g} seconds for it")
            raise _CrashError(
                f"it crashed the PDF renderer, or needs more than {MAX_BYTES >> 20:,} MiB"
            )
        reply = json.loads(line)
        if "error" in reply:
            raise OSError(reply.get("errno"), reply["error"])
        rows, columns = reply.get("size", (0, 0))
        if not reply.get("is_drawn") or rows * columns > request.room:
            return Reply(reply["pages"], (rows, columns))
        if self._mapped is None:  # copying from a mapping is quicker than reading the file
            memory = mmap.mmap(self._canvas.fileno(), 3 * request.room, access=mmap.ACCESS_READ)
            self._mapped = np.frombuffer(memory, np.uint8)
        bgr = self._mapped[: 3 * rows * columns].reshape(rows, columns, 3).copy()
        return Reply(reply["pages"], (rows, columns), bgr[..., ::-1])

    def _set_up(self) -> None:
        self._send({"path": list(map(str, sys.path)), "max_bytes": MAX_BYTES})
        said = b"it gave no reason"
        for line in self.process.stderr:
            if line == b"ready\n":
                return
            said = line.strip() or said
        self.process.kill()
        self.process.wait()
        raise ResourceError(f"the PDF renderer cannot start: {said.decode(errors='replace')}")

    def _send(self, message: dict[str, Any]) -> None:
        with suppress(OSError):  # it has ended, which the missing reply shows
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._mapped = None
        for file in self.process.stdin, self.process.stderr, self._canvas:
            with suppress(OSError):
                file.close()


class _Pool:
    """A worker for each core at most, and a thread that ends the overdue and the idle ones."""

    def __init__(self) -> None:
        self.size = cores()
        self._free = threading.Semaphore(self.size)
        self._lock = threading.Lock()  # it guards all that follows
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._is_watched = False

    def ask(self, request: Request) -> Reply:
        with self._free, as_input_errors():
            # A crash may be due to an earlier file or to the machine, so only a second one counts.
            with suppress(_CrashError), self._worker(request.reading) as worker:
                return worker.ask(request)
            with self._worker(None) as worker:
                return worker.ask(request)

    @contextmanager
    def _worker(self, reading: int | None) -> Iterator[_Worker]:
        """Lend a worker, if possible one that has this reading's file open. None gets a new one."""
        worker = None
        with self._lock:
            if reading is not None and self._idle:
                worker = max(reversed(self._idle), key=lambda idle: idle.reading == reading)
                self._idle.remove(worker)
        worker = worker or _Worker()
        try:
            with self._lock:
                worker.seconds = 0
                self._busy.add(worker)
                if not self._is_watched:
                    threading.Thread(target=self._watch, name="vispipe-watch", daemon=True).start()
                    self._is_watched = True
            yield worker
        finally:
            with self._lock:
                self._busy.discard(worker)
                worker.seconds = 0
                if worker.is_overdue or worker.process.returncode is not None:
                    worker.close()
                else:
                    self._idle.append(worker)

    def _watch(self) -> None:
        """Count time in ticks, so that none passes while the program is suspended."""
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                for worker in [*self._busy, *self._idle]:
                    worker.seconds += _TICK_SECONDS
                    if worker in self._busy:
                        if worker.seconds > MAX_SECONDS:
                            worker.is_overdue = True
                            worker.process.kill()
                    elif worker.seconds > _IDLE_SECONDS:
                        self._idle.remove(worker)
                        worker.close()
                if not self._busy and not self._idle:
                    self._is_watched = False
                    return

    def end_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


_pools: dict[int, _Pool] = {}  # by process, since a forked child must not use its parent's workers


def pool() -> _Pool:
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())


@atexit.register
def end_idle() -> None:
    """End the workers that have nothing to do."""
    if os.getpid() in _pools:
        pool().end_idle()
