"""The warps that transformers' ViTPose processor makes of people's boxes, with its roundings."""

import numpy as np

from vispipe.base.dtypes import F32, F64, Array

_PADDING = 1.25
_UNIT = 200.0  # the processor divides by this and multiplies again, which rounds


def pose_matrices(boxes: Array, size: tuple[int, int]) -> Array:
    """Return f64 [n, 3, 3], the matrices from a source to outputs of `size`, for boxes [n, 4].

    A box is its left, top, width and height. It grows about its centre to the output's shape, and
    then by a quarter. As in the processor, boxes of f32 are measured in f32 and others in f64.
    """
    if boxes.dtype != F32:
        boxes = boxes.astype(F64)
    left, top, width, height = boxes.T
    aspect = size[1] / size[0]
    with np.errstate(all="ignore"):
        centre = np.stack([left + width * 0.5, top + height * 0.5], 1).astype(F32)
        grown = (
            np.where(width < aspect * height, height * aspect, width),
            np.where(width > aspect * height, width / aspect, height),
        )
        extent = (np.stack(grown, 1) / _UNIT).astype(F32) * _PADDING * _UNIT
        scale = (np.array(size[::-1]) - 1.0) / extent
        matrices = np.zeros((len(boxes), 3, 3), F32)
        matrices[:, (0, 1), (0, 1)] = scale
        matrices[:, :2, 2] = scale * (0.5 * extent - centre)
    matrices[:, 2, 2] = 1
    return matrices.astype(F64)
