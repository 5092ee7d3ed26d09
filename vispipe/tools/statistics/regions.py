"""Which elements of a batch belong to an image, and not to padding or a border."""

from functools import lru_cache
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.expr.graph import COLUMN, ROW
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.plan.plan import Plan


class Regions:
    def __init__(self, plan: Plan) -> None:
        self._collation = plan.collation
        self._axes = plan.example.output.axes
        self._of_size = lru_cache(maxsize=4096)(self._pictures)
        products = [call for call in plan.config.calls if call.stage.name == "matmul"]
        mixed = [call.arguments.get("axis") for call in products]
        # For down (0) and across (1), the output's axis, unless a product has mixed padding in.
        self._sides = {
            side: self._axes.index(axis)
            for side, axis in enumerate((ROW, COLUMN))
            if plan.is_image and axis in self._axes and axis not in mixed
        }

    def mask(self, xp: Any, layout: BatchLayout | None, shape: tuple[int, ...]) -> Any:
        """Return a mask of this shape, or None if every element counts."""
        if not self._sides or not layout:
            return None
        spans = self._spans(layout)
        mask = None
        for side, position in self._sides.items():
            indices = np.arange(shape[position])
            inside = (indices >= spans[:, side, :1]) & (indices < spans[:, side, 1:])
            if not inside.all():
                mask_shape = [n if axis in (0, position) else 1 for axis, n in enumerate(shape)]
                inside = xp.asarray(inside.reshape(mask_shape))
                mask = inside if mask is None else mask & inside
        return None if mask is None else xp.broadcast_to(mask, shape)

    def _spans(self, layout: BatchLayout) -> Array:
        """Return [output rows, 2, 2]: the image's (start, stop), down and then across."""
        spans = np.concatenate([self._of_size(*size) for size in layout.sizes.tolist()])
        if layout.corners is None or layout.pictures:
            return spans
        return np.asarray(spans + layout.corners[..., None])

    def _pictures(self, height: int, width: int) -> Array:
        """Return the spans [output rows, 2, 2] of one image that has this size."""
        views = self._collation.views(height, width)
        contents = np.array([view.content(whole_pixels=True) for view in views])
        windows = np.array(self._collation.windows(height, width))
        return np.asarray(contents[windows[:, 0]] - windows[:, 1:, None])
