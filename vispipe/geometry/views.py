"""Geometry as data: which source pixels make an output rectangle, and by which arithmetic.

Any number here may be an array that holds one for each image of a batch: see `many`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.geometry.many import any_of, maximum, minimum, where

MAX_SIDE = 1 << 24
MAX_PICTURES = 4096
Colour = tuple[int, int, int]
BLACK = (0, 0, 0)
Pair = tuple[int, int]
Span = tuple[float, float]
# The bits of a view's `turn`, its change of orientation. The flips come before the swap of axes.
FLIP_ROWS, FLIP_COLUMNS, SWAP = 1, 2, 4
# The filters that give f32, in the order of `Method` in kernels/resize/interpolation.cuh.
# The last is `sharp_linear` after a blur.
FLOAT_FILTERS = (
    *("smooth_linear", "smooth_cubic", "sharp_linear", "sharp_cubic"),
    *("corner_linear", "corner_cubic", "eleven_bits", "blurred_linear"),
)
# These resample both axes at once.
OPENCV_FILTERS = ("opencv", "opencv_area", "opencv_cubic", "opencv_lanczos")
# These two are in the order of `Grey` and `Channels` in kernels/resize/filter_codes.cuh.
GREYS = (None, "pillow", "opencv", "torchvision", "torchvision-v1")
CHANNELS = ("rgb", "bgr", "one")


class Axis(NamedTuple):
    """A crop, a resize, another crop and a border, along the pixel rows or the columns.

    The input's samples origin..origin+length are resized to `resized` samples. Of those, `kept` are
    used, starting at `first`. They land at `offset` in an output of `extent` samples, and the rest
    of that is border.
    """

    origin: int
    length: int
    resized: int
    first: int
    kept: int
    offset: int
    extent: int
    filter: str = "copy"
    short_weights: bool = False  # torchvision's int16 weights, not Pillow's 22 fractional bits
    fused: bool = False  # torch's other arithmetic for "pick_centre"
    channels: str = "rgb"  # those of its input, by which "opencv_cubic" rounds the last columns

    @staticmethod
    def whole(length: int) -> "Axis":
        return Axis(0, length, length, 0, length, 0, length)

    @property
    def copies(self) -> bool:
        """Whether it leaves the samples as they are. OpenCV's one pass cannot skip an axis."""
        return self.filter not in OPENCV_FILTERS and self.length == self.resized

    def mapping(self) -> tuple[float, float]:
        """Return the scale and the offset from input to output coordinates."""
        margin = 0
        if self.filter == "pick_reflect":
            scale = 1.0
            margin = (self.resized - self.length) // 2
        elif self.filter == "pick_mirror":
            scale = 1.0
        else:
            scale = self.resized / self.length
        return scale, margin - self.origin * scale - self.first + self.offset

    def lines_read(self) -> int:
        """Return about how many of its input's samples it reads. A first pass makes only those."""
        lines: int = minimum(self.length, (self.kept + 8) * (self.length // self.resized + 1))
        return lines

    def flipped(self) -> "Axis":
        """Return the same crop of the reversed samples."""
        return self._replace(first=self.length - self.first - self.kept)

    def window(self, start: int, extent: int) -> "Axis":
        """Return the output samples start..start+extent, which may reach past either end."""
        origin, length, resized, first, kept, offset, _, *arithmetic = self
        low = maximum(start, offset)
        high = minimum(start + extent, offset + kept)
        first = first + low - offset
        kept = high - low
        offset = low - start
        return Axis._make((origin, length, resized, first, kept, offset, extent, *arithmetic))


class View(NamedTuple):
    """One separable resampling of the source image, or of what `parent` gives.

    Its input is first flipped and transposed as `turn` says. `rows_first` is whether the vertical
    pass comes before the horizontal one, and `fill` is the colour of the border.

    A view with a `grey` does not resize. It makes the three channels equal, by that library's
    arithmetic. `channels` is how the reference would hold the pixels of its output.
    """

    rows: Axis
    columns: Axis
    rows_first: bool = False
    parent: "View | None" = None
    fill: Colour = BLACK
    turn: int = 0
    grey: str | None = None
    channels: str = "rgb"

    @staticmethod
    def whole(height: int, width: int, parent: "View | None" = None) -> "View":
        channels = parent.channels if parent else "rgb"
        return View(Axis.whole(height), Axis.whole(width), parent=parent, channels=channels)

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.extent, self.columns.extent

    @property
    def has_border(self) -> bool:
        return (self.rows.extent != self.rows.kept) | (self.columns.extent != self.columns.kept)

    @property
    def is_crop(self) -> bool:
        """Whether this only cuts a rectangle out of its input."""
        if self.grey:
            return False
        return self.rows.copies & self.columns.copies & (self.has_border == 0)

    def window(self, top: int, left: int, height: int, width: int, fill: Colour = BLACK) -> "View":
        """Return a part of this view. What lies past its edges gets the colour `fill`."""
        rows = self.rows.window(top, height)
        columns = self.columns.window(left, width)
        # One view has one colour of border, and must keep some of its input.
        if any_of(self.has_border) and (
            fill != self.fill or any_of(minimum(rows.kept, columns.kept) <= 0)
        ):
            return View.whole(*self.size, parent=self).window(top, left, height, width, fill)
        return View(
            rows, columns, self.rows_first, self.parent, fill, self.turn, self.grey, self.channels
        )

    def as_crop(self) -> "View":
        """Return a view with the same output, which only cuts a rectangle out of its input."""
        return View.whole(*self.size, parent=self) if any_of(self.is_crop == 0) else self

    def turned(self, turn: int) -> "View":
        """Return the view whose output is this one's, flipped and then swapped."""
        view = self.as_crop()
        rows = view.rows.flipped() if turn & FLIP_ROWS else view.rows
        columns = view.columns.flipped() if turn & FLIP_COLUMNS else view.columns
        if turn & SWAP:
            rows, columns = columns, rows
        if view.turn & SWAP and turn % SWAP in (FLIP_ROWS, FLIP_COLUMNS):
            turn ^= FLIP_ROWS | FLIP_COLUMNS  # its rows are the input's columns
        return view._replace(rows=rows, columns=columns, turn=view.turn ^ turn)

    def matrix(self, height: int, width: int) -> Array:
        """Return f64 [3, 3], the matrix from (x, y, 1) in a source of this size to the output."""
        matrix = np.eye(3)
        for view in self.chain():
            if view.turn & FLIP_ROWS:
                matrix[1] = height * matrix[2] - matrix[1]
            if view.turn & FLIP_COLUMNS:
                matrix[0] = width * matrix[2] - matrix[0]
            if view.turn & SWAP:
                matrix = matrix[[1, 0, 2]]
            for coefficients, axis in zip(matrix, (view.columns, view.rows), strict=False):
                scale, offset = axis.mapping()
                coefficients[:] = coefficients * scale + offset * matrix[2]
            height, width = view.size
        return matrix

    def content(self, whole_pixels: bool = False) -> tuple[Span, Span]:
        """Return the spans of pixel rows and of columns that show the image, and no border."""
        inherited: list[Span | None] = [None, None]  # the parent's spans, in this orientation
        if self.parent:
            (top, bottom), (left, right) = self.parent.content(whole_pixels)
            height, width = self.parent.size
            if self.turn & FLIP_ROWS:
                top, bottom = height - bottom, height - top
            if self.turn & FLIP_COLUMNS:
                left, right = width - right, width - left
            inherited = [(top, bottom), (left, right)]
            if self.turn & SWAP:
                inherited.reverse()
        spans = []
        for before, axis in zip(inherited, (self.rows, self.columns), strict=True):
            span: Span = axis.offset, axis.offset + axis.kept
            if before:
                low, high = (
                    (edge - axis.origin) * axis.resized / axis.length - axis.first + axis.offset
                    for edge in before
                )
                if whole_pixels:
                    low, high = math.ceil(low), math.floor(high)
                span = max(span[0], low), min(span[1], high)
            spans.append(span)
        return spans[0], spans[1]

    def parted(self, height: int, width: int) -> tuple["View", "View"]:
        """Return the 8-bit part of a view on a source of this size, and the rest, in floats."""
        if self.rows.filter in FLOAT_FILTERS:
            return self.parent or View.whole(height, width), self._replace(parent=None)
        return self, View.whole(*self.size)

    def chain(self) -> list["View"]:
        """Return the resamplings to run, starting from the source image."""
        return [*self.parent.chain(), self] if self.parent else [self]

    def peak_pixels(self) -> int:
        """Return about the pixels of the largest image that is made on the way."""
        rows, columns = self.rows, self.columns
        if_rows_first = rows.kept * columns.lines_read()
        if_columns_first = columns.kept * rows.lines_read()
        between_passes = where(self.rows_first, if_rows_first, if_columns_first)
        peak: int = maximum(between_passes, rows.extent * columns.extent)
        return maximum(peak, self.parent.peak_pixels()) if self.parent else peak


class Tiles(NamedTuple):
    """The views of one image. The one at `cut` holds a `grid` of tiles, which may overlap."""

    views: tuple[View, ...]
    cut: int | None = None
    grid: Pair = (1, 1)
    tile: Pair = (0, 0)
    overlap: int = 0
    overview: Pair = (0, 0)  # the overview's size, even if `views` leaves it out
    tops: Sequence[int] = ()  # of the rows of tiles
    lefts: Sequence[int] = ()  # of their columns

    def apart(self) -> "Tiles":
        """Return the same pictures, with a view for each tile."""
        if self.cut is None:
            return self
        count = self.grid[0] * self.grid[1]
        if count > MAX_PICTURES:
            raise InputError(f"it has {count:,} tiles; later stages can take {MAX_PICTURES:,}")
        uncut = self.views[self.cut]
        height, width = uncut.size
        tile_height, tile_width = self.tile
        tiles = []
        for top in self.tops:
            for left in self.lefts:
                size = min(tile_height, height - top), min(tile_width, width - left)
                tiles.append(uncut.window(top, left, *size))
        views = (*self.views[: self.cut], *tiles, *self.views[self.cut + 1 :])
        return self._replace(views=views, cut=None)
