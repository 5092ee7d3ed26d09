"""Puts the values of one input's output back where they lie in the image."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.expr.graph import BATCH, CHANNEL, COLUMN, FEATURE, ROW
from vispipe.geometry.views import Pair, Span, View
from vispipe.plan.mixed import Patched
from vispipe.plan.plan import Plan
from vispipe.stages import StageKind

# An array that is many pictures, such as a video or 64 feature maps, shows only its first ones.
MAX_PANES = 12
_PICTURE = "picture"  # the axis that `nested` adds


class Pane(NamedTuple):
    """One picture. Sizes and spans are (down, across), in its own pixels."""

    values: Array  # rows x columns x 1 or 3
    content: tuple[Span, Span] | None = None  # outside it lies padding
    cell: Pair | None = None  # the size of a tile or patch
    merge: int = 1  # cells along the side of a token


class ImageGrid(NamedTuple):
    """A part of the image that some rows of the output make up."""

    grid: Pair
    content: tuple[Span, Span]


class Patches(NamedTuple):
    size: int
    frames: int
    layout: str
    group: int  # squares of this many patches a side come together


@dataclass(frozen=True)
class Layout:
    """What the axes of an output mean, for a batch of one input."""

    axes: tuple[str, ...]
    kind: str = ""  # "tiles", "patches", or neither
    grids: tuple[ImageGrid, ...] = ()
    patches: Patches | None = None
    merge: int = 1
    runs: int = 1  # a clip's frames, or its runs of those that share their patches

    @staticmethod
    def of(plan: Plan, source: tuple[int, ...]) -> "Layout":
        """Return the layout of the main output, for an input of the shape `source`."""
        collation = plan.collation
        _, *inner = plan.example.output.axes
        lead = collation.piece or BATCH
        axes = (lead, *inner)
        if collation.is_stacked:
            axes = (BATCH, lead, *inner)
        if plan.config.output.nested:
            axes = (BATCH, _PICTURE, *axes[1:])
        if plan.config.output.layout == "strip":
            return Layout((BATCH, CHANNEL, ROW, COLUMN))
        if not plan.is_image:
            return Layout(axes)
        frames, height, width = source[:3] if plan.is_video else (1, *source[:2])
        views = collation.views(height, width, frames)
        batch = plan.batches.alone(height, width, frames)
        if lead == BATCH and batch.pictures:  # each has its own padding
            return Layout(axes)
        if lead == BATCH:
            view = views[0]
            if batch.corners is not None:
                top, left = batch.corners[0].tolist()
                view = View.whole(*view.size, parent=view).window(-top, -left, *batch.size)
            return Layout(axes, grids=(ImageGrid((1, 1), view.content()),))
        height, width = batch.size
        grids = [ImageGrid((v.size[0] // height, v.size[1] // width), v.content()) for v in views]
        runs = len(batch.sizes)
        return Layout(
            axes, collation.pieces, (*grids,) * runs, _patches(plan), collation.merge, runs
        )

    @staticmethod
    def guess(shape: tuple[int, ...]) -> "Layout":
        """Return a likely layout for an array whose axes have no known names."""
        axes = [f"axis {number}" for number in range(len(shape))]
        if len(shape) >= 4 and 3 in (shape[-3], shape[-1]):
            axes[-3:] = (CHANNEL, ROW, COLUMN) if shape[-3] == 3 else (ROW, COLUMN, CHANNEL)
        return Layout(tuple(axes))

    def panes(self, array: Array) -> list[Pane]:
        """Return the pictures in any array of the output's shape, such as a mask."""
        if array.size == 0:
            return []
        if not self.kind:
            content = self.grids[0].content if self.grids and self._is_spatial() else None
            return [Pane(picture, content) for picture in _pictures(array, self.axes)]
        # The axes before a tile's or a patch's own are those of the batch and of the pieces.
        outer = 2 if self.axes[0] == BATCH else 1
        if self.axes[1:2] == (_PICTURE,):
            outer += 1
        inner = self.axes[outer:]
        rows = array.reshape(-1, *array.shape[array.ndim - len(inner) :])
        if self.patches:
            counts = [math.prod(image_grid.grid) for image_grid in self.grids]
            is_filled = self.axes[0] == BATCH
            parts = np.split(rows, len(counts) if is_filled else np.cumsum(counts[:-1], dtype=int))
            shown = zip(parts, self.grids[:MAX_PANES], strict=False)
            return [
                self._from_patches(part, image_grid, self.patches) for part, image_grid in shown
            ]
        if self.kind == "tiles" and self._is_spatial() and set(inner) <= {ROW, COLUMN, CHANNEL}:
            tiles = _arranged(rows, (BATCH, *inner), [BATCH], ROW, COLUMN, CHANNEL)
            if tiles.shape[-1] in (1, 3):
                return self._from_tiles(tiles)
        return Layout((BATCH, *inner)).panes(rows)

    def _is_spatial(self) -> bool:
        return ROW in self.axes and COLUMN in self.axes

    def _from_tiles(self, tiles: Array) -> list[Pane]:
        """Join tiles [n, height, width, channels] into a pane for each grid."""
        panes = []
        start = 0
        for grid, content in self.grids[:MAX_PANES]:
            stop = start + math.prod(grid)
            joined = _joined(tiles[start:stop], grid)
            panes.append(Pane(joined, content, (tiles.shape[1], tiles.shape[2])))
            start = stop
        return panes

    def _from_patches(self, rows: Array, image_grid: ImageGrid, patches: Patches) -> Pane:
        """Join one grid's flat patches [n, features], and any padding after them, into a pane."""
        size, frames, layout, group = patches
        (down, across), content = image_grid
        if layout == "chw":
            cells = np.moveaxis(rows.reshape(len(rows), -1, frames, size, size)[:, :, 0], 1, -1)
        elif layout == "frames-chw":
            cells = np.moveaxis(rows.reshape(len(rows), frames, -1, size, size)[:, 0], 1, -1)
        else:
            cells = rows.reshape(len(rows), frames, size, size, -1)[:, 0]
        order = np.arange(down * across).reshape(down // group, across // group, group, group)
        # The padding goes below the image, and its last patch is repeated to complete a row.
        padding = np.arange(order.size, len(rows) + -len(rows) % across).clip(max=len(rows) - 1)
        cells = cells[np.concatenate([order.swapaxes(1, 2).ravel(), padding])]
        cells = cells if cells.shape[-1] == 3 else cells[..., :1]
        joined = _joined(cells, (len(cells) // across, across))
        return Pane(joined, content, (size, size), self.merge)


def _patches(plan: Plan) -> Patches | None:
    """Return the form of the patches, if the rows of the output still hold their pixels."""
    moving = [call.stage.name for call in plan.config.calls if call.stage.kind is StageKind.AXES]
    if moving[-1:] != ["patches"] or plan.example.output.axes != (BATCH, FEATURE):
        return None
    assert isinstance(plan.collation, Patched)
    keys = plan.collation.keys
    group = plan.collation.group
    return Patches(keys["size"], keys.get("frames", 1), keys.get("layout", "hwc"), group)


def _joined(cells: Array, grid: Pair) -> Array:
    """Join cells [n, height, width, channels], row by row, into one [rows, columns, channels]."""
    _, height, width, channels = cells.shape
    cells = cells.reshape(*grid, height, width, channels).swapaxes(1, 2)
    return cells.reshape(grid[0] * height, grid[1] * width, channels)


def _arranged(array: Array, axes: tuple[str, ...], outer: list[str], *inner: str) -> Array:
    """Return the array with the axes `outer` as one, then `inner`. A missing axis has length 1."""
    sizes = dict(zip(axes, array.shape, strict=True))
    moved = array.transpose([axes.index(axis) for axis in (*outer, *inner) if axis in axes])
    return moved.reshape(-1, *(sizes.get(axis, 1) for axis in inner))


def _pictures(array: Array, axes: tuple[str, ...]) -> list[Array]:
    """Return an array's first pictures. Its last spare axes stand in for rows and columns."""
    sizes = dict(zip(axes, array.shape, strict=True))
    is_colour = sizes.get(CHANNEL) == 3
    spare = [a for a in axes if a not in (ROW, COLUMN) and not (a == CHANNEL and is_colour)]
    spare.sort(key=lambda axis: sizes[axis] > 1)
    across = COLUMN if COLUMN in axes or not spare else spare.pop()
    down = ROW if ROW in axes or not spare else spare.pop()
    if not is_colour and spare and spare[-1] != BATCH and sizes[spare[-1]] == 3:
        channel = spare.pop()  # a projection's new axis
    else:
        channel = CHANNEL if is_colour else ""
    return list(_arranged(array, axes, spare, down, across, channel)[:MAX_PANES])
