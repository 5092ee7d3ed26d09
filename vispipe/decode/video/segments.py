"""Works out which packets some frames of a clip need, and reads just those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.decode.video import demux
from vispipe.decode.video.clips import Clip
from vispipe.decode.video.demux import damaged
from vispipe.inputs.items import Content

# Opening a file costs as much as a few million pixels, so short segments are done together.
_TASK_PIXELS = 1 << 26


class Segment(NamedTuple):
    """Consecutive packets for a fresh decoder. A rank is an index in the order of showing."""

    start: int  # the number of its first packet
    ranks: Array  # i64 [packets]: of each from there on, or -1 for one that is left out
    wanted: dict[int, int]  # for the rank of each frame that is asked for, that frame's index
    frameless: Array  # i64 [n]: the ranks of those of its packets that give no frame

    def expected(self) -> list[int]:
        """Return the ranks that a valid stream gives. Lower ones need an earlier keyframe."""
        ranks = np.setdiff1d(self.ranks[self.ranks >= self.ranks[0]], self.frameless)
        return list(ranks.tolist())


@dataclass(eq=False)
class DecodeTask:
    """Some segments of one clip, which one thread decodes."""

    clip: Clip
    segments: list[Segment]
    pixels: int  # in all the pictures that it decodes
    frames: dict[int, Content] | None = None  # by their indices, once it is done


def _ranked(clip: Clip, picks: Sequence[int]) -> tuple[Array, Array, dict[int, int]]:
    """Return (the packet of each rank, the rank of each packet, the frame of each wanted rank).

    The first two are i64 [packets]. The last maps a rank to the frame's index.
    """
    order = np.argsort(clip.packets.times, kind="stable")
    indices = sorted(set(picks))
    ranks = np.flatnonzero(clip.packets.is_shown[order])[indices]
    return order, np.argsort(order), dict(zip(ranks.tolist(), indices, strict=True))


def whole_segment(clip: Clip, picks: Sequence[int]) -> Segment:
    """Return a segment from the first packet that leaves none out."""
    has_frame = clip.packets.has_frame
    if not clip.is_timed:
        return Segment(0, np.arange(len(has_frame)), {}, np.flatnonzero(~has_frame))
    order, ranks, wanted = _ranked(clip, picks)
    last_packet = order[list(wanted)].max()
    return Segment(0, ranks[: last_packet + 1], wanted, ranks[~has_frame])


def tasks_of(clip: Clip, picks: Sequence[int]) -> list[DecodeTask]:
    """Return the least work that gives some frames, or none if only `whole_segment` can."""
    if not all(0 <= index < clip.count for index in picks):
        raise IndexError(f"the clip has only {clip.count:,} frames")
    if not clip.is_timed:
        return []
    order, ranks, wanted = _ranked(clip, picks)
    entries = clip.packets.entries()
    if not wanted or (np.diff(ranks[entries]) < 0).any():
        return []
    asked = np.array(list(wanted))
    # For each wanted frame, the index of the last entry that is not shown after it.
    groups = np.searchsorted(ranks[entries], asked, side="right") - 1
    if groups[0] < 0 or (order[asked] < entries[groups]).any():
        return []
    tasks: list[DecodeTask] = []
    height, width = clip.stored_size
    is_spare = clip.packets.dispensable()
    is_spare[entries] = False
    numbers, offsets = np.unique(groups, return_index=True)
    starts = entries[numbers].tolist()
    for start, wanted_ranks in zip(starts, np.split(asked, offsets[1:]), strict=True):
        span = slice(start, order[wanted_ranks].max() + 1)
        fed = np.where(is_spare[span], -1, ranks[span])
        fed[order[wanted_ranks] - start] = wanted_ranks
        if not tasks or tasks[-1].pixels >= _TASK_PIXELS:
            tasks.append(DecodeTask(clip, [], 0))
        indices = {rank: wanted[rank] for rank in wanted_ranks.tolist()}
        frameless = ranks[span][~clip.packets.has_frame[span]]
        tasks[-1].segments.append(Segment(start, fed, indices, frameless))
        tasks[-1].pixels += int((fed >= 0).sum()) * height * width
    return tasks


def packets_of(stream: Any, clip: Clip, segment: Segment) -> Iterator[Any]:
    """Yield a segment's packets, each with its rank for a time.

    A segment from 0 needs a fresh stream.
    """
    packets = _from(stream, clip, segment.start) if segment.start else demux.packets(stream)
    sizes = clip.packets.sizes[segment.start : segment.start + len(segment.ranks)]
    for rank, size in zip(segment.ranks.tolist(), sizes.tolist(), strict=True):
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
