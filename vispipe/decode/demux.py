"""Opens a clip's container with PyAV, in such a way that FFmpeg can read nothing else."""

import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from vispipe.base.errors import InputError
from vispipe.base.files import as_input_errors, open_regular

VideoFile = bytes | str | os.PathLike[str]
# FFmpeg's name for each container that holds its own frames. A playlist names other files.
CONTAINERS = {
    "mov": "MP4, MOV",
    "matroska": "Matroska, WebM",
    "avi": "AVI",
    "flv": "FLV",
    "mpegts": "MPEG-TS",
}
_BUFFER_BYTES = 1 << 18
_STRICT = {"err_detect": "explode"}
# FFmpeg's names and numbers. A matrix that is not stated, which is 2, means BT.601.
_BITS = {"yuv420p": 8, "yuvj420p": 8, "yuv420p10le": 10, "yuv420p12le": 12}
_MATRICES = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601", 9: "bt2020"}
_FULL_RANGE = 2


class Colours(NamedTuple):
    """The arguments of `Planes` that say what its samples mean."""

    matrix: str
    range: str
    bits: int


def pyav() -> Any:
    """Return PyAV, which is an extra and is slow to import."""
    try:
        import av
    except ImportError:
        raise InputError("reading video needs PyAV; install the extra [video]") from None
    return av


def damaged(detail: str) -> InputError:
    return InputError(f"the clip is damaged or cut short: {detail}")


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
def video_stream(
    source: VideoFile, max_pixels: int, guesses_rate: bool = False
) -> Iterator[tuple[Any, IO[bytes]]]:
    """Give the stream that FFmpeg thinks best, as torchcodec does, and its file.

    Only a stream that `guesses_rate` has every packet's duration. FFmpeg's errors become ours.
    """
    av = pyav()
    # The decoder counts a frame's padding too.
    limit = {"max_pixels": str(min(2 * max_pixels + (1 << 20), (1 << 31) - 1))}
    with (
        as_input_errors(),
        io.BytesIO(source) if isinstance(source, bytes) else open_regular(source) as file,
    ):
        # For its guesses FFmpeg decodes several frames. An MP4 leaves nothing to guess.
        guesses_rate &= file.read(8)[4:] != b"ftyp"
        with _opened(file, limit if guesses_rate else limit | {"skip_frame": "all"}) as container:
            stream = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise InputError("it has no video stream")
            if (context := stream.codec_context) is None:
                raise InputError("its video stream is damaged, or PyAV has no decoder for it")
            for other in container.streams:
                if other is not stream:
                    other.discard = av.stream.Discard.all
            # With threads of its own, a decoder may hand on a frame before it has found its errors.
            context.thread_count = 1
            # H.264's decoder marks what it patches up. The others have to be told to stop.
            context.options = limit | ({} if codec_of(stream) == "h264" else _STRICT)
            try:
                yield stream, file
            except av.FFmpegError as error:
                _raise_if_memory(error)
                raise damaged(f"FFmpeg says {error.strerror!r}") from None


def _opened(file: IO[bytes], options: dict[str, str]) -> Any:
    av = pyav()
    allowed = {"format_whitelist": ",".join(CONTAINERS), "protocol_whitelist": "none"}
    # Before version 19, PyAV refuses a title that is not in UTF-8.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    try:
        return av.open(
            _Nameless(file),
            "r",
            options=options,
            container_options=allowed,
            buffer_size=_BUFFER_BYTES,
            **lenient,
        )
    except av.FFmpegError as error:
        _raise_if_memory(error)
        known = ", ".join(CONTAINERS.values())
        raise InputError(f"it is damaged, or not in one of these containers: {known}") from None


def _raise_if_memory(error: Exception) -> None:
    if isinstance(error, MemoryError):
        raise MemoryError from None


def container_of(stream: Any) -> str:
    return str(stream.container.format.name).split(",")[0]


def codec_of(stream: Any) -> str:
    return str(stream.codec_context.codec.canonical_name)


def packets(stream: Any) -> Iterator[Any]:
    """Yield the packets that hold anything, from where the container stands."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


def with_end(packets: Iterable[Any]) -> Iterator[Any]:
    """Yield some packets and then None, which makes a decoder give up the frames that it holds."""
    return itertools.chain(packets, [None])


def time_of(packet: Any) -> int:
    if (time := packet.pts) is None and (time := packet.dts) is None:
        raise damaged("a frame has no time")
    return int(time)


def shown(packet: Any) -> Any:
    """Return a packet whose frame the decoder gives out, even if an edit list hides it."""
    return pyav().Packet(bytes(packet)) if packet.is_discard else packet


def self_contained(stream: Any) -> Callable[[Any], list[Any]]:
    """Return a function that uses a packet up, and gives it as it would be with no container."""
    if (codec := codec_of(stream)) not in ("h264", "hevc"):
        return lambda packet: [packet]
    converter = pyav().BitStreamFilterContext(f"{codec}_mp4toannexb", stream)
    return lambda packet: converter.filter(packet)


def colours_of(frame: Any) -> Colours | None:
    """Return what a frame's planes mean, if they are of a kind that `Planes` takes."""
    name, matrix = frame.format.name, _MATRICES.get(frame.colorspace)
    if name not in _BITS or not matrix:
        return None
    is_full = frame.color_range == _FULL_RANGE or name == "yuvj420p"
    return Colours(matrix, "full" if is_full else "limited", _BITS[name])
