"""Where a batch's images lie among the rows of its output."""

import itertools
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import Array


class Arrangement(NamedTuple):
    """What follows from the sizes of a batch's images. Each array has an entry for each image."""

    sizes: Array  # the height and width of the upright source
    lengths: Array  # those of its first sheet
    counts: Array  # its tiles or patches, or else 1
    size: tuple[int, int]  # of a row of the batch: an image with any padding, a tile or a patch
    room: int = 0  # the rows that each image has in a stacked output; 0 if they are concatenated
    merge: int = 1  # patches along the side of a token
    corners: Array | None = None  # where it starts within its padding

    @property
    def grids(self) -> Array:
        """Each image's patches, down and across."""
        return self.lengths // self.size

    @property
    def lead(self) -> tuple[int, ...]:
        """The leading axes of the main output."""
        return (len(self.counts), self.room) if self.room else (sum(self.counts.tolist()),)

    def edges(self) -> list[int]:
        """Return the first row of each image, and then the number of rows."""
        counts = [self.room] * len(self.counts) if self.room else self.counts.tolist()
        return [0, *itertools.accumulate(counts)]

    def is_real(self) -> Array:
        """Return, for each row of the batch, whether it is more than filling."""
        if self.room:
            return np.asarray(np.arange(self.room) < self.counts[:, None])
        return np.ones(self.lead, bool)

    def inside(self, axis: int) -> Array:
        """Return, for each row of the batch, which positions along an axis show the image."""
        if self.corners is None:
            return self.is_real().reshape(-1, 1).repeat(self.size[axis], 1)
        places = np.arange(self.size[axis]) - self.corners[:, axis, None]
        return np.asarray((places >= 0) & (places < self.lengths[:, axis, None]))
