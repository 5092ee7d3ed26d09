"""The index of a video stream: what one pass finds out about each packet, without decoding it."""

import threading
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.decode.video import demux
from vispipe.decode.video.demux import damaged

MAX_FRAMES = 1 << 21  # 19 hours at 30 a second
# Where a codec's configuration record gives the size of the length before each NAL unit.
_PREFIX_AT = {"h264": 4, "hevc": 21}
_SCANNING = threading.Lock()


class Packets(NamedTuple):
    """A column for each fact of a stream's packets, which are in the order of decoding."""

    times: Array
    decoding_times: Array  # both kinds are demux.NO_TIME where the container has neither
    durations: Array
    sizes: Array
    traits: Array  # those of native/formats/packets.h
    is_key: Array
    is_shown: Array  # whether it has a frame, and no edit list hides that
    is_reconfigured: Array  # the container changes the codec's settings or the palette here
    has_frame: Array  # whether a decoder that has had all the packets before gives one for it
    has_pts: Array  # whether its time is that of showing
    is_join: Array  # another recording or segment begins here

    def have(self, trait: int) -> Array:
        return (self.traits & trait).astype(bool)

    def with_frames(self, has_frame: Array) -> "Packets":
        return self._replace(has_frame=has_frame, is_shown=self.is_shown & has_frame)

    def may_fail(self) -> Array:
        """Return for each packet whether a decoder may refuse it in a clip that is not damaged."""
        groups = self.is_key.cumsum()
        lacks_past = np.isin(groups, [1, *groups[self.is_join]]) & self.have(_native.PACKET_LEADING)
        return np.asarray((groups == 0) | lacks_past | self.have(_native.PACKET_FRAMELESS))

    def entries(self) -> Array:
        """Return the packets at which decoding may start."""
        is_entry = self.is_key & (self.is_reconfigured.cumsum() == 0)
        # Parameter sets last until they are replaced, so a jump must not pass the ones in force.
        if (has_own := self.have(_native.PACKET_PARAMETERS)).any():
            is_entry &= has_own
        return np.flatnonzero(is_entry)

    def dispensable(self) -> Array:
        """Return for each packet whether all the others decode as well without it."""
        layers = self.traits // _native.PACKET_LAYER
        is_spare = self.have(_native.PACKET_DISPENSABLE) & ~self.is_reconfigured
        return np.asarray(is_spare & (layers == layers.max()))


class Scan(NamedTuple):
    packets: Packets
    formats: set[bytes]  # all that the packets themselves set
    keyframe: Any  # the first


def check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"it has more than {MAX_FRAMES:,} frames, which is the limit")


def scan(stream: Any, joins: Sequence[int]) -> Scan:
    """Read a stream's packets, and raise InputError if any is broken or missing.

    `joins` are the offsets in the file at which further segments begin.
    """
    codec, settings = demux.codec_of(stream), stream.codec_context.extradata or b""
    at = _PREFIX_AT.get(codec, len(settings))
    has_prefix = at < len(settings) and not settings.startswith((b"\0\0\1", b"\0\0\0\1"))
    prefix = settings[at] % 4 + 1 if has_prefix else 0
    cells, formats, keyframe, count = array("q"), set[bytes](), None, 0
    marks_no_keys = demux.container_of(stream) == "swf"
    may_have_palette = codec not in _PREFIX_AT
    later_joins, suspects = deque(joins), list[int]()
    with _turn():
        for count, packet in enumerate(demux.packets(stream), 1):
            traits, own_format = _native.inspect_packet(packet, codec, prefix)
            if traits & _native.PACKET_BROKEN:
                raise damaged(f"packet {count - 1:,} is broken")
            if packet.is_corrupt:
                suspects.append(count - 1)
            is_join = False
            while later_joins and (packet.pos or 0) >= later_joins[0]:
                later_joins.popleft()
                is_join = True
            check_count(count)
            if own_format and len(formats) < 2:
                formats.add(own_format)
            is_key = packet.is_keyframe or (count == 1 and marks_no_keys)
            if is_key and keyframe is None:
                keyframe = packet
            time, earlier = demux.time_of(packet), packet.dts
            cells.extend((time, time if earlier is None else earlier, packet.duration or 0))
            is_new = packet.has_sidedata("new_extradata")
            is_new |= may_have_palette and packet.has_sidedata("palette")
            cells.extend((packet.size, traits, is_key, not packet.is_discard, is_new))
            cells.extend((True, packet.pts is not None, is_join))
    entries = stream.index_entries
    if len(entries) > count and (listed := sum(own.size > 0 for own in entries)) > count:
        raise damaged(f"it has {count:,} of the {listed:,} packets that its index lists")
    columns = np.asarray(cells).reshape(-1, len(Packets._fields)).T
    packets = Packets(*columns[:5], *columns[5:].astype(bool))
    packets = packets.with_frames(~packets.have(_native.PACKET_FRAMELESS))
    _check_joins(packets, suspects)
    if keyframe is None or not packets.is_shown.any():
        raise damaged("it has no frame that can be decoded")
    return Scan(packets, formats, keyframe)


def _check_joins(packets: Packets, suspects: list[int]) -> None:
    """Raise InputError for a packet that FFmpeg calls corrupt, unless a join explains that."""
    for number in suspects:
        # Its parser holds a packet back, so the mark may come that much early.
        if not packets.is_join[number : number + 3].any():
            raise damaged(f"packet {number:,} is broken")
    if (is_gap := packets.is_join & ~packets.is_key & (packets.is_key.cumsum() > 0)).any():
        raise damaged(f"some packets are missing before packet {is_gap.argmax():,}")


@contextmanager
def _turn() -> Iterator[None]:
    """Let scans take turns, since together they mostly fight over the GIL.

    The wait is bounded, so that a slow disk does not hold up the others.
    """
    is_mine = _SCANNING.acquire(timeout=1)
    try:
        yield
    finally:
        if is_mine:
            _SCANNING.release()
