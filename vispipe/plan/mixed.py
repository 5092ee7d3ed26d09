"""The collations that let images of different sizes share a batch: padding, tiles and patches."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import ConfigError, InputError, shape_text
from vispipe.base.pixel_format import MAX_SAMPLE_BYTES
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.geometry.many import any_of
from vispipe.geometry.views import Pair, View
from vispipe.geometry.windows import window_starts
from vispipe.plan.batches import MAX_ROW_PIXELS
from vispipe.plan.collation import Collation, ResizedImages, Rows
from vispipe.plan.geometry import Geometry
from vispipe.stages.geometry import pair
from vispipe.stages.layout import MAX_PADDED_PIXELS

# `map` starts another batch where padding would multiply the pixels by more than this.
_MAX_PADDING_FACTOR = 4
_FEW_PIXELS = 1 << 26  # a batch that stays below this may have any padding


def _too_much_padding(pixels: int) -> str:
    return f"pad_to gives an image {pixels:,} pixels; the limit is {MAX_PADDED_PIXELS:,}"


class Padded(Collation):
    """Extends each image to one size: the config's, or else the largest in its batch."""

    mixes_sizes = True

    @property
    def depends_on_batch(self) -> bool:
        return self.size is None or self.is_shared

    def count(self, views: tuple[View, ...]) -> int:
        size = self.size
        for view in views:
            height, width = view.size
            if size and any_of((height > size[0]) | (width > size[1])):
                raise InputError(
                    f"it is {shape_text(view.size)}, larger than pad's {shape_text(size)}"
                )
        return len(views)

    def incompatible(
        self, lengths: Array, anew: bool, pixel_bytes: int = 0
    ) -> dict[int, InputError]:
        errors: dict[int, InputError] = {}
        if self.size:
            return errors
        # These describe the batch so far. `pixels` leaves out the padding.
        size = 0, 0
        count = pixels = 0
        for index, (height, width) in enumerate(lengths.tolist()):
            count += 1
            pixels += height * width
            try:
                grown = self._padded(max(size[0], height), max(size[1], width))
                if (padded_bytes := grown[0] * grown[1] * pixel_bytes) > MAX_SAMPLE_BYTES:
                    raise InputError(
                        f"padding gives {padded_bytes:,} bytes; the limit is {MAX_SAMPLE_BYTES:,}"
                    )
                most = max(_MAX_PADDING_FACTOR * pixels, _FEW_PIXELS)
                if anew and count * grown[0] * grown[1] > most:
                    raise InputError("its batch would be mostly padding")
                size = grown
            except InputError as error:
                errors[index] = error.named(None)
                if anew:
                    size = height, width
                    count = 1
                    pixels = height * width
        return errors

    def _layout_fields(self, sizes: Array, lengths: Array, counts: Array) -> dict[str, Any]:
        size = self.size or self._padded(*lengths.max(axis=0, initial=0).tolist())
        is_centred = self.keys.get("align") == "center"
        corners = (size - lengths) // 2 if is_centred else np.zeros(lengths.shape, I64)
        return {"size": size, "corners": corners}

    def rows(self, resized: ResizedImages[Rows], layout: BatchLayout) -> Rows:
        return resized.padded(layout)

    def _padded(self, height: int, width: int) -> Pair:
        """Return the size of a batch whose greatest height and width these are."""
        least = pair(self.keys.get("min_size", 0))
        multiple = self.keys.get("multiple", 1)
        height = max(height, least[0])
        width = max(width, least[1])
        height += -height % multiple
        width += -width % multiple
        if height * width > self.limit:
            raise InputError(
                f"padding gives {width}x{height} pixels, above max_pixels = {self.limit:,}"
            )
        return height, width


