"""Extra outputs that tell a model how the patches of an image's tiles become its tokens."""

from typing import Annotated

import msgspec
import numpy as np

from vispipe.base.dtypes import F32, I64, Array
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.geometry.views import Tiles
from vispipe.stages.geometry import pair
from vispipe.stages.registry import Side, Two

_Few = Annotated[int, msgspec.Meta(gt=0, le=64)]
Pool = _Few | Two[_Few]


def _shown(tiles: Tiles, size: tuple[int, int], patch: int) -> list[Array]:
    """Return, down and across, which patches of each tile lie before the whole ones of border."""
    uncut, found = tiles.views[tiles.cut or 0], []
    for count, side, (_, stop) in zip(tiles.grid, size, uncut.content(True), strict=True):
        numbers = np.arange(count * (side // patch)).reshape(count, -1)
        found.append(numbers < numbers.size - (count * side - stop) // patch)
    return found


def tile_patch_mask(layout: BatchLayout, *, patch: Side) -> Array:
    """Return 0 for each patch of each tile that is all border, and else 1 (Phi-4)."""
    shape = [side // patch for side in layout.size]
    mask = np.ones((len(layout.sizes), layout.pad_to, *shape), F32)
    for own, tiles in zip(mask, layout.tilings(), strict=True):
        down, across = _shown(tiles, layout.size, patch)
        both = (down[:, None, :, None] & across[:, None]).reshape(len(down) * len(across), *shape)
        own[tiles.cut :][: len(both)] = both
    return mask


def tile_tokens(layout: BatchLayout, *, patch: Side) -> Array:
    """Return Phi-4's count: every other patch each way, one more for each row, and 273 others."""
    shown = [_shown(tiles, layout.size, patch) for tiles in layout.tilings()]
    sides = [[axis[:, ::2].sum() for axis in own] for own in shown]
    return np.array([273 + down * (across + 1) for down, across in sides], I64)


def _pooled(tiles: Tiles, layout: BatchLayout, size: Pool) -> list[Array]:
    """Return the numbers of the patches in each pool, for the overview and then for the tiles.

    Of the patches that two tiles share, each has the half that is nearer to it.
    """
    patch, found = layout.size[0], []
    tall, wide = (side // patch for side in tiles.views[0].size)
    for first, grid in ((0, (1, 1)), (tall * wide, tiles.grid)):
        places = []
        for count, side in zip(grid, (tall, wide), strict=True):
            step = side - tiles.overlap // patch
            along = np.arange((count - 1) * step + side)
            tile = np.clip((along - (side - step) // 2) // step, 0, count - 1)
            places.append((tile, along - tile * step))
        (row, y), (column, x) = places
        numbers = first + ((row[:, None] * grid[1] + column) * tall + y[:, None]) * wide + x
        down, across = pair(size)
        spare = -len(y) % down, -len(x) % across
        numbers = np.pad(numbers, [(n // 2, n - n // 2) for n in spare], constant_values=-1)
        found.append(numbers.reshape(len(numbers) // down, down, -1, across).swapaxes(1, 2))
    return found


def pooling(layout: BatchLayout, *, size: Pool) -> list[Array]:
    """Return a row for each pool of `size`, with its patches' numbers or -1 (Molmo 2)."""
    cells = pair(size)[0] * pair(size)[1]
    images = [
        [part.reshape(-1, cells) for part in _pooled(t, layout, size)] for t in layout.tilings()
    ]
    return [
        np.empty((0, cells), np.int32),
        *(np.concatenate(own, dtype=np.int32) for own in images),
    ]


def pooled_grids(layout: BatchLayout, *, size: Pool) -> Array:
    """Return the pools down and across, in the overview and then in the tiles (Molmo 2)."""
    shapes = [[part.shape[:2] for part in _pooled(t, layout, size)] for t in layout.tilings()]
    return np.array(shapes, I64).reshape(-1, 4)
