"""Measures a data set, in as few passes as its percentiles need."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from vispipe.base.dtypes import NAMES, U8, Array, is_float
from vispipe.base.errors import InputError
from vispipe.tools.statistics.histograms import CHANGED, Brackets, Coarse, Fine
from vispipe.tools.statistics.keys import countable
from vispipe.tools.statistics.moments import Moments
from vispipe.tools.statistics.pieces import EntrySource, NeedsType, PieceStream
from vispipe.tools.statistics.point import MeasuringPoint


class Statistics:
    """The figures of a data set: an entry for each group, which is NaN if no value is finite."""

    def __init__(
        self,
        stream: PieceStream,
        new_pass: Callable[[], Iterable[tuple[Any, Any]]],
        percentiles: Sequence[float],
    ) -> None:
        keys = stream.keys
        moments, brackets = _first_pass(stream, new_pass(), percentiles)
        self.point = stream.point
        self.dtype = keys.dtype
        self.summary = stream.summary
        self.lengths = stream.lengths
        while (brackets.low < brackets.high).any():
            fine = Fine(brackets, stream.xp)
            for raw, mask in new_pass():
                fine.add(keys.of(raw), mask)
            if stream.summary.succeeded != self.summary.succeeded:
                raise InputError(CHANGED)
            brackets = fine.narrow()
            if keys.bits > 16:
                break  # the last digits are not worth a third pass

        def known(values: Array) -> Array:
            return np.where(moments.count > 0, values, np.nan)

        self.count = moments.count
        self.nan = moments.nan
        self.infinite = moments.infinite
        self.mean = known(moments.mean)
        self.std = known(np.sqrt(moments.squares / np.maximum(moments.count, 1)))
        self.min, self.max = (known(keys.to_values(end)) for end in (moments.least, moments.most))
        low, high = keys.to_values(brackets.low), keys.to_values(brackets.high)
        estimates = np.where(brackets.low >= 0, low, high)  # so that round values are exact
        self.percentiles = dict(zip(percentiles, known(estimates.T), strict=True))
        self.percentile_error = known((high - low).max(axis=1))

    def as_json(self) -> dict[str, Any]:
        counts = ("device", "inputs", "succeeded", "failed")
        figures = ("count", "nan", "infinite", "mean", "std", "min", "max", "percentile_error")
        return {
            **{name: getattr(self.summary, name) for name in counts},
            "after": self.point.after,
            "axis": self.point.axis,
            "dtype": NAMES[self.dtype],
            **{name: _listed(getattr(self, name)) for name in figures},
            "percentiles": {f"{p:.12g}": _listed(values) for p, values in self.percentiles.items()},
        }


def _listed(array: Array) -> list[float | None]:
    return [number if np.isfinite(number) else None for number in array.tolist()]


def gather_statistics(
    point: MeasuringPoint,
    entries: EntrySource,
    percentiles: Sequence[float],
    device: str,
    batch_size: int,
    on_progress: Callable[[int], None] = lambda count: None,
) -> Statistics:
    """Measure the inputs at `point`, and start again if a tensor needs a wider type."""
    dtype = countable(point.dtype()) if point.config.input.kind == "image" else U8
    while True:
        with ExitStack() as resources:
            stream = PieceStream(point, dtype, device, resources)
            new_pass = partial(stream.pieces, entries, batch_size, on_progress)
            try:
                return Statistics(stream, new_pass, percentiles)
            except NeedsType as needed:
                dtype = needed.dtype
                device = stream.device


def _first_pass(
    stream: PieceStream, pieces: Iterable[tuple[Any, Any]], percentiles: Sequence[float]
) -> tuple[Moments, Brackets]:
    keys = stream.keys
    xp = stream.xp
    moments = Moments(keys)
    coarse = Coarse(keys, xp)
    is_bytes = keys.bits == 8 and not is_float(keys.dtype)  # then the histogram tells all
    for raw, mask in pieces:
        piece_keys = keys.of(raw)
        if not is_bytes:
            weights = xp.ones(raw.shape, bool) if mask is None else mask
            mask = moments.add(xp, keys.values(raw, piece_keys), piece_keys, weights)
        coarse.add(piece_keys, mask)
    counts = coarse.counts()
    if is_bytes:
        levels = np.broadcast_to(np.arange(keys.first, keys.last + 1), counts[:, None].shape)
        moments.add(np, keys.to_values(levels), levels, counts[:, None])
    return moments, coarse.narrow(counts, _brackets(moments, percentiles))


def _brackets(moments: Moments, percentiles: Sequence[float]) -> Brackets:
    """Return the first brackets, ranked as NumPy's "inverted_cdf", or -1 if nothing is sought."""
    count = moments.count[:, None]
    fractions = np.array(percentiles) / 100
    ranks = np.minimum(np.ceil(count * fractions - 1).clip(0).astype(np.int64), count - 1)
    low, high = (np.where(ranks < 0, 0, end[:, None]) for end in (moments.least, moments.most))
    # The extremes are known already.
    is_first, is_last = ranks == 0, ranks == count - 1
    ranks = np.where(is_first | is_last, -1, ranks)
    return Brackets(np.where(is_last, high, low), np.where(is_first, low, high), ranks)
