"""Decodes a segment frame by frame, and gives out each frame only once it is known to be right.

A decoder gives frames in the order of showing. So a B-frame comes before a later picture that it
was predicted from, and before the news that this picture is damaged or lost.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError, attempt
from vispipe.decode.video import demux, frames
from vispipe.decode.video.clips import Clip
from vispipe.decode.video.demux import damaged
from vispipe.decode.video.segments import Segment, Segmenter
from vispipe.decode.video.timeline import MOST_REORDERED
from vispipe.inputs.items import Content

# Gives a frame as an input. It is not called for one that no batch wants, since HDR is slow.
LazyFrame = Callable[[], Content]
_MOST_OVERTAKING = 4 * MOST_REORDERED  # frames that come out before one counts as lost
_MARGIN = 1  # wrong bytes in a picture often show only in the packet after it
_NONE = 1 << 62  # it comes after every packet's number


class Picture(NamedTuple):
    """What a decoder has just given out. It lasts only until the next, unless `keep` is called."""

    rank: int | None
    keep: Callable[[], LazyFrame]


Decode = Callable[[Any, Clip, Segment], Iterator[Picture]]  # it takes a stream that is open
# Opening a container takes time by its length, so one that has served a segment waits for the next.
IdleStreams = list[tuple[ExitStack, Any]]


def from_segment(
    clip: Clip, segmenter: Segmenter, segment: Segment, decode: Decode, idle: IdleStreams
) -> Iterator[LazyFrame]:
    """Yield a segment's wanted frames in order, or raise InputError at the first that is unsure."""
    stack, stream = _stream_for(clip, segment, idle)
    with stack:
        yield from _verified(decode(stream, clip, segment), clip, segmenter, segment)
        idle.append((stack.pop_all(), stream))


def _stream_for(clip: Clip, segment: Segment, idle: IdleStreams) -> tuple[ExitStack, Any]:
    if segment.start:  # no seek finds the packets before the first keyframe
        with suppress(IndexError):
            # A decoder keeps the memory of the most frames that it has had out, so they take turns.
            return idle.pop(0)
    stack = ExitStack()
    stream, _ = stack.enter_context(demux.video_stream(clip.source, clip.policy.max_pixels))
    return stack, stream


def from_every_packet(
    clip: Clip, segmenter: Segmenter, start: int, indices: Array
) -> Iterator[LazyFrame]:
    """Yield some frames, given as i64 [frames], from a decode that leaves no packet out.

    It begins at the packet `start` if that gives its frame, and else at the clip's first.
    """
    segment = segmenter.complete(start, indices)
    if start and attempt(_first_rank, clip, segment) != segment.ranks[0]:
        segment = segmenter.complete(0, indices)
    yield from from_segment(clip, segmenter, segment, pyav_pictures, [])


def _first_rank(clip: Clip, segment: Segment) -> int | None:
    with demux.video_stream(clip.source, clip.policy.max_pixels) as (stream, _):
        return next((picture.rank for picture in pyav_pictures(stream, clip, segment)), None)


def pyav_pictures(stream: Any, clip: Clip, segment: Segment) -> Iterator[Picture]:
    """Yield a segment's pictures from the CPU, and raise InputError at one that has errors."""

    def kept(frame: Any) -> LazyFrame:
        return partial(clip.conversion.apply, frame)

    try:
        for frame in frames.decoded(stream, clip, segment):
            yield Picture(frame.pts, partial(kept, frame))
    except demux.pyav().FFmpegError as error:
        raise demux.damage_in(error) from None


class _Arrivals:
    """Follows which of a segment's packets have given their frames."""

    def __init__(self, clip: Clip, segment: Segment) -> None:
        span = slice(segment.start, segment.start + len(segment.ranks))
        has_frame = (clip.packets.has_frame if clip.is_timed else clip.packets.is_shown)[span]
        least_rank = segment.ranks[0] if segment.start else 0
        numbers = segment.start + np.flatnonzero(has_frame & (segment.ranks >= least_rank))
        self._awaited = map(int, numbers)
        self._early = set[int]()  # the packets after the first awaited one that have given theirs
        self.first_awaited = next(self._awaited, _NONE)

    def add(self, packet: int) -> None:
        if packet >= self.first_awaited:
            self._early.add(packet)
        while self.first_awaited in self._early:
            self._early.remove(self.first_awaited)
            self.first_awaited = next(self._awaited, _NONE)
        if len(self._early) > _MOST_OVERTAKING:
            raise damaged(f"packet {self.first_awaited:,} gives no frame")


def _verified(
    pictures: Iterator[Picture], clip: Clip, segmenter: Segmenter, segment: Segment
) -> Iterator[LazyFrame]:
    """Yield the wanted pictures, each once the packets up to and past its own have given theirs."""
    arrivals = _Arrivals(clip, segment)
    wanted = map(int, segment.wanted)
    next_wanted = next(wanted, None)
    held = deque[tuple[int, LazyFrame]]()  # each with its packet
    # Where frames are found by counting, the loss of a later packet's would shift the count.
    margin = _MARGIN if clip.is_timed else MOST_REORDERED
    last_position = -1

    def released(margin: int) -> Iterator[LazyFrame]:
        while held and held[0][0] + margin < arrivals.first_awaited:
            yield held.popleft()[1]

    for count in itertools.count():
        try:
            picture = next(pictures, None)
        except InputError:  # the decoder has told of this loss at once
            yield from released(_MARGIN)
            raise
        if picture is None:
            break
        rank, keep = picture
        position = rank if clip.is_timed else count
        if position is None or position <= last_position:
            raise damaged("its frames come in another order than their times")
        last_position = position
        packet = arrivals.first_awaited if rank is None else segmenter.packet_of(rank)
        arrivals.add(packet)
        if position == next_wanted:
            held.append((packet, keep()))
            next_wanted = next(wanted, None)
        yield from released(margin)
        if next_wanted is None:
            if not held and not clip.is_timed:  # its segment goes on to the clip's end
                return
        elif position > next_wanted:
            break
    if held or next_wanted is not None:
        raise damaged("a frame cannot be decoded")
