"""How a plan's sheets become the rows of a batch: whole, padded, in tiles or in patches."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError, shape_text
from vispipe.geometry.arrangement import Arrangement
from vispipe.geometry.many import largest, some
from vispipe.geometry.views import View
from vispipe.plan.geometry import Geometry
from vispipe.stages.geometry import pair
from vispipe.stages.sizes import Pair

Rows = TypeVar("Rows", covariant=True)
# `map` starts another batch where padding would multiply the pixels by more than this,
# unless they stay below the number that follows.
_MAX_PADDING_FACTOR, _FEW_PIXELS = 4, 1 << 26


class Sheets(Protocol[Rows]):
    """The sheets of some images in a back end's memory, and its ways to make rows of them."""

    def whole(self, batch: Arrangement) -> Rows:
        """Return each image's one sheet as a row."""

    def padded(self, batch: Arrangement) -> Rows:
        """Return each image's one sheet at its corner within a black row."""

    def windows(self, corners: Array, size: Pair) -> Rows:
        """Return a row for each line of `corners`: the image, its sheet, the top and the left."""

    def patches(self, batch: Arrangement, group: int) -> Rows:
        """Return each image's patches from its edge on. The filling may hold anything."""


class Framing:
    """Makes each image one row, so all images of a batch must come out in one size.

    Its subclasses let sizes differ. `keys` are those of the stage that asks for one.
    """

    mixes_sizes: ClassVar[bool] = False
    plans_together: ClassVar[bool] = True  # whether `views` takes `many` sizes at once
    piece, pieces = "", ""  # what a row is called, if it is only a part of an image
    merge = 1

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        geometry.check()
        self.geometry, self.keys, self.limit = geometry, keys, limit
        # The size of every row of every batch, if the config settles it.
        self.size = pair(keys["size"]) if "size" in keys else None
        if not self.mixes_sizes:
            self.size = geometry.fixed_size()
        self.is_stacked = bool(keys.get("stack") or keys.get("pad_to"))

    @property
    def depends_on_batch(self) -> bool:
        """Whether an image's output depends on the other images of its batch."""
        return False

    def views(self, height: int, width: int) -> tuple[View, ...]:
        """Return the views of an upright image. Raise InputError if its size cannot be used."""
        views = self.geometry.views(height, width)
        if (peak := max([largest(view.peak_pixels()) for view in views])) > self.limit:
            raise InputError(
                f"its {width}x{height} pixels would grow to {peak:,} in the resize, "
                f"above [input] max_pixels = {self.limit:,}"
            )
        return views

    def count(self, views: tuple[View, ...]) -> int:
        """Return the number of rows that an image's views give. Raise InputError if none can."""
        return 1

    def misfits(self, lengths: Array, anew: bool) -> dict[int, InputError]:
        """Return the places of the sheets that cannot join those before them in a batch.

        Each is then left out, or with `anew` starts another batch.
        """
        return {}

    def arrange(self, sizes: Array, lengths: Array, counts: Array) -> Arrangement:
        """Return where the images of one batch go, given these columns of its table."""
        size = pair(lengths[0].tolist()) if len(lengths) else self.size or (0, 0)
        return Arrangement(sizes, lengths, counts, size)

    def alone(self, height: int, width: int) -> Arrangement:
        """Return the arrangement of a batch that holds one image."""
        views = self.views(height, width)
        columns = (height, width), views[0].size, self.count(views)
        return self.arrange(*(np.array([column], I64) for column in columns))

    def windows(self, height: int, width: int) -> list[tuple[int, int, int]]:
        """Return the sheet, top and left of each picture that an image gives."""
        return [(0, 0, 0)]

    def rows(self, sheets: Sheets[Rows], batch: Arrangement) -> Rows:
        """Return the rows that the program runs over."""
        return sheets.whole(batch)


