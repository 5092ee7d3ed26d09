"""The output folder on a disk: atomic writes, and a manifest that one run at a time may extend."""

import errno
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from vispipe.base.errors import ConfigError
from vispipe.jobs import layout

_log = logging.getLogger("vispipe")


class Manifest(Protocol):
    def truncate(self, size: int) -> None: ...
    def append(self, lines: bytes) -> None: ...

    def flush(self) -> None:
        """Store any lines that were held back."""


class Folder(Protocol):
    """Every failure is an OSError."""

    @property
    def name(self) -> str: ...
    def sizes(self) -> dict[str, int]: ...
    def read(self, name: str) -> bytes: ...
    def open(self, name: str) -> IO[bytes]: ...
    def remove(self, names: Iterable[str]) -> None: ...

    def write(self, name: str, buffers: Sequence[bytes | memoryview]) -> None:
        """The file appears whole or not at all."""

    def sync(self) -> None:
        """Make the files written so far outlast a power cut."""

    def lock(self) -> AbstractContextManager[Manifest]:
        """Raises ConfigError if another run has the folder."""


def in_use(folder: str) -> ConfigError:
    return ConfigError(f"{folder} is in use by another run")


class LocalFolder(NamedTuple):
    name: str

    def sizes(self) -> dict[str, int]:
        """Of the files with a job's names."""
        sizes = {}
        for name in filter(layout.is_own, os.listdir(self.name)):
            with suppress(FileNotFoundError):  # a running job has renamed it
                sizes[name] = Path(self.name, name).stat().st_size
        return sizes

    def read(self, name: str) -> bytes:
        return Path(self.name, name).read_bytes()

    def open(self, name: str) -> IO[bytes]:
        return Path(self.name, name).open("rb")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            Path(self.name, name).unlink(missing_ok=True)

    def write(self, name: str, buffers: Sequence[bytes | memoryview]) -> None:
        partial = os.path.join(self.name, layout.partial_name(name))
        try:
            with open(partial, "xb", buffering=0) as file:
                _write_through(file, buffers)
            os.replace(partial, os.path.join(self.name, name))
        except BaseException:
            Path(partial).unlink(missing_ok=True)
            raise

    def sync(self) -> None:
        if sys.platform == "win32":
            return
        descriptor = os.open(self.name, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts sync only files
                raise
        finally:
            os.close(descriptor)

    @contextmanager
    def lock(self) -> Iterator[Manifest]:
        """The lock is on the manifest, which is never replaced. It ends with the process."""
        os.makedirs(self.name, exist_ok=True)
        with open(Path(self.name, layout.MANIFEST), "ab", buffering=0) as file:
            try:
                _lock(file)
            except BlockingIOError:
                raise in_use(self.name) from None
            except OSError:
                _log.warning(f"{self.name} cannot be locked: start no second run on it")
            yield _LocalManifest(file)


class _LocalManifest(NamedTuple):
    file: IO[bytes]

    def truncate(self, size: int) -> None:
        self.file.truncate(size)
        os.fsync(self.file.fileno())

    def append(self, lines: bytes) -> None:
        _write_through(self.file, [lines])

    def flush(self) -> None:
        """None are held back."""


def _write_through(file: IO[bytes], buffers: Sequence[bytes | memoryview]) -> None:
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            rest = rest[file.write(rest) :]
    os.fsync(file.fileno())


def _lock(file: IO[bytes]) -> None:
    if sys.platform == "win32":
        raise OSError("no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
