"""The output folder at a URL, where a file cannot be extended or locked."""

import errno
import json
import logging
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, RLock, Thread
from typing import IO, Any, NamedTuple, TypeVar

from vispipe.base.errors import Error, InputError
from vispipe.base.redaction import redacted
from vispipe.jobs.storage import layout
from vispipe.sources import streams
from vispipe.sources.remote import urls

RENEW_SECONDS = 2.0
EXPIRE_SECONDS = 30.0
_UPLOAD_SHARE = 0.1  # of the job's time, at most, goes to uploading the manifest again
# These show an object only once its upload has ended, and check its bytes themselves.
_OBJECT_STORES = (
    "s3",
    "s3a",
    "r2",
    "gs",
    "gcs",
    "az",
    "abfs",
    "abfss",
    "oss",
    "oci",
    "lakefs",
    "hf",
)
_log = logging.getLogger("vispipe")
T = TypeVar("T")


class Bucket(NamedTuple):
    """An output folder at a URL, with the methods of a LocalFolder."""

    location: str  # the URL as it was given

    def __repr__(self) -> str:
        return f"Bucket({self.name!r})"

    @property
    def name(self) -> str:
        return redacted(self.location)

    @property
    def guards_content(self) -> bool:
        return self.location.partition("://")[0] in _OBJECT_STORES

    def url(self, name: str) -> str:
        """Return a file's URL. A web server's query may sign the whole folder, and stays last."""
        folder = urls.without_query(self.location)
        return urls.join(folder, name) + self.location.removeprefix(folder)

    def shown(self, name: str) -> str:
        return redacted(self.url(name))

    def sizes(self, is_wanted: Callable[[str], bool] = layout.is_own) -> dict[str, int]:
        sizes = _listed(self.location)
        if layout.RESULTS in sizes:
            with suppress(FileNotFoundError):  # in an object store it goes with its last file
                results = _listed(self.url(layout.RESULTS))
                sizes |= {f"{layout.RESULTS}/{name}": size for name, size in results.items()}
        for name in (layout.JOB, layout.MANIFEST):
            if _set_aside(name) in sizes:
                sizes.setdefault(name, sizes[_set_aside(name)])
        return {name: size for name, size in sizes.items() if is_wanted(name)}

    def read(self, name: str) -> bytes:
        def content(url: str) -> bytes:
            with urls.located(url) as (system, path):
                return bytes(system.cat_file(path))

        return self._latest(name, content)

    def open(self, name: str) -> IO[bytes]:
        """Return a copy of a file, since a running job may replace the file."""
        return self._latest(name, streams.download)

    @contextmanager
    def stream(self, name: str, reads_ahead: bool) -> Iterator[IO[bytes]]:
        try:
            with streams.opened(self.url(name), reads_ahead=reads_ahead) as file:
                yield file
        except InputError as error:
            raise OSError(errno.EIO, error.cause) from None

    def _latest(self, name: str, read: Callable[[str], T]) -> T:
        """Read a file or, if its replacement was interrupted, the one that was set aside."""
        try:
            return read(self.url(name))
        except FileNotFoundError:
            if self.guards_content or urls.is_web(self.location):
                raise
            return read(self.url(_set_aside(name)))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), urls.located(self.url(name)) as (system, path):
                system.rm_file(path)

    def write(self, name: str, buffers: Iterable[bytes | memoryview]) -> None:
        self.store(name, lambda system, path: system.pipe_file(path, b"".join(buffers)))

    def store(self, name: str, upload: Callable[[Any, str], None]) -> None:
        """Have a function write a file, which appears whole or not at all."""
        with urls.located(self.url(name)) as (system, path):
            if self.guards_content or system.protocol == "memory":
                upload(system, path)
                return
            folder = path.removesuffix(name)
            partial = layout.partial_name(name)
            upload(system, folder + partial)
            _rename(system, folder, partial, name)

    def move(self, name: str, new_name: str) -> None:
        with urls.located(self.url(name)) as (system, path):
            folder = path.removesuffix(name)
            if self.guards_content:
                system.cp_file(path, folder + new_name)
                system.rm_file(path)
            else:
                _rename(system, folder, name, new_name)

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


