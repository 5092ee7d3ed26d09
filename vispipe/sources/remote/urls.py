"""URLs, which fsspec serves. It is optional, so it is imported only once there is a URL."""

import errno
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from vispipe.base import redaction
from vispipe.base.errors import ConfigError
from vispipe.sources.remote import web
from vispipe.sources.remote.client import DEFAULT_CLIENT, Client

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_TRANSIENT_STATUSES = {407, 408, 425, 429, *range(500, 600)}
_STATUSES_OF_OLD_SIGNATURES = {400, 401, 403, 410}
# S3's codes for credentials that do not hold. The answer to a HEAD has no body, and so only "400".
_CREDENTIAL_CODES = {
    *("400", "ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"),
    *("SignatureDoesNotMatch", "RequestTimeTooSkewed"),
}
# What fsspec's file systems call the details that change with a file, the most exact first.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "last_modified",
    "modify",
    "created",
)

# A file's size, and the nanosecond of its last change or, at a URL, a checksum of its version.
Stamp = tuple[int, int]


class RemoteFile(NamedTuple):
    file: Any
    size: int | None
    stamp: Stamp
    system: Any  # some file systems close their files once nothing refers to them


def is_url(name: str) -> bool:
    return "://" in name and _SCHEME.match(name) is not None


def is_web(name: str) -> bool:
    return name[:8].lower().startswith(("http://", "https://"))


def is_ssh(name: str) -> bool:
    return name.startswith(("sftp://", "ssh://"))


def requests_at_once(url: str, client: Client = DEFAULT_CLIENT) -> int:
    """Over SSH each has a connection, and OpenSSH drops some of over ten that start at once."""
    return client.downloads or (8 if is_ssh(url) else 32)


def is_in_zip(name: str) -> bool:
    return name.startswith("zip://") and "::" in name


def zip_parts(path: str) -> tuple[str, str]:
    """Return the member and the archive of `zip://MEMBER::ARCHIVE`."""
    member, _, archive = path.removeprefix("zip://").partition("::")
    return member.lstrip("/"), localized(archive)


def outer_file(name: str) -> str:
    """Return the archive that holds a `zip://` path, and any other name as it is."""
    while is_in_zip(name):
        name = zip_parts(name)[1]
    return name


def join(folder: str, name: str) -> str:
    """Return the name of a file in a folder, which is a path or a URL."""
    if is_in_zip(folder):
        member, archive = zip_parts(folder)
        return f"zip://{join(member, name)}::{archive}"
    return f"{folder.removesuffix('/')}/{name}" if is_url(folder) else os.path.join(folder, name)


def without_query(name: str) -> str:
    return name.partition("?")[0] if is_web(name) else name


def plain_name(name: str) -> str:
    """Return a path or a URL in lower case and with no query, to tell its kind by."""
    if "://" not in name:
        return name.lower()
    return (zip_parts(name)[0] if is_in_zip(name) else without_query(name)).lower()


def localized(name: str) -> str:
    """Return a `file://` URL as a path, so that it gets a path's locks and checks."""
    return name.removeprefix("file://")


def require(url: str) -> None:
    """Raise ConfigError unless what serves this kind of URL is installed."""
    scheme = url.partition("://")[0].lower()
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        if scheme.startswith("s3"):
            remedy = "pip install s3fs"
        elif error.name == "fsspec":
            remedy = "pip install fsspec"
        else:
            remedy = str(error)  # fsspec names the package
        raise ConfigError(f"{url}: {scheme}:// needs another package: {remedy}") from None
    except ValueError:
        raise ConfigError(f"{url}: fsspec knows no {scheme}://") from None


@contextmanager
def located(url: str, client: Client = DEFAULT_CLIENT) -> Iterator[tuple[Any, str]]:
    """Give a URL's file system and its path there, and turn their failures into OSErrors."""
    require(url)
    import fsspec

    with as_os_errors(url, client):
        if is_web(url):
            yield web.file_system(client), web.sendable(url)
        elif is_ssh(url):
            system, path = fsspec.core.url_to_fs(url, timeout=client.timeout)
            system.ftp.get_channel().settimeout(client.timeout)
            yield system, path
        else:
            yield fsspec.core.url_to_fs(url, use_listings_cache=False)  # they grow large, and stale


@contextmanager
def as_os_errors(url: str, client: Client = DEFAULT_CLIENT) -> Iterator[None]:
    """Turn the exceptions of a URL's client, which share no base, into OSErrors.

    What is not known to be the file's own fault becomes EIO, which counts as transient.
    """
    try:
        yield
    except FileNotFoundError:
        cause = "the request failed: 404, Not Found" if is_web(url) else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, cause) from None
    except (ConfigError, FileExistsError, MemoryError):
        raise
    except Exception as error:
        cause = f"the request failed: {_public_cause(error, url, client)}"
        if _is_lasting(error, url):
            raise OSError(errno.EINVAL, cause) from None
        if is_ssh(url):  # fsspec would hand out the broken connection again
            import fsspec

            fsspec.get_filesystem_class("sftp").clear_instance_cache()
        raise OSError(errno.EIO, cause) from None


