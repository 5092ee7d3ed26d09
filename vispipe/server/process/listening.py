"""The HTTP server of `vispipe serve`: uvicorn, set up so that it sees all of an overload."""

import asyncio
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn

from vispipe.server.process.connection import Connection

BACKLOG = 2048  # the connections that may wait to be accepted
_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer keeps an idle connection
_OPEN_FILES = 1 << 14


class HttpServer(uvicorn.Server):  # type: ignore[misc, unused-ignore]
    """Serves an ASGI app on a socket. On its way out, it gives requests so many seconds."""

    def __init__(self, app: Any, listener: socket.socket, grace_seconds: int) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=grace_seconds,
        )
        super().__init__(config)
        listener.setblocking(False)
        self._listener = listener

    def listen(self) -> None:
        """Serve on this thread, until `should_exit` is set."""
        _allow_open_files()
        self.run([self._listener])

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second."""
        await self._accept_all()
        return bool(await super().on_tick(counter))

    async def _accept_all(self) -> None:
        """Accept the connections that wait.

        uvloop takes only one in each pass over all the others. Under load the rest would wait for
        minutes, where no limit counts them and no 429 reaches them.
        """
        loop = asyncio.get_running_loop()
        protocol = partial(Connection, self.config, self.server_state, {})
        connecting = []
        with suppress(OSError):  # none is left, or no more files may be opened
            for _ in range(BACKLOG):
                connection, _ = self._listener.accept()
                connecting.append(loop.connect_accepted_socket(protocol, connection))
        await asyncio.gather(*connecting, return_exceptions=True)


def _allow_open_files() -> None:
    """With the usual limit of 1,024, connections would be dropped before the queue is full."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
