"""Opens a clip's container with PyAV, in such a way that FFmpeg can read nothing else."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

from vispipe.base.errors import InputError
from vispipe.base.files import as_input_errors
from vispipe.decode.video.files import VideoFile, open_file

# FFmpeg's names for the containers that hold their own frames. Playlists, and some formats of
# cameras, name other files, so whatever is not listed here stays shut.
COMMON_CONTAINERS = ("mov", "matroska", "avi", "flv", "mpegts")  # compared with torchcodec
BARE_STREAMS = (
    *("h261", "h263", "h264", "hevc", "vvc", "mpegvideo", "m4v", "av1", "obu", "vc1"),
    *("dirac", "dnxhd", "apv", "cavsvideo", "mjpeg", "jpeg_pipe"),
)
CONTAINERS = (
    *COMMON_CONTAINERS,
    *BARE_STREAMS,
    *("live_flv", "mpeg", "asf", "ogg", "mxf", "gxf", "nut", "ivf", "yuv4mpegpipe", "dv", "rm"),
    *("swf", "wtv", "dhav", "nsv", "nuv", "mpjpeg", "vc1test", "cine", "ser"),
    *("gif", "apng", "webp_anim", "flic", "bink", "smk", "roq"),
)
ENDINGS = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".ismv", ".mj2", ".lrv"),
    *(".mkv", ".mk3d", ".webm", ".avi", ".divx", ".amv", ".flv", ".nut", ".mxf", ".gxf"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".tod", ".mpg", ".mpeg", ".mpe", ".m2p", ".vob"),
    *(".asf", ".wmv", ".dvr-ms", ".wtv", ".ogv", ".ogg", ".ogm", ".rm", ".rmvb", ".dav"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".h266", ".266", ".vvc", ".vc1"),
    *(".m1v", ".m2v", ".mpv", ".h261", ".h263", ".obu", ".ivf", ".y4m", ".dv", ".dif"),
    *(".mjpeg", ".mjpg", ".gif", ".apng", ".avifs"),
)
# How a clip begins. Where a container also serves for stills or audio, more than its name is asked.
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
NO_TIME = -(1 << 63)
# PyAV's classes. It is an extra, so they cannot be imported here.
Packet: TypeAlias = Any
Frame: TypeAlias = Any
_BUFFER_BYTES = 1 << 18
_STRICT = {"err_detect": "explode"}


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


def damage_in(error: Any) -> InputError:
    """Return our error for one of FFmpeg's, or raise MemoryError if it is that."""
    _raise_if_memory(error)
    return damaged(f"FFmpeg says {error.strerror!r}")


def unknown_container() -> InputError:
    return InputError(
        "it is damaged, or not in one of these containers: MP4, MOV, Matroska, WebM, AVI, FLV, "
        "MPEG-TS, MPEG-PS, ASF, Ogg, MXF, GIF, a bare stream, or another that holds its own frames"
    )


class _Nameless:
    """A file without its name, so that only its content decides what FFmpeg takes it for."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read = file.read
        self.tell = file.tell
        self._seek = file.seek
        file.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged file may name any offset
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
    with as_input_errors(), open_file(source) as file:
        # For its guesses FFmpeg decodes several frames. An MP4 leaves nothing to guess.
        is_mp4 = file.read(8)[4:] == b"ftyp"
        options = limit if guesses_rate and not is_mp4 else limit | {"skip_frame": "all"}
        with _opened(file, options) as container:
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
            context.options = limit if codec_of(stream) == "h264" else limit | _STRICT
            try:
                yield stream, file
            except av.FFmpegError as error:
                raise damage_in(error) from None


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
        raise unknown_container() from None


def _raise_if_memory(error: Exception) -> None:
    if isinstance(error, MemoryError):
        raise MemoryError from None


def container_of(stream: Any) -> str:
    return str(stream.container.format.name).split(",")[0]


def codec_of(stream: Any) -> str:
    return str(stream.codec_context.codec.canonical_name)


def packets(stream: Any) -> Iterator[Packet]:
    """Yield the packets that hold anything, from where the container stands."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


def with_end(packets: Iterable[Packet]) -> Iterator[Packet | None]:
    """Yield some packets and then None, which makes a decoder give up the frames that it holds."""
    return itertools.chain(packets, [None])


def time_of(packet: Packet) -> int:
    """Return when a packet is shown, or else when it is decoded, or else NO_TIME."""
    time = packet.pts
    if time is None:
        time = packet.dts
    return NO_TIME if time is None else int(time)


def shown(packet: Packet) -> Packet:
    """Return a packet whose frame the decoder gives out, even if an edit list hides it."""
    return pyav().Packet(bytes(packet)) if packet.is_discard else packet


def frames_of(stream: Any, packet: Packet | None, may_fail: bool = False) -> list[Frame]:
    """Feed the decoder a packet, or None at the end, and return the frames that come out."""
    try:
        return list(stream.codec_context.decode(packet))
    except pyav().FFmpegError as error:
        if may_fail and not isinstance(error, MemoryError):
            return []
        raise


def self_contained(stream: Any) -> Callable[[Packet], list[Packet]]:
    """Return a function that consumes a packet, and gives it as in a bare stream (Annex B)."""
    if (codec := codec_of(stream)) not in ("h264", "hevc"):
        return lambda packet: [packet]
    converter = pyav().BitStreamFilterContext(f"{codec}_mp4toannexb", stream)
    return lambda packet: converter.filter(packet)