def _public_cause(error: Exception, url: str, client: Client) -> str:
    """Return what a client says, without what it may quote of the URL or of a redirect."""
    if isinstance(status := getattr(error, "status", None), int):
        if status and error.__cause__ is None:
            phrase = redaction.without_queries(client.hidden(str(getattr(error, "message", ""))))
            hint = "; its credentials may have expired" if _is_refused(status, url) else ""
            return f"{status}, {phrase}{hint}"
        return "the answer is malformed" if status else "there are too many redirects"
    if isinstance(error, ValueError) and redaction.has_password(url):  # it may quote any piece
        return "the URL is malformed; a password's special characters must be percent-encoded"
    cause = redaction.without_queries(client.hidden(str(error) or repr(error)))
    return f"{cause}; the credentials may have expired" if _has_bad_credentials(error) else cause


def _is_lasting(error: Exception, url: str) -> bool:
    """Return whether a failure is the file's own. Credentials that ran out say nothing of it."""
    if isinstance(status := getattr(error, "status", None), int):
        return status not in _TRANSIENT_STATUSES and not _is_refused(status, url)
    if _has_bad_credentials(error) or "expired" in str(error).replace(url, "").lower():
        return False
    if isinstance(error, PermissionError):
        return True
    if isinstance(error, OSError):
        return error.errno in (errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)
    return isinstance(error, ValueError) or web.is_bad_redirect(error)  # a URL is malformed


def _is_refused(status: int, url: str) -> bool:
    """Return whether a status may mean that the URL's own signature or password does not hold."""
    if status == 401 and redaction.has_password(url):
        return True
    return status in _STATUSES_OF_OLD_SIGNATURES and redaction.is_signed(url)


def _has_bad_credentials(error: Exception) -> bool:
    response = getattr(error.__cause__, "response", None)  # botocore's, under s3fs's error
    return isinstance(response, dict) and response.get("Error", {}).get("Code") in _CREDENTIAL_CODES


def open_url(url: str, block_bytes: int, client: Client = DEFAULT_CLIENT) -> RemoteFile:
    """Return a URL's open file. A web server's cannot seek."""
    with located(url, client) as (system, path):
        if is_web(url):
            file = web.get(system, path)
            return RemoteFile(file, None, _web_stamp(file.r.headers), system)
        try:
            file = system.open(path, "rb", block_size=block_bytes)
        except PermissionError:
            system.cat_file(path, 0, 1)  # unlike a HEAD, a GET is told why it is refused
            raise
        if is_ssh(url):  # the name may stand for a newer file already
            status = file.stat()
            details = {
                "size": status.st_size,
                "mtime": datetime.fromtimestamp(status.st_mtime, UTC),
            }
        else:
            details = getattr(file, "details", None) or system.info(path)
        return RemoteFile(file, details.get("size"), _stamp(details), system)


def stamp(url: str, has_version: bool, client: Client) -> Stamp:
    """Return the stamp that `open_url` would give, with no download."""
    with located(url, client) as (system, path):
        if not is_web(url):
            return _stamp(system.info(path))
        try:
            return _web_stamp(web.headers(system, path, "HEAD"))
        except Exception as error:
            if not hasattr(error, "status"):
                raise
        # A signature holds for one method. Without a version, a GET would tell too little.
        return _web_stamp(web.headers(system, path, "GET")) if has_version else (0, 0)


def _stamp(details: Mapping[str, Any]) -> Stamp:
    version = next(filter(None, map(details.get, _VERSION_KEYS)), "")
    return int(details.get("size") or 0), zlib.crc32(str(version).encode(errors="replace"))


def _web_stamp(headers: Mapping[str, str]) -> Stamp:
    size = 0 if "Content-Encoding" in headers else headers.get("Content-Length")
    return _stamp({"size": size, "ETag": headers.get("ETag") or headers.get("Last-Modified")})


def children(url: str) -> list[tuple[str, bool]]:
    """Return the names in a folder, and whether each is a folder. A file has none."""
    with located(url) as (system, path):
        listing = system.ls(path, detail=True)
    names = []
    for entry in listing:
        child = entry["name"].rstrip("/")
        if child.strip("/") != path.strip("/"):  # a listing may hold the path itself
            names.append((child.rpartition("/")[2], entry["type"] == "directory"))
    return names


def kind(url: str) -> str | None:
    """Return what is at a URL, such as "directory" or "file", or None if nothing is."""
    with suppress(FileNotFoundError), located(url) as (system, path):
        return str(system.info(path)["type"])
    return None
