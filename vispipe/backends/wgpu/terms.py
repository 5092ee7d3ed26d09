"""Which samples each output of a resize blends along one axis, and with what weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import F32, Array
from vispipe.geometry.views import Axis

I32 = np.dtype(np.int32)
_SAMPLES, _WEIGHTS = slice(2, None, 2), slice(3, None, 2)


class Terms(NamedTuple):
    """The lines that kernels/wgsl/terms.wgsl reads, one for each output."""

    lines: Array

    @staticmethod
    def of(samples: Array, weights: Array | int) -> "Terms":
        """Return the terms with a row of `samples` for each output, and no detail."""
        lines = np.zeros((len(samples), 2 + 2 * samples.shape[1]), I32)
        lines[:, 0], lines[:, _SAMPLES], lines[:, _WEIGHTS] = samples.shape[1], samples, weights
        return Terms(lines)

    @property
    def longest(self) -> int:
        return int(self.lines[:, 0].max())

    def bordered(self, axis: Axis) -> "Terms":
        """Return the terms of a whole axis, given those of its kept outputs."""
        places = np.arange(axis.extent) - axis.offset
        lines = self.lines[places.clip(0, axis.kept - 1)]
        lines[(places < 0) | (places >= axis.kept), 0] = 0
        lines[:, _SAMPLES] += axis.origin
        return Terms(lines)

    def narrowed(self, outputs: slice = slice(None)) -> tuple["Terms", slice]:
        """Return some outputs' terms, and the run of samples from whose start they now count."""
        lines = self.lines[outputs].copy()
        start, last = int(lines[:, _SAMPLES].min()), int(lines[:, _SAMPLES].max())
        lines[:, _SAMPLES] -= start
        return Terms(lines), slice(start, last + 1)


def unchanged(count: int, earlier: Terms | None = None, *, in_floats: bool) -> Terms:
    """Return the terms of an axis that a pass leaves alone. It keeps an `earlier` pass's border."""
    own = Terms.of(np.arange(count)[:, None], np.ones((), F32).view(I32) if in_floats else 1)
    if earlier:
        own.lines[:, 0] = earlier.lines[:, 0] > 0
    return own


def axis_of(record: Sequence[int]) -> Axis:
    """Return an `AxisRecord` as an axis."""
    origin, length, resized, first, kept, offset, extent, code, _ = record
    return Axis(origin, length, resized, first, kept, offset, extent, _native.FILTERS[code])


def in_integers(record: Sequence[int], is_across: bool) -> Terms:
    """Return the terms of an `AxisRecord`'s kept outputs."""
    if (axis := axis_of(record)).filter != "opencv":
        return Terms(_native.integer_terms(record))
    length, scale = axis.length, 1 / (axis.resized / axis.length)
    places = ((np.arange(axis.kept) + axis.first + 0.5) * scale - 0.5).astype(F32)
    starts = np.floor(places)
    fractions = places - starts
    if is_across:  # only there does OpenCV give a sample beyond the edge no weight
        fractions[(starts < 0) | (starts >= length - 1)] = 0
    weights = np.rint(np.stack([1 - fractions, fractions], 1) * 2048)
    return Terms.of((starts.astype(I32)[:, None] + [0, 1]).clip(0, length - 1), weights)


def around(axis: Axis, count: int) -> Terms:
    """Return the samples under a blur of this width. The image is reflected about its ends."""
    places = abs(np.arange(axis.length)[:, None] + np.arange(count) - count // 2)
    return Terms.of(np.minimum(places, 2 * (axis.length - 1) - places).clip(0) + axis.origin, 0)
