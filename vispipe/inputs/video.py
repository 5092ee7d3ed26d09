"""A clip as a caller gives it: a file, or frames that are decoded already."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.schema import parameters
from vispipe.config.model import Input
from vispipe.geometry.batch_layout import Sample
from vispipe.inputs import arrays
from vispipe.inputs.arrays import DeviceArray
from vispipe.stages.sampling import RULES, Timeline


class VideoInput(NamedTuple):
    """The content of a clip. Its `parts` are what a back end must see, since a GPU may hold them.

    They are a file, a `stack` of all the frames, or else an image for each frame that is taken.
    """

    kind: str  # "file", "stack" or "images"
    parts: Sequence[Any]
    sample: Sample | None = None  # of a file, it is known once that has been opened


def sample_of(
    policy: Input, total: int, fps: float | None, duration: float | None, times: Array | None = None
) -> Sample:
    """Return the frames that a config takes of a clip. `times` [total] default to its rate's."""
    rule, clip = RULES[policy.sampling], Timeline(total, fps or policy.assumed_fps, duration)
    keys = {key: own for key in parameters(rule) if (own := getattr(policy, key)) is not None}
    duration = duration or (total / clip.fps if clip.fps else None)
    indices = rule(clip, **keys)
    if times is not None:
        times = times[indices]
    elif clip.fps:
        times = indices / clip.fps
    return Sample(indices, clip.fps, total, duration, times)


def channel_axis(shape: Sequence[int]) -> int | None:
    """Return the axis of a stack's channels, if it has any. As in transformers, three lead."""
    if len(shape) != 4:
        return None
    return 1 if shape[1] == 3 else 3 if 0 < shape[3] <= 4 else 1 if 0 < shape[1] <= 4 else None


def frames_in(stack: Array | DeviceArray, indices: Array) -> list[Any]:
    """Return some frames of a stack as rows x columns x channels, over the same memory."""
    order = (0, 2, 3, 1) if channel_axis(stack.shape) == 1 else (0, 1, 2, 3)
    if isinstance(stack, np.ndarray):
        return list(map(stack.transpose(order).__getitem__, indices.tolist()))
    shape, strides = (
        tuple(own[axis] for axis in order[1:]) for own in (stack.shape, stack.strides)
    )
    first, step, dtype = stack.address, stack.strides[0], stack.dtype
    return [
        DeviceArray(first + index * step, shape, strides, dtype, _Frame(stack, index))
        for index in indices.tolist()
    ]


class _Frame:
    """Keeps a stack on a GPU alive, and downloads one frame if the CPU has to take that over."""

    __slots__ = ("_index", "_stack")

    def __init__(self, stack: DeviceArray, index: int) -> None:
        self._stack, self._index = stack, index

    def __dlpack__(self, **options: Any) -> Any:
        return self.__array__().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        own = arrays.to_host(self._stack.owner[self._index : self._index + 1])
        return np.asarray(frames_in(own, np.zeros(1, int))[0])
