"""Decodes an input on the host, for the tools that show or record what the stages start from."""

from contextlib import closing
from typing import Any, cast

import numpy as np

from vispipe.backends.cpu.backend import HostBackend
from vispipe.backends.limits import Limits
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.decode import host
from vispipe.inputs import arrays
from vispipe.inputs.arranged import frames_of
from vispipe.inputs.items import content_of
from vispipe.inputs.video import VideoInput
from vispipe.plan.plan import Plan
from vispipe.runtime import clips
from vispipe.runtime.shapes import shapes_of


def source_of(plan: Plan, item: Any) -> tuple[Array, Any]:
    """Return an input's values, and an input that gives the same outputs with no more decoding.

    An image's values are [height, width, channels], a clip's are its sampled frames as u8
    [frames, height, width, 3], and a tensor's are as it is stored.
    """
    if not plan.is_image:
        values = host.tensor(item)
        return values, values
    content = content_of(item, plan.config.input)
    if not plan.is_video:
        values = host.pixels(content, plan.config.input)
        return values, host.as_input(values)
    if isinstance(content, InputError):
        raise content
    clip = clips.opened(plan.config.input, cast(VideoInput, content))
    assert clip.sample
    try:
        (_,) = shapes_of(plan, [clip], None)  # this checks the limits
    except InputError as error:
        raise error.named(None) from None
    frames: Any = clip.parts
    if clip.kind == "stack":
        frames = frames_of(arrays.each(arrays.to_host, frames[0]), clip.sample.indices)
    elif clip.kind == "file":
        backend = HostBackend(Limits())
        with closing(backend.workers):
            (frames,) = backend.frames([(frames[0], clip.sample.indices.tolist())])
        if isinstance(frames, InputError):
            raise frames
    stack = np.stack([host.pixels(frame, plan.config.input) for frame in frames])
    return stack, VideoInput("images", list(stack), clip.sample)
