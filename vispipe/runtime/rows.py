"""Turns loaded images into the rows that a program runs over, and makes the extra outputs."""

import itertools
from typing import Any

import numpy as np

from vispipe.backends.interface import Result, Run
from vispipe.base.timings import Timings
from vispipe.config import extras
from vispipe.config.extras import EXTRAS, Facts
from vispipe.decode import arrays
from vispipe.decode.arrays import Tensor
from vispipe.expr.program import Shape
from vispipe.geometry.views import View
from vispipe.plan.framing import Framing


def edges(facts: Facts) -> list[int]:
    """The first row of each image, and the number of rows."""
    counts = [facts.room] * len(facts.cuts) if facts.room else facts.counts.tolist()
    return [0, *itertools.accumulate(counts)]


def arrange(
    framing: Framing, facts: Facts, images: list[Any], run: Run, timings: Timings
) -> Tensor | list[Tensor]:
    """For tiles, each image is a list of sheets."""
    height, width = facts.size
    if framing.kind == "patches":
        return run.patches(images, height, framing.group, edges(facts), timings)
    if framing.kind == "pad":
        views = [
            View.whole(*image.shape[:2]).window(-top, -left, height, width)
            for image, (top, left) in zip(images, facts.corners.tolist(), strict=True)
        ]
        return run.resample(images, views)
    if framing.kind != "tiles":
        return images
    rows: list[Tensor] = []
    for sheets in images:
        own = [
            arrays.window(sheet, top, left, height, width)
            for sheet in (sheets if isinstance(sheets, list) else [sheets])
            for top in range(0, sheet.shape[0], height)
            for left in range(0, sheet.shape[1], width)
        ]
        rows += own + own[:1] * (facts.room - len(own))  # the output masks the filling
    return rows


def extra_shape(kind: str, facts: Facts) -> Shape:
    make = EXTRAS[kind].make
    return make(facts).shape if make else (*facts.lead, *facts.size)


def extra(kind: str, facts: Facts, run: Run, timings: Timings, out: Any) -> Result:
    if make := EXTRAS[kind].make:
        return run.result(np.ascontiguousarray(make(facts)), out)
    masks = {extras.MASK_ROWS: facts.inside(0), extras.MASK_COLUMNS: facts.inside(1)}
    shapes = extras.MASK.shapes(*((leaf, mask.shape) for leaf, mask in masks.items()))
    bound = {leaf: run.adopt(mask) for leaf, mask in masks.items()}
    return run.execute(extras.MASK, shapes, bound, timings, extra_shape(kind, facts), out)
