"""Opens a clip: numbers its frames as torchcodec does, and finds their size and their rate."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode import demux, pillow, wholeness
from vispipe.decode.demux import Colours, VideoFile, damaged
from vispipe.decode.packets import Packets, Scan, check_count, scan

# For each quarter turn against the clock, the EXIF orientation that does the same.
_TURNS = (1, 8, 3, 6)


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
    count: int
    rate: float  # frames a second, on average
    duration: float  # in seconds
    stored_size: tuple[int, int]
    turn: int  # the EXIF orientation that makes its frames upright
    pixel_format: str  # as FFmpeg names it
    packets: Packets = field(repr=False)
    is_timed: bool  # whether the packets' times give the order of their frames
    format: Format | None = field(repr=False)  # if it is one that all decoders agree about

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of its upright frames."""
        height, width = self.stored_size
        return (width, height) if self.turn > 4 else (height, width)


def open_clip(content: VideoFile, policy: Input) -> Clip:
    """Return the clip in some bytes or at a path, or raise InputError."""
    with demux.video_stream(content, policy.max_pixels, guesses_rate=True) as (stream, file):
        check_count(stream.frames)
        context = stream.codec_context
        if context.height and context.width:
            pillow.check_size(context.height, context.width, policy)
        wholeness.check(file, stream)
        found = scan(stream)
        # PyAV tells the rotation only of a decoded frame.
        frames = context.decode(demux.shown(found.keyframe)) + context.decode(None)
        if not frames:
            raise damaged("its first keyframe cannot be decoded")
        first, packets = frames[0], found.packets
        pillow.check_size(first.height, first.width, policy)
        count = int(packets.is_shown.sum())
        rate, duration = _timing(stream, packets, count)
        return Clip(
            content,
            count,
            rate,
            duration,
            stored_size=(first.height, first.width),
            turn=_TURNS[round(first.rotation / 90) % 4] if policy.orientation else 1,
            pixel_format=first.format.name,
            packets=packets,
            is_timed=_is_timed(packets, bool(context.has_b_frames), demux.container_of(stream)),
            format=_format_of(stream, found, first),
        )


def _timing(stream: Any, packets: Packets, count: int) -> tuple[float, float]:
    """Return the rate and the duration, with the roundings of torchcodec."""
    base, times = stream.time_base, packets.times[packets.is_shown]
    start, end = (
        float(ticks) * base.numerator / base.denominator
        for ticks in (times.min(), (times + packets.durations[packets.is_shown]).max())
    )
    if end > start:
        return count / (end - start), end - start
    if not (rate := float(stream.average_rate or stream.guessed_rate or 0)):
        raise InputError("it has no frame rate")
    return rate, count / rate


def _is_timed(packets: Packets, has_b_frames: bool, container: str) -> bool:
    """Return whether times can be trusted. AVI stores none, and some muxers just count packets."""
    if len(np.unique(packets.times)) < len(packets.times):
        return False
    may_reorder = has_b_frames or packets.dispensable().any()
    return not may_reorder or (container != "avi" and bool((np.diff(packets.times) < 0).any()))


def _format_of(stream: Any, found: Scan, first: Any) -> Format | None:
    codec, colours, packets = demux.codec_of(stream), demux.colours_of(first), found.packets
    if not colours or first.interlaced_frame or packets.is_reconfigured.any():
        return None
    (keyframe,) = demux.self_contained(stream)(found.keyframe)
    traits, header = _native.inspect_packet(keyframe, codec, 0)
    is_unusual = traits & _native.PACKET_UNUSUAL or packets.have(_native.PACKET_UNUSUAL).any()
    if is_unusual or not header or found.formats - {header}:
        return None
    return Format(codec, (first.height, first.width), colours, header)
