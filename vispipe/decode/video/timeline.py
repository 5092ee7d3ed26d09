"""Finds which frames a full decode of a clip gives, and when each one is shown.

In an ordinary clip each packet is a frame, and nothing has to be decoded to know that. Where the
packets leave a doubt, the decoder is asked: about the clip's start, or else about all of it.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.base.threads import checkpoint
from vispipe.config.model import Input
from vispipe.decode.image import pictures
from vispipe.decode.video import demux, integrity
from vispipe.decode.video.demux import NO_TIME, damaged
from vispipe.decode.video.files import VideoFile
from vispipe.decode.video.packets import Packets, Scan, check_count

# These give one frame for each packet, except where a packet's traits or `_has_doubts` tell.
_REGULAR_CODECS = {
    *("h264", "hevc", "av1", "vp8", "vp9", "mpeg1video", "mpeg2video", "mpeg4", "h263", "flv1"),
    *("msmpeg4v2", "msmpeg4v3", "wmv1", "theora", "ffv1", "png", "gif", "apng"),
}
_ANIMATIONS = ("gif", "apng")  # any of their frames may draw on those before it
_STREAMS = ("mpegts", "mpeg")  # their clocks wrap, so a restart can look like a leap forwards
_LEAP_SECONDS = 3600
MOST_REORDERED = 16  # frames, in H.264
_TRAILING = 4  # packets that are decoded beyond those that a start may lose
_UNCODED_BYTES = 12  # the most in a picture of MPEG-4 that only says "as before"


class Numbering(NamedTuple):
    """The frames of a full decode."""

    packets: Packets
    origins: Array  # i64 [frames]: the packet of each frame that is shown, in any order
    is_timed: bool  # whether each frame has a packet of its own, whose time gives its order
    is_regular: bool  # whether it is one recording, with one frame for each packet
    first_frame: Any  # from PyAV


class Undecodable(Exception):
    """The decoder has refused a packet. The frames before it can still be numbered."""

    def __init__(self, packet: int, damage: InputError) -> None:
        self.packet = packet
        self.damage = damage


def number_frames(source: VideoFile, policy: Input, stream: Any, scanned: Scan) -> Numbering:
    """Return the frames of a stream that has been scanned, or raise InputError or Undecodable."""
    packets = scanned.packets
    restarts = _restarts(stream, packets)
    is_timed = not len(restarts) and _times_give_order(stream, packets)
    decodes_all = _has_doubts(stream, scanned, restarts)
    if not decodes_all:
        origins, first = _by_the_start(source, policy, stream, scanned, is_timed)
        decodes_all = first is None
    if decodes_all:
        fed = len(packets.times)
        origins, first = _decode(source, policy, packets, is_timed, fed)
        is_timed = is_timed and _only_leading_are_lost(packets, origins, fed, is_timed)
    has_frame = np.zeros(len(packets.times), bool)
    has_frame[origins] = True
    is_regular = len(origins) == len(has_frame) and not len(restarts)
    origins = origins[packets.is_shown[origins]]
    if not len(origins):
        raise damaged("it has no frame that can be decoded")
    return Numbering(packets.with_frames(has_frame), origins, is_timed, is_regular, first)


def expect_reordering(stream: Any, times: Array | None) -> None:
    """Prepare a decoder for packets with these times, i64 [packets], or for any order."""
    if demux.codec_of(stream) != "h264":
        return
    # Unless the stream states the depth, the decoder learns it by losing a frame.
    context = stream.codec_context
    depth = MOST_REORDERED if times is None else _depth_of(times)
    context.reorder_depth = min(max(depth, context.reorder_depth), MOST_REORDERED)


def uncertain_frames(stream: Any, numbering: Numbering) -> int:
    """Return how many of the last frames might be shown after those of further packets."""
    packets = numbering.packets
    depth = max(int(stream.codec_context.reorder_depth), int(packets.dispensable().any()))
    return max(depth, _depth_of(packets.times)) if numbering.is_timed else depth


def _depth_of(times: Array) -> int:
    """Return how many frames a decoder must hold back, given its packets' times, i64 [packets]."""
    return int((np.argsort(times, kind="stable") - np.arange(len(times))).max())


