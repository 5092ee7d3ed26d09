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
    """Return which patches show the image, and are not all border, along each of the two sides.

    The two arrays are bool [tiles along that side, patches along a tile's side].
    """
    uncut = tiles.views[tiles.cut or 0]
    masks = []
    for count, side, (_, stop) in zip(tiles.grid, size, uncut.content(True), strict=True):
        numbers = np.arange(count * (side // patch)).reshape(count, -1)
        masks.append(numbers < numbers.size - (count * side - stop) // patch)
    return masks


def tile_patch_mask(layout: BatchLayout, *, patch: Side) -> Array:
    """Return f32 [images, pad_to, patches down, across]: 0 if all border, and else 1 (Phi-4)."""
    shape = [side // patch for side in layout.size]
    mask = np.ones((len(layout.sizes), layout.pad_to, *shape), F32)
    for image_mask, tiles in zip(mask, layout.tilings(), strict=True):
        down, across = _shown(tiles, layout.size, patch)
        both = (down[:, None, :, None] & across[:, None]).reshape(len(down) * len(across), *shape)
        image_mask[tiles.cut :][: len(both)] = both
    return mask


def tile_tokens(layout: BatchLayout, *, patch: Side) -> Array:
    """Return Phi-4's count of tokens, as i64 [images].

    It has one for every other patch each way, one more for each row of those, and 273 others.
    """
    shown = [_shown(tiles, layout.size, patch) for tiles in layout.tilings()]
    sides = [[axis[:, ::2].sum() for axis in masks] for masks in shown]
    return np.array([273 + down * (across + 1) for down, across in sides], I64)


def _pooled(tiles: Tiles, layout: BatchLayout, size: Pool) -> list[Array]:
    """Return the numbers of the patches in each pool, for the overview and then for the tiles.

    Each array is [pools down, pools across, pool height, pool width], with -1 for padding.
    Of the patches that two tiles share, each has the half that is nearer to it.
    """
    patch = layout.size[0]
    pools = []
    tall, wide = (side // patch for side in tiles.views[0].size)
    for first, grid in ((0, (1, 1)), (tall * wide, tiles.grid)):
        positions = []  # down and across: each patch's tile, and its index within that
        for count, side in zip(grid, (tall, wide), strict=True):
            step = side - tiles.overlap // patch
            along = np.arange((count - 1) * step + side)
            tile = np.clip((along - (side - step) // 2) // step, 0, count - 1)
            positions.append((tile, along - tile * step))
        (tile_row, y), (tile_column, x) = positions
        numbers = (
            first + ((tile_row[:, None] * grid[1] + tile_column) * tall + y[:, None]) * wide + x
        )
        down, across = pair(size)
        spare = -len(y) % down, -len(x) % across
        numbers = np.pad(numbers, [(n // 2, n - n // 2) for n in spare], constant_values=-1)
        pools.append(numbers.reshape(len(numbers) // down, down, -1, across).swapaxes(1, 2))
    return pools


def pooling(layout: BatchLayout, *, size: Pool) -> list[Array]:
    """Return i32 [pools, patches in a pool] for each image: patch numbers, or -1 (Molmo 2).

    An empty array comes first, which gives an empty batch its shape.
    """
    cells = pair(size)[0] * pair(size)[1]
    images = []
    for tiles in layout.tilings():
        images.append([part.reshape(-1, cells) for part in _pooled(tiles, layout, size)])
    return [
        np.empty((0, cells), np.int32),
        *(np.concatenate(parts, dtype=np.int32) for parts in images),
    ]


def pooled_grids(layout: BatchLayout, *, size: Pool) -> Array:
    """Return i64 [images, 4]: pools down and across in the overview, then the tiles (Molmo 2)."""
    shapes = [[part.shape[:2] for part in _pooled(t, layout, size)] for t in layout.tilings()]
    return np.array(shapes, I64).reshape(-1, 4)
