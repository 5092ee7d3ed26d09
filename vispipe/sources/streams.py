"""Opens a path or a URL as a file whose failures are InputErrors.

Decompressors take any OSError for damage, and would blame an archive for a broken connection.
"""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import IO, Any

from vispipe.base.errors import ResourceError
from vispipe.base.files import as_input_errors, open_regular
from vispipe.sources import stamps
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import DEFAULT_CLIENT, Client
from vispipe.sources.remote.urls import Stamp

_PIECE_BYTES = 1 << 20
_BUFFER_BYTES = 1 << 16
_AHEAD_BYTES = 16 << 20


@contextmanager
def opened(
    name: str, client: Client = DEFAULT_CLIENT, jumps: bool = False, reads_ahead: bool = True
) -> Iterator[IO[bytes]]:
    """Give a file's stream. Unless the reader `jumps`, it may go back only near the start.

    A reader that wants only scattered parts of a URL's file is slowed if the stream `reads_ahead`.
    """
    file: Any
    size = None
    with as_input_errors():
        if not urls.is_url(name):
            file = open_regular(name)
            stamp = stamps.of_status(os.fstat(file.fileno()))
        else:
            remote = urls.open_url(name, _AHEAD_BYTES if reads_ahead else _BUFFER_BYTES, client)
            stamp = remote.stamp
            if not urls.is_web(name):
                file = remote.file
                size = remote.size
            elif jumps:  # not every web server answers for a range of bytes
                file = _copy(name, remote)
            else:
                file = _Rewindable(remote.file)
    try:
        yield io.BufferedReader(_Guarded(file, name, size, stamp), _BUFFER_BYTES)
    finally:
        with suppress(Exception):  # a broken connection may not close either
            file.close()


def stamp_of(stream: Any) -> Stamp | None:
    """Return the stamp that a file had when it was `opened`. That of a zip's member is no use."""
    guarded: _Guarded = stream.raw
    return None if urls.is_in_zip(guarded.source) else guarded.stamp


def download(url: str) -> IO[bytes]:
    """Return a temporary copy of a URL's file, or raise OSError."""
    return _copy(url, urls.open_url(url, _AHEAD_BYTES))


def _copy(url: str, remote: urls.RemoteFile) -> IO[bytes]:
    with ExitStack() as on_failure:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        with urls.as_os_errors(url), closing(remote.file):
            shutil.copyfileobj(remote.file, copy)
            if copy.tell() < (remote.size or 0):
                raise EOFError("the transfer broke off")
        copy.seek(0)
        on_failure.pop_all()
    return copy


class _Guarded(io.RawIOBase):
    """A file that raises InputError if it cannot be read, or ends before its `size`."""

    def __init__(self, file: Any, source: str, size: int | None, stamp: Stamp) -> None:
        self.file = file
        self.source = source
        self.size = size or 0
        self.stamp = stamp

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self.size:  # a client may answer 0 if its connection is lost
            offset += self.size
            whence = io.SEEK_SET
        self.file.seek(offset, whence)
        return int(self.file.tell())

    def readinto(self, buffer: Any) -> int:
        is_url = urls.is_url(self.source)
        client_errors = urls.as_os_errors(self.source) if is_url else nullcontext()
        with as_input_errors(), client_errors:
            data = self.file.read(len(buffer))
        if not data and self.file.tell() < self.size:
            raise ResourceError("the transfer broke off")
        buffer[: len(data)] = data
        return len(data)


class _Rewindable:
    """A response that seeks forward, and back within its start, as tarfile needs to detect it."""

    def __init__(self, response: Any) -> None:
        self.response = response
        self.close = response.close
        self.start = bytearray()  # the first bytes, which can be read again
        self.position = 0
        self.received = 0

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int) -> None:
        position = offset + (self.position if whence == io.SEEK_CUR else 0)
        has_dropped_bytes = self.received > len(self.start)
        if whence == io.SEEK_END or (has_dropped_bytes and position < self.received):
            raise io.UnsupportedOperation("a download cannot go back")
        self.position = position

    def read(self, size: int) -> bytes:
        while self.received < self.position:
            if not self._receive(min(self.position - self.received, _PIECE_BYTES)):
                return b""
        data = bytes(self.start[self.position : self.position + size])
        if not data:
            data = self._receive(size)
        self.position += len(data)
        return data

    def _receive(self, size: int) -> bytes:
        data: bytes = self.response.read(size)
        if self.received < _PIECE_BYTES:
            self.start += data
        self.received += len(data)
        return data