def timing(stream: Any, numbering: Numbering) -> tuple[Array, float, float]:
    """Return (times f64 [frames], rate, duration), in seconds, with torchcodec's roundings."""
    packets = numbering.packets
    origins = numbering.origins
    base = stream.time_base
    container = demux.container_of(stream)
    stated_rate = float(stream.average_rate or stream.guessed_rate or 0)
    usual_duration = float(1 / base) / stated_rate if stated_rate else 0.0
    durations = np.where(packets.durations > 0, packets.durations, usual_duration)
    # The times of a bare stream are only FFmpeg's guesses.
    if container in demux.BARE_STREAMS or packets.times.min() == NO_TIME:
        ticks = durations.cumsum() - durations
    else:
        ticks = _ticks(stream, packets, durations)
        if container in demux.COMMON_CONTAINERS:  # torchcodec fills in no duration
            durations = packets.durations
    starts = ticks[origins]
    if stream.codec_context.has_b_frames and len(origins) > 1 and not _go_back(ticks):
        # Its times count packets. The pictures that a trimmed start has lost would have come first.
        first, second = np.argsort(origins, kind="stable")[:2]
        starts[first] = ticks[max(origins[second] - 1, origins[first])]
    ends = starts + durations[origins]
    start = float(starts.min()) * base.numerator / base.denominator
    end = float(ends.max()) * base.numerator / base.denominator
    count = len(origins)
    if end > start:
        times = (np.sort(starts) - starts.min()) * base.numerator / base.denominator
        return times, count / (end - start), end - start
    if not stated_rate:
        raise InputError("it has no frame rate")
    return np.arange(count) / stated_rate, stated_rate, count / stated_rate


def _go_back(times: Array) -> bool:
    """Return whether times [n] decrease anywhere, as those of showing do around B-frames."""
    return bool((times[1:] < times[:-1]).any())


def _times_give_order(stream: Any, packets: Packets) -> bool:
    """Return whether times can be trusted. AVI stores none, and some muxers just count packets."""
    times = packets.times[packets.has_frame]
    container = demux.container_of(stream)
    if times.min() == NO_TIME or len(np.unique(times)) < len(times):
        return False
    # Where the container cannot show a cut, the clip is decoded to its end.
    if demux.codec_of(stream) in _ANIMATIONS or not integrity.is_checked(container):
        return False
    if not stream.codec_context.has_b_frames and not packets.dispensable().any():
        return True
    has_times = container != "avi" and bool(packets.has_pts.all())
    return has_times and _go_back(packets.times)


def _groups(packets: Packets) -> Array:
    """Return i64 [GOPs]: the first packet of each group of pictures."""
    return np.union1d([0], np.flatnonzero(packets.is_key))


def _restarts(stream: Any, packets: Packets) -> Array:
    """Return i64 [n]: the keyframes at which the clock restarts, since recordings were joined."""
    container = demux.container_of(stream)
    if container in ("avi", *demux.BARE_STREAMS) or packets.times.min() == NO_TIME:
        return np.empty(0, I64)
    groups = _groups(packets)
    latest = np.maximum.reduceat(packets.times, groups)[:-1]
    steps = packets.times[groups[1:]].astype(float) - latest
    is_restart = steps < 0
    if container in _STREAMS:
        is_restart |= (steps == 0) | (steps * float(stream.time_base) > _LEAP_SECONDS)
    return np.asarray(groups[1:][is_restart])


def _ticks(stream: Any, packets: Packets, durations: Array) -> Array:
    """Return f64 [packets]: times on a clock that runs on through restarts.

    `durations` is f64 [packets]. Both are in the stream's time base.
    """
    # Where only some packets tell when they are shown, the two kinds of times must not be mixed.
    ticks = (packets.times if packets.has_pts.all() else packets.decoding_times).astype(float)
    offsets = [0, *_restarts(stream, packets).tolist(), len(ticks)]
    recordings = [slice(start, stop) for start, stop in itertools.pairwise(offsets)]
    for before, after in itertools.pairwise(recordings):
        end = (ticks[before] + durations[before]).max()
        frame_ticks = ticks[after][packets.has_frame[after]]
        ticks[after] += end - frame_ticks.min(initial=ticks[after][0])
    return ticks


def _starts_cleanly(stream: Any, packets: Packets) -> bool:
    """Return whether no picture can need one from before the clip's start."""
    if not packets.is_key[0] or packets.times[0] > packets.times.min():
        return False
    # A keyframe of H.264 may only begin a refresh that takes many pictures.
    return demux.codec_of(stream) != "h264" or bool(packets.traits[0] & _native.PACKET_FRESH)


