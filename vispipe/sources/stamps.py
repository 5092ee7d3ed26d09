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


def of_status(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def of_path(path: str) -> Stamp | None:
    """Return a local file's stamp, or None if there is no such file."""
    with suppress(OSError, ValueError):
        return of_status(os.stat(path))
    return None


def after_reading(paths: list[str], since: int) -> dict[str, Stamp]:
    """Return the stamps of local files that were read at some time from the nanosecond `since` on.

    If one was written meanwhile, either content may have been read, so it gets no time.
    """
    pairs = zip(paths, _native.file_stamps(paths), strict=True)  # it gives the GIL up only once
    stamps = {path: stamp for path, quick in pairs if (stamp := quick or of_path(path))}
    now = time.time_ns()
    return {
        path: (stamp[0], 0) if since <= stamp[1] <= now else stamp for path, stamp in stamps.items()
    }


def has_changed(file: str, recorded: Stamp | None, client: Client = DEFAULT_CLIENT) -> bool:
    """Return whether a file is not what it was, or raise OSError if it cannot be reached."""
    file = urls.outer_file(file)
    if not urls.is_url(file):
        return recorded not in (None, of_status(os.stat(file)))
    if recorded is None:
        return False
    now = urls.stamp(file, has_version=recorded[1] != 0, client=client)
    # A server need not tell both, and 0 stands for what it did not.
    return any(old != new for old, new in zip(recorded, now, strict=True) if old and new)
