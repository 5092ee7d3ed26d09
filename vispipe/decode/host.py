"""Turns one input into pixels or a tensor on the host."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base import tensor_files
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.base.files import read_file
from vispipe.config.model import Input
from vispipe.decode.image import alpha, pictures
from vispipe.decode.samples import images
from vispipe.inputs import arrays, planes
from vispipe.inputs.arranged import Arranged
from vispipe.inputs.items import (
    PATHS,
    check_arranged,
    check_image_array,
    content_of,
    image_of,
    samples_of,
)
from vispipe.inputs.planes import Planes

_TENSORS = Input(kind="tensor")


def pixels(item: Any, policy: Input) -> Array:
    """Return an image as upright RGB, u8 [rows, columns, 3]. A bare array is taken to be RGB.

    If the config keeps its samples, they are [rows, columns, picked bands] of their own type.
    """
    if policy.samples == "keep":
        kept = samples_of(item)
        if arrays.on_device(kept):
            kept = arrays.each(arrays.to_host, kept)
        return images.opened(kept, policy).picked()
    content = image_of(item)
    if isinstance(content, InputError):
        raise content.named(None)
    if isinstance(content, PATHS):
        content = read_file(content)
    if isinstance(content, bytes | Image.Image):
        return pictures.decode(content, policy)
    if isinstance(content, Planes):
        frame = content.mapped(planes.on_host)
        height, width = planes.stored_size(frame)
        pictures.check_size(height, width, policy)
        return planes.rgb(frame)
    array = _in_rgb(content, policy) if isinstance(content, Arranged) else arrays.to_host(content)
    check_image_array(array)
    pictures.check_size(array.shape[0], array.shape[1], policy)
    return alpha.as_rgb(array, policy)


def as_input(decoded: Array) -> Arranged:
    """Return what `pixels` gave as an input, which `[input]` does not rearrange a second time."""
    return Arranged(decoded, is_picked=True)


def _in_rgb(arranged: Arranged, policy: Input) -> Array:
    """Return u8 [rows, columns] or [rows, columns, 1 to 4], with alpha if that is blended."""
    arranged = arranged.mapped(planes.on_host)
    check_arranged(arranged)
    image = np.asarray(arranged.channels_last())
    if arranged.is_bgr and image.shape[2:] == (4,) and alpha.blend_for(policy, "array"):
        return image[..., [2, 1, 0, 3]]
    return np.asarray(arranged.in_rgb())


def tensor(item: Any) -> Array:
    """Return an array of any shape and type, or the one in a tensor file."""
    content = content_of(item, _TENSORS)
    if isinstance(content, InputError):
        raise content.named(None)
    if isinstance(content, PATHS):
        return tensor_files.read(Path(content))
    return arrays.to_host(content)
