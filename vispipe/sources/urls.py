"""URLs, which fsspec serves. It is optional, so this module alone imports it."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, cast

from vispipe.base.errors import ConfigError

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://")
_BLOCK_BYTES = 16 << 20


def is_url(name: str) -> bool:
    return "://" in name and _SCHEME.match(name) is not None


def is_web(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def localized(name: str) -> str:
    """A `file://` URL is a path, and gets a path's locks and checks."""
    return name.removeprefix("file://")


def require(url: str) -> None:
    """Raises ConfigError unless what serves this kind of URL is installed."""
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

    with as_os_errors():
        yield fsspec.core.url_to_fs(url, use_listings_cache=False)  # they grow large, and stale


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Each file system raises its own client's exceptions, which share no base."""
    try:
        yield
    except FileNotFoundError as error:
        # Over HTTP, fsspec reports every failure to open as a missing file.
        if (cause := error.__cause__) and is_web(str(error)) and not isinstance(cause, type(error)):
            raise OSError(errno.EIO, f"the request failed: {cause}") from None
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
    except (ConfigError, FileExistsError):
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"the request failed: {str(error) or repr(error)}") from None


def open_url(url: str, seekable: bool = False) -> IO[bytes]:
    """Not every web server answers for a range of bytes, so none is asked to."""
    if seekable and is_web(url):
        return download(url)
    with located(url) as (system, path):
        block = 0 if is_web(url) else _BLOCK_BYTES
        return cast(IO[bytes], system.open(path, "rb", block_size=block))


def download(url: str) -> IO[bytes]:
    """A temporary copy."""
    with ExitStack() as on_failure:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        with open_url(url) as file, as_os_errors():
            shutil.copyfileobj(file, copy)
        copy.seek(0)
        on_failure.pop_all()
    return copy


def children(url: str) -> list[tuple[str, bool]]:
    """The names in a folder, and whether each is a folder. A file has none."""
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
