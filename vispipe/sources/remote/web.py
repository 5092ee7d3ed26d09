"""The client for HTTP, which is fsspec's over aiohttp."""

import os
import string
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any
from urllib.parse import quote

from vispipe.sources.remote.client import Client

_MAX_HEADER_BYTES = 1 << 18  # as browsers take; aiohttp's 8 kB is less than some sites send
# This header tells each request of a chain of redirects where the chain began. It is never sent.
_FIRST_URL = "X-Vispipe-First-Url"


def file_system(client: Client) -> Any:
    return _file_system(client, os.getpid())  # a forked child cannot use its parent's event loop


@cache
def _file_system(client: Client, process: int) -> Any:
    import aiohttp
    import fsspec

    # Who is asking is no secret, so that header follows a redirect anywhere.
    agents = [value for name, value in client.headers if name.lower() == "user-agent"]
    private = [header for header in client.headers if header[0].lower() != "user-agent"]

    async def open_session(**options: Any) -> Any:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # the callers' threads are the limit
            headers={"User-Agent": agents[-1] if agents else _user_agent()},
            timeout=aiohttp.ClientTimeout(sock_connect=client.timeout, sock_read=client.timeout),
            trust_env=True,
            requote_redirect_url=False,
            request_class=_request_class(private),
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            **options,
        )

    return fsspec.filesystem(
        "http", encoded=True, get_client=open_session, skip_instance_cache=True
    )


def _user_agent() -> str:
    try:
        return f"vispipe/{metadata.version('vispipe')}"
    except metadata.PackageNotFoundError:  # it runs from a checkout
        return "vispipe"


def sendable(url: str) -> str:
    """Quote only what cannot be sent at all, since a signature covers the exact text."""
    return quote(os.fsencode(url), safe=string.punctuation)


def get(system: Any, url: str) -> Any:
    """Return the body of an answer as a stream."""
    # Given any size, fsspec does not ask for it. Its client notices a cut body by itself.
    return system.open(url, "rb", block_size=0, size=1, headers={_FIRST_URL: url})


def headers(system: Any, url: str, method: str) -> Mapping[str, str]:
    """Return the headers of an answer, whose body is not read."""
    from fsspec.asyn import sync

    async def ask() -> Any:
        session = await system.set_session()
        request = session.request(method, system.encode_url(url), headers={_FIRST_URL: url})
        async with request as response:
            if response.status == 404:
                raise FileNotFoundError
            response.raise_for_status()
            return response.headers

    response_headers: Mapping[str, str] = sync(system.loop, ask)
    return response_headers


def is_bad_redirect(error: Exception) -> bool:
    """Return whether a server has redirected to what is not a URL of the web."""
    return isinstance(error, getattr(sys.modules.get("aiohttp"), "RedirectClientError", ()))


def _request_class(private: list[tuple[str, str]]) -> type:
    """Return a class of request that makes the target of a redirect sendable too.

    It adds the `private` headers only for the scheme, host and port that were asked first. aiohttp
    itself would pass a header such as `X-Api-Key` on to any host.
    """
    import aiohttp

    class Request(aiohttp.ClientRequest):  # type: ignore[misc]
        def __init__(self, method: str, url: Any, **options: Any) -> None:
            super().__init__(method, type(url)(sendable(str(url)), encoded=True), **options)
            first = type(url)(self.headers.pop(_FIRST_URL, ""), encoded=True)
            if (first.scheme, first.host, first.port) == (url.scheme, url.host, url.port):
                self.headers.update(private)

    return Request
