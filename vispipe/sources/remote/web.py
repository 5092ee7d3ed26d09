"""The client for HTTP, which is fsspec's over aiohttp."""

import os
import string
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import quote

_MAX_HEADER_BYTES = 1 << 18  # as browsers take; aiohttp's 8 kB is less than some sites send


def file_system(silence_seconds: float) -> Any:
    import aiohttp
    import fsspec

    client = {
        "timeout": aiohttp.ClientTimeout(sock_connect=silence_seconds, sock_read=silence_seconds),
        "trust_env": True,
        "requote_redirect_url": False,
        "request_class": _request_class(),
        "max_line_size": _MAX_HEADER_BYTES,
        "max_field_size": _MAX_HEADER_BYTES,
    }
    return fsspec.filesystem("http", encoded=True, client_kwargs=client)


def sendable(url: str) -> str:
    """Quote only what cannot be sent at all, since a signature covers the exact text."""
    return quote(os.fsencode(url), safe=string.punctuation)


def headers(system: Any, url: str, method: str) -> Mapping[str, str]:
    """Return the headers of an answer, whose body is not read."""
    from fsspec.asyn import sync

    async def ask() -> Any:
        session = await system.set_session()
        async with session.request(method, system.encode_url(url)) as response:
            if response.status == 404:
                raise FileNotFoundError
            response.raise_for_status()
            return response.headers

    response_headers: Mapping[str, str] = sync(system.loop, ask)
    return response_headers


def is_bad_redirect(error: Exception) -> bool:
    """Return whether a server has redirected to what is not a URL of the web."""
    return isinstance(error, getattr(sys.modules.get("aiohttp"), "RedirectClientError", ()))


@cache
def _request_class() -> type:
    """Return a class of request that makes the target of a redirect sendable too."""
    import aiohttp

    class Request(aiohttp.ClientRequest):  # type: ignore[misc]
        def __init__(self, method: str, url: Any, **options: Any) -> None:
            super().__init__(method, type(url)(sendable(str(url)), encoded=True), **options)

    return Request
