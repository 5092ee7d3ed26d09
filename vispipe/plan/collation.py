"""How resized images become the rows of a batch, and the plainest way: one row for each."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from vispipe.base.dtypes import F32, I64, U8, Array, DType
from vispipe.base.errors import InputError
from vispipe.base.pixel_format import PixelFormat
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.geometry.many import largest
from vispipe.geometry.views import Pair, View
from vispipe.plan.geometry import Geometry
from vispipe.plan.samples import SampleGeometry
from vispipe.stages.geometry import pair

Rows = TypeVar("Rows", covariant=True)


class ResizedImages(Protocol[Rows]):
    """Resized images in a back end's memory, with its ways to make rows of them."""

    def regrouped(self, picks: Array, counts: Array) -> Self:
        """Return these resized images in new groups, each of which stands for one source.

        `picks` [n, 2] has an image's number, and then that of one of its resized images. The groups
        take `counts` [groups] of them, in order.
        """

    def interpolated(self, views: Sequence[Sequence[View]], levels: Array) -> Self:
        """Resize each image again, in f32. `levels` [3, 256] has the value of each u8 level."""

    def whole(self, layout: BatchLayout) -> Rows:
        """Return each resized image as a row."""

    def padded(self, layout: BatchLayout) -> Rows:
        """Return each resized image at its corner within a black row."""

    def windows(self, corners: Array, size: Pair) -> Rows:
        """Return a row for each of `corners` [rows, 4]: (image, resized image, top, left)."""

    def patches(self, layout: BatchLayout, group: int) -> Rows:
        """Return each image's patches from its row offset on. The padding may hold anything."""

    def temporal_patches(self, layout: BatchLayout, group: int, depth: int) -> Rows:
        """Return `patches` with a second axis, along which lie `depth` consecutive images.

        Each such run is one image of `layout`.
        """


