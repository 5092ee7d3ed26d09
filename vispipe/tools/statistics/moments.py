"""Counts, extremes, means and spreads, merged piece by piece so that nothing cancels."""

from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.inputs.arrays import to_host
from vispipe.tools.statistics.keys import SortKeys


class Moments:
    """The running figures of each group. NaN and infinities are only counted."""

    def __init__(self, keys: SortKeys) -> None:
        self.keys = keys
        self.count = self.nan = self.infinite = self.least = self.most = np.zeros(0, np.int64)
        self.mean = self.squares = np.zeros(0)

    def add(self, xp: Any, values: Any, keys: Any, weights: Any) -> Any:
        """Merge in a piece, and return the bool mask of the values that are counted.

        All are [groups, lines, elements] in the array library `xp`: `values` in f64, their integer
        `keys`, and `weights`, which are a bool mask or the number of times that each value occurs.
        """
        self._grow(len(keys))
        groups = slice(len(keys))

        def total(array: Any) -> Array:
            return to_host(array.sum(axis=2).sum(axis=1))  # two steps keep a GPU's cores busy

        is_finite = (keys >= self.keys.lowest) & (keys <= self.keys.highest)
        finite = weights * is_finite
        count = total(finite)
        if (others := total(weights) - count).any():
            nan = total(weights * xp.isnan(values))
            self.nan[groups] += nan
            self.infinite[groups] += others - nan
        counts = finite if finite.dtype == bool else finite > 0
        least = xp.where(counts, keys, self.keys.highest).min(axis=2).min(axis=1)
        most = xp.where(counts, keys, self.keys.lowest).max(axis=2).max(axis=1)
        self.least[groups] = np.minimum(self.least[groups], to_host(least))
        self.most[groups] = np.maximum(self.most[groups], to_host(most))

        with np.errstate(over="ignore", invalid="ignore"):  # the squares of huge f64 values
            # Measured from one of the values, a constant group has no spread at all.
            origin = self.keys.to_values(to_host(least))
            offsets = xp.where(counts, values - xp.asarray(origin.reshape(-1, 1, 1)), 0)
            centre = total(offsets * finite) / np.maximum(count, 1)
            offsets = xp.where(counts, offsets - xp.asarray(centre.reshape(-1, 1, 1)), 0)
            mean = np.where(count > 0, origin + centre, 0)
            # Chan's formula merges this piece with those before it.
            before = self.count[groups]
            gap = mean - self.mean[groups]
            share = count / np.maximum(before + count, 1)
            self.squares[groups] += total(offsets * offsets * finite) + (gap * before) * (
                gap * share
            )
            self.mean[groups] += gap * share
            self.count[groups] += count
        return counts

    def _grow(self, groups: int) -> None:
        starts = {"least": self.keys.highest, "most": self.keys.lowest}
        if (more := groups - len(self.count)) > 0:
            for name in ("count", "nan", "infinite", "least", "most", "mean", "squares"):
                start = np.full(more, starts.get(name, 0))
                setattr(self, name, np.concatenate([getattr(self, name), start]))
