"""The requests in progress on one event loop: which may enter, and which must end early."""

import asyncio
import io
import math
import time
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from vispipe.server.limits import Limits
from vispipe.server.model import Model
from vispipe.server.refusals import Cause, Refusal
from vispipe.server.scheduler import Job, Scheduler

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# A timer and a watcher for each request would cost a quick one a fifth of its time. So they are
# looked over this often, and only those that last are watched.
_SWEEP_SECONDS = 0.025
_WATCH_AFTER_SECONDS = 0.1  # longer than a busy server's requests take, unless it is behind
# Joining is quicker than a buffer that grows. But it would hold a large body twice.
_MAX_CHUNKS = 64
_PART_BYTES = 1 << 18
_ONE_BATCH = 64  # so many images may always wait, however slow the model is


class Visit:
    """One request, from its headers to its reply."""

    def __init__(self, receive: Receive, deadline: float) -> None:
        self.receive = receive
        self.deadline = deadline
        self.timeout = asyncio.timeout(None)  # its work is done within this
        self.bytes = 0  # of its body, until the scheduler has the files
        self.is_queued = False  # whether all of its body has come
        self.job: Job | None = None
        self.is_gone = False
        self.watcher: asyncio.Task[None] | None = None

    @property
    def cause_of_timeout(self) -> Cause:
        if self.is_gone:
            return Cause.CLIENT_GONE
        return Cause.DEADLINE if self.is_queued else Cause.SLOW_BODY

    def end(self) -> None:
        """Have its work raise TimeoutError."""
        if not self.timeout.expired():
            self.timeout.reschedule(0)

    async def watch(self) -> None:
        if (await self.receive())["type"] == "http.disconnect":
            self.is_gone = True
            self.end()


class Traffic:
    """A body counts by the bytes that have come, so a slow sender holds only the room it uses."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.scheduler = Scheduler(model, limits.max_decoding_pixels)
        self.queued = 0  # requests
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._visits: set[Visit] = set()
        self._body_bytes = 0
        self._is_sweep_due = False

    @property
    def held_bytes(self) -> int:
        return self._body_bytes + self.scheduler.bytes

    @property
    def delay(self) -> float:
        """About how long a new request would wait, in seconds."""
        return self._backlog * self.scheduler.seconds_an_image

    @property
    def retry_after(self) -> int:
        return max(math.ceil(min(self.delay, self._limits.timeout)), 1)

    @property
    def _backlog(self) -> int:
        return max(self.scheduler.images, self.queued)

    def enter(self, receive: Receive, length: int) -> Visit:
        """Admit a request whose body has this length, or 0 if that is not stated."""
        self._check_body(length, length)
        self._check_queue()
        visit = Visit(receive, time.monotonic() + self._limits.timeout)
        self._visits.add(visit)
        self._sweep_soon()
        return visit

    def leave(self, visit: Visit) -> None:
        self._visits.remove(visit)
        self._body_bytes -= visit.bytes
        if visit.job:
            self.scheduler.end(visit.job)
        self.queued -= visit.is_queued
        if visit.watcher:
            visit.watcher.cancel()
            visit.watcher = None

    async def body_of(self, visit: Visit) -> bytes:
        """Receive a request's body, and give the request its place in the queue."""
        chunks = []
        buffer = io.BytesIO()
        while True:
            message = await visit.receive()
            if message["type"] == "http.disconnect":
                raise Refusal(Cause.CLIENT_GONE)
            chunk = bytes(message.get("body", b""))
            self._check_body(visit.bytes + len(chunk), len(chunk))
            visit.bytes += len(chunk)
            self._body_bytes += len(chunk)
            chunks.append(chunk)
            if not message.get("more_body", False):
                break
            if len(chunks) == _MAX_CHUNKS:
                buffer.writelines(chunks)
                chunks.clear()
        self._check_queue()
        visit.is_queued = True
        self.queued += 1
        if not buffer.tell():
            return b"".join(chunks)
        buffer.writelines(chunks)
        return buffer.getvalue()

    def start(self, visit: Visit, files: list[bytes], costs: list[int]) -> Job:
        """Hand a request's files to the scheduler, which counts them in place of its body."""
        self._body_bytes -= visit.bytes
        visit.bytes = 0
        visit.job = self.scheduler.start(files, costs)
        return visit.job

    async def send_in_parts(self, body: bytes, send: Send) -> None:
        """Send a large reply. It counts as a body does, and a client must read it in time."""
        self._body_bytes += len(body)
        try:
            with suppress(TimeoutError):  # the server then closes the connection
                async with asyncio.timeout(self._limits.timeout):
                    for start in range(0, len(body), _PART_BYTES):
                        part = body[start : start + _PART_BYTES]
                        await send({"type": "http.response.body", "body": part, "more_body": True})
                        await asyncio.sleep(0)
                    await send({"type": "http.response.body", "body": b""})
        finally:
            self._body_bytes -= len(body)

    def _check_body(self, length: int, more: int) -> None:
        limits = self._limits
        if length > limits.max_body_bytes:
            message = f"a body may have at most {limits.max_body_bytes:,} bytes"
            raise Refusal(Cause.BODY_TOO_LARGE, message)
        if self.held_bytes + more > limits.max_queue_bytes:
            raise Refusal(Cause.OVERLOADED, "the queue has no room for this body; try again later")

    def _check_queue(self) -> None:
        is_behind = self._backlog >= _ONE_BATCH and self.delay > self._limits.max_delay
        if is_behind or self.queued >= self._limits.max_queue:
            raise Refusal(Cause.OVERLOADED, "the queue is full; try again later")

    def _sweep_soon(self) -> None:
        if not self._is_sweep_due:
            self._is_sweep_due = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._is_sweep_due = False
        now = time.monotonic()
        lasting = now + self._limits.timeout - _WATCH_AFTER_SECONDS  # the deadline of one so old
        for visit in self._visits:
            if visit.deadline <= now:
                visit.end()
            elif visit.deadline <= lasting and visit.is_queued and not visit.watcher:
                visit.watcher = self._loop.create_task(visit.watch())
        if self._visits:
            self._sweep_soon()
