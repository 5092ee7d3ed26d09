"""Expands clips to their sampled frames, and decodes those of files once they are planned."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from vispipe.backends.interface import Backend
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import columns
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode.probe import probe
from vispipe.decode.video.clips import Clip, open_clip
from vispipe.geometry.batch_layout import Sample
from vispipe.inputs import video
from vispipe.inputs.items import Content, explained, types_in
from vispipe.inputs.stacks import ClipFrames
from vispipe.inputs.video import FrameReference, VideoInput
from vispipe.plan.ragged import RaggedBatch

_PROBED = columns("kind", "gpu_time")


class Expanded(NamedTuple):
    """The images of a batch's inputs."""

    images: Sequence[Content] | ClipFrames
    samples: list[Sample | None] | None = None  # these two are as in a RaggedBatch
    errors: dict[int, InputError] | None = None


def parts_of(contents: Sequence[Content]) -> list[Content]:
    """Return the files, stacks and frames of all the clips that have not failed, in order."""
    parts: list[Content] = []
    for clip in contents:
        if isinstance(clip, VideoInput):
            parts += clip.parts
    return parts


def has_frames(contents: Sequence[Content]) -> bool:
    """Return whether any of some contents is a frame of a video that has yet to be decoded."""
    return FrameReference in types_in(contents)


def opened(policy: Input, clip: VideoInput) -> VideoInput:
    """Return a clip with its sample. A file's part is then a Clip, and nothing is decoded."""
    if clip.sample:
        return clip
    file = attempt(open_clip, clip.parts[0], policy)
    if isinstance(file, InputError):
        raise explained(file, clip.parts[0])
    sample = video.sample_of(policy, file.count, file.rate, file.duration, file.times)
    return VideoInput("file", [file], sample)


def expand_clips(
    contents: Sequence[Content],
    parts: Sequence[Any],
    policy: Input,
    workers: Workers,
    timings: Timings,
) -> Expanded:
    """Open the files, and choose each clip's frames. `parts` are as the back end reads them."""
    clips: dict[int, VideoInput] = {}
    errors: dict[int, InputError] = {}
    remaining = iter(parts)
    for index, content in enumerate(contents):
        if isinstance(content, InputError):
            errors[index] = content
            continue
        assert isinstance(content, VideoInput)
        clip = content._replace(parts=list(itertools.islice(remaining, len(content.parts))))
        if clip.kind == "stack" and isinstance(clip.parts[0], InputError):
            errors[index] = clip.parts[0]
        else:
            clips[index] = clip

    def open_file(index: int) -> VideoInput:
        with timings.span("read"):
            return opened(policy, clips[index])

    files = [index for index, clip in clips.items() if not clip.sample]
    for index, outcome in zip(files, workers.map(partial(attempt, open_file), files), strict=True):
        if isinstance(outcome, InputError):
            errors[index] = outcome
            del clips[index]
        else:
            clips[index] = outcome
    samples = [clips[index].sample if index in clips else None for index in range(len(contents))]
    return Expanded(ClipFrames(list(clips.values())), samples, errors)


def decode_clips(batch: RaggedBatch, policy: Input, backend: Backend, timings: Timings) -> None:
    """Put the frames of each file in the table rows that have stood for them."""
    images = batch.images
    requests: dict[int, tuple[Clip, list[int]]] = {}
    for index, sample in enumerate(batch.samples or ()):
        if sample and index not in batch.input_errors:
            file = images.contents[batch.images_of(index).start]
            if isinstance(file, Clip):
                requests[index] = file, sample.indices.tolist()
    if not requests:
        return
    with timings.span("decode clips"):
        outcomes = backend.frames(list(requests.values()))
    rows: list[int] = []
    frames: list[Content] = []
    for index, outcome in zip(requests, outcomes, strict=True):
        if isinstance(outcome, InputError):
            batch.fail(index, outcome)
        else:
            rows += batch.images_of(index)
            frames += outcome
    probed = probe(frames, policy, backend.workers, timings)
    images.cells[rows, _PROBED] = probed.cells[:, _PROBED]
    images.errors |= {rows[frame]: error for frame, error in probed.errors.items()}
    images.held.append(probed)
    for row, frame in zip(rows, probed.contents, strict=True):
        cast(list[Content], images.contents)[row] = frame
