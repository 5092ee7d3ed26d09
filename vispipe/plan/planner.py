"""The plan step: from the sizes in a batch's table to each image's views and output rows."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.base.table import Table, columns
from vispipe.geometry import records
from vispipe.geometry.many import matrix, numbers_of, packed
from vispipe.plan.collation import Collation

_PLANNED = columns("resized_height", "view_count")
_NOTHING = bytes(8 * (_PLANNED.stop - _PLANNED.start))
SizeKey = bytes  # the two cells of a height and a width, which cost less than a tuple
_SIZE = np.dtype("V16")
_KEPT_SIZES = 8192
_TOGETHER = 8  # fewer sizes are quicker one by one than through NumPy


@dataclass
class _Known:
    """The sizes that have been planned. A row that failed its probe has the size (0, 0)."""

    cells: dict[SizeKey, bytes] = field(default_factory={bytes(16): _NOTHING}.copy)
    refusals: dict[SizeKey, InputError] = field(default_factory=dict)
    records: list[Array] = field(default_factory=list)  # the cells point into these


class Planner:
    """Plans a batch's new sizes together, and keeps the answers for later batches.

    Each image is one of so many `frames`.
    """

    def __init__(self, collation: Collation, frames: int = 1) -> None:
        self.collation = collation
        self._frames = frames
        self._known = _Known()

    def fill(self, table: Table, rows: slice = slice(None)) -> None:
        """Fill in the plan's columns, and fail the rows whose size cannot be used."""
        known = self._known
        if len(known.cells) > _KEPT_SIZES:
            known = self._known = _Known()  # batches in flight still hold the old one
        sizes: list[SizeKey] = table.size[rows].view(_SIZE).ravel().tolist()
        if new := set(sizes).difference(known.cells):
            self._plan(list(new), known)
        cells = b"".join(map(known.cells.__getitem__, sizes))
        table.cells[rows, _PLANNED] = np.frombuffer(cells, I64).reshape(-1, len(_NOTHING) // 8)
        table.held.append(known)
        if known.refusals:
            for row, size in enumerate(sizes, rows.start or 0):
                if size in known.refusals:
                    table.errors[row] = known.refusals[size]

    def fill_afresh(self, table: Table, rows: slice) -> None:
        """Work as `fill` does, on sizes that seldom return. Keeping those costs more than this."""
        sizes = table.size[rows]
        if len(sizes) >= _TOGETHER and self.collation.plans_together and sizes.all():
            with suppress(InputError):  # `fill` finds those at fault
                view_records, cells = self._planned(numbers_of(sizes), len(sizes))
                table.cells[rows, _PLANNED] = matrix(cells, len(sizes))
                table.held.append(view_records)
                return
        self.fill(table, rows)

    def _planned(self, numbers: Any, count: int) -> tuple[Array, list[int | Array]]:
        """Plan `count` sizes, whose heights and widths are the two `numbers`.

        Return the packed views, and the value of each planned column: one number, or [count].
        """
        views = self.collation.views(numbers[0], numbers[1], self._frames)
        pieces = self.collation.count(views)
        is_plain = views and self.collation.is_direct
        resized_views = views if is_plain else self.collation.resized_views(numbers, views)
        view_records, addresses, number = records.pack(resized_views, count)
        return view_records, [*views[0].size, len(resized_views), pieces, addresses, number]

    def _plan(self, sizes: list[SizeKey], known: _Known) -> None:
        count = len(sizes)
        if count > 1 and (count < _TOGETHER or not self.collation.plans_together):
            for size in sizes:
                self._plan([size], known)
            return
        try:
            numbers = numbers_of(np.frombuffer(b"".join(sizes), I64).reshape(-1, 2))
            view_records, cells = self._planned(numbers, count)
        except InputError as error:
            if count > 1:  # halving finds the few that are at fault
                self._plan(sizes[: count // 2], known)
                self._plan(sizes[count // 2 :], known)
            else:
                known.refusals[sizes[0]] = error.named(None)
                known.cells[sizes[0]] = _NOTHING
            return
        known.records.append(view_records)
        known.cells.update(zip(sizes, packed(cells, count), strict=True))
