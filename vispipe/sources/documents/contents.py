"""A file in memory or on a disk, of which only some parts are read."""

import io
import os
from typing import IO, NamedTuple

from vispipe.base.files import as_input_errors, open_regular
from vispipe.decode import tiff_pages
from vispipe.decode.tiff_pages import Tiff
from vispipe.sources import kinds, stamps
from vispipe.sources.remote.urls import Stamp


class Content(NamedTuple):
    """An open file, whose failures are InputErrors."""

    file: IO[bytes]
    size: int
    stamp: Stamp | None = None

    @classmethod
    def of_bytes(cls, data: bytes) -> "Content":
        return cls(io.BytesIO(data), len(data))

    @classmethod
    def of_path(cls, path: str) -> "Content":
        with as_input_errors():
            file = open_regular(path)
            status = os.fstat(file.fileno())
        return cls(file, status.st_size, stamps.of_status(status))

    def read(self, offset: int, length: int) -> bytes:
        with as_input_errors():
            self.file.seek(offset)
            return self.file.read(length)

    def head(self) -> bytes:
        return self.read(0, kinds.HEAD_BYTES)

    def tiff(self) -> Tiff | None:
        return Tiff(self.read, self.size) if self.read(0, 4) in tiff_pages.SIGNATURES else None

    def close(self) -> None:
        self.file.close()
