"""Opens a clip's container with PyAV, in such a way that FFmpeg can read nothing else."""

import io
import itertools
import os
import re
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
ENDINGS = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".ismv", ".mj2", ".lrv"),
    *(".mkv", ".mk3d", ".webm", ".avi", ".divx", ".amv", ".flv", ".nut", ".mxf", ".gxf"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".tod", ".mpg", ".mpeg", ".mpe", ".m2p", ".vob"),
    *(".asf", ".wmv", ".dvr-ms", ".wtv", ".ogv", ".ogg", ".ogm", ".rm", ".rmvb", ".dav"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".h266", ".266", ".vvc", ".vc1"),
    *(".m1v", ".m2v", ".mpv", ".h261", ".h263", ".obu", ".ivf", ".y4m", ".dv", ".dif"),
    *(".mjpeg", ".mjpg", ".gif", ".apng", ".avifs"),
)
# How a clip begins. Where a container also serves for stills or sound, more than its name is asked.
_SIGNATURES = (
    rb"\0...ftyp(?!avif|avci|hei[cxms]|mif[123]|jp[2xe]|jxl |crx |M4[ABP] |F4[AB] )",
    rb"\0...(?:moov|mdat|moof|wide|free|skip|pnot)",
    rb"\x1a\x45\xdf\xa3",  # Matroska
    rb"RIFF....A(?:VI|MV) ",
    rb"FLV\x01[\x01\x05]",
    rb"(?!GIF8)(?=.*\0)(?:(?:G.{187}){4}|(?:.{4}G.{187}){4}|(?:G.{203}){4})",  # MPEG-TS
    rb"\0\0\x01(?:\xba[\x21-\x2f\x44-\x7f]|\xb3.{3}[\x11-\xe8]|\xb0.\0\0\x01)",  # MPEG-1, 2, 4
    rb"\0?\0\0\x01(?:[\x27\x47\x67][BMXdnz\xf4]|\x09.\0\0|[\x40\x46]\x01)",  # H.264, HEVC
    rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # ASF
    rb"OggS\0.*(?:\x80theora|OVP80|\x01video|BBCD\0)",
    rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02",  # MXF
    rb"YUV4MPEG2 [WHFIAC]\S+ ",
    rb"DKIF\0\0",  # IVF
    rb"\x12\0\x0a",  # AV1
    rb"nut/multimedia container\0",
    rb"\.RMF\0",
    rb"\x1f\x07\0[\x3f\xbf]",  # DV
    rb"DHAV[\xf0-\xfd]\0",
    rb"\xb7\xd8\0\x20\x37\x49\xda\x11",  # WTV
    rb"GIF89a.*\x21\xff\x0bNETSCAPE2\.0",
    rb"\x89PNG\r\n\x1a\n.*\0\0\0\x08acTL",
)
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


def looks_like_video(head: bytes) -> bool:
    """Return whether a file's first 4,096 bytes are those of a clip."""
    return any(re.match(signature, head, re.DOTALL) for signature in _SIGNATURES)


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
