"""The output folder at a URL, where a file cannot be extended or locked."""

import json
import logging
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, RLock, Thread
from typing import IO, Any, NamedTuple

from vispipe.base.errors import Error
from vispipe.jobs import layout
from vispipe.sources import streams, urls

RENEW_SECONDS, EXPIRE_SECONDS = 2.0, 30.0
_UPLOAD_SHARE = 0.1  # of the job's time, at most, goes to uploading the manifest again
_log = logging.getLogger("vispipe")


class Bucket(NamedTuple):
    """An output folder at a URL, with the methods of a LocalFolder."""

    name: str

    def sizes(self) -> dict[str, int]:
        with urls.located(self.name) as (system, path):
            found = system.ls(path, detail=True)
        sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in found}
        return {name: size for name, size in sizes.items() if layout.is_own(name)}

    def read(self, name: str) -> bytes:
        with urls.located(f"{self.name}/{name}") as (system, path):
            return bytes(system.cat_file(path))

    def open(self, name: str) -> IO[bytes]:
        """Return a copy of a file, since a running job may replace the file."""
        return streams.download(f"{self.name}/{name}")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), urls.located(f"{self.name}/{name}") as (system, path):
                system.rm_file(path)

    def write(self, name: str, buffers: Iterable[bytes | memoryview]) -> None:
        with urls.located(f"{self.name}/{name}") as (system, path):
            system.pipe_file(path, b"".join(buffers))

    def sync(self) -> None:
        """Do nothing, since an upload that has ended is stored."""

    @contextmanager
    def lock(self) -> Iterator["Lease"]:
        """Keep other runs out, and give the manifest to extend."""
        with tempfile.TemporaryDirectory() as scratch:
            lease = Lease(self, os.path.join(scratch, layout.MANIFEST))
            lease.take()
            try:
                yield lease
            finally:
                lease.release()


class Lease:
    """The right to extend a bucket's manifest, held by changing a file again and again.

    No clocks are compared, since they may differ. The manifest grows in a local `copy`, which
    replaces the stored one from time to time.
    """

    def __init__(self, bucket: Bucket, copy: str) -> None:
        self.bucket, self.copy, self.ended = bucket, copy, Event()
        self.holder = {"host": socket.gethostname(), "pid": os.getpid(), "run": uuid.uuid4().hex}
        self.renewer = Thread(target=self._renew, name="vispipe-lease", daemon=True)
        self.is_ahead, self.due = False, 0.0
        self.renewing = RLock()  # over SFTP, the file is empty while it is being written

    def take(self) -> None:
        if found := self._read():
            self._outwait(found)
        try:
            self._write(0, "overwrite" if found else "create")
        except FileExistsError:
            raise layout.in_use(self.bucket.name) from None
        self.renewer.start()

    def release(self) -> None:
        with suppress(OSError, Error):  # lines are held back only if the job has failed already
            self.flush()
        self.ended.set()
        self.renewer.join()
        with suppress(OSError):  # it then expires
            if self.is_held():
                self.bucket.remove([layout.LOCK])

    def is_held(self) -> bool:
        with self.renewing:
            return self._read().get("run") == self.holder["run"]

    def _outwait(self, found: dict[str, Any]) -> None:
        is_here = found.get("host") == self.holder["host"] and os.path.isdir("/proc/self")
        if is_here and not os.path.exists(f"/proc/{found['pid']}"):
            return
        _log.info(f"{self.bucket.name} is locked; waiting to see whether that run is alive")
        deadline = time.monotonic() + EXPIRE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            if self._read() != found:
                raise layout.in_use(self.bucket.name)

    def _renew(self) -> None:
        count = 0
        while not self.ended.wait(RENEW_SECONDS):
            with suppress(OSError), self.renewing:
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

    def _write(self, count: int, mode: str = "overwrite") -> None:
        with urls.located(f"{self.bucket.name}/{layout.LOCK}") as (system, path):
            if not count and not system.async_impl:  # object stores have no folders to make
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, json.dumps(self.holder | {"count": count}).encode(), mode=mode)

    def truncate(self, size: int) -> None:
        with open(self.copy, "wb") as copy:
            if size:
                with self.bucket.open(layout.MANIFEST) as stored:
                    shutil.copyfileobj(stored, copy)
                copy.truncate(size)
        self.is_ahead = True
        self.flush()

    def append(self, lines: bytes) -> None:
        with open(self.copy, "ab") as copy:
            copy.write(lines)
        self.is_ahead = True
        if time.monotonic() >= self.due:
            self.flush()

    def replace(self, lines: Iterable[bytes]) -> None:
        with open(self.copy, "wb") as copy:
            copy.writelines(lines)
        self.is_ahead = True
        self.flush()

    def flush(self) -> None:
        if not self.is_ahead:
            return
        start = time.monotonic()
        if not self.is_held():
            raise Error(f"another run has taken over {self.bucket.name}")
        with urls.located(f"{self.bucket.name}/{layout.MANIFEST}") as (system, path):
            system.put_file(self.copy, path)
        self.is_ahead, self.due = False, start + (time.monotonic() - start) / _UPLOAD_SHARE
