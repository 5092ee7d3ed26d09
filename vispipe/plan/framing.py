"""How a plan's sheets become the rows of a batch, and the plainest way: one row for each."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from vispipe.base.dtypes import F32, I64, U8, Array
from vispipe.base.errors import InputError
from vispipe.geometry.arrangement import Arrangement
from vispipe.geometry.many import largest
from vispipe.geometry.views import Pair, View
from vispipe.plan.geometry import Geometry
from vispipe.stages.geometry import pair

Rows = TypeVar("Rows", covariant=True)


class Sheets(Protocol[Rows]):
    """The sheets of some images in a back end's memory, and its ways to make rows of them."""

    def regrouped(self, groups: Sequence[Sequence[Pair]]) -> Self:
        """Return the sheets of other images, each of which lists an image and sheet of these."""

    def interpolated(self, views: Sequence[Sequence[View]], levels: Array) -> Self:
        """Return what a view for each sheet makes of it in f32, from the values of its levels."""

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
    piece, pieces = "", ""  # what a row is called, if it is only a part of an image
    merge = 1
    is_nested = False
    is_shared = False  # whether an output describes the whole batch, or may be absent from it

    def __init__(self, geometry: Geometry, keys: Mapping[str, Any], limit: int) -> None:
        geometry.check()
        self.geometry, self.keys, self.limit = geometry, keys, limit
        self.dtype = U8 if geometry.levels is None else F32  # of the rows
        # The size of every row of every batch, if the config settles it.
        self.size = pair(keys["size"]) if "size" in keys else None
        if not self.mixes_sizes:
            self.size = geometry.fixed_size()
        self.is_stacked = bool(keys.get("stack") or keys.get("pad_to"))
        self.branches: dict[str, Framing] = {}  # of the outputs with stages of their own
        self.tiling = lru_cache(maxsize=4096)(geometry.tiling)
        self._stored = lru_cache(maxsize=4096)(self._eight_bit_views)

    @property
    def is_direct(self) -> bool:
        """Whether the sheets in memory are just the views, and an image is one picture."""
        return self.dtype == U8 and not (self.branches or self.geometry.is_apart)

    @property
    def plans_together(self) -> bool:
        """Whether `views` takes `many` sizes at once."""
        return self.is_direct

    @property
    def depends_on_batch(self) -> bool:
        """Whether an image's output depends on the other images of its batch."""
        return self.is_shared

    def views(self, height: int, width: int) -> tuple[View, ...]:
        """Return the views of an upright image. Raise InputError if its size cannot be used."""
        views = self.geometry.views(height, width)
        if (peak := max([largest(view.peak_pixels()) for view in views], default=0)) > self.limit:
            raise InputError(
                f"its {width}x{height} pixels would grow to {peak:,} in the resize, "
                f"above [input] max_pixels = {self.limit:,}"
            )
        return views

    def sheets(self, size: Any, views: tuple[View, ...]) -> Sequence[View]:
        """Return the 8-bit sheets that the pixels step makes, given an image's size and views."""
        if not views:
            raise InputError("it gives no tiles, and the config asks for no overview")
        return views if self.is_direct else list(self._stored(*size))

    def count(self, views: tuple[View, ...]) -> int:
        """Return the number of rows that an image's views give. Raise InputError if none can."""
        return sum([self._count(view) for view in views])

    def misfits(self, lengths: Array, anew: bool) -> dict[int, InputError]:
        """Return the places of the sheets that cannot join those before them in a batch.

        Each is then left out, or with `anew` starts another batch.
        """
        return {}

    def arrange(self, sizes: Array, lengths: Array, counts: Array) -> Arrangement:
        """Return where the images of one batch go, given these columns of its table."""
        if self.geometry.is_apart:
            return self._measured(sizes)
        return self._completed(Arrangement(sizes, lengths, counts, (0, 0)))

    def alone(self, height: int, width: int) -> Arrangement:
        """Return the arrangement of a batch that holds one image."""
        self.sheets((height, width), self.views(height, width))
        return self._measured(np.array([[height, width]], I64))

    def windows(self, height: int, width: int) -> list[tuple[int, int, int]]:
        """Return the sheet, top and left of each picture that an image gives."""
        return [(sheet, 0, 0) for sheet in range(len(self.tiling(height, width).sheets))]

    def rows(self, sheets: Sheets[Rows], batch: Arrangement, branch: str | None = None) -> Rows:
        """Return the rows that the program runs over, or that of a branch."""
        if self.is_direct:
            return self._rows(sheets, batch)
        own = self.branches[branch] if branch else self
        groups: list[list[Pair]] = []
        rests: list[list[View]] = []
        for image, size in enumerate(batch.sizes.tolist()):
            parts = [view.parted(*size) for view in own.tiling(*size).sheets]
            for some in [[part] for part in parts] if own.geometry.is_apart else [parts]:
                groups.append([(image, self._stored(*size)[first]) for first, _ in some])
                rests.append([rest for _, rest in some])
        if own.geometry.levels is None:
            return own._rows(sheets.regrouped(groups), batch)
        if batch.corners is None:
            return own._rows(
                sheets.regrouped(groups).interpolated(rests, own.geometry.levels), batch
            )
        corners = zip(rests, batch.corners.tolist(), strict=True)
        rests = [[rest.window(-top, -left, *batch.size)] for (rest,), (top, left) in corners]
        return sheets.regrouped(groups).interpolated(rests, own.geometry.levels).whole(batch)

    def _eight_bit_views(self, height: int, width: int) -> dict[View, int]:
        """Return the number of each sheet that the outputs need. Equal ones are made once."""
        found: dict[View, int] = {}
        for framing in (self, *self.branches.values()):
            framing.count(views := framing.views(height, width))
            for view in views:
                found.setdefault(view.parted(height, width)[0], len(found))
        return found

    def _measured(self, sizes: Array) -> Arrangement:
        """Return the arrangement of images, without the help of a table."""
        pictures, images = None, [self.tiling(*size).sheets for size in sizes.tolist()]
        if self.geometry.is_apart:
            pictures, images = list(map(len, images)), [(v,) for views in images for v in views]
        lengths = np.array([views[0].size if views else (0, 0) for views in images], I64)
        counts = np.array(list(map(self.count, images)), I64)
        batch = Arrangement(sizes, lengths.reshape(-1, 2), counts, (0, 0), pictures=pictures)
        return self._completed(batch)

    def _completed(self, batch: Arrangement) -> Arrangement:
        branches = {name: own._measured(batch.sizes) for name, own in self.branches.items()}
        return batch._replace(
            is_nested=self.is_nested, tiling=self.tiling, branches=branches, **self._layout(batch)
        )

    def _count(self, view: View) -> int:
        return 1

    def _layout(self, batch: Arrangement) -> dict[str, Any]:
        """Return the size of a row, and the other fields of an arrangement that this settles."""
        lengths = batch.lengths
        return {"size": pair(lengths[0].tolist()) if len(lengths) else self.size or (0, 0)}

    def _rows(self, sheets: Sheets[Rows], batch: Arrangement) -> Rows:
        return sheets.whole(batch)
