"""The index of a video stream: what one pass finds out about each packet, without decoding it."""

import threading
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.base.threads import checkpoint
from vispipe.decode.video import demux
from vispipe.decode.video.demux import damaged
from vispipe.decode.video.transport import Structure

MAX_FRAMES = 1 << 21  # 19 hours at 30 a second
# Where a codec's configuration record gives the size of the length before each NAL unit.
_PREFIX_AT = {"h264": 4, "hevc": 21}
# In these a packet may end in the part of the file in which the next one begins.
_PACKED_CONTAINERS = ("mpeg", "asf")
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
    damage: InputError | None = None  # what comes after the packets, if the stream goes on

    def cut(self, count: int, damage: InputError) -> "Scan":
        """Return the first packets alone, since damage follows. Raise it if they have no frame."""
        packets = Packets(*(column[: max(count, 0)] for column in self.packets))
        if not (packets.is_key.any() and packets.is_shown.any()):
            raise damage
        return self._replace(packets=packets, damage=damage)


class _Fault(NamedTuple):
    """Some damage, and the number of the packet at which it shows."""

    packet: int
    error: InputError


def check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"it has more than {MAX_FRAMES:,} frames, which is the limit")


def scan(stream: Any, structure: Structure) -> Scan:
    """Read a stream's packets, up to the first that is broken or missing."""
    codec = demux.codec_of(stream)
    container = demux.container_of(stream)
    prefix = _prefix_bytes(codec, stream.codec_context.extradata or b"")
    numbers = array("q")  # for each packet, the first five fields of `Packets`
    flags = bytearray()  # and the others
    formats = set[bytes]()
    keyframe = None
    count = 0
    may_have_palette = codec not in _PREFIX_AT
    later_joins = deque(structure.joins)
    suspects = list[int]()
    faults = list[_Fault]()
    # The last offsets in the file at which packets begin, each with the first such packet.
    starts = deque([(-1, 0)], maxlen=2 if container in _PACKED_CONTAINERS else 1)
    with _scan_lock():
        for packet in _until_fault(stream, faults):
            if structure.damage and (position := packet.pos or 0) > starts[-1][0]:
                if position >= structure.valid_bytes:
                    break
                starts.append((position, count))
            traits, header = _native.inspect_packet(packet, codec, prefix)
            if traits & _native.PACKET_BROKEN:
                faults.append(_Fault(count, damaged(f"packet {count:,} is broken")))
                break
            if packet.is_corrupt:
                suspects.append(count)
            is_join = False
            while later_joins and (packet.pos or 0) >= later_joins[0]:
                later_joins.popleft()
                is_join = True
            count += 1
            check_count(count)
            if header and len(formats) < 2:
                formats.add(header)
            is_key = packet.is_keyframe or (count == 1 and container == "swf")  # it marks none
            if is_key and keyframe is None:
                keyframe = packet
            time = demux.time_of(packet)
            decoding_time = time if packet.dts is None else packet.dts
            numbers.extend((time, decoding_time, packet.duration or 0, packet.size, traits))
            is_reconfigured = packet.has_sidedata("new_extradata")
            if may_have_palette and packet.has_sidedata("palette"):
                is_reconfigured = True
            is_shown = not packet.is_discard
            has_pts = packet.pts is not None
            flags.extend((is_key, is_shown, is_reconfigured, True, has_pts, is_join))
    packets = Packets(
        *np.asarray(numbers).reshape(-1, 5).T, *np.frombuffer(flags, bool).reshape(-1, 6).T
    )
    packets = packets.with_frames(~packets.have(_native.PACKET_FRAMELESS))
    scanned = Scan(packets, formats, keyframe)
    if structure.damage:
        faults.insert(0, _Fault(starts[0][1] + 1, structure.damage))
    faults += _unlisted(stream, packets)
    faults += _unexplained(packets, suspects)
    if faults:
        # Damage may begin in the packet before the one in which it shows.
        return scanned.cut(min(fault.packet for fault in faults) - 1, faults[0].error)
    if keyframe is None or not packets.is_shown.any():
        raise damaged("it has no frame that can be decoded")
    return scanned


def _until_fault(stream: Any, faults: list[_Fault]) -> Iterator[Any]:
    """Yield a stream's packets. If the demuxer fails, add that to the faults."""
    count = 0
    try:
        for packet in demux.packets(stream):
            checkpoint()
            yield packet
            count += 1
    except demux.pyav().FFmpegError as error:
        faults.append(_Fault(count, demux.damage_in(error)))


def _unlisted(stream: Any, packets: Packets) -> Iterator[_Fault]:
    """Yield a fault if the container's index has more packets than were found."""
    entries = stream.index_entries
    count = len(packets.sizes)
    if len(entries) <= count:
        return
    listed = np.fromiter((entry.size for entry in entries if entry.size > 0), I64)
    if len(listed) > count:
        first_missing = np.append(listed[:count] != packets.sizes, True).argmax()
        cause = f"it has {count:,} of the {len(listed):,} packets that its index lists"
        yield _Fault(int(first_missing), damaged(cause))


def _prefix_bytes(codec: str, settings: bytes) -> int:
    """Return the size of the length before each NAL unit, or 0 if the packets have none."""
    at = _PREFIX_AT.get(codec, len(settings))
    if at >= len(settings) or settings.startswith((b"\0\0\1", b"\0\0\0\1")):
        return 0
    return settings[at] % 4 + 1


def _unexplained(packets: Packets, suspects: list[int]) -> Iterator[_Fault]:
    """Yield a fault for a packet that FFmpeg calls corrupt, unless a join explains that."""
    for number in suspects:
        # Its parser holds a packet back, so the mark may come that much early.
        if not packets.is_join[number : number + 3].any():
            yield _Fault(number, damaged(f"packet {number:,} is broken"))
    is_gap = packets.is_join & ~packets.is_key & (packets.is_key.cumsum() > 0)
    if is_gap.any():
        number = int(is_gap.argmax())
        yield _Fault(number, damaged(f"some packets are missing before packet {number:,}"))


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