class Collation:
    """Makes each image one row, so all images of a batch must come out in one size.

    Its subclasses let sizes differ. `keys` are those of the stage that asks for one.
    """

    mixes_sizes: ClassVar[bool] = False
    piece = ""  # what a row is called, if it is only a part of an image
    pieces = ""  # its plural
    merge = 1
    depth = 1  # the frames of a clip that one row spans
    is_nested = False
    is_shared = False  # whether an output describes the whole batch, or may be absent from it

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        geometry.check()
        self.geometry = geometry
        self.keys = keys
        self.limit = limit  # on an image's pixels
        # Of the rows. Where samples are kept, each input has its own, which this one holds.
        self.dtype = F32 if geometry.is_in_floats or isinstance(geometry, SampleGeometry) else U8
        # The size of every row of every batch, if the config settles it.
        self.size = pair(keys["size"]) if "size" in keys else None
        if not self.mixes_sizes:
            self.size = geometry.fixed_size()
        self.is_stacked = bool(keys.get("stack") or keys.get("pad_to"))
        self.branches: dict[str, Collation] = {}  # of the outputs with stages of their own
        # Whether the resized images in memory are just the views, and an image is one picture.
        self.is_direct = geometry.levels is None and not geometry.is_apart
        self.tiling = lru_cache(maxsize=4096)(geometry.tiling)
        self._stored = lru_cache(maxsize=4096)(self._eight_bit_views)

    @property
    def plans_together(self) -> bool:
        """Whether `views` takes `many` sizes at once."""
        return self.is_direct

    @property
    def depends_on_batch(self) -> bool:
        """Whether an image's output depends on the other images of its batch."""
        return self.is_shared

    def add_branch(self, name: str, branch: "Collation") -> None:
        """Have the pixels step also make the resized images of an output with stages of its own."""
        self.branches[name] = branch
        self.is_direct = False

    def spec(
        self, size: Sequence[Any], kept: PixelFormat | None = None
    ) -> tuple[DType, tuple[Any, ...]]:
        """Return the type and shape of a row that has this size, and any `kept` pixel format.

        In a back end's memory a grey row has three equal channels, of which this may count one.
        """
        if kept:
            return kept.dtype, (*size, kept.bands)
        frames = (self.depth,) if self.depth > 1 else ()
        return self.dtype, (*frames, *size, self.geometry.channels)

    def views(self, height: int, width: int, frames: int = 1) -> tuple[View, ...]:
        """Return the views of an upright image. Raise InputError if its size cannot be used."""
        tiling = self.geometry.tiling(height, width, frames)
        is_apart = self.geometry.is_apart or (tiling.tile[0] and tiling.cut is None)
        for view in tiling.views:
            peak = largest(view.peak_pixels())
            if peak > self.limit:
                raise InputError(
                    f"its {width}x{height} pixels would grow to {peak:,} in the resize, "
                    f"above [input] max_pixels = {self.limit:,}"
                )
        total = sum(math.prod(view.size) for view in tiling.views) if is_apart else 0
        if total > self.limit:
            raise InputError(
                f"its tiles would have {total:,} pixels, above [input] max_pixels = {self.limit:,}"
            )
        return tiling.views

    def resized_views(self, size: Any, views: tuple[View, ...]) -> Sequence[View]:
        """Return the 8-bit views that the pixels step makes, given an image's size and views."""
        if not views:
            raise InputError("it gives no tiles, and the config asks for no overview")
        return views if self.is_direct else list(self._stored(*size))

    def count(self, views: tuple[View, ...]) -> int:
        """Return the number of rows that an image's views give. Raise InputError if none can."""
        return len(views)

    def padded_counts(self, counts: Array) -> Array:
        """Return the output rows [n] of crops with so many pieces [n]. A failed crop has none."""
        return np.asarray(np.maximum(counts, self.keys.get("pad_to", 0)) * (counts > 0))

    def incompatible(
        self, lengths: Array, anew: bool, pixel_bytes: int = 0
    ) -> dict[int, InputError]:
        """Return by index, the images that cannot join those before them in a batch.

        `lengths` [n, 2] has their resized sizes. Each is left out, or with `anew` starts a batch.
        `pixel_bytes` is the size of a pixel, where samples are kept.
        """
        return {}

    def layout(
        self, sizes: Array, lengths: Array, counts: Array, pictures: list[int] | None = None
    ) -> BatchLayout:
        """Return where the n images of one batch go.

        `sizes` [n, 2] are their heights and widths, `lengths` [n, 2] those once resized, and
        `counts` [n] their numbers of output rows.
        """
        if self.geometry.is_apart and pictures is None:  # the table has no row for each picture
            return self._measured(sizes)
        fields = self._layout_fields(sizes, lengths, counts)
        if self.branches:
            fields["branches"] = {
                name: branch._measured(sizes) for name, branch in self.branches.items()
            }
        fields |= {"pictures": pictures, "is_nested": self.is_nested, "tiling": self.tiling}
        return BatchLayout(sizes, lengths, counts, **fields)

    def alone(self, height: int, width: int) -> BatchLayout:
        """Return the layout of a batch that holds one image."""
        self.resized_views((height, width), self.views(height, width))
        return self._measured(np.array([[height, width]], I64))

    def windows(self, height: int, width: int, frames: int = 1) -> list[tuple[int, int, int]]:
        """Return the view's number, top and left of each picture that an image gives."""
        return [(number, 0, 0) for number in range(len(self.tiling(height, width, frames).views))]

    def rows(self, resized: ResizedImages[Rows], layout: BatchLayout) -> Rows:
        """Return the rows that the program runs over, from a resized image for each view."""
        return resized.whole(layout)

    def derived_rows(
        self, resized: ResizedImages[Rows], layout: BatchLayout, branch: str | None
    ) -> Rows:
        """Return the rows, or those of a branch, where the collation is not direct."""
        collation = self.branches[branch] if branch else self
        # Each view is an 8-bit part, which the pixels step has made, and a rest in floats.
        picks: list[Pair] = []
        rests: list[list[View]] = []
        for image, size in enumerate(layout.sizes.tolist()):
            parts = [
                collation.geometry.parted(view, *size) for view in collation.tiling(*size).views
            ]
            pictures = [[part] for part in parts] if collation.geometry.is_apart else [parts]
            for picture in pictures:
                picks += [(image, self._stored(*size)[first]) for first, _ in picture]
                rests.append([rest for _, rest in picture])
        resized = resized.regrouped(np.array(picks), np.array(list(map(len, rests))))
        levels = collation.geometry.levels
        if levels is None:
            return collation.rows(resized, layout)
        if layout.corners is None:
            return collation.rows(resized.interpolated(rests, levels), layout)
        # In floats, the resize itself writes the padding.
        corners = zip(rests, layout.corners.tolist(), strict=True)
        rests = [[rest.window(-top, -left, *layout.size)] for (rest,), (top, left) in corners]
        return resized.interpolated(rests, levels).whole(layout)

    def _eight_bit_views(self, height: int, width: int) -> dict[View, int]:
        """Return the number of each 8-bit view that the outputs need. Equal ones are made once."""
        numbers: dict[View, int] = {}
        for collation in (self, *self.branches.values()):
            views = collation.views(height, width)
            collation.count(views)  # this raises for a size that cannot be used
            for view in views:
                numbers.setdefault(self.geometry.parted(view, height, width)[0], len(numbers))
        return numbers

    def _measured(self, sizes: Array) -> BatchLayout:
        """Return the layout of images of these sizes [n, 2], without the help of a table."""
        pictures = None
        images = [self.tiling(*size).views for size in sizes.tolist()]
        if self.geometry.is_apart:  # each view counts as an image
            pictures = list(map(len, images))
            images = [(view,) for views in images for view in views]
        lengths = np.array([views[0].size if views else (0, 0) for views in images], I64)
        counts = np.array(list(map(self.count, images)), I64)
        return self.layout(sizes, lengths.reshape(-1, 2), counts, pictures)

    def _layout_fields(self, sizes: Array, lengths: Array, counts: Array) -> dict[str, Any]:
        """Return the size of a row, and the other fields of a layout that this settles."""
        if len(lengths):
            return {"size": tuple(lengths[0].tolist())}
        return {"size": self.size or (0, 0)}
