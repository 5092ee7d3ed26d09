"""An opened image whose samples are not yet read, and the file that they are read from."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

from vispipe.base.dtypes import Array, DType
from vispipe.base.files import as_input_errors, open_regular, read_file

File = bytes | str | os.PathLike[str]


class StoredSamples(NamedTuple):
    """What a header says of an image, before it is turned upright.

    `read` gives its samples [rows, columns, bands], in either byte order. It takes the ascending
    numbers of the bands that are wanted. If it `reads_bands_apart` it gives those, and else all.
    """

    format: str
    height: int
    width: int
    bands: int
    dtype: DType
    read: Callable[[Sequence[int]], Array]
    exif_orientation: int = 1
    reads_bands_apart: bool = False
    is_bgr: bool = False


@contextmanager
def stream_of(file: File) -> Iterator[IO[bytes]]:
    with (
        as_input_errors(),
        io.BytesIO(file) if isinstance(file, bytes) else open_regular(file) as s,
    ):
        yield s


def bytes_of(file: File) -> bytes:
    return file if isinstance(file, bytes) else read_file(file)


def span_of(file: File, start: int, stop: int) -> bytes | memoryview:
    """Return as much of a part of a file as there is."""
    if isinstance(file, bytes):
        return memoryview(file)[start:stop]
    with stream_of(file) as stream:
        length = stream.seek(0, os.SEEK_END)
        stream.seek(min(start, length))
        return stream.read(max(min(stop, length) - start, 0))
