"""Geometry as data: which source pixels make an output rectangle, and by which arithmetic."""

from typing import NamedTuple

# The order is shared with kernels/taps.cu. "pick" filters copy one source sample.
FILTERS = (
    "opencv",
    "copy",
    "pick_pillow",
    "pick_floor",
    "pick_centre",
    "pick_centre_fused",
    "box",
    "bilinear",
    "hamming",
    "bicubic",
    "lanczos",
)
RADIUS = {"box": 0.5, "bilinear": 1.0, "hamming": 1.0, "bicubic": 2.0, "lanczos": 3.0}
MAX_SIDE = 1 << 24
Colour = tuple[int, int, int]
BLACK = (0, 0, 0)


class Axis(NamedTuple):
    """Samples origin..origin+length become `resized`, of which `kept` are used, from `first`.

    Those land at `offset` in an output of `extent` samples; the rest is border.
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

    @staticmethod
    def whole(length: int) -> "Axis":
        return Axis(0, length, length, 0, length, 0, length)

    def window(self, start: int, extent: int) -> "Axis":
        """Output samples start..start+extent, which may reach past either end."""
        origin, length, resized, first, kept, offset, _, filter, short = self
        low, high = max(start, offset), min(start + extent, offset + kept)
        first += low - offset
        return Axis(origin, length, resized, first, high - low, low - start, extent, filter, short)

    def support(self) -> float:
        """How far from its centre an output sample reads."""
        scale = self.length / self.resized
        return RADIUS.get(self.filter, 0.0) * (scale if scale > 1 else 1.0)

    def reach(self) -> tuple[int, int]:
        """A range of samples, counted from `origin`, that holds all that the kept outputs read."""
        _, length, resized, first, kept, _, _, filter, _ = self
        if filter == "copy":
            return first, first + kept
        # The margin covers the pick filters, which place samples with rounding errors.
        scale, margin = length / resized, self.support() + 1 + length / 2**22
        low, high = int(first * scale - margin), int((first + kept) * scale + margin) + 1
        return (low if low > 0 else 0), (high if high < length else length)


class View(NamedTuple):
    """One separable resampling, of the source image or of what `parent` gives."""

    rows: Axis
    columns: Axis
    rows_first: bool = False
    parent: "View | None" = None
    fill: Colour = BLACK

    @staticmethod
    def whole(height: int, width: int, parent: "View | None" = None) -> "View":
        return View(Axis.whole(height), Axis.whole(width), parent=parent)

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.extent, self.columns.extent

    @property
    def has_border(self) -> bool:
        return self.size != (self.rows.kept, self.columns.kept)

    @property
    def is_crop(self) -> bool:
        """Whether this only cuts a rectangle out of its input."""
        return self.rows.filter == self.columns.filter == "copy" and not self.has_border

    def window(self, top: int, left: int, height: int, width: int, fill: Colour = BLACK) -> "View":
        """What lies past the edges gets the colour `fill`."""
        rows, columns = self.rows.window(top, height), self.columns.window(left, width)
        if self.has_border and (fill != self.fill or rows.kept <= 0 or columns.kept <= 0):
            return View.whole(*self.size, parent=self).window(top, left, height, width, fill)
        return View(rows, columns, self.rows_first, self.parent, fill)

    def mapping(self) -> list[tuple[float, float]]:
        """For rows and columns, the scale and offset from source to output coordinates."""
        result = self.parent.mapping() if self.parent else [(1.0, 0.0)] * 2
        return [
            (scale * own, (offset - axis.origin) * own - axis.first + axis.offset)
            for (scale, offset), axis in zip(result, (self.rows, self.columns), strict=True)
            for own in [axis.resized / axis.length]
        ]

    def chain(self) -> list["View"]:
        """The resamplings to run, starting from the source image."""
        return [*self.parent.chain(), self] if self.parent else [self]

    def peak_pixels(self) -> int:
        """About the largest image that is made on the way."""
        first, second = (self.rows, self.columns) if self.rows_first else (self.columns, self.rows)
        # Between the passes, only the rows that the second one reads are kept.
        between = min(second.length, (second.kept + 8) * (second.length // second.resized + 1))
        own = max(first.kept * between, first.extent * second.extent)
        return max(own, self.parent.peak_pixels()) if self.parent else own


class Tiles(NamedTuple):
    """Views that are each cut into tiles."""

    sheets: tuple[View, ...]


class Cut(NamedTuple):
    """All that is made of an upright image of `size`."""

    size: tuple[int, int]
    views: tuple[View, ...]
