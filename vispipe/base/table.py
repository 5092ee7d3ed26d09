"""The batch table: a row for each image, and a column for each fact that the steps find.

`Row` in native/core/table.h defines the columns, so that Python and C++ fill the same memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vispipe.base._native import COLUMNS
from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.base.pixel_format import SAMPLE_TYPES, PixelFormat

# The regions of interest of one input: boxes [n, 4], matrices [n, 3, 3], or None for all of it.
Rois = Array | InputError | None


def columns(first: str, last: str) -> slice:
    """Return the run of columns from one name to another."""
    return slice(COLUMNS.index(first), COLUMNS.index(last) + 1)


class _Columns:
    """An attribute of a Table that is a view of one column, or of a run of them."""

    def __init__(self, first: str, last: str | None = None) -> None:
        self._key = slice(None), columns(first, last) if last else COLUMNS.index(first)

    def __get__(self, table: "Table", owner: type) -> Array:
        return table.cells[self._key]


class Table:
    """What is known of a batch of images. A row that is in `errors` takes no further part.

    `contents` has each input's file, PIL image or array. Addresses in the cells point into those,
    or into objects in `held`. `cells` is i64 [images, len(COLUMNS)]. Each attribute below is a view
    of it: [images] for one column, and [images, k] for a run of k.
    """

    # The probe fills these.
    kind = _Columns("kind")
    size = _Columns("height", "width")
    span = _Columns("address", "length")
    length = _Columns("length")
    place = _Columns("corner", "channel_stride")  # the first pixel's offset, and three strides
    turn = _Columns("turn")  # the orientation that the file asks for
    cpu_time = _Columns("cpu_time")
    gpu_time = _Columns("gpu_time")
    times = _Columns("cpu_time", "gpu_time")
    # The plan fills these.
    planned = _Columns("resized_height", "view_count")
    resized_size = _Columns("resized_height", "resized_width")
    resized_count = _Columns("resized_count")
    pieces = _Columns("pieces")  # its output rows
    views = _Columns("views", "view_count")
    replan: Callable[["Table", slice], None]  # fills them again, for rows whose size has changed
    # Every image is u8 with three bands, unless the table `keeps_samples`. Then these say.
    keeps_samples = False
    sample_type = _Columns("sample_type")  # an index into SAMPLE_TYPES
    bands = _Columns("bands")  # those that are picked
    picks = _Columns("picks")  # the address of their numbers, or 0 for the first ones
    resized_type = _Columns("resized_type")

    def __init__(self, contents: Sequence[Any]) -> None:
        self.contents = contents
        self.cells = np.zeros((len(contents), len(COLUMNS)), I64)
        self.errors: dict[int, InputError] = {}
        self.held: list[object] = []

    def alive(self) -> list[int]:
        """Return the table rows that have not failed."""
        rows = range(len(self.contents))
        return [row for row in rows if row not in self.errors] if self.errors else list(rows)

    def pixel_formats(self, rows: list[int], once_resized: bool = False) -> list[PixelFormat]:
        """Return the pixel format of some rows of a table that `keeps_samples`."""
        types = (self.resized_type if once_resized else self.sample_type).tolist()
        bands = self.bands.tolist()
        if rows and types.count(types[0]) == bands.count(bands[0]) == len(types):
            return [PixelFormat(SAMPLE_TYPES[types[0]], bands[0])] * len(rows)
        pairs = [(types[row], bands[row]) for row in rows]
        formats = {pair: PixelFormat(SAMPLE_TYPES[pair[0]], pair[1]) for pair in set(pairs)}
        return list(map(formats.__getitem__, pairs))

    def alive_by_kind(self) -> dict[int, list[int]]:
        """Return the table rows that have not failed, grouped by the value of their Kind."""
        kinds = self.kind.tolist()
        rows = self.alive()
        if rows and kinds.count(kinds[0]) == len(kinds):
            return {kinds[0]: rows}
        present = {kinds[row] for row in rows}
        return {kind: [row for row in rows if kinds[row] == kind] for kind in present}
