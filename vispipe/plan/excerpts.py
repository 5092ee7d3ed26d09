"""The plan step where each image gives several excerpts: the crops of boxes, or warps.

Each excerpt is planned as an image of its own size. An input's row then gets the views of all its
excerpts, so a back end only sees an image with many sheets.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.base.table import Table, Wanted
from vispipe.geometry.views import MAX_SIDE
from vispipe.plan.planner import Planner

MAX_PIXELS = 1 << 30  # in all the rows of one image


class Excerpts:
    """The excerpts of a batch. `table` has a row for each, from `starts[k]` on for input k."""

    def __init__(self, planner: Planner, inputs: Table, wanted: Sequence[Wanted]) -> None:
        self._planner, self._framing = planner, planner.framing
        self._wanted: list[Array | None] = []
        for row, own in enumerate(wanted):
            if row in inputs.errors or isinstance(own, InputError):
                inputs.errors.setdefault(row, own)  # type: ignore[arg-type]
                own = np.empty((0, 4))
            self._wanted.append(own)
        counts = [1 if own is None else len(own) for own in self._wanted]
        self.starts = [0, *itertools.accumulate(counts)]
        self.table = Table([None] * self.starts[-1])
        self.matrices = np.tile(np.eye(3), (self.starts[-1], 1, 1))  # from each one's image to it

    def fill(self, inputs: Table, rows: slice = slice(None)) -> None:
        """Fill in the plan's columns of both tables, and fail each input that has a bad excerpt."""
        first, last, _ = rows.indices(len(self._wanted))
        starts, table = self.starts[first : last + 1], self.table
        span = slice(starts[0], starts[-1])
        boxes, is_warped = self._boxes(inputs, first, last)
        warp, matrices = self._framing.geometry.warp, self.matrices[span]
        corners = np.rint(boxes)  # as Pillow rounds them
        if warp and warp.follows_boxes:
            faults = _faults(boxes, np.inf)
            matrices[~is_warped] = warp.around(boxes[~is_warped])
            is_warped[:] = True
        else:
            faults = _faults(corners, self._framing.limit)
        places = np.zeros((len(boxes), 3), I64)  # `Excerpt` in native/excerpts.h
        if warp and is_warped.any():
            corners[is_warped] = 0, 0, warp.size[1], warp.size[0]
            records, is_unusable = warp.records(matrices[is_warped])
            inputs.held.append(records)
            places[is_warped, 2] = _native.address_of(records)
            places[is_warped, 2] += np.arange(len(records)) * records.strides[0]
            for bad in np.flatnonzero(is_warped)[is_unusable].tolist():
                faults.setdefault(bad, "it is not finite, or has no inverse")
        corners[list(faults)] = 0
        places[:, :2] = corners[:, 1::-1]
        table.size[span] = corners[:, :1:-1] - corners[:, 1::-1]
        matrices[~is_warped, :2, 2] = -corners[~is_warped, :2]
        self._planner.fill_afresh(table, span)
        for row, error in list(table.errors.items()):
            if span.start <= row < span.stop:
                faults.setdefault(row - span.start, error.cause)
        for bad in sorted(faults):
            row = first + int(np.searchsorted(starts, span.start + bad, "right")) - 1
            if row not in inputs.errors:
                inputs.errors[row] = self._named(row, span.start + bad, faults[bad])
        self._check_totals(inputs, first, last)
        counts = np.diff(starts).tolist()
        inputs.held.append(
            _native.join_views(inputs.cells[rows], table.cells[span], places, counts)
        )

    def _boxes(self, inputs: Table, first: int, last: int) -> tuple[Array, Array]:
        """Return some inputs' boxes, and which stand for a matrix. Those go to `matrices`."""
        base = self.starts[first]
        boxes = np.tile([0.0, 0.0, 1.0, 1.0], (self.starts[last] - base, 1))
        is_warped = np.zeros(len(boxes), bool)
        for row in range(first, last):
            start, stop, own = self.starts[row], self.starts[row + 1], self._wanted[row]
            if own is None:
                boxes[start - base, 2:] = inputs.size[row, ::-1]
            elif own.ndim == 2:
                boxes[start - base : stop - base] = own
            else:
                self.matrices[start:stop], is_warped[start - base : stop - base] = own, True
        return boxes, is_warped

    def _named(self, row: int, excerpt: int, cause: str) -> InputError:
        if (own := self._wanted[row]) is not None:
            number = excerpt - self.starts[row]
            values = ", ".join(f"{value:g}" for value in own[number].ravel().tolist())
            cause = f"{'box' if own.ndim == 2 else 'transform'} {number} ({values}): {cause}"
        return InputError(cause)

    def _check_totals(self, inputs: Table, first: int, last: int) -> None:
        """Fail the inputs whose rows are too large in all, or cannot share a batch."""
        table, framing, starts = self.table, self._framing, self.starts[first : last + 1]
        sizes = table.sheet_size[starts[0] : starts[-1]]
        areas = np.prod(framing.size or sizes, -1) * table.pieces[starts[0] : starts[-1]]
        if areas.sum() <= MAX_PIXELS and (framing.size or framing.mixes_sizes):
            return
        for row, (start, stop) in enumerate(itertools.pairwise(starts), first):
            own = slice(start - starts[0], stop - starts[0])
            if (total := int(areas[own].sum())) > MAX_PIXELS:
                cause = f"its rows would have {total:,} pixels; the limit is {MAX_PIXELS:,}"
            elif not framing.mixes_sizes and (sizes[own] != sizes[own][:1]).any():
                cause = "its boxes come out in different sizes; resize, crop or pad to one size"
            else:
                continue
            inputs.errors.setdefault(row, InputError(cause))


def _faults(boxes: Array, limit: float) -> dict[int, str]:
    """Return what is wrong with each box that cannot be used."""
    with np.errstate(all="ignore"):
        sides = boxes.T.copy()  # NumPy is slow along a short last axis
        width, height = sides[2:] - sides[:2]
        reach, short = np.abs(sides).max(0), np.minimum(width, height)
        causes = {
            "it is not finite": ~np.isfinite(reach),
            "it is inverted; give x0, y0, x1, y1": short < 0,
            "it is empty; give x0, y0, x1, y1 in pixels": short == 0,
            f"it reaches beyond {MAX_SIDE // 2:,}": reach > MAX_SIDE // 2,
            f"it has more pixels than [input] max_pixels = {limit:,}": width * height > limit,
        }
    return {
        box: cause
        for cause, is_so in reversed(causes.items())
        for box in np.flatnonzero(is_so).tolist()
    }