def _by_the_start(
    source: VideoFile, policy: Input, stream: Any, scanned: Scan, is_timed: bool
) -> tuple[Array, Any]:
    """Return (each frame's packet, i64 [frames]; the first frame), decoding only the start.

    The frame is None if the start leaves a doubt about the rest.
    """
    packets = scanned.packets
    origins = np.flatnonzero(packets.has_frame)
    if is_timed and _starts_cleanly(stream, packets):
        frames = demux.frames_of(stream, demux.shown(scanned.keyframe))
        frames += demux.frames_of(stream, None)
        stream.codec_context.flush_buffers()
        if frames and not _may_have_fields(stream, frames[0]):
            return origins, frames[0]
    fed = _head_length(packets)
    head, first = _decode(source, policy, packets, is_timed, fed)
    if not _only_leading_are_lost(packets, head, fed, is_timed):
        return origins, None
    if _may_have_fields(stream, first) and np.ptp(packets.durations) > 1:
        return origins, None
    if is_timed:
        origins = np.concatenate([head, origins[origins >= fed]])
    return origins, first


def _may_have_fields(stream: Any, frame: Any) -> bool:
    """Return whether some frames may have two packets, each with half of the duration."""
    return bool(frame.interlaced_frame) and demux.codec_of(stream) == "h264"


def _has_doubts(stream: Any, scanned: Scan, restarts: Array) -> bool:
    """Return whether packets beyond the clip's start may give no frame, or several."""
    codec = demux.codec_of(stream)
    packets = scanned.packets
    if codec not in _REGULAR_CODECS and not stream.codec_context.codec.intra_only:
        return True
    # At a change of size, these decoders drop the frame that they were holding back.
    if codec.startswith("mpeg") and len(scanned.formats) > 1:
        return True
    if codec == "mpeg4":
        uncoded = (packets.sizes <= _UNCODED_BYTES).sum()
        if uncoded != packets.have(_native.PACKET_PACKED).sum():
            return True
    # A later part may begin with pictures that need some from before it.
    groups = _groups(packets)
    is_open = np.minimum.reduceat(packets.times, groups) < packets.times[groups]
    begins_part = packets.is_join[groups] | np.isin(groups, restarts)
    return bool((is_open & begins_part).any())


def _only_leading_are_lost(packets: Packets, head: Array, fed: int, is_timed: bool) -> bool:
    """Return whether the frames of the first `fed` packets leave no doubt about the others.

    `head` is i64 [frames]: the packet of each of those frames.
    """
    expected = np.flatnonzero(packets.has_frame[:fed])
    if not is_timed or not len(head):
        return 0 < len(head) == len(expected)
    in_order = expected[np.argsort(packets.times[expected])]
    return np.array_equal(head, in_order[len(in_order) - len(head) :])


def _head_length(packets: Packets) -> int:
    """Return how many packets tell what a clip's start loses."""
    key = int(packets.is_key.argmax())
    is_leading = packets.times[key : key + 2 * MOST_REORDERED] <= packets.times[key]
    leading = np.flatnonzero(is_leading & packets.has_pts[key : key + len(is_leading)])
    return min(key + int(leading.max(initial=0)) + _TRAILING, len(packets.times))


def _decode(
    source: VideoFile, policy: Input, packets: Packets, is_timed: bool, count: int
) -> tuple[Array, Any]:
    """Decode `count` packets. Return (each frame's packet, i64 [frames]; the first frame)."""
    origins = list[int]()
    first = None
    may_fail = packets.may_fail()
    with demux.video_stream(source, policy.max_pixels) as (stream, _):
        expect_reordering(stream, packets.times if is_timed else None)
        stored = itertools.islice(demux.packets(stream), count)
        for number, packet in enumerate(demux.with_end(stored)):
            checkpoint()
            if packet is not None:
                packet = demux.shown(packet)
                packet.pts = number
            is_excused = packet is not None and may_fail[number]
            try:
                frames = demux.frames_of(stream, packet, is_excused)
            except demux.pyav().FFmpegError as error:
                raise Undecodable(min(number, count - 1), demux.damage_in(error)) from None
            for frame in frames:
                pictures.check_size(frame.height, frame.width, policy)
                if first is None:
                    first = frame
                origins.append(min(number, count - 1) if frame.pts is None else frame.pts)
            check_count(len(origins))
    return np.array(origins, I64), first
