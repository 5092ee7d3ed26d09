"""Reads users' files."""

import os
from typing import IO

from vispipe.base.errors import InputError

# A 200-megapixel TIFF with four 16-bit samples is 1.6 GB.
MAX_FILE_BYTES = 1 << 32
_READ_WITHOUT_WAITING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Return a file's content, in four system calls where `open` makes eight."""
    try:
        descriptor = os.open(path, _READ_WITHOUT_WAITING)
        try:
            left = os.fstat(descriptor).st_size  # pipes and devices have none, and no end
            if left > MAX_FILE_BYTES:
                raise InputError(f"the file has {left:,} bytes; the limit is {MAX_FILE_BYTES:,}")
            pieces = []
            while left and (piece := os.read(descriptor, left)):
                pieces.append(piece)
                left -= len(piece)
            return b"".join(pieces)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise InputError(getattr(error, "strerror", None) or str(error)) from None


def read_stream(file: IO[bytes]) -> bytes:
    """Return the rest of a stream, read in pieces so that an endless one is refused."""
    pieces, total = [], 0
    while piece := file.read(16 << 20):
        pieces.append(piece)
        if (total := total + len(piece)) > MAX_FILE_BYTES:
            raise InputError(f"the file has over {MAX_FILE_BYTES:,} bytes, which is the limit")
    return b"".join(pieces)
