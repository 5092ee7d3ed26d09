"""Copies what an iterator may change once it has been asked for its next item."""

import copy
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base.errors import attempt
from vispipe.config.model import Input
from vispipe.decode import host
from vispipe.decode.image.pillow import pil_images
from vispipe.inputs import arrays
from vispipe.inputs.items import Content
from vispipe.inputs.video import VideoInput, frames_in

_PLAIN_MODES = ("RGB", "RGBA", "L", "LA", "P")


def is_part_of(item: Any, source: Any) -> bool:
    """Return whether an item is a source or one of its fields, and so is no buffer of a `key`."""
    if item is source:
        return True
    fields: Iterable[Any] = getattr(source, "__dict__", {}).values()
    if isinstance(source, Mapping):
        fields = source.values()
    elif isinstance(source, list | tuple):
        fields = source
    return any(item is field for field in fields)


def snapshot(content: Content, policy: Input) -> Content:
    """Return an input with the pixels or values that it has now, in memory of its own."""
    return content if type(content) is bytes else attempt(_snapshot, content, policy)


def _snapshot(content: Any, policy: Input) -> Any:
    if isinstance(content, Image.Image):
        return _of_pil_image(content, policy)
    if isinstance(content, VideoInput):
        return _of_clip(content, policy)
    if arrays.is_array(arrays.lead(content)):
        return arrays.each(_of_array, content)
    return content


def _of_array(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    # On a GPU, each library queues its copy behind the array's writer.
    if arrays.is_torch(array):
        return array.detach().clone()
    return array.copy() if hasattr(array, "copy") else arrays.to_host(array).copy()


def _of_clip(clip: VideoInput, policy: Input) -> VideoInput:
    if clip.kind == "stack" and isinstance(clip.parts[0], np.ndarray):
        assert clip.sample
        # Only the sampled frames are copied, since the stack may be a whole file's memory map.
        clip = VideoInput("images", frames_in(clip.parts[0], clip.sample.indices), clip.sample)
    return clip._replace(parts=[snapshot(part, policy) for part in clip.parts])


def _of_pil_image(image: Any, policy: Input) -> Any:
    if data := pil_images.equal_file(image):
        # Opened again, it can still be decoded on another thread.
        twin = type(image)(io.BytesIO(data))
        twin.info = dict(image.info)
        twin._exif = copy.copy(image._exif)
        return twin
    is_plain = image.mode in _PLAIN_MODES and not hasattr(image, "tag_v2")
    if is_plain and pil_images.is_as_shown(image, policy):
        return image.copy()
    pixels = host.pixels(image, policy)
    return host.as_input(pixels) if policy.samples == "keep" else pixels.copy()
