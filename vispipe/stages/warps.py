"""The geometry stage that takes a matrix for each output row."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import ConfigError
from vispipe.geometry import warps
from vispipe.geometry.pose import pose_matrices
from vispipe.geometry.views import View
from vispipe.stages.geometry import Filter, RgbFill, Size, colour, pair, resized
from vispipe.stages.registry import StageKind, stage


@stage(StageKind.GEOMETRY)
def warp(
    view: View,
    stretch: Filter = "bilinear",
    *,
    size: Size,
    filter: Literal["nearest", "bilinear", "bicubic"] = "bilinear",
    match: Literal["opencv", "opencv-4", "pillow", "scipy"] = "opencv",
    border: Literal["constant", "replicate"] = "constant",
    fill: RgbFill = 0,
    boxes: Literal["crop", "vitpose"] = "crop",
) -> View:
    """Make `size` through each affine or perspective matrix in the call's `transforms`.

    It is the first stage. [The guide](detection.md#warps) says what each `match` equals.
    Outside the image it reads `fill`, a level or a colour, or with `border = "replicate"` the
    nearest pixel.

    An image or a box that has no matrix is stretched to `size` by OpenCV's bilinear resize. With
    `boxes = "vitpose"` it gets ViTPose's matrix instead, which keeps its shape and adds a margin.
    """
    if filter not in warps.MATCHES[match]:
        offered = ", ".join(warps.MATCHES[match])
        raise ConfigError(f"key 'filter': {match} has no {filter}; it has {offered}")
    # A crop that a matrix has made has this size already.
    return resized(view, pair(size), stretch, "opencv")


class Warp:
    """What a `warp` stage with these keys makes of a call's matrices and boxes."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._keys = keys = {**warp.__kwdefaults__, **given}  # type: ignore[dict-item]
        self.size = pair(keys["size"])
        self.follows_boxes = keys["boxes"] != "crop"
        # Where its matrices have the centre of the first pixel.
        self.first_centre = 0.5 if keys["match"] == "pillow" else 0.0

    def around(self, boxes: Array) -> Array:
        """Return matrices, f64 [n, 3, 3], for boxes [n, 4] of left, top, right and bottom."""
        corners = boxes[:, :2]
        sides = boxes[:, 2:] - corners
        return pose_matrices(np.hstack([corners, sides]), self.size)

    def records(self, matrices: Array) -> tuple[Array, Array]:
        """Return (`Warp` records: i64 [n, 16], is unusable: bool [n]) for matrices [n, 3, 3]."""
        keys = self._keys
        match = keys["match"]
        fill = colour(keys["fill"])
        records = warps.records(matrices, match, keys["filter"], keys["border"], fill, self.size)
        return records, warps.unusable(matrices, match)
