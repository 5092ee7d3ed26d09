"""The forms of a video's file. Several threads read one at once, each from its own position."""

import io
import os
import threading
from typing import IO, Any, cast

from vispipe.base.errors import InputError
from vispipe.base.files import as_input_errors, open_regular


class SharedFile:
    """A caller's seekable binary file, which stays open for as long as the caller keeps it so."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        with as_input_errors():
            file.seek(0, os.SEEK_END)
            self.size = file.tell()

    def check(self) -> None:
        if getattr(self._file, "closed", False):
            raise InputError("the file object has been closed")

    def read_at(self, offset: int, count: int) -> bytes:
        self.check()
        with self._lock:
            self._file.seek(offset)
            return self._file.read(count)


class ReopenedFile:
    """A path that is opened anew for each read, so that a paused decoder keeps no file open."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        self._given = path  # a temporary file may last only as long as this object
        self.size, self._modified = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        with as_input_errors(), open_regular(self._path) as file:
            status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        """Raise InputError if the file is no longer the same. A recording may have grown."""
        size, modified = self._stamp()
        if size <= self.size and (size, modified) != (self.size, self._modified):
            raise InputError("the file has changed since it was opened")

    def read_at(self, offset: int, count: int) -> bytes:
        with open_regular(self._path) as file:
            file.seek(offset)
            return file.read(count)


VideoFile = bytes | str | os.PathLike[str] | SharedFile | ReopenedFile


class _Reading(io.RawIOBase):
    """One reader's position in a file."""

    def __init__(self, file: SharedFile | ReopenedFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        if origins[whence] + offset < 0:
            raise ValueError("a position cannot be negative")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._file.size - self._position)
        data = self._file.read_at(self._position, count) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def check_unchanged(source: VideoFile) -> None:
    """Raise InputError if a file is known to have changed, or to have gone, since it was opened."""
    if isinstance(source, SharedFile | ReopenedFile):
        source.check()


def open_file(source: VideoFile) -> IO[bytes]:
    """Return a file object of a reader's own, at the start."""
    if isinstance(source, SharedFile | ReopenedFile):
        return cast(IO[bytes], io.BufferedReader(_Reading(source)))
    return io.BytesIO(source) if isinstance(source, bytes) else open_regular(source)
