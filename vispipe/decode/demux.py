"""Opens a clip's container with PyAV, in such a way that FFmpeg can read nothing else."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from vispipe.base.errors import InputError
from vispipe.base.files import as_input_errors, open_regular

Source = bytes | str | os.PathLike[str]
# FFmpeg's name for each container that holds its own frames. A playlist names other files.
CONTAINERS = {
    "mov": "MP4, MOV",
    "matroska": "Matroska, WebM",
    "avi": "AVI",
    "flv": "FLV",
    "mpegts": "MPEG-TS",
    "mpeg": "MPEG-PS",
}
_BUFFER_BYTES = 1 << 18


def pyav() -> Any:
    """Return PyAV, which is an extra and is slow to import."""
    try:
        import av
    except ImportError:
        raise InputError("reading video needs PyAV; install the extra [video]") from None
    return av


def damaged(detail: str) -> InputError:
    return InputError(f"the clip is damaged or cut short: {detail}")


@contextmanager
def file_of(source: Source) -> Iterator[IO[bytes]]:
    """Give a clip as a file, which is read only where it is needed."""
    with (
        as_input_errors(),
        io.BytesIO(source) if isinstance(source, bytes) else open_regular(source) as file,
    ):
        yield file


class _Nameless:
    """A file without its name, so that only its content decides what FFmpeg takes it for."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek
        file.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged file may name any place
            return -1


@contextmanager
def video_stream(file: IO[bytes], max_pixels: int) -> Iterator[Any]:
    """Give the stream that FFmpeg thinks best, as torchcodec does. Its errors become ours."""
    av = pyav()
    try:
        container = av.open(
            _Nameless(file),
            "r",
            buffer_size=_BUFFER_BYTES,
            container_options={"format_whitelist": ",".join(CONTAINERS), "protocol_whitelist": ""},
            options=decoder_limit(max_pixels),  # opening may decode a frame
        )
    except (av.FFmpegError, UnicodeError) as error:
        _raise_if_memory(error)
        known = ", ".join(CONTAINERS.values())
        raise InputError(f"it is damaged, or not in one of these containers: {known}") from None
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise InputError("it has no video stream")
        if stream.codec_context is None:
            raise InputError("PyAV has no decoder for its video stream")
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        try:
            yield stream
        except av.FFmpegError as error:
            _raise_if_memory(error)
            raise damaged(f"FFmpeg says {error.strerror!r}") from None


def decoder_limit(max_pixels: int) -> dict[str, str]:
    """Return the option that bounds a decoder's frames. It counts their padding too."""
    return {"max_pixels": str(min(2 * max_pixels + (1 << 20), (1 << 31) - 1))}


def _raise_if_memory(error: Exception) -> None:
    if isinstance(error, MemoryError):
        raise MemoryError from None
