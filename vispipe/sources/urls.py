"""URLs, which fsspec serves. It is optional, so this module alone imports it."""

import errno
import os
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from vispipe.base.errors import ConfigError

SILENCE_SECONDS = 60  # a transfer may take any time, as long as it goes on
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://")
_PASSING_STATUSES = {407, 408, 425, 429, *range(500, 600)}


def is_url(name: str) -> bool:
    return "://" in name and _SCHEME.match(name) is not None


def is_web(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def is_ssh(name: str) -> bool:
    return name.startswith(("sftp://", "ssh://"))


def join(folder: str, name: str) -> str:
    """Return the name of a file in a folder, which is a path or a URL."""
    return f"{folder.removesuffix('/')}/{name}" if is_url(folder) else os.path.join(folder, name)


def without_query(name: str) -> str:
    return name.partition("?")[0] if is_web(name) else name


def plain_name(name: str) -> str:
    """Return a path or a URL in lower case and with no query, to tell its kind by."""
    return without_query(name).lower()


def localized(name: str) -> str:
    """Return a `file://` URL as a path, so that it gets a path's locks and checks."""
    return name.removeprefix("file://")


def require(url: str) -> None:
    """Raise ConfigError unless what serves this kind of URL is installed."""
    scheme = url.partition("://")[0]
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        package = "s3fs" if scheme.startswith("s3") else "fsspec"
        remedy = f"pip install {package}" if package == "s3fs" or error.name == "fsspec" else error
        raise ConfigError(f"{url}: {scheme}:// needs another package: {remedy}") from None
    except ValueError:
        raise ConfigError(f"{url}: fsspec knows no {scheme}://") from None


@contextmanager
def located(url: str) -> Iterator[tuple[Any, str]]:
    """Give a URL's file system and its path there, and turn their failures into OSErrors."""
    require(url)
    import fsspec

    with as_os_errors(url):
        if is_web(url):
            import aiohttp

            timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
            client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
            # A signature covers the exact text, so only what cannot be sent at all is quoted.
            exact = quote(os.fsencode(url), safe=string.punctuation)
            yield fsspec.filesystem("http", encoded=True, client_kwargs=client), exact
        elif is_ssh(url):
            system, path = fsspec.core.url_to_fs(url, timeout=SILENCE_SECONDS)
            system.ftp.get_channel().settimeout(SILENCE_SECONDS)
            yield system, path
        else:
            yield fsspec.core.url_to_fs(url, use_listings_cache=False)  # they grow large, and stale


@contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """Turn the exceptions of a URL's client, which share no base, into OSErrors.

    What is not known to be the file's own fault becomes EIO, which counts as passing.
    """
    try:
        yield
    except FileNotFoundError:
        cause = "the request failed: 404, Not Found" if is_web(url) else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, cause) from None
    except (ConfigError, FileExistsError, MemoryError):
        raise
    except Exception as error:
        cause = f"the request failed: {str(error) or repr(error)}"
        if _is_lasting(error):
            raise OSError(errno.EINVAL, cause) from None
        if is_ssh(url):  # fsspec would hand out the broken connection again
            import fsspec

            fsspec.get_filesystem_class("sftp").clear_instance_cache()
        raise OSError(errno.EIO, cause) from None


def _is_lasting(error: Exception) -> bool:
    if isinstance(status := getattr(error, "status", None), int):
        return status not in _PASSING_STATUSES
    if isinstance(error, PermissionError):
        return "expired" not in str(error)  # credentials that ran out say nothing of the file
    if isinstance(error, OSError):
        return error.errno in (errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)
    return isinstance(error, ValueError)  # the URL is malformed


def open_url(url: str, block_bytes: int) -> tuple[Any, int | None]:
    """Return a URL's open file, and its size if that is known. A web server's cannot seek."""
    with located(url) as (system, path):
        if is_web(url):
            # Given any size, fsspec does not ask for it. Its client notices a cut body by itself.
            return system.open(path, "rb", block_size=0, size=1), None
        file = system.open(path, "rb", block_size=block_bytes)
        return file, file.stat().st_size if is_ssh(url) else getattr(file, "size", None)


def children(url: str) -> list[tuple[str, bool]]:
    """Return the names in a folder, and whether each is a folder. A file has none."""
    with located(url) as (system, path):
        found = system.ls(path, detail=True)
    return [
        (name.rpartition("/")[2], entry["type"] == "directory")
        for entry in found
        if (name := entry["name"].rstrip("/")).strip("/") != path.strip("/")
    ]


def kind(url: str) -> str | None:
    """Return what is at a URL, such as "directory" or "file", or None if nothing is."""
    with suppress(FileNotFoundError), located(url) as (system, path):
        return str(system.info(path)["type"])
    return None
