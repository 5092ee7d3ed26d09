"""Resizes one image on the adapter, in integers or in floats."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from vispipe.backends.wgpu import terms
from vispipe.backends.wgpu.kernels import MAX_TERMS, Kernel
from vispipe.backends.wgpu.launch import Launch
from vispipe.backends.wgpu.runner import Declined, Runner
from vispipe.backends.wgpu.tensors import Box, Strided, shape_of_box
from vispipe.backends.wgpu.terms import Terms
from vispipe.base import _native
from vispipe.base.dtypes import F32, U8, Array, DType
from vispipe.base.timings import Timings
from vispipe.geometry import blur, records
from vispipe.geometry.views import BLACK, FLIP_COLUMNS, FLIP_ROWS, SWAP, Colour, View

_TABLES = ("levels", "weights")
_FIELDS = (
    *("pixels", "down", "across", "deep", "rows", "row_bytes", "columns", "column_bytes"),
    *("width", "first_channel", "channels", "fill", *_TABLES),
)


def _kernel(file: str, dtype: DType, **switches: bool) -> Kernel:
    text = "".join(f"const {name} = {str(is_on).lower()};" for name, is_on in switches.items())
    return Kernel(("terms", file), _FIELDS, dtype, text)


RESAMPLE, OPENCV = (_kernel("resample", U8, IS_OPENCV=is_on) for is_on in (False, True))
CORNERS, ELEVEN_BITS = (_kernel("corners", F32, HAS_ELEVEN_BITS=is_on) for is_on in (False, True))
INTERPOLATE, BLUR = _kernel("interpolate", F32), _kernel("blur", F32)


class ViewRecord(NamedTuple):
    """A `ViewRecord` of native/table.h. Each axis has the fields of an `AxisRecord`."""

    rows: list[int]
    columns: list[int]
    rows_first: bool
    fill: Colour
    turn: int
    is_warp: bool
    ends_sheet: bool


class Pass(NamedTuple):
    """One launch of a resize. `levels` turn 8-bit pixels into floats, and `weights` blur."""

    kernel: Kernel
    source: Strided
    rows: Terms
    columns: Terms
    fill: Sequence[int] = BLACK
    levels: Array | None = None
    weights: Array | None = None

    def launch(self, box: Box) -> Launch:
        (rows, down), (columns, across) = self.rows.narrowed(box[0]), self.columns.narrowed(box[1])
        launch = Launch(self.kernel, shape_of_box(box), max(rows.longest * columns.longest, 1))
        place = launch.place(self.source.cut(down, across))
        launch.set(**dict(zip(_FIELDS, place, strict=False)))
        launch.set(rows=launch.put(rows.lines), row_bytes=rows.lines[0].nbytes)
        launch.set(columns=launch.put(columns.lines), column_bytes=columns.lines[0].nbytes)
        launch.set(width=launch.shape[1], first_channel=box[2].start, channels=launch.shape[2])
        launch.set(fill=int.from_bytes(bytes(self.fill), "little"))
        for name, table in zip(_TABLES, (self.levels, self.weights), strict=True):
            launch.set(**{name: 0 if table is None else launch.put(table)})
        return launch


class Resizer(NamedTuple):
    """Makes sheets. It declines warps, and outputs that blend too many samples."""

    runner: Runner
    timings: Timings
    name: str

    def sheets(self, pixels: Strided, views: int, count: int) -> list[Strided]:
        """Return the sheets that the view records at an address make of some pixels."""
        found, source = [], None
        chains = [ViewRecord(**fields) for fields in _native.view_records(views, count)]
        if any(record.is_warp for record in chains):
            raise Declined("a warp takes f64 at every pixel")
        if sum(record.ends_sheet for record in chains) > 1:
            pixels = self.runner.resident(pixels, self.timings)
        for record in chains:
            made = self._resampled(_turned(source or pixels, record.turn), record)
            source = None if record.ends_sheet else made
            found += [made] * record.ends_sheet
        return found

    def interpolated(self, sheet: Strided, view: View, levels: Array) -> Strided:
        """Return what a view makes of a sheet in f32, from the values of its levels."""
        down, across, has_one_pass = _native.float_terms(records.in_floats(view))
        rows, columns = view.rows, view.columns
        table: Array | None = levels
        if (weights := blur.kernel_of(view)).size > 1:
            under = terms.around(rows, len(weights)), terms.around(columns, weights.shape[1])
            sheet, table = self._run(Pass(BLUR, sheet, *under, BLACK, levels, weights)), None
            rows, columns = rows._replace(origin=0), columns._replace(origin=0)
        both = Terms(down).bordered(rows), Terms(across).bordered(columns)
        if not has_one_pass:
            work = Pass(INTERPOLATE, sheet, *both, BLACK, table)
            return self._in_two_passes(work, rows_first=False)
        kernel = ELEVEN_BITS if rows.filter == "eleven_bits" else CORNERS
        return self._run(Pass(kernel, sheet, *both, BLACK, table))

    def _resampled(self, source: Strided, record: ViewRecord) -> Strided:
        down, across, fill = record.rows, record.columns, record.fill
        rows, columns = terms.axis_of(down), terms.axis_of(across)
        if min(rows.kept, columns.kept) <= 0:
            return Strided.of(np.broadcast_to(np.array(fill, U8), (rows.extent, columns.extent, 3)))
        if all(axis.filter == "copy" and axis.kept == axis.extent for axis in (rows, columns)):
            starts = ((axis.origin + axis.first, axis.kept) for axis in (rows, columns))
            return source.cut(*(slice(start, start + kept) for start, kept in starts))
        y = terms.in_integers(down, is_across=False).bordered(rows)
        x = terms.in_integers(across, is_across=True).bordered(columns)
        if rows.filter == "opencv":
            return self._run(Pass(OPENCV, source, y, x, fill))
        return self._in_two_passes(Pass(RESAMPLE, source, y, x, fill), record.rows_first)

    def _in_two_passes(self, both: Pass, rows_first: bool) -> Strided:
        """Resize one axis and then the other. The first pass makes only what the second reads."""
        if min(both.rows.longest, both.columns.longest) == 1 and not rows_first:
            return self._run(both)
        (rows, down), (columns, across) = both.rows.narrowed(), both.columns.narrowed()
        source = both.source.cut(down, across)
        same = partial(terms.unchanged, in_floats=both.kernel.dtype == F32)
        if rows_first:
            first, second = (rows, same(source.shape[1])), (same(len(rows.lines), rows), columns)
        else:
            first = same(source.shape[0]), columns
            second = rows, same(len(columns.lines), columns)
        between = self._run(Pass(both.kernel, source, *first, both.fill, both.levels))
        return self._run(Pass(both.kernel, between, *second, both.fill))

    def _run(self, work: Pass) -> Strided:
        if (count := work.rows.longest * work.columns.longest) > MAX_TERMS:
            raise Declined(f"an output of the resize blends {count:,} pixels")
        shape = len(work.rows.lines), len(work.columns.lines), 3
        return self.runner.make(shape, work.launch, self.timings, self.name)


def _turned(pixels: Strided, turn: int) -> Strided:
    flips = (slice(None, None, -1 if turn & flip else 1) for flip in (FLIP_ROWS, FLIP_COLUMNS))
    flipped = pixels.cut(*flips)
    return flipped.transposed(1, 0, 2) if turn & SWAP else flipped
