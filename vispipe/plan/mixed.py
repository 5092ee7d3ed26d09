"""The collations that let images of different sizes share a batch: padding, tiles and patches."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import ConfigError, InputError, shape_text
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.geometry.many import any_of
from vispipe.geometry.views import Pair, View
from vispipe.plan.collation import Collation, ResizedImages, Rows
from vispipe.plan.geometry import Geometry
from vispipe.stages.geometry import pair
from vispipe.stages.layout import MAX_PADDED_PIXELS

# `map` starts another batch where padding would multiply the pixels by more than this,
# unless they stay below the number that follows.
_MAX_PADDING_FACTOR, _FEW_PIXELS = 4, 1 << 26


def _too_much_padding(pixels: int) -> str:
    return f"pad_to gives an image {pixels:,} pixels; the limit is {MAX_PADDED_PIXELS:,}"


class Padded(Collation):
    """Extends each image to one size: the config's, or else the largest in its batch."""

    mixes_sizes = True

    @property
    def depends_on_batch(self) -> bool:
        return self.size is None or self.is_shared

    def count(self, views: tuple[View, ...]) -> int:
        for view in views:
            (height, width), size = view.size, self.size
            if size and any_of((height > size[0]) | (width > size[1])):
                raise InputError(
                    f"it is {shape_text(view.size)}, larger than pad's {shape_text(size)}"
                )
        return len(views)

    def incompatible(self, lengths: Array, anew: bool) -> dict[int, InputError]:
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

    def _layout_fields(self, sizes: Array, lengths: Array, counts: Array) -> dict[str, Any]:
        size = self.size or self._padded(*lengths.max(axis=0, initial=0).tolist())
        corners = (size - lengths) // 2 * (self.keys.get("align") == "center")
        return {"size": size, "corners": corners}

    def rows(self, resized: ResizedImages[Rows], layout: BatchLayout) -> Rows:
        return resized.padded(layout)

    def _padded(self, height: int, width: int) -> Pair:
        """Return the size of a batch whose greatest height and width these are."""
        least, multiple = pair(self.keys.get("min_size", 0)), self.keys.get("multiple", 1)
        height, width = max(height, least[0]), max(width, least[1])
        height, width = height + -height % multiple, width + -width % multiple
        if height * width > self.limit:
            raise InputError(
                f"padding gives {width}x{height} pixels, above max_pixels = {self.limit:,}"
            )
        return height, width


class Tiled(Collation):
    """Cuts each resized image into tiles, which are windows on it and cost no copy."""

    mixes_sizes, piece, pieces = True, "tile", "tiles"
    size: Pair

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        super().__init__(geometry, keys, limit)
        if not (size := geometry.fixed_size()):
            raise ConfigError("its tiles differ in size; resize, crop or pad them to one")
        if (pixels := keys.get("pad_to", 0) * size[0] * size[1]) > MAX_PADDED_PIXELS:
            raise ConfigError(_too_much_padding(pixels))
        self.size = size
        self._corners = lru_cache(maxsize=4096)(
            lambda *size: np.array(self.windows(*size), I64).reshape(-1, 3)
        )

    @property
    def plans_together(self) -> bool:
        return False

    @property
    def depends_on_batch(self) -> bool:
        return (self.is_stacked and "pad_to" not in self.keys) or self.is_shared

    def count(self, views: tuple[View, ...]) -> int:
        if (count := sum(map(self._count, views))) > self.keys.get("pad_to", count):
            raise InputError(f"it has {count} tiles, more than pad_to = {self.keys['pad_to']}")
        return count

    def _count(self, view: View) -> int:
        (height, width), (tall, wide) = view.size, self.size
        if height % tall or width % wide:
            raise InputError(f"its {width}x{height} pixels are not whole tiles of {wide}x{tall}")
        return height * width // (tall * wide)

    def _layout_fields(self, sizes: Array, lengths: Array, counts: Array) -> dict[str, Any]:
        pad_to = self.keys.get("pad_to") or int(counts.max(initial=1)) * self.is_stacked
        return {"size": self.size, "pad_to": pad_to}

    def windows(self, height: int, width: int, frames: int = 1) -> list[tuple[int, int, int]]:
        return [
            (number, top, left)
            for number, view in enumerate(self.views(height, width, frames))
            for top in range(0, view.size[0], self.size[0])
            for left in range(0, view.size[1], self.size[1])
        ]

    def rows(self, resized: ResizedImages[Rows], layout: BatchLayout) -> Rows:
        row_offsets = layout.row_offsets()
        # The output masks the padding, so any tile will do.
        corners = np.zeros((row_offsets[-1], 4), I64)
        corners[:, 0] = np.repeat(range(len(layout.sizes)), np.diff(row_offsets))
        for first, size in zip(row_offsets, layout.sizes.tolist(), strict=False):
            own = self._corners(*size)
            corners[first : first + len(own), 1:] = own
        return resized.windows(corners, self.size)


class Patched(Collation):
    """Cuts each resized image into square patches, which are gathered into one dense array."""

    mixes_sizes, piece, pieces = True, "patch", "patches"
    size: Pair

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        super().__init__(geometry, keys, limit)
        self.merge = keys.get("merge", 1)
        # Squares of this many patches a side come together in the output.
        self.group: int = self.merge if keys.get("order") == "merged" else 1

    def count(self, views: tuple[View, ...]) -> int:
        total, area, pad_to = 0, self.size[0] ** 2, self.keys.get("pad_to", 0)
        if (pixels := len(views) * pad_to * self.keys.get("frames", 1) * area) > MAX_PADDED_PIXELS:
            raise InputError(_too_much_padding(pixels))
        for view in views:
            (height, width), unit = view.size, self.size[0] * self.merge
            if any_of(height % unit + width % unit):
                raise InputError(
                    f"it is {shape_text(view.size)}, but its sides must be multiples of {unit}"
                )
            count = height * width // area
            if pad_to and any_of(count > pad_to):
                raise InputError(f"it has {count} patches, more than pad_to = {pad_to}")
            total += count
        return total

    def _layout_fields(self, sizes: Array, lengths: Array, counts: Array) -> dict[str, Any]:
        fields = {"size": self.size, "pad_to": self.keys.get("pad_to", 0), "merge": self.merge}
        if "border" in self.keys:
            spans = [np.empty((0, 2, 2), I64)]
            for view in (v for size in sizes.tolist() for v in self.tiling(*size).views):
                grid = np.indices(np.floor_divide(view.size, self.size).tolist()).reshape(2, -1).T
                spans.append(view.content(whole_pixels=True) - (grid * self.size)[..., None])
            fields["spans"] = np.concatenate(spans)
        return fields

    def rows(self, resized: ResizedImages[Rows], layout: BatchLayout) -> Rows:
        if self.depth > 1:
            return resized.temporal_patches(layout, self.group, self.depth)
        return resized.patches(layout, self.group)
