"""Opens a clip: one pass over its packets numbers the frames as torchcodec does."""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode import demux, pillow
from vispipe.decode.demux import Source, damaged

MAX_FRAMES = 1 << 21  # 19 hours at 30 a second
# For each quarter turn against the clock, the EXIF orientation that does the same.
_TURNS = (1, 8, 3, 6)


@dataclass(frozen=True, eq=False)
class Clip:
    """A video stream whose frames have been counted. It keeps no file open."""

    source: Source = field(repr=False)
    count: int
    rate: float  # frames a second, on average
    duration: float  # in seconds
    stored_size: tuple[int, int]
    turn: int  # the EXIF orientation that makes its frames upright
    stamps: Array = field(repr=False)  # each frame's time

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of its upright frames."""
        height, width = self.stored_size
        return (width, height) if self.turn > 4 else (height, width)


def open_clip(content: Source, policy: Input) -> Clip:
    """Return the clip in some bytes or at a path, or raise InputError."""
    with demux.file_of(content) as file, demux.video_stream(file, policy.max_pixels) as stream:
        _check_count(stream.frames)
        if stream.width and stream.height:
            pillow.check_size(stream.height, stream.width, policy)
        stamps, end, first = array("q"), -(1 << 63), None
        for packet in stream.container.demux(stream):
            if first is None:
                first = next(iter(stream.decode(packet)), None)
            if packet.is_corrupt:
                raise damaged(f"packet {len(stamps):,} is incomplete")
            if packet.size and not packet.is_discard:
                stamps.append(stamp := _time_of(packet))
                end = max(end, stamp + (packet.duration or 0))
                _check_count(len(stamps))
        if first is None:
            raise damaged("no frame can be decoded")
        base = stream.time_base
    pillow.check_size(first.height, first.width, policy)
    times = np.sort(stamps)
    duration = end * base.numerator / base.denominator - float(int(times[0]) * base)
    turn = _TURNS[round(first.rotation / 90) % 4] if policy.orientation else 1
    size = first.height, first.width
    return Clip(content, len(times), len(times) / duration, duration, size, turn, times)


def _time_of(packet: Any) -> int:
    if (stamp := packet.dts if packet.pts is None else packet.pts) is None:
        raise damaged("a frame has no time")
    return int(stamp)


def _check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"it has more than {MAX_FRAMES:,} frames, which is the limit")