def _listed(url: str) -> dict[str, int]:
    with urls.located(url) as (system, path):
        listing = system.ls(path, detail=True)
    return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in listing}


def _set_aside(name: str) -> str:
    return f".{name.rpartition('/')[2]}.old"


def _rename(system: Any, folder: str, name: str, new_name: str) -> None:
    """Rename a file. If a server cannot replace another atomically, lose neither."""
    partial = folder + name
    path = folder + new_name
    aside = folder + _set_aside(new_name)
    if layout.is_result(new_name):
        system.makedirs(folder + layout.RESULTS, exist_ok=True)
    try:
        system.mv(partial, path)
    except OSError:
        if not system.exists(partial):
            raise
        # fsspec asks SFTP for an extension that not every server has.
        rename = system.ftp.rename if "sftp" in system.protocol else system.mv
        if system.exists(path):
            if system.exists(aside):
                system.rm_file(aside)
            rename(path, aside)
        rename(partial, path)
        with suppress(FileNotFoundError):
            system.rm_file(aside)


class Lease:
    """The right to extend a bucket's manifest, held by changing a file again and again.

    No clocks are compared, since they may differ. The manifest grows in a local `copy`, which
    replaces the stored one from time to time.
    """

    def __init__(self, bucket: Bucket, copy: str) -> None:
        self.bucket = bucket
        self.copy = copy
        self.ended = Event()
        self.holder = {"host": socket.gethostname(), "pid": os.getpid(), "run": uuid.uuid4().hex}
        self.renewer = Thread(target=self._renew, name="vispipe-lease", daemon=True)
        self.is_ahead = False  # whether the copy has lines that the stored manifest lacks
        self.due = 0.0  # the time from which `append` uploads it again
        self.renewing = RLock()  # on some servers, the file is away while it is being replaced

    def take(self) -> None:
        if other_lease := self._read():
            self._outwait(other_lease)
        try:
            self._write(0, "overwrite" if other_lease else "create")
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
                self.bucket.remove([layout.LOCK, _set_aside(layout.LOCK)])

    def is_held(self) -> bool:
        with self.renewing:
            return self._read().get("run") == self.holder["run"]

    def _outwait(self, other_lease: dict[str, Any]) -> None:
        is_here = other_lease.get("host") == self.holder["host"] and os.path.isdir("/proc/self")
        if is_here and not os.path.exists(f"/proc/{other_lease['pid']}"):
            return
        _log.info(f"{self.bucket.name} is locked; waiting to see whether that run is alive")
        deadline = time.monotonic() + EXPIRE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            if self._read() != other_lease:
                raise layout.in_use(self.bucket.name)

    def _renew(self) -> None:
        count = 0
        while not self.ended.wait(RENEW_SECONDS):
            with suppress(OSError), self.renewing:
                if not self.is_held():
                    return
                count += 1
                self._write(count)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.bucket.read(layout.LOCK)))
        except FileNotFoundError:
            return {}
        except ValueError:
            return {"run": "unknown"}

    def _write(self, count: int, mode: str = "overwrite") -> None:
        content = json.dumps(self.holder | {"count": count}).encode()
        if mode == "overwrite":
            self.bucket.write(layout.LOCK, [content])
            return
        with urls.located(self.bucket.url(layout.LOCK)) as (system, path):
            if not self.bucket.guards_content:  # object stores have no folders to make
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, content, mode=mode)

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
        partial = f"{self.copy}.part"
        with open(partial, "wb") as copy:
            copy.writelines(lines)
        os.replace(partial, self.copy)
        self.is_ahead = True
        self.flush()

    def flush(self) -> None:
        if not self.is_ahead:
            return
        start = time.monotonic()
        if not self.is_held():
            raise Error(f"another run has taken over {self.bucket.name}")
        self.bucket.store(layout.MANIFEST, lambda system, path: system.put_file(self.copy, path))
        self.is_ahead = False
        self.due = start + (time.monotonic() - start) / _UPLOAD_SHARE
