"""Measures a data set, in as few passes as its percentiles need."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vispipe.base.dtypes import NAMES, U8, Array, DType, is_float
from vispipe.base.errors import InputError
from vispipe.sources.entries import Entry
from vispipe.tools.survey.histograms import CHANGED, Coarse, Fine, Windows
from vispipe.tools.survey.keys import countable
from vispipe.tools.survey.moments import Moments
from vispipe.tools.survey.pieces import NeedsType, Outcome, Reader
from vispipe.tools.survey.place import Place

# Starts a pass over the inputs.
Entries = Callable[[], Iterable[Entry]]


@dataclass(frozen=True)
class Survey:
    """The arrays have an entry for each group, which is NaN where it has no finite value."""

    place: Place
    device: str
    dtype: DType
    outcome: Outcome
    count: Array
    nan: Array
    infinite: Array
    mean: Array
    std: Array
    min: Array
    max: Array
    percentiles: dict[float, Array]
    percentile_error: Array

    def as_json(self) -> dict[str, Any]:
        names = ("count", "nan", "infinite", "mean", "std", "min", "max", "percentile_error")
        outcome = self.outcome
        return {
            "device": self.device,
            "inputs": outcome.succeeded + outcome.failed,
            "succeeded": outcome.succeeded,
            "failed": outcome.failed,
            "after": self.place.after,
            "axis": self.place.axis,
            "dtype": NAMES[self.dtype],
            **{name: _listed(getattr(self, name)) for name in names},
            "percentiles": {f"{p:.12g}": _listed(own) for p, own in self.percentiles.items()},
        }


def _listed(array: Array) -> list[float | None]:
    return [number if np.isfinite(number) else None for number in array.tolist()]


def survey(
    place: Place,
    entries: Entries,
    percentiles: Sequence[float],
    device: str = "auto",
    batch_size: int = 64,
    advance: Callable[[int], None] = lambda count: None,
) -> Survey:
    dtype = countable(place.dtype()) if place.config.input.kind == "image" else U8
    while True:
        reader = Reader(place, dtype, device, batch_size)
        try:
            with reader.resources:
                return _survey(place, reader, entries, percentiles, advance)
        except NeedsType as needed:
            dtype, device = needed.dtype, reader.device


def _survey(
    place: Place,
    reader: Reader,
    entries: Entries,
    percentiles: Sequence[float],
    advance: Callable[[int], None],
) -> Survey:
    keys, outcome = reader.keys, Outcome()
    moments, windows = _first_pass(reader, reader.pieces(entries(), outcome, advance), percentiles)
    while (windows.low < windows.high).any():
        fine, again = Fine(windows, reader.xp), Outcome()
        for raw, mask in reader.pieces(entries(), again, advance):
            fine.add(keys.of(raw), mask)
        if again.succeeded != outcome.succeeded:
            raise InputError(CHANGED)
        windows = fine.narrow()
        if keys.bits > 16:
            break  # the last digits are not worth a third pass

    def known(values: Array) -> Array:
        return np.where(moments.count > 0, values, np.nan)

    low, high = keys.to_values(windows.low), keys.to_values(windows.high)
    estimates = np.where(windows.low >= 0, low, high)  # so that 0 and other round values are exact
    return Survey(
        place,
        reader.device,
        keys.dtype,
        outcome,
        count=moments.count,
        nan=moments.nan,
        infinite=moments.infinite,
        mean=known(moments.mean),
        std=known(moments.std),
        min=known(keys.to_values(moments.least)),
        max=known(keys.to_values(moments.most)),
        percentiles=dict(zip(percentiles, known(estimates.T), strict=True)),
        percentile_error=known((high - low).max(axis=1)),
    )


def _first_pass(
    reader: Reader, pieces: Iterable[tuple[Any, Any]], percentiles: Sequence[float]
) -> tuple[Moments, Windows]:
    keys, xp = reader.keys, reader.xp
    moments, coarse = Moments(keys), Coarse(keys, xp)
    is_bytes = keys.bits == 8 and not is_float(keys.dtype)  # then the histogram tells all
    for raw, mask in pieces:
        own = keys.of(raw)
        if not is_bytes:
            weights = xp.ones(raw.shape, bool) if mask is None else mask
            mask = moments.add(xp, keys.values(raw, own), own, weights)
        coarse.add(own, mask)
    counts = coarse.counts()
    if is_bytes:
        levels = np.broadcast_to(np.arange(keys.first, keys.last + 1), counts[:, None].shape)
        moments.add(np, keys.to_values(levels), levels, counts[:, None])
    return moments, coarse.narrow(counts, _windows(moments, percentiles))


def _windows(moments: Moments, percentiles: Sequence[float]) -> Windows:
    """As NumPy's method "inverted_cdf". The rank is -1 where there is nothing to find."""
    count, fractions = moments.count[:, None], np.array(percentiles) / 100
    ranks = np.minimum(np.ceil(count * fractions - 1).clip(0).astype(np.int64), count - 1)
    low, high = (np.where(ranks < 0, 0, end[:, None]) for end in (moments.least, moments.most))
    # The extremes are known already.
    is_first, is_last = ranks == 0, ranks == count - 1
    ranks = np.where(is_first | is_last, -1, ranks)
    return Windows(np.where(is_last, high, low), np.where(is_first, low, high), ranks)
