"""Writes views as the records that every back end reads: `ViewRecord` in native/table.h."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vispipe.base._native import FILTERS
from vispipe.base.dtypes import Array
from vispipe.geometry.many import choose, matrix
from vispipe.geometry.views import Axis, View

_CODES = {name: code for code, name in enumerate(FILTERS)}


def pack(views: Sequence[View], count: int) -> tuple[Array, Any, int]:
    """Return the records for `count` images, and the address and number of each image's own.

    Each view gives a record for each resampling in its chain, starting from the source.
    """
    chains = [view.chain() for view in views]
    fields = [
        number
        for chain in chains
        for done, step in enumerate(chain, 1)
        for number in (
            *(*_axis(step.rows), *_axis(step.columns)),
            *(step.rows_first, *step.fill, len(chain) - done),
        )
    ]
    records = matrix(fields, count)
    offsets = np.arange(count) * records[0].nbytes if count > 1 else 0
    return records, records.ctypes.data + offsets, sum(map(len, chains))


def _axis(axis: Axis) -> tuple[Any, ...]:
    code = choose(axis.fused, _CODES["pick_centre_fused"], _CODES[axis.filter])
    return *axis[:7], choose(axis.copies, _CODES["copy"], code), axis.short_weights
