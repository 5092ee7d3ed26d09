"""Stamps, which show that a file has changed: its size, and its time or its version."""

import os
import time
from contextlib import suppress

from vispipe.base import _native
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import DEFAULT_CLIENT, Client
from vispipe.sources.remote.urls import Stamp


def is_remote(file: str) -> bool:
    return urls.is_url(urls.outer_file(file))


def after_reading(path: str, since: int) -> Stamp | None:
    """Return the stamp of a local file that was read at some time from the nanosecond `since` on.

    If it was written meanwhile, either content may have been read, so it gets no time.
    """
    return all_after_reading([path], since).get(path)


def all_after_reading(paths: list[str], since: int) -> dict[str, Stamp]:
    """Work as `after_reading` does, and give the GIL up once for all the files."""
    found = zip(paths, _native.file_stamps(paths), strict=True)
    stamps = {path: stamp for path, quick in found if (stamp := quick or _stamp_of(path))}
    now = time.time_ns()
    return {
        path: (stamp[0], 0) if since <= stamp[1] <= now else stamp for path, stamp in stamps.items()
    }


def _stamp_of(path: str) -> Stamp | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None


def has_changed(file: str, recorded: Stamp | None, client: Client = DEFAULT_CLIENT) -> bool:
    """Return whether a file is not what it was, or raise OSError if it cannot be reached."""
    file = urls.outer_file(file)
    if not urls.is_url(file):
        status = os.stat(file)
        return recorded not in (None, (status.st_size, status.st_mtime_ns))
    if recorded is None:
        return False
    now = urls.stamp(file, has_version=recorded[1] != 0, client=client)
    # A server need not tell both, and 0 stands for what it did not.
    return any(old != new for old, new in zip(recorded, now, strict=True) if old and new)
