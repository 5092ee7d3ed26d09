"""Reads users' files, and tells a file's own faults from the machine's transient ones."""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from vispipe.base.errors import InputError, ResourceError

# A 200-megapixel TIFF with four 16-bit samples is 1.6 GB.
MAX_FILE_BYTES = 1 << 32
# A larger file that is not a JPEG is read again when it is decoded, so that a batch of them is
# never in memory at once.
KEPT_FILE_BYTES = 16 << 20
_WITHOUT_WAITING = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
# EIO is among them, since mounted buckets and network disks report a lost connection with it.
_TRANSIENT = {
    *("EAGAIN", "EBUSY", "EDQUOT", "EIO", "EMFILE", "ENFILE", "ENOBUFS", "ENOMEM", "ENOSPC"),
    *("ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN"),
    *("ENETRESET", "ENETUNREACH", "ENOTCONN", "EREMOTEIO", "ESTALE", "ETIMEDOUT"),
}


def is_transient(error: OSError) -> bool:
    """Return whether a failure is the machine's or the network's, and not the file's."""
    return errno.errorcode.get(error.errno or 0) in _TRANSIENT


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Turn a failure to read into an InputError, or a ResourceError if it is transient."""
    try:
        yield
    except OSError as error:
        kind = ResourceError if is_transient(error) else InputError
        raise kind(error.strerror or str(error) or repr(error)) from None
    except MemoryError:
        raise ResourceError("there is not enough memory to read it") from None


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")


def open_regular(path: str | os.PathLike[str], mode: str = "rb") -> IO[bytes]:
    """Open a file, or raise OSError at once for a pipe or a device, which might never answer."""
    try:
        file = open(path, mode, opener=open_descriptor)  # noqa: SIM115 (the caller closes it)
    except ValueError as error:  # no file can have such a name
        raise OSError(errno.EINVAL, str(error)) from None
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "a pipe or a device is in the file's place")
    return file


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Return a file's content, in four system calls where `open` makes eight."""
    with as_input_errors():
        descriptor = open_descriptor(path, os.O_RDONLY)
        try:
            left = os.fstat(descriptor).st_size  # 0 for a pipe or a device, which may never end
            check_file_size(left)
            pieces = []
            while left and (piece := os.read(descriptor, left)):
                pieces.append(piece)
                left -= len(piece)
            return b"".join(pieces)
        finally:
            os.close(descriptor)


def read_all(file: IO[bytes], on_piece: Callable[[int], None] = lambda size: None) -> bytes:
    """Return the rest of a file. It is read in pieces, so that a false size allocates nothing."""
    content = io.BytesIO()  # unlike a join, it never holds the bytes twice
    while piece := file.read(1 << 20):
        check_file_size(content.tell() + len(piece))
        on_piece(content.write(piece))
    return content.getvalue()


def open_descriptor(path: str | os.PathLike[str], flags: int) -> int:
    """Work as `os.open` does, without waiting for a pipe."""
    try:
        return os.open(path, flags | _WITHOUT_WAITING, 0o666)
    except ValueError as error:  # no file can have such a name
        raise OSError(errno.EINVAL, str(error)) from None
