"""A caller's array of pixels that is in BGR, or has its channels first, as `[input]` says."""

from dataclasses import replace
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.inputs import arrays
from vispipe.inputs.arrays import DeviceArray, Tensor
from vispipe.inputs.video import frames_in


class Arranged(arrays.Bundle):
    """One image or a clip's stack, with how to read it. Any bare array is RGB, channels last.

    The description travels with the array, since one on a GPU has strides only once a back end
    has seen it, and since the images that vispipe decodes itself must not be taken for BGR.
    Nor must `[input] bands` apply again to one that `is_picked` already.
    """

    def __init__(
        self, array: Any, is_bgr: bool = False, is_chw: bool = False, is_picked: bool = False
    ) -> None:
        self.parts = (array,)
        self.is_bgr = is_bgr
        self.is_chw = is_chw
        self.is_picked = is_picked

    def channels_last(self) -> Tensor:
        """Return a view [rows, columns, channels] of the image, with the channels as stored."""
        image: Tensor = self.parts[0]
        if not self.is_chw or len(image.shape) != 3:
            return image
        if isinstance(image, np.ndarray):
            return image.transpose(1, 2, 0)
        shape = *image.shape[1:], image.shape[0]
        strides = *image.strides[1:], image.strides[0]
        return replace(image, shape=shape, strides=strides, owner=self)

    def in_rgb(self) -> Tensor:
        """Return a view [rows, columns, channels] in RGB. Strides cannot keep the alpha of BGRA."""
        image = self.channels_last()
        if not self.is_bgr or image.shape[2:] not in ((3,), (4,)):
            return image
        if isinstance(image, np.ndarray):
            return image[..., 2::-1]
        *strides, step = image.strides
        red = image.address + 2 * step
        return DeviceArray(red, (*image.shape[:2], 3), (*strides, -step), image.dtype, self)


def frames_of(stack: Array | DeviceArray | Arranged, indices: Array) -> list[Any]:
    """Work as `frames_in` does, on a stack that may be in BGR."""
    frames = frames_in(arrays.lead(stack), indices)
    if isinstance(stack, Arranged):
        return [Arranged(frame, stack.is_bgr) for frame in frames]
    return frames
