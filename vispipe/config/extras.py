"""The outputs that models take beside the pixels: sizes, grids, counts and masks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import BOOL, I64, Array
from vispipe.expr.graph import BATCH, COLUMN, ROW, Leaf, apply, constant, load
from vispipe.expr.program import Program, Shape
from vispipe.geometry.views import Cut


class Facts(NamedTuple):
    """What is known of a batch from its images' sizes alone."""

    cuts: Sequence[Cut]
    counts: Array  # each image's tiles or patches, or else 1
    room: int  # how many each image has in a stacked output; 0 if they are concatenated
    grids: Array  # patches down and across
    merge: int
    size: tuple[int, int]  # of a row of the batch: a padded image, a tile or a patch
    corners: Array  # where each padded image starts
    lengths: Array  # its height and width

    @property
    def lead(self) -> Shape:
        """The leading axes of the main output."""
        return (len(self.cuts), self.room) if self.room else (int(self.counts.sum()),)

    def is_real(self) -> Array:
        """For each row of the batch, whether it is more than filling."""
        if self.room:
            return np.asarray(np.arange(self.room) < self.counts[:, None])
        return np.ones(self.lead, bool)

    def inside(self, axis: int) -> Array:
        """For each row of the batch, which positions along an axis belong to the image."""
        if len(self.corners) == 0:
            return self.is_real().reshape(-1, 1).repeat(self.size[axis], 1)
        places = np.arange(self.size[axis]) - self.corners[:, axis, None]
        return np.asarray((places >= 0) & (places < self.lengths[:, axis, None]))


def _positions(facts: Facts) -> Array:
    down, across = np.divmod(np.arange(facts.room), facts.grids[:, 1:])
    return np.where(facts.is_real()[..., None], np.stack([across, down], -1), -1)


class Extra(NamedTuple):
    needs: str  # "patches", "stacked patches", or nothing
    make: Callable[[Facts], Array] | None  # None for the mask, which is made on the device


def _sizes(sizes: list[tuple[int, int]]) -> Array:
    return np.array(sizes, I64).reshape(-1, 2)


EXTRAS = {
    "original_size": Extra("", lambda f: _sizes([cut.size for cut in f.cuts])),
    "resized_size": Extra("", lambda f: _sizes([cut.views[0].size for cut in f.cuts])),
    "count": Extra("", lambda f: f.counts),
    "crops": Extra("", lambda f: f.counts - 1),
    "pixel_mask": Extra("", None),
    "grid": Extra("patches", lambda f: f.grids),
    "grid_thw": Extra("patches", lambda f: np.insert(f.grids, 0, 1, axis=1)),
    "tokens": Extra("patches", lambda f: f.counts // f.merge**2),
    "patch_mask": Extra("stacked patches", lambda f: f.is_real().astype(np.int32)),
    "patch_positions": Extra("stacked patches", _positions),
}

MASK_ROWS, MASK_COLUMNS = (Leaf("the mask", (BATCH, axis), BOOL) for axis in (ROW, COLUMN))
_BOTH = apply("where", load(MASK_ROWS), load(MASK_COLUMNS), constant(np.array(False)))
_MASK = Leaf(
    "the mask", (BATCH, ROW, COLUMN), I64, recipe=_BOTH.to(I64).ordered([BATCH, ROW, COLUMN])
)
MASK = Program(MASK_ROWS, _MASK, {_MASK: "pixel mask"}, [])
