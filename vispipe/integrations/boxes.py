"""The boxes that a pose processor takes beside its images: left, top, width and height."""

from typing import Any

import numpy as np

from vispipe.base.dtypes import F32, F64, Array
from vispipe.geometry.pose import pose_matrices
from vispipe.integrations.images import Unmatched

_SEQUENCES = (list, tuple, np.ndarray)
_IN_F64 = {int, float, np.int32, np.int64, np.float64}
# For the test images: within one, wide over its edge, and tall.
SAMPLES = [[10.3, 20, 48, 64.1], [-9, 30.5, 200, 31], [50, 1.7, 13.3, 90]]


def transforms(boxes: Any, count: int, size: tuple[int, int]) -> list[Array]:
    """Return the matrices [boxes, 3, 3] of each of `count` images, for crops of (height, width)."""
    if not isinstance(boxes, _SEQUENCES) or len(boxes) != count:
        raise Unmatched("it is not given boxes for each image")
    matrices = [pose_matrices(_numbers(image_boxes), size) for image_boxes in boxes]
    if not any(map(len, matrices)):
        raise Unmatched("there is no box")
    return matrices


def _numbers(boxes: Any) -> Array:
    """Return one image's boxes [n, 4], in f32 or f64 as the processor would measure them."""
    if not isinstance(boxes, _SEQUENCES) or not all(
        isinstance(box, _SEQUENCES) and len(box) >= 4 for box in boxes
    ):
        raise Unmatched("its boxes are not lists or NumPy arrays of four numbers")
    numbers = [number for box in boxes for number in box[:4]]
    types = set(map(type, numbers))
    if not (types <= _IN_F64 or types == {np.float32}):
        raise Unmatched("its boxes are neither all in f32 nor all in wider types")
    return np.array(numbers, F64 if types <= _IN_F64 else F32).reshape(-1, 4)
