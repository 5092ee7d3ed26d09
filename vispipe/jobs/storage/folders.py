"""The output folder on a disk: atomic writes, and a manifest that one run at a time may extend."""

import errno
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from vispipe.base.files import open_regular
from vispipe.jobs.storage import layout
from vispipe.jobs.storage.buckets import Bucket, Lease
from vispipe.sources.remote import urls

_log = logging.getLogger("vispipe")


def folder_at(location: str) -> "Folder":
    location = urls.localized(location)
    return (
        Bucket(location.rstrip("/")) if urls.is_url(location) else LocalFolder(str(Path(location)))
    )


class LocalFolder(NamedTuple):
    """An output folder on a disk. As with a Bucket, every failure to use it is an OSError."""

    name: str

    @property
    def location(self) -> str:
        return self.name

    @property
    def guards_content(self) -> bool:
        """Whether the store itself makes sure that a file's bytes stay as they were written."""
        return False

    def shown(self, name: str) -> str:
        """Return a file's path, for a message."""
        return urls.join(self.name, name)

    def sizes(self, is_wanted: Callable[[str], bool] = layout.is_own) -> dict[str, int]:
        """Return the sizes of the files that have a job's names, also among its results."""
        names = os.listdir(self.name)
        if os.path.isdir(results := os.path.join(self.name, layout.RESULTS)):
            with suppress(PermissionError):  # it is then another program's
                names += [f"{layout.RESULTS}/{name}" for name in os.listdir(results)]
        sizes = {}
        for name in filter(is_wanted, names):
            with suppress(FileNotFoundError):  # a running job has renamed it
                sizes[name] = Path(self.name, name).stat().st_size
        return sizes

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def open(self, name: str) -> IO[bytes]:
        return open_regular(Path(self.name, name))

    def stream(self, name: str, reads_ahead: bool) -> IO[bytes]:
        """Give a shard, to be read from its start."""
        return self.open(name)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            Path(self.name, name).unlink(missing_ok=True)

    def write(self, name: str, buffers: Iterable[bytes | memoryview]) -> None:
        """Store a file, which appears whole or not at all."""
        partial = layout.partial_name(name)
        try:
            with open(os.path.join(self.name, partial), "xb") as file:
                _write_through(file, buffers)
            self.move(partial, name)
        except BaseException:
            self.remove([partial])
            raise

    def move(self, name: str, new_name: str) -> None:
        """Rename a file, which replaces any other atomically."""
        if layout.is_result(new_name):
            Path(self.name, layout.RESULTS).mkdir(exist_ok=True)
        os.replace(os.path.join(self.name, name), os.path.join(self.name, new_name))

    def sync(self) -> None:
        """Make the files written so far outlast a power cut."""
        if sys.platform == "win32":
            return
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            _sync_folder(os.path.join(self.name, layout.RESULTS, ""))
        _sync_folder(self.name)

    @contextmanager
    def lock(self) -> Iterator["_LocalManifest"]:
        """Keep other runs out, by a lock on the manifest that ends with the process."""
        os.makedirs(self.name, exist_ok=True)
        with ExitStack() as stack:
            file = stack.enter_context(open_regular(Path(self.name, layout.MANIFEST), "ab"))
            try:
                _lock(file)
            except BlockingIOError:
                raise layout.in_use(self.name) from None
            except OSError:
                _log.warning(f"{self.name} cannot be locked: start no second run on it")
            yield _LocalManifest(self, file, stack)


@dataclass
class _LocalManifest:
    folder: LocalFolder
    file: IO[bytes]
    locks: ExitStack

    def truncate(self, size: int) -> None:
        self.file.truncate(size)
        os.fsync(self.file.fileno())

    def append(self, lines: bytes) -> None:
        _write_through(self.file, [lines])

    def replace(self, lines: Iterable[bytes]) -> None:
        """Replace the manifest atomically."""
        if sys.platform == "win32":  # an open file cannot be replaced there, and it holds no lock
            self.file.close()
        self.folder.write(layout.MANIFEST, lines)
        self.file = self.locks.enter_context(self.folder.lock()).file
        self.folder.sync()

    def flush(self) -> None:
        """Do nothing, since no line is held back."""


Folder = LocalFolder | Bucket
Manifest = _LocalManifest | Lease


def successes(folder: Folder) -> Iterator[tuple[str, layout.Line]]:
    """Yield the shard and the line of each input that the manifest records as done."""
    with folder.open(layout.MANIFEST) as file:
        for _, line in layout.decode_lines(file):
            if line and line.shard:
                yield line.shard, line


def _write_through(file: IO[bytes], buffers: Iterable[bytes | memoryview]) -> None:
    file.writelines(buffers)
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts sync only files
            raise
    finally:
        os.close(descriptor)


def _lock(file: IO[bytes]) -> None:
    if sys.platform == "win32":
        raise OSError("no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
