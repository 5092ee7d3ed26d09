"""Finds percentiles in bounded memory: each pass narrows the range of keys that holds each one."""

from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.inputs.arrays import to_host
from vispipe.tools.statistics.keys import SortKeys

MAX_BINS = 1 << 24  # of 8 bytes, over all groups
_FEW_BINS = 4096
CHANGED = "the inputs changed between two passes over them"


class Brackets(NamedTuple):
    """The range of keys that holds each percentile of each group, and its rank in there.

    Each is i64 [groups, percentiles]. A negative rank means that the value is known already.
    """

    low: Array
    high: Array
    rank: Array


def _bits_for(histograms: int) -> int:
    return min(max((MAX_BINS // histograms).bit_length() - 1, 2), 16)


def _count(xp: Any, counts: Any, indices: Any) -> None:
    """Add one to the flattened u64 `counts` at each of `indices` [n]."""
    if not indices.size:
        return
    flat = counts.reshape(-1)
    if flat.size <= _FEW_BINS:  # quicker, but it makes a new histogram each time
        flat += xp.bincount(indices, minlength=flat.size).astype(np.uint64)
    else:
        xp.add.at(flat, indices, np.uint64(1))


def _narrowed(brackets: Brackets, counts: Array, first: Any, shifts: Any) -> Brackets:
    """Narrow each bracket to one of its bins, of which bin n has keys >> shift == first + n.

    `counts` is [groups, percentiles or 1, bins], and is overwritten.
    """
    shape = *brackets.rank.shape, counts.shape[2]
    totals = np.broadcast_to(np.cumsum(counts, axis=2, out=counts), shape)
    bins = np.stack(
        [(totals[:, n] <= brackets.rank[:, n, None]).sum(axis=1) for n in range(shape[1])], axis=1
    )
    bins = np.where(brackets.rank < 0, 0, bins)
    if (bins == shape[2]).any():
        raise InputError(CHANGED)
    below = np.take_along_axis(totals, np.maximum(bins - 1, 0)[..., None], axis=2)[..., 0]
    is_sought = brackets.rank >= 0
    start = (first + bins) << shifts
    stop = start + ((1 << shifts) - 1)
    return Brackets(
        np.where(is_sought, np.maximum(start, brackets.low), brackets.low),
        np.where(is_sought, np.minimum(stop, brackets.high), brackets.high),
        brackets.rank - below * (bins > 0),
    )


class Coarse:
    """The first pass: a histogram for each group, over the leading bits of all keys."""

    def __init__(self, keys: SortKeys, xp: Any) -> None:
        self._keys = keys
        self._xp = xp
        self._shift = max(keys.bits - 16, 0)
        self._counts = xp.zeros((0, 1 << (keys.bits - self._shift)), np.uint64)

    def add(self, keys: Any, mask: Any) -> None:
        """Count keys [groups, lines, elements] where a mask of that shape is true, or all."""
        xp = self._xp
        groups = len(keys)
        self._grow(groups)
        starts = np.arange(groups) * self._counts.shape[1] - (self._keys.first >> self._shift)
        leading = keys >> self._shift if self._shift else keys
        indices = leading + xp.asarray(starts.astype(np.int32).reshape(-1, 1, 1))
        _count(xp, self._counts, indices.reshape(-1) if mask is None else indices[mask])

    def counts(self) -> Array:
        """Return the histograms on the host, as i64 [groups, bins]."""
        return to_host(self._counts).view(np.int64)

    def narrow(self, counts: Array, brackets: Brackets) -> Brackets:
        return _narrowed(brackets, counts[:, None], self._keys.first >> self._shift, self._shift)

    def _grow(self, groups: int) -> None:
        if groups <= len(self._counts):
            return
        while self._keys.bits - self._shift > _bits_for(groups):
            self._counts = self._counts[:, 0::2] + self._counts[:, 1::2]
            self._shift += 1
        grown = self._xp.zeros((groups, self._counts.shape[1]), np.uint64)
        grown[: len(self._counts)] = self._counts
        self._counts = grown


class Fine:
    """A later pass: a histogram of each bracket."""

    def __init__(self, brackets: Brackets, xp: Any) -> None:
        self._brackets = brackets
        self._xp = xp
        low, high, _ = brackets
        bins = min(1 << _bits_for(low.size), int((high - low).max()) + 1)
        self._shifts = np.zeros_like(low)
        while (too_wide := (high >> self._shifts) - (low >> self._shifts) >= bins).any():
            self._shifts += too_wide
        self._first = low >> self._shifts
        starts = np.arange(low.size).reshape(low.shape) * bins - self._first
        self._tables = [xp.asarray(table.T.copy()) for table in (low, high, self._shifts, starts)]
        self._counts = xp.zeros((*low.shape, bins), np.uint64)

    def add(self, keys: Any, mask: Any) -> None:
        """Count keys [groups, lines, elements] where a mask of that shape is true, or all."""
        groups = len(keys)
        if groups > len(self._first):
            raise InputError(CHANGED)
        for low, high, shifts, starts in zip(*self._tables, strict=True):
            low, high = (end[:groups].astype(keys.dtype).reshape(-1, 1, 1) for end in (low, high))
            inside = (keys >= low) & (keys <= high)
            positions = self._xp.flatnonzero(inside if mask is None else inside & mask)
            owners = positions // (keys.size // groups)
            indices = (keys.take(positions) >> shifts.take(owners)) + starts.take(owners)
            _count(self._xp, self._counts, indices)

    def narrow(self) -> Brackets:
        counts = to_host(self._counts).view(np.int64)
        return _narrowed(self._brackets, counts, self._first, self._shifts)
