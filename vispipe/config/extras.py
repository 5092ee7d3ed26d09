"""The outputs that models take beside the pixels: sizes, grids, counts and masks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import BOOL, I64, Array
from vispipe.expr.graph import BATCH, COLUMN, ROW, Leaf, apply, constant, load
from vispipe.expr.program import Program
from vispipe.geometry.arrangement import Arrangement


def _positions(batch: Arrangement) -> Array:
    down, across = np.divmod(np.arange(batch.room), batch.grids[:, 1:])
    return np.where(batch.is_real()[..., None], np.stack([across, down], -1), -1)


class Extra(NamedTuple):
    """A kind of extra output."""

    needs: str  # "patches", "stacked patches", or nothing
    make: Callable[[Arrangement], Array] | None  # None for the mask, which is made on the device


EXTRAS = {
    "original_size": Extra("", lambda b: b.sizes),
    "resized_size": Extra("", lambda b: b.lengths),
    "count": Extra("", lambda b: b.counts),
    "crops": Extra("", lambda b: b.counts - 1),
    "pixel_mask": Extra("", None),
    "grid": Extra("patches", lambda b: b.grids),
    "grid_thw": Extra("patches", lambda b: np.insert(b.grids, 0, 1, axis=1)),
    "tokens": Extra("patches", lambda b: b.counts // b.merge**2),
    "patch_mask": Extra("stacked patches", lambda b: b.is_real().astype(np.int32)),
    "patch_positions": Extra("stacked patches", _positions),
}

MASK_ROWS, MASK_COLUMNS = (Leaf("the mask", (BATCH, axis), BOOL) for axis in (ROW, COLUMN))
_BOTH = apply("where", load(MASK_ROWS), load(MASK_COLUMNS), constant(np.array(False)))
_MASK = Leaf(
    "the mask", (BATCH, ROW, COLUMN), I64, recipe=_BOTH.to(I64).ordered([BATCH, ROW, COLUMN])
)
MASK = Program(MASK_ROWS, _MASK, {_MASK: "pixel mask"}, [])