class Padded(Framing):
    """Extends each image to one size: the config's, or else the largest in its batch."""

    mixes_sizes = True

    @property
    def depends_on_batch(self) -> bool:
        return self.size is None

    def count(self, views: tuple[View, ...]) -> int:
        (height, width), size = views[0].size, self.size
        if size and some((height > size[0]) | (width > size[1])):
            raise InputError(
                f"it is {shape_text(views[0].size)}, larger than pad's {shape_text(size)}"
            )
        return 1

    def misfits(self, lengths: Array, anew: bool) -> dict[int, InputError]:
        found, size, count, pixels = {}, (0, 0), 0, 0
        for place, (height, width) in enumerate([] if self.size else lengths.tolist()):
            count, pixels = count + 1, pixels + height * width
            try:
                grown = self._padded(max(size[0], height), max(size[1], width))
                most = max(_MAX_PADDING_FACTOR * pixels, _FEW_PIXELS)
                if anew and count * grown[0] * grown[1] > most:
                    raise InputError("its batch would be mostly padding")
                size = grown
            except InputError as error:
                found[place] = error.named(None)
                if anew:
                    size, count, pixels = (height, width), 1, height * width
        return found

    def arrange(self, sizes: Array, lengths: Array, counts: Array) -> Arrangement:
        size = self.size or self._padded(*lengths.max(axis=0, initial=0).tolist())
        corners = (size - lengths) // 2 * (self.keys.get("align") == "center")
        return Arrangement(sizes, lengths, counts, size, corners=corners)

    def rows(self, sheets: Sheets[Rows], batch: Arrangement) -> Rows:
        return sheets.padded(batch)

    def _padded(self, height: int, width: int) -> Pair:
        """Return the size of a batch whose greatest height and width these are."""
        multiple = self.keys.get("multiple", 1)
        height, width = height + -height % multiple, width + -width % multiple
        if height * width > self.limit:
            raise InputError(
                f"padding gives {width}x{height} pixels, above max_pixels = {self.limit:,}"
            )
        return height, width


class Tiled(Framing):
    """Cuts each sheet into tiles, which are windows on it and cost no copy."""

    mixes_sizes, plans_together, piece, pieces = True, False, "tile", "tiles"
    size: Pair

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        super().__init__(geometry, keys, limit)
        self._corners = lru_cache(maxsize=4096)(lambda *size: np.array(self.windows(*size)))

    @property
    def depends_on_batch(self) -> bool:
        return self.is_stacked

    def count(self, views: tuple[View, ...]) -> int:
        return sum(view.size[0] * view.size[1] for view in views) // (self.size[0] * self.size[1])

    def arrange(self, sizes: Array, lengths: Array, counts: Array) -> Arrangement:
        room = int(counts.max(initial=1)) * self.is_stacked
        return Arrangement(sizes, lengths, counts, self.size, room)

    def windows(self, height: int, width: int) -> list[tuple[int, int, int]]:
        return [
            (sheet, top, left)
            for sheet, view in enumerate(self.views(height, width))
            for top in range(0, view.size[0], self.size[0])
            for left in range(0, view.size[1], self.size[1])
        ]

    def rows(self, sheets: Sheets[Rows], batch: Arrangement) -> Rows:
        edges = batch.edges()
        corners = np.zeros((edges[-1], 4), I64)  # the output masks the filling, so any tile will do
        corners[:, 0] = np.repeat(range(len(batch.sizes)), np.diff(edges))
        for first, size in zip(edges, batch.sizes.tolist(), strict=False):
            own = self._corners(*size)
            corners[first : first + len(own), 1:] = own
        return sheets.windows(corners, self.size)


class Patched(Framing):
    """Cuts each sheet into square patches, which are gathered into one dense array."""

    mixes_sizes, piece, pieces = True, "patch", "patches"
    size: Pair

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        super().__init__(geometry, keys, limit)
        self.merge = keys.get("merge", 1)
        # Squares of this many patches a side come together in the output.
        self.group: int = self.merge if keys.get("order") == "merged" else 1

    def count(self, views: tuple[View, ...]) -> int:
        (height, width), unit = views[0].size, self.size[0] * self.merge
        if some(height % unit + width % unit):
            raise InputError(
                f"it is {shape_text(views[0].size)}, but its sides must be multiples of {unit}"
            )
        count = height * width // self.size[0] ** 2
        if some(count > self.keys.get("pad_to", count)):
            raise InputError(f"it has {count} patches, more than pad_to = {self.keys['pad_to']}")
        return count

    def arrange(self, sizes: Array, lengths: Array, counts: Array) -> Arrangement:
        room = self.keys.get("pad_to", 0)
        return Arrangement(sizes, lengths, counts, self.size, room, self.merge)

    def rows(self, sheets: Sheets[Rows], batch: Arrangement) -> Rows:
        return sheets.patches(batch, self.group)
