"""One connection: uvicorn's protocol, with fewer copies and system calls.

Those hold the GIL, which limits a server with a quick model.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LARGE_CHUNK_BYTES = 1 << 14


class _JoiningTransport:
    """Holds a write back until the next, so that a reply's head and body are sent together."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes] = []
        self.is_closing = transport.is_closing  # each request asks, and `__getattr__` is slow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._unsent.append(data)
        if len(self._unsent) > 1:
            self._flush()
        else:
            self._loop.call_soon(self._flush)  # no second one may come

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._unsent and not self.is_closing():
            self._transport.writelines(self._unsent)
        self._unsent = []


class Connection(HttpToolsProtocol):  # type: ignore[misc, unused-ignore]
    """What `uvicorn.Config` takes as `http`."""

    def connection_made(self, transport: Any) -> None:
        joining: Any = _JoiningTransport(transport)
        super().connection_made(joining)

    def on_body(self, body: bytes) -> None:
        # uvicorn adds each chunk to a bytearray, which it then copies to bytes. Added to empty
        # bytes, a chunk reaches the app as it is. Many small ones do need the bytearray.
        cycle: Any = self.cycle
        if not cycle.body and len(body) >= _LARGE_CHUNK_BYTES:
            cycle.body = b""
        elif type(cycle.body) is bytes:
            cycle.body = bytearray(cycle.body)
        super().on_body(body)
