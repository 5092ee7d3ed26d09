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
    """A column [packets] for each fact of a stream's packets, in the order of decoding.

    The first five are i64, and the others bool. Times are in the stream's time base.
    """

    times: Array
    decoding_times: Array  # both kinds are demux.NO_TIME where the container has neither
    durations: Array
    sizes: Array  # in bytes
    traits: Array  # the flags of native/formats/packets.h
    is_key: Array
    is_shown: Array  # whether it has a frame, and no edit list hides that
    is_reconfigured: Array  # the container changes the codec's settings or the palette here
    has_frame: Array  # whether a decoder that has had all the packets before gives one for it
    has_pts: Array  # whether its time is that of showing
    is_join: Array  # another recording or segment begins here

    def have(self, trait: int) -> Array:
        """Return bool [packets]: whether each has this trait."""
        return (self.traits & trait).astype(bool)

    def with_frames(self, has_frame: Array) -> "Packets":
        """Return a copy in which only the packets in `has_frame`, bool [packets], give frames."""
        return self._replace(has_frame=has_frame, is_shown=self.is_shown & has_frame)

    def may_fail(self) -> Array:
        """Return bool [packets]: whether a decoder may refuse each, although the clip is valid."""
        groups = self.is_key.cumsum()
        begins_recording = np.isin(groups, [1, *groups[self.is_join]])
        lacks_past = begins_recording & self.have(_native.PACKET_LEADING)
        return np.asarray((groups == 0) | lacks_past | self.have(_native.PACKET_FRAMELESS))

    def entries(self) -> Array:
        """Return i64 [entries]: the numbers of the packets at which decoding may start."""
        is_entry = self.is_key & (self.is_reconfigured.cumsum() == 0)
        # Parameter sets last until they are replaced, so a jump must not pass the ones in force.
        has_parameters = self.have(_native.PACKET_PARAMETERS)
        if has_parameters.any():
            is_entry &= has_parameters
        return np.flatnonzero(is_entry)

    def dispensable(self) -> Array:
        """Return bool [packets]: whether all the others decode as well without each."""
        layers = self.traits // _native.PACKET_LAYER
        is_spare = self.have(_native.PACKET_DISPENSABLE) & ~self.is_reconfigured
        return np.asarray(is_spare & (layers == layers.max()))


class Scan(NamedTuple):
    """What one pass over a stream has read."""

    packets: Packets
    formats: set[bytes]  # the headers that the packets themselves set; two at most
    keyframe: Any  # the first


def check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"it has more than {MAX_FRAMES:,} frames, which is the limit")


def scan(stream: Any, joins: Sequence[int]) -> Scan:
    """Read a stream's packets, and raise InputError if any is broken or missing.

    `joins` are the offsets in the file at which further segments begin.
    """
    codec = demux.codec_of(stream)
    prefix = _prefix_bytes(codec, stream.codec_context.extradata or b"")
    cells = array("q")  # for each packet, the fields of `Packets`
    formats = set[bytes]()
    keyframe = None
    count = 0
    marks_no_keys = demux.container_of(stream) == "swf"
    may_have_palette = codec not in _PREFIX_AT
    later_joins = deque(joins)
    suspects = list[int]()
    with _scan_lock():
        for count, packet in enumerate(demux.packets(stream), 1):
            traits, header = _native.inspect_packet(packet, codec, prefix)
            if traits & _native.PACKET_BROKEN:
                raise damaged(f"packet {count - 1:,} is broken")
            if packet.is_corrupt:
                suspects.append(count - 1)
            is_join = False
            while later_joins and (packet.pos or 0) >= later_joins[0]:
                later_joins.popleft()
                is_join = True
            check_count(count)
            if header and len(formats) < 2:
                formats.add(header)
            is_key = packet.is_keyframe or (count == 1 and marks_no_keys)
            if is_key and keyframe is None:
                keyframe = packet
            time = demux.time_of(packet)
            decoding_time = time if packet.dts is None else packet.dts
            cells.extend((time, decoding_time, packet.duration or 0, packet.size, traits))
            is_reconfigured = packet.has_sidedata("new_extradata")
            if may_have_palette and packet.has_sidedata("palette"):
                is_reconfigured = True
            is_shown = not packet.is_discard
            has_pts = packet.pts is not None
            cells.extend((is_key, is_shown, is_reconfigured, True, has_pts, is_join))
    entries = stream.index_entries
    if len(entries) > count:
        listed = sum(entry.size > 0 for entry in entries)
        if listed > count:
            raise damaged(f"it has {count:,} of the {listed:,} packets that its index lists")
    columns = np.asarray(cells).reshape(-1, len(Packets._fields)).T
    packets = Packets(*columns[:5], *columns[5:].astype(bool))
    packets = packets.with_frames(~packets.have(_native.PACKET_FRAMELESS))
    _check_joins(packets, suspects)
    if keyframe is None or not packets.is_shown.any():
        raise damaged("it has no frame that can be decoded")
    return Scan(packets, formats, keyframe)


def _prefix_bytes(codec: str, settings: bytes) -> int:
    """Return the size of the length before each NAL unit, or 0 if the packets have none."""
    at = _PREFIX_AT.get(codec, len(settings))
    if at >= len(settings) or settings.startswith((b"\0\0\1", b"\0\0\0\1")):
        return 0
    return settings[at] % 4 + 1


def _check_joins(packets: Packets, suspects: list[int]) -> None:
    """Raise InputError for a packet that FFmpeg calls corrupt, unless a join explains that."""
    for number in suspects:
        # Its parser holds a packet back, so the mark may come that much early.
        if not packets.is_join[number : number + 3].any():
            raise damaged(f"packet {number:,} is broken")
    is_gap = packets.is_join & ~packets.is_key & (packets.is_key.cumsum() > 0)
    if is_gap.any():
        raise damaged(f"some packets are missing before packet {is_gap.argmax():,}")


@contextmanager
def _scan_lock() -> Iterator[None]:
    """Run one scan at a time, since together they mostly fight over the GIL.

    The wait is bounded, so that a slow disk does not hold up the others.
    """
    is_acquired = _SCANNING.acquire(timeout=1)
    try:
        yield
    finally:
        if is_acquired:
            _SCANNING.release()
