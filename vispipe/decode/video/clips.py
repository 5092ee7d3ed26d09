"""Opens a clip: numbers its frames as a full decode does, and finds their size and their times."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import pictures
from vispipe.decode.video import demux, integrity, timeline
from vispipe.decode.video.conversion import Colours, Conversion, orientation_of
from vispipe.decode.video.files import VideoFile
from vispipe.decode.video.packets import Packets, Scan, check_count, scan
from vispipe.decode.video.timeline import Numbering, Undecodable


class Format(NamedTuple):
    """What all the pictures of a stream have in common."""

    codec: str
    size: tuple[int, int]
    colours: Colours
    header: bytes


@dataclass(frozen=True, eq=False)
class Clip:
    """A video stream whose frames have been counted. It keeps no file open."""

    source: VideoFile = field(repr=False)
    policy: Input = field(repr=False)
    container: str  # as FFmpeg names it
    pixel_format: str  # likewise
    conversion: Conversion
    times: Array = field(repr=False)  # f64 [frames], in seconds from the first one's start
    rate: float  # frames a second, on average
    duration: float  # in seconds
    packets: Packets = field(repr=False)
    may_fail: Array = field(repr=False)  # bool [packets], as `Packets.may_fail` gives it
    is_timed: bool  # whether the packets' times find its frames, so that parts can be decoded
    is_regular: bool  # whether it is one recording, with one frame for each packet
    format: Format | None = field(repr=False)  # if it is one that all decoders agree about
    frame_bytes: int  # of its first frame, once that is decoded
    damage: InputError | None  # what follows its last frame, if it was opened in part

    @property
    def count(self) -> int:
        return len(self.times)

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.conversion.size

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of its upright frames."""
        height, width = self.stored_size
        return (width, height) if self.conversion.turn > 4 else (height, width)


def open_clip(content: VideoFile, policy: Input, in_part: bool = False) -> Clip:
    """Return the clip in a file, or raise InputError.

    If it may be opened `in_part`, a damaged file gives the frames that come before its damage.
    """
    with demux.video_stream(content, policy.max_pixels, guesses_rate=True) as (stream, file):
        container = demux.container_of(stream)
        context = stream.codec_context
        if container == "mov":  # in other containers this number may be a placeholder
            check_count(stream.frames)
        if context.height and context.width:
            pictures.check_size(context.height, context.width, policy)
        structure = integrity.check(file, stream)
        if structure.damage and not in_part:
            raise structure.damage
        scanned = scan(stream, structure)
        if container == "jpeg_pipe" and _is_photograph(scanned):
            raise demux.unknown_container()
        if structure.is_open_ended and not scanned.damage:
            scanned = _with_checked_end(content, policy, demux.codec_of(stream), scanned)
        scanned, numbering = _numbered(content, policy, stream, scanned, in_part)
        first = numbering.first_frame
        pictures.check_size(first.height, first.width, policy)
        exif_orientation = orientation_of(first) if policy.orientation else 1
        maps_tones = policy.hdr == "tone-map"
        conversion = Conversion((first.height, first.width), exif_orientation, maps_tones)
        times, rate, duration = timeline.timing(stream, numbering)
        if scanned.damage and (uncertain := timeline.uncertain_frames(stream, numbering)):
            if uncertain >= len(times):
                raise scanned.damage
            duration = float(times[-uncertain - 1] + np.diff(times).min())
            times = times[:-uncertain]
        pixels = first.height * first.width
        return Clip(
            content,
            policy,
            container,
            first.format.name,
            conversion,
            times,
            rate,
            duration,
            packets=numbering.packets,
            may_fail=numbering.packets.may_fail(),
            is_timed=numbering.is_timed,
            is_regular=numbering.is_regular,
            format=_format_of(stream, scanned, numbering, conversion),
            frame_bytes=pixels * 3 // 2 if conversion.colours_of(first) else pixels * 3,
            damage=scanned.damage,
        )


def _numbered(
    source: VideoFile, policy: Input, stream: Any, scanned: Scan, in_part: bool
) -> tuple[Scan, Numbering]:
    """Return the packets up to any that the decoder refuses, and their frames."""
    while in_part or not scanned.damage:
        try:
            return scanned, timeline.number_frames(source, policy, stream, scanned)
        except Undecodable as refusal:
            scanned = scanned.cut(refusal.packet, refusal.damage)
    raise scanned.damage


def _is_photograph(scanned: Scan) -> bool:
    """Return whether a series of JPEGs is one image, perhaps with a preview or a gain map."""
    return len(scanned.packets.sizes) == 1 or b"MPF\0" in bytes(scanned.keyframe)[: 1 << 17]


def _with_checked_end(source: VideoFile, policy: Input, codec: str, scanned: Scan) -> Scan:
    """Return a scan without its last packet if that is cut, which its container cannot tell."""
    packets = scanned.packets
    last = len(packets.traits) - 1
    headers_alone = _native.PACKET_FRAMELESS | _native.PACKET_PARAMETERS
    if packets.traits[-1] & headers_alone == headers_alone:
        return scanned.cut(last, demux.damaged("it ends in the headers of a picture"))
    if codec == "hevc" and _is_last_picture_cut(source, policy, packets):
        return scanned.cut(last, demux.damaged("its last picture is not whole"))
    return scanned


def _is_last_picture_cut(source: VideoFile, policy: Input, packets: Packets) -> bool:
    """Return whether a stream of HEVC is cut within a picture, which FFmpeg rarely notices.

    A whole picture tells where it ends, so it is the same whatever bytes follow it.
    """
    # A leading picture needs the keyframe before its own.
    keyframes = 2 if packets.traits[-1] & _native.PACKET_LEADING else 1
    start = int(packets.entries()[-keyframes:].min(initial=len(packets.times)))
    outcomes = []
    for following in (b"", b"\x5a" * 256):
        with demux.video_stream(source, policy.max_pixels) as (stream, _):
            last = None
            for packet in itertools.islice(demux.packets(stream), start, None):
                if last is not None:
                    demux.frames_of(stream, last, may_fail=True)
                last = packet
            if last is None:
                return False
            data = bytes(last)
            if not _ends_in_a_slice(data):
                return False
            frames = demux.frames_of(stream, demux.pyav().Packet(data + following), may_fail=True)
            frames += demux.frames_of(stream, None)
            pixels = [frame.to_ndarray(format="rgb24", threads=1) for frame in frames]
            outcomes.append([rgb.tobytes() for rgb in pixels])
    return outcomes[0] != outcomes[1]


def _ends_in_a_slice(packet: bytes) -> bool:
    _, _, last_unit = packet.rpartition(b"\0\0\1")
    return last_unit[:1] < b"\x40"  # HEVC's NAL unit types below 32 are slices


def _format_of(
    stream: Any, scanned: Scan, numbering: Numbering, conversion: Conversion
) -> Format | None:
    """Return the stream's format, if it never changes and all decoders agree about it."""
    codec = demux.codec_of(stream)
    packets = scanned.packets
    colours = conversion.colours_of(numbering.first_frame)
    if not colours or not numbering.is_timed or packets.is_reconfigured.any():
        return None
    (keyframe,) = demux.self_contained(stream)(scanned.keyframe)
    traits, header = _native.inspect_packet(keyframe, codec, 0)
    is_unusual = traits & _native.PACKET_UNUSUAL or packets.have(_native.PACKET_UNUSUAL).any()
    if is_unusual or not header or scanned.formats - {header}:
        return None
    return Format(codec, conversion.size, colours, header)