class Tiled(Collation):
    """Cuts each resized image into tiles, which are windows on it and cost no copy."""

    mixes_sizes = True
    piece, pieces = "tile", "tiles"
    size: Pair

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        super().__init__(geometry, keys, limit)
        size = geometry.fixed_size()
        if not size:
            raise ConfigError("its tiles differ in size; resize, crop or pad them to one")
        pixels = keys.get("pad_to", 0) * size[0] * size[1]
        if pixels > MAX_PADDED_PIXELS:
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
        count = sum(len(tops) * len(lefts) for tops, lefts in map(self._starts, views))
        pixels = count * self.size[0] * self.size[1]
        if "overlap" in self.keys and pixels > MAX_ROW_PIXELS:
            raise InputError(
                f"its {count:,} windows would have {pixels:,} pixels; "
                f"the limit is {MAX_ROW_PIXELS:,}"
            )
        if count > self.keys.get("pad_to", count):
            raise InputError(f"it has {count} tiles, more than pad_to = {self.keys['pad_to']}")
        return count

    def _starts(self, view: View) -> tuple[Sequence[int], Sequence[int]]:
        """Return the tops and the lefts of the tiles in a view."""
        height, width = view.size
        tall, wide = self.size
        overlap = self.keys.get("overlap")
        if overlap is not None and height >= tall and width >= wide:
            return window_starts(height, tall, overlap), window_starts(width, wide, overlap)
        if height % tall or width % wide:
            raise InputError(f"its {width}x{height} pixels are not whole tiles of {wide}x{tall}")
        return range(0, height, tall), range(0, width, wide)

    def _layout_fields(self, sizes: Array, lengths: Array, counts: Array) -> dict[str, Any]:
        pad_to = self.keys.get("pad_to") or 0
        if self.is_stacked and not pad_to:
            pad_to = int(counts.max(initial=1))
        return {"size": self.size, "pad_to": pad_to}

    def windows(self, height: int, width: int, frames: int = 1) -> list[tuple[int, int, int]]:
        windows = []
        for number, view in enumerate(self.views(height, width, frames)):
            tops, lefts = self._starts(view)
            windows += [(number, top, left) for top in tops for left in lefts]
        return windows

    def rows(self, resized: ResizedImages[Rows], layout: BatchLayout) -> Rows:
        row_offsets = layout.row_offsets()
        # The output masks the padding, so any tile will do.
        corners = np.zeros((row_offsets[-1], 4), I64)
        corners[:, 0] = np.repeat(range(len(layout.sizes)), np.diff(row_offsets))
        for first, size in zip(row_offsets, layout.sizes.tolist(), strict=False):
            windows = self._corners(*size)
            corners[first : first + len(windows), 1:] = windows
        return resized.windows(corners, self.size)


class Patched(Collation):
    """Cuts each resized image into square patches, which are gathered into one dense array."""

    mixes_sizes = True
    piece, pieces = "patch", "patches"
    size: Pair

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        super().__init__(geometry, keys, limit)
        self.merge = keys.get("merge", 1)
        # Squares of this many patches a side come together in the output.
        self.group: int = self.merge if keys.get("order") == "merged" else 1

    def count(self, views: tuple[View, ...]) -> int:
        area = self.size[0] ** 2
        unit = self.size[0] * self.merge
        pad_to = self.keys.get("pad_to", 0)
        pixels = len(views) * pad_to * self.keys.get("frames", 1) * area
        if pixels > MAX_PADDED_PIXELS:
            raise InputError(_too_much_padding(pixels))
        total = 0
        for view in views:
            height, width = view.size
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
            for size in sizes.tolist():
                for view in self.tiling(*size).views:
                    grid_shape = np.floor_divide(view.size, self.size).tolist()
                    corners = np.indices(grid_shape).reshape(2, -1).T * self.size  # [patches, 2]
                    spans.append(view.content(whole_pixels=True) - corners[..., None])
            fields["spans"] = np.concatenate(spans)
        return fields

    def rows(self, resized: ResizedImages[Rows], layout: BatchLayout) -> Rows:
        if self.depth > 1:
            return resized.temporal_patches(layout, self.group, self.depth)
        return resized.patches(layout, self.group)
