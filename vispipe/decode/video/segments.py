"""Works out which packets some frames of a clip need, and reads just those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.decode.video import demux
from vispipe.decode.video.clips import Clip
from vispipe.decode.video.demux import damaged
from vispipe.inputs.items import Content

# Opening a file costs as much as a few million pixels, so short segments are done together.
_TASK_PIXELS = 1 << 26


class Segment(NamedTuple):
    """Consecutive packets for a fresh decoder. A rank is an index in the order of showing.

    In a clip that is not timed, a packet's rank is its number, and frames are found by counting.
    """

    start: int  # the number of its first packet
    ranks: Array  # i64 [packets]: of each from there on, or -1 for one that is left out
    indices: Array  # i64 [wanted]: of the frames that are asked for, ascending
    wanted: Array  # i64 [wanted]: their ranks or, if the clip is not timed, their indices
    frameless: Array  # i64 [n]: the ranks of those of its packets that give no frame

    def expected(self) -> list[int]:
        """Return the ranks that a valid stream gives. Lower ones need an earlier keyframe."""
        ranks = np.setdiff1d(self.ranks[self.ranks >= self.ranks[0]], self.frameless)
        return list(ranks.tolist())

    def indices_by_rank(self) -> dict[int, int]:
        return dict(zip(self.wanted.tolist(), self.indices.tolist(), strict=True))


@dataclass(eq=False)
class DecodeTask:
    """Some segments of one clip, which one thread decodes."""

    clip: Clip
    segments: list[Segment]
    pixels: int  # in all the pictures that it decodes
    frames: dict[int, Content] | None = None  # by their indices, once it is done


class Segmenter:
    """Makes segments of one clip. Each takes time by its own length, and not by the clip's.

    Its methods take the indices of frames as i64 [frames], ascending and with no repeats.
    """

    def __init__(self, clip: Clip) -> None:
        self._clip = clip
        packets = clip.packets
        self._order = np.argsort(packets.times, kind="stable")  # [packets]: that of each rank
        self._ranks = np.argsort(self._order)  # [packets]
        self._frame_ranks = np.flatnonzero(packets.is_shown[self._order])  # [frames]
        self._entries = packets.entries()
        self._is_spare = packets.dispensable()
        self._is_spare[self._entries] = False

    def starts(self, indices: Array) -> Array | None:
        """Return i64 [frames]: the keyframe from which to decode each, if they all have one."""
        entry_ranks = self._ranks[self._entries]
        if not self._clip.is_timed or not len(indices) or (np.diff(entry_ranks) < 0).any():
            return None
        wanted = self._frame_ranks[indices]
        # For each wanted frame, the index of the last entry that is not shown after it.
        groups = np.searchsorted(entry_ranks, wanted, side="right") - 1
        if groups[0] < 0 or (self._order[wanted] < self._entries[groups]).any():
            return None
        return np.asarray(self._entries[groups])

    def start_before(self, start: int) -> int:
        """Return the last packet before this one at which decoding may start, or else 0."""
        earlier = int(np.searchsorted(self._entries, start))
        return int(self._entries[earlier - 1]) if earlier else 0

    def shortest(self, start: int, indices: Array) -> Segment:
        """Return a segment from a keyframe, without the packets that these frames do not need."""
        segment = self.complete(start, indices)
        fed = np.where(self._is_spare[start : start + len(segment.ranks)], -1, segment.ranks)
        fed[self._order[segment.wanted] - start] = segment.wanted
        return segment._replace(ranks=fed)

    def complete(self, start: int, indices: Array) -> Segment:
        """Return a segment that leaves no packet out. Unless the clip is timed, `start` is 0."""
        has_frame = self._clip.packets.has_frame
        if not self._clip.is_timed:
            numbers = np.arange(len(has_frame))
            return Segment(0, numbers, indices, indices, numbers[~has_frame])
        wanted = self._frame_ranks[indices]
        span = slice(start, self._order[wanted].max() + 1)
        ranks = self._ranks[span]
        return Segment(start, ranks, indices, wanted, ranks[~has_frame[span]])

    def packet_of(self, rank: int) -> int:
        return int(self._order[rank]) if self._clip.is_timed else rank


def tasks_of(clip: Clip, picks: Sequence[int]) -> list[DecodeTask]:
    """Return the least work that gives some frames, or none if only a complete segment can."""
    if not all(0 <= index < clip.count for index in picks):
        raise IndexError(f"the clip has only {clip.count:,} frames")
    segmenter = Segmenter(clip)
    indices = np.unique(np.array(picks, I64))
    if (starts := segmenter.starts(indices)) is None:
        return []
    tasks: list[DecodeTask] = []
    height, width = clip.stored_size
    distinct, offsets = np.unique(starts, return_index=True)
    for start, group in zip(distinct.tolist(), np.split(indices, offsets[1:]), strict=True):
        if not tasks or tasks[-1].pixels >= _TASK_PIXELS:
            tasks.append(DecodeTask(clip, [], 0))
        segment = segmenter.shortest(start, group)
        tasks[-1].segments.append(segment)
        tasks[-1].pixels += int((segment.ranks >= 0).sum()) * height * width
    return tasks


def packets_of(stream: Any, clip: Clip, segment: Segment) -> Iterator[Any]:
    """Yield a segment's packets, each with its rank for a time.

    A segment from 0 needs a fresh stream.
    """
    packets = _from(stream, clip, segment.start) if segment.start else demux.packets(stream)
    sizes = clip.packets.sizes[segment.start : segment.start + len(segment.ranks)]
    for rank, size in zip(map(int, segment.ranks), map(int, sizes), strict=True):
        if (packet := next(packets, None)) is None or packet.size != size:
            raise damaged("it has changed since it was opened")
        if rank >= 0:
            packet = demux.shown(packet) if clip.is_timed else packet
            packet.pts = rank
            yield packet


def _from(stream: Any, clip: Clip, start: int) -> Iterator[Any]:
    """Yield the packets from a keyframe on. Containers differ in which of its times finds it."""
    time = int(clip.packets.times[start])
    for target in (time, int(clip.packets.decoding_times[start])):
        stream.container.seek(target, stream=stream)
        packets = demux.packets(stream)
        first = next((packet for packet in packets if demux.time_of(packet) >= time), None)
        if first is not None and demux.time_of(first) == time:
            yield first
            yield from packets
            return
    raise damaged("a keyframe is not where it was")
