"""The output folder at a URL, where a file cannot be extended or locked."""

import json
import logging
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from vispipe.base.errors import Error
from vispipe.jobs import layout
from vispipe.jobs.folders import Folder, LocalFolder, Manifest, in_use
from vispipe.sources import urls

RENEW_SECONDS, EXPIRE_SECONDS = 2.0, 30.0
_UPLOAD_SHARE = 0.1  # of the job's time, at most, goes to uploading the manifest again
_log = logging.getLogger("vispipe")


def folder_at(place: str) -> Folder:
    place = urls.localized(place)
    return Bucket(place.rstrip("/")) if urls.is_url(place) else LocalFolder(str(Path(place)))


class Bucket(NamedTuple):
    name: str

    @contextmanager
    def at(self, name: str) -> Iterator[tuple[Any, str]]:
        with urls.as_os_errors():
            system, path = urls.locate(self.name)
            yield system, f"{path}/{name}"

    def sizes(self) -> dict[str, int]:
        with self.at("") as (system, path):
            found = system.ls(path.rstrip("/"), detail=True)
        sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in found}
        return {name: size for name, size in sizes.items() if layout.is_own(name)}

    def read(self, name: str) -> bytes:
        with self.at(name) as (system, path):
            return bytes(system.cat_file(path))

    def open(self, name: str) -> IO[bytes]:
        """A copy, since a running job may replace the file."""
        return urls.download(f"{self.name}/{name}")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), self.at(name) as (system, path):
                system.rm_file(path)

    def write(self, name: str, buffers: Sequence[bytes | memoryview]) -> None:
        with self.at(name) as (system, path):
            system.pipe_file(path, b"".join(buffers))

    def sync(self) -> None:
        """An upload that has ended is stored."""

    @contextmanager
    def lock(self) -> Iterator[Manifest]:
        with _Lease(self) as lease, tempfile.TemporaryDirectory() as scratch:
            manifest = _Uploads(self, lease, os.path.join(scratch, layout.MANIFEST))
            try:
                yield manifest
            except BaseException:
                with suppress(OSError, Error):
                    manifest.flush()
                raise


class _Lease:
    """A file that its holder keeps changing. No clocks are compared, since they may differ."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.ended = bucket, threading.Event()
        self.holder = {"host": socket.gethostname(), "pid": os.getpid(), "run": uuid.uuid4().hex}
        self.renewer = threading.Thread(target=self._renew, name="vispipe-lease", daemon=True)

    def __enter__(self) -> "_Lease":
        if found := self._read():
            self._outwait(found)
            self._write(0)
        else:
            try:
                self._write(0, mode="create")
            except FileExistsError:
                raise in_use(self.bucket.name) from None
        self.renewer.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.ended.set()
        self.renewer.join()
        with suppress(OSError):  # it then expires
            if self.is_held():
                self.bucket.remove([layout.LOCK])

    def is_held(self) -> bool:
        return self._read().get("run") == self.holder["run"]

    def _outwait(self, found: dict[str, Any]) -> None:
        if found.get("host") == self.holder["host"] and _has_ended(found["pid"]):
            return
        _log.info(f"{self.bucket.name} is locked; waiting to see whether that run is alive")
        deadline = time.monotonic() + EXPIRE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            if self._read() != found:
                raise in_use(self.bucket.name)

    def _renew(self) -> None:
        count = 0
        while not self.ended.wait(RENEW_SECONDS):
            with suppress(OSError):
                if not self.is_held():
                    return
                self._write(count := count + 1)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.bucket.read(layout.LOCK)))
        except FileNotFoundError:
            return {}
        except ValueError:
            return {"run": "unknown"}

    def _write(self, count: int, **options: str) -> None:
        with self.bucket.at(layout.LOCK) as (system, path):
            if not count and not system.async_impl:  # object stores have no folders to make
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, json.dumps(self.holder | {"count": count}).encode(), **options)


def _has_ended(pid: int) -> bool:
    return os.path.isdir("/proc/self") and not os.path.exists(f"/proc/{pid}")


class _Uploads:
    """The manifest grows in a local file, which replaces the stored one from time to time."""

    def __init__(self, bucket: Bucket, lease: _Lease, path: str) -> None:
        self.bucket, self.lease, self.path = bucket, lease, path
        self.is_ahead, self.due = False, 0.0

    def truncate(self, size: int) -> None:
        with open(self.path, "wb") as copy:
            if size:
                with self.bucket.open(layout.MANIFEST) as stored:
                    shutil.copyfileobj(stored, copy)
                copy.truncate(size)
        self.is_ahead = True
        self.flush()

    def append(self, lines: bytes) -> None:
        with open(self.path, "ab") as copy:
            copy.write(lines)
        self.is_ahead = True
        if time.monotonic() >= self.due:
            self.flush()

    def flush(self) -> None:
        if not self.is_ahead:
            return
        start = time.monotonic()
        if not self.lease.is_held():
            raise Error(f"another run has taken over {self.bucket.name}")
        with self.bucket.at(layout.MANIFEST) as (system, path):
            system.put_file(self.path, path)
        self.is_ahead, self.due = False, start + (time.monotonic() - start) / _UPLOAD_SHARE
