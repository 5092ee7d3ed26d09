"""Where the images of a batch lie in its outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.geometry.arrangement import Arrangement, Sample
from vispipe.plan.geometry import Geometry


class Placement(NamedTuple):
    """What it takes to find each image, or each excerpt, in its output."""

    geometry: Geometry
    sizes: Array  # of the upright sources
    corners: Array | None  # within the padding
    excerpts: Sequence[int] | None = None  # these three are an Arrangement's
    origins: Array | None = None
    clips: Sequence[Sample] | None = None

    @staticmethod
    def of_batch(geometry: Geometry, batch: Arrangement) -> "Placement":
        corners = None if batch.pictures else batch.corners
        if batch.clips is None:
            return Placement(geometry, batch.sizes, corners, batch.excerpts, batch.origins)
        firsts = list(batch.excerpts or ())[:-1]  # a clip's frames all lie alike
        corners = None if corners is None else corners[firsts]
        return Placement(geometry, batch.sizes[firsts], corners, clips=batch.clips)

    def of(self, k: int) -> "Placement":
        """Return the part for one input."""
        own = slice(k, k + 1) if self.excerpts is None else slice(*self.excerpts[k : k + 2])
        corners, origins = (None if a is None else a[own] for a in (self.corners, self.origins))
        clips = self.clips and self.clips[own]
        return Placement(self.geometry, self.sizes[own], corners, None, origins, clips)

    def matrices(self) -> Array:
        """Return, for each, the matrix from (x, y, 1) in the upright input to the output."""
        counts = [len(own.indices) for own in self.clips or ()] or [1] * len(self.sizes)
        sizes = [(*size, count) for size, count in zip(self.sizes.tolist(), counts, strict=True)]
        known = {size: self.geometry.views(*size)[0].matrix(*size[:2]) for size in set(sizes)}
        found = np.array([known[size] for size in sizes], float).reshape(-1, 3, 3)
        if self.corners is not None:
            found[:, :2, 2] += self.corners[:, ::-1]
        return found if self.origins is None else found @ self.origins
