"""Draws where two outputs differ, over a dim copy of the expected one."""

import numpy as np
from PIL import Image, ImageDraw

from vispipe.base import dtypes
from vispipe.base.dtypes import Array
from vispipe.geometry.views import Pair
from vispipe.golden.compare import distances
from vispipe.tools.drawing import paint
from vispipe.tools.drawing.layout import Layout
from vispipe.tools.drawing.values import Range

RAMP = ((45, 60, 190), (215, 50, 70), (255, 160, 20), (255, 255, 170))
# The levels of a heat map: no difference, the two ends of the ramp, and a NaN or an infinity.
_SAME, _LEAST, _MOST, _ENDLESS = 0, 1, 254, 255
_STOPS = np.linspace(_LEAST, _MOST, len(RAMP))
_COLOURS = np.stack([np.interp(range(256), _STOPS, c) for c in zip(*RAMP, strict=True)], axis=1)
_COLOURS[_ENDLESS] = paint.NAN
_RING = 13


def heat_map(
    expected: Array, actual: Array, layout: Layout, span: Range, side: int
) -> tuple[Image.Image, float]:
    """Return a picture of the differences, and the largest finite one, which tops the colour ramp.

    The arrays are outputs of one type and shape, whose axes `layout` names.
    """
    mask = dtypes.differing(expected, actual)
    absolute, _ = distances(expected[mask], actual[mask])
    is_finite = np.isfinite(absolute)
    largest = float(absolute.max(initial=0, where=is_finite))
    levels = np.zeros(mask.shape, np.uint8)
    scaled = _LEAST + absolute / (largest or 1) * (_MOST - _LEAST)
    levels[mask] = np.where(is_finite, scaled, _ENDLESS)
    panes = layout.panes(expected)
    heat = layout.panes(levels)
    hottest = max(range(len(heat)), key=lambda index: heat[index].values.max(), default=0)

    def draw(index: int, size: Pair) -> Image.Image:
        dim = paint.shaded(panes[index].values, span, size).convert("L").point(lambda v: v // 4)
        pooled = paint.pooled(heat[index].values, size)
        shown = paint.visible(pooled)
        pixels = np.where(shown[..., None] == _SAME, np.asarray(dim)[..., None], _COLOURS[shown])
        image = Image.fromarray(pixels.astype(np.uint8))
        if index == hottest and pooled.any():
            row, column = divmod(int(pooled.argmax()), pooled.shape[1])
            ImageDraw.Draw(image).circle((column, row), _RING, outline="white", width=2)
        return image

    return paint.compose(panes, side, draw), largest
