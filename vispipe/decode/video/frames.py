"""Decodes chosen frames of clips with PyAV.

A clip is first tried in short segments, on many threads. If anything about those is not as
expected, it is decoded from its start with no packet left out, and only that can fail it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from vispipe.base.errors import InputError, attempt
from vispipe.base.threads import Workers, checkpoint
from vispipe.decode.image import pictures
from vispipe.decode.video import demux, segments, timeline
from vispipe.decode.video.clips import Clip
from vispipe.decode.video.demux import damaged
from vispipe.decode.video.segments import DecodeTask, Segment, Segmenter
from vispipe.inputs.items import Content

Request = tuple[Clip, Sequence[int]]  # with the indices of the frames, which may repeat
Frames = list[list[Content] | InputError]


def decode(
    requests: Sequence[Request],
    workers: Workers,
    head_start: Callable[[list[list[DecodeTask]]], None] | None = None,
) -> Frames:
    """Return the frames of each request, or its clip's error.

    `head_start` is given each clip's tasks first, and may do some of them.
    """
    shares = [(request, segments.tasks_of(*request)) for request in requests]

    def finish(share: tuple[Request, list[DecodeTask]]) -> list[Content]:
        (clip, picks), tasks = share
        frames = _frames_by_index(tasks)
        tasks.clear()
        if not all(index in frames for index in picks):
            frames.clear()
            frames = _from_the_start(clip, picks)
        return [frames[index] for index in picks]

    if head_start:
        head_start([tasks for _, tasks in shares])
    undone = (task for _, tasks in shares for task in tasks if task.frames is None)
    workers.map(work, sorted(undone, key=lambda task: -task.pixels))
    return workers.map(partial(attempt, finish), shares)


def _frames_by_index(tasks: list[DecodeTask]) -> dict[int, Content]:
    frames: dict[int, Content] = {}
    for task in tasks:
        if task.frames:
            frames.update(task.frames)
    return frames


def work(task: DecodeTask) -> None:
    """Do a task. If it meets anything unexpected, it ends with no frames."""
    outcome = attempt(_in_segments, task)
    task.frames = {} if isinstance(outcome, InputError) else outcome


def _in_segments(task: DecodeTask) -> dict[int, Content]:
    """Return the wanted frames by their indices, or none if the decoder gives unexpected ones."""
    clip = task.clip
    frames = {}
    with demux.video_stream(clip.source, clip.policy.max_pixels) as (stream, _):
        for segment in task.segments:
            ranks = []
            wanted = segment.indices_by_rank()
            for frame in decoded(stream, clip, segment):
                ranks.append(frame.pts)
                if frame.pts in wanted:
                    frames[wanted[frame.pts]] = clip.conversion.apply(frame)
            if ranks != segment.expected():
                return {}
    return frames


def _from_the_start(clip: Clip, picks: Sequence[int]) -> dict[int, Content]:
    """Return the wanted frames by their indices, from a decode that skips no packet."""
    segment = Segmenter(clip).complete(0, np.unique(picks))
    wanted = segment.indices_by_rank()
    frames = {}
    count = 0
    last_rank = -1
    indices = set(picks)
    with demux.video_stream(clip.source, clip.policy.max_pixels) as (stream, _):
        for count, frame in enumerate(decoded(stream, clip, segment), 1):
            index = count - 1
            if clip.is_timed:
                if frame.pts is None or frame.pts <= last_rank:
                    raise damaged("its frames come in another order than their times")
                index = wanted.get(frame.pts, -1)
                last_rank = frame.pts
            if index in indices:
                frames[index] = clip.conversion.apply(frame)
    if not clip.is_timed and count != clip.count:
        raise damaged(f"{count:,} of its {clip.count:,} frames can be decoded")
    if missing := indices - frames.keys():
        raise damaged(f"frame {min(missing):,} cannot be decoded")
    return frames


def decoded(stream: Any, clip: Clip, segment: Segment) -> Iterator[Any]:
    """Yield a segment's frames, and raise InputError for one that has errors or is too large."""
    is_fed = segment.ranks >= 0
    timeline.expect_reordering(stream, segment.ranks[is_fed] if clip.is_timed else None)
    span = slice(segment.start, segment.start + len(segment.ranks))
    may_fail = np.append(clip.may_fail[span][is_fed], False)
    packets = demux.with_end(segments.packets_of(stream, clip, segment))
    for packet, is_excused in zip(packets, map(bool, may_fail), strict=True):
        checkpoint()
        for frame in _frames_up_to_error(stream, clip, packet, is_excused):
            if segment.start and frame.pts is not None and frame.pts < segment.ranks[0]:
                continue
            pictures.check_size(frame.height, frame.width, clip.policy)
            if frame.is_corrupt:
                raise damaged("a frame has errors")
            yield frame
    stream.codec_context.flush_buffers()


def _frames_up_to_error(stream: Any, clip: Clip, packet: Any, is_excused: bool) -> Iterator[Any]:
    """Yield what a packet brings out. If it is refused, the frames before it still come first."""
    try:
        yield from demux.frames_of(stream, packet, is_excused)
    except demux.pyav().FFmpegError:
        if clip.is_timed and packet is not None:
            held = demux.frames_of(stream, None, may_fail=True)
            yield from (frame for frame in held if frame.pts is not None and frame.pts < packet.pts)
        raise
