"""Video as a caller gives it: a file, frames that are decoded already, or one frame of a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.schema import parameters
from vispipe.config.model import Input
from vispipe.geometry.batch_layout import Sample
from vispipe.inputs import arrays
from vispipe.inputs.arrays import DeviceArray, Tensor
from vispipe.stages.sampling import RULES, Timeline


class VideoInput(NamedTuple):
    """The content of a clip. Its `parts` are what a back end must see, since a GPU may hold them.

    They are a file, a `stack` of all the frames, or else an image for each frame that is taken.
    """

    kind: str  # "file", "stack" or "images"
    parts: Sequence[Any]
    sample: Sample | None = None  # of a file, it is known once that has been opened


@dataclass(frozen=True, slots=True)
class FrameReference:
    """The content of a frame from `vispipe.frames`. It has no pixels until a batch begins."""

    video: Any  # a `Video`, whose module comes in a later layer
    number: int  # among the frames that are chosen of that


def sample_of(
    policy: Input, total: int, fps: float | None, duration: float | None, times: Array | None = None
) -> Sample:
    """Return the frames that a config takes of a clip.

    `times` is f64 [total], in seconds. Without it, they follow from the frame rate.
    """
    rule = RULES[policy.sampling]
    clip = Timeline(total, fps or policy.assumed_fps, duration)
    settings = {key: getattr(policy, key) for key in parameters(rule)}
    keys = {key: value for key, value in settings.items() if value is not None}
    if not duration:
        duration = total / clip.fps if clip.fps else None
    indices = rule(clip, **keys)
    if times is not None:
        times = times[indices]
    elif clip.fps:
        times = indices / clip.fps
    return Sample(indices, clip.fps, total, duration, times)


def channel_axis(shape: Sequence[int]) -> int | None:
    """Return the axis of a stack's channels, or None if the shape is not a stack's."""
    if len(shape) != 4:
        return None
    if shape[1] == 3:  # as in transformers, this is tried first
        return 1
    if 0 < shape[3] <= 4:
        return 3
    if 0 < shape[1] <= 4:
        return 1
    return None


def frames_in(stack: Array | DeviceArray, indices: Array) -> list[Tensor]:
    """Return a view [rows, columns, channels] of a stack's frame for each of `indices` [n].

    The stack is [frames, rows, columns, channels] or [frames, channels, rows, columns].
    """
    order = (0, 2, 3, 1) if channel_axis(stack.shape) == 1 else (0, 1, 2, 3)
    if isinstance(stack, np.ndarray):
        return list(map(stack.transpose(order).__getitem__, indices.tolist()))
    shape = tuple(stack.shape[axis] for axis in order[1:])
    strides = tuple(stack.strides[axis] for axis in order[1:])
    first = stack.address
    step = stack.strides[0]
    return [
        DeviceArray(first + index * step, shape, strides, stack.dtype, _Frame(stack, index))
        for index in indices.tolist()
    ]


class _Frame:
    """Keeps a stack on a GPU alive, and downloads one frame if the CPU has to take that over."""

    __slots__ = ("_index", "_stack")

    def __init__(self, stack: DeviceArray, index: int) -> None:
        self._stack = stack
        self._index = index

    def __dlpack__(self, **options: Any) -> Any:
        return self.__array__().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        stack_of_one = arrays.to_host(self._stack.owner[self._index : self._index + 1])
        return np.asarray(frames_in(stack_of_one, np.zeros(1, int))[0])
