"""Geometry stages that make several pictures of one size out of an image."""

import math
from typing import Annotated, Literal

import msgspec

from vispipe.base.errors import ConfigError, InputError
from vispipe.geometry.views import Tiles, View
from vispipe.stages.geometry import Aspect, Filter, Match, Size, centred, pair, resized
from vispipe.stages.registry import Count, Kind, Side, stage
from vispipe.stages.sizes import Pair

Canvases = Annotated[list[Size], msgspec.Meta(max_length=1024)]


def _best_canvas(height: int, width: int, canvases: list[Pair]) -> tuple[Pair, Pair]:
    """The canvas that keeps the most pixels and then wastes the fewest, and the size to fit it."""

    def merit(canvas: Pair) -> Pair:
        scale = min(canvas[0] / height, canvas[1] / width)
        kept = min(int(height * scale) * int(width * scale), height * width)
        return kept, kept - canvas[0] * canvas[1]

    canvas = tall, wide = max(canvases, key=merit)
    if wide / width < tall / height:
        return canvas, (min(math.ceil(height * (wide / width)), tall), wide)
    return canvas, (tall, min(math.ceil(width * (tall / height)), wide))


def _nearest_grid(height: int, width: int, tile: Pair, least: int, most: int) -> Pair:
    grids = [(r, c) for c in range(1, most + 1) for r in range(1, most // c + 1) if r * c >= least]
    best, gap = (1, 1), math.inf
    for rows, columns in sorted(grids, key=math.prod):
        own = abs(width / height - columns / rows)
        if own < gap or (own == gap and 2 * height * width > math.prod(tile) * rows * columns):
            best, gap = (rows, columns), own
    return best[0] * tile[0], best[1] * tile[1]


@stage(Kind.GEOMETRY)
def tiles(
    view: View,
    *,
    size: Size,
    canvases: Canvases | None = None,
    min_tiles: Count = 1,
    max_tiles: Count | None = None,
    overview: Literal["none", "first", "last"] = "none",
    stack: bool = False,
    filter: Filter = "bilinear",
    match: Match = "pillow-13",
) -> Tiles:
    """Cut the image into tiles of `size`, row by row. Later stages see each tile as an image.

    With `canvases`, the image is first fitted, centred on black, into the one that keeps the most
    pixels (LLaVA-NeXT). With `max_tiles`, it is stretched to the grid nearest to its aspect ratio
    (InternVL). With neither, its sides must be multiples of `size`.

    `overview` adds the whole image, stretched to `size`; `"last"` leaves it out if there is only
    one tile. All images' tiles are concatenated, or with `stack` get an axis of their own, which is
    filled with zeros to the batch's greatest count.
    """
    tile, sheet = pair(size), view
    if canvases and max_tiles:
        raise ConfigError("give the key 'canvases' or the key 'max_tiles', not both")
    if canvases:
        if any(side % own for c in canvases for side, own in zip(pair(c), tile, strict=True)):
            raise ConfigError("key 'canvases': their sides must be multiples of 'size'")
        canvas, fitted = _best_canvas(*view.size, [pair(canvas) for canvas in canvases])
        sheet = centred(resized(view, fitted, filter, match), canvas)
    elif max_tiles:
        sheet = resized(view, _nearest_grid(*view.size, tile, min_tiles, max_tiles), filter, match)
    (height, width), small = sheet.size, resized(view, tile, filter, match)
    if height % tile[0] or width % tile[1]:
        raise InputError(f"its {width}x{height} pixels are not whole tiles of {tile[1]}x{tile[0]}")
    if overview == "first":
        return Tiles((small, sheet))
    return Tiles((sheet, small) if overview == "last" and sheet.size != tile else (sheet,))


@stage(Kind.GEOMETRY, "pan_and_scan")
def strips(
    view: View,
    *,
    size: Size,
    min_aspect: Aspect,
    min_length: Side,
    max_strips: Count,
    filter: Filter = "bilinear",
    match: Match = "pillow-13",
) -> Tiles:
    """The whole image, then nearly square strips of it, each stretched to `size` (Gemma 3).

    There are no strips if the aspect ratio is below `min_aspect`, or if a strip would have a side
    under `min_length`. All images' pictures are concatenated.
    """
    (height, width), parts = view.size, [view]
    short, long = sorted(view.size)
    count = min(max(min(math.floor(long / short + 0.5), long // min_length), 2), max_strips)
    length = -(-long // count)
    if long / short >= min_aspect and min(short, length) >= min_length:
        for start in range(0, long, length):
            own = min(length, long - start)
            box = (0, start, height, own) if width >= height else (start, 0, own, width)
            parts.append(view.window(*box))
    return Tiles(tuple(resized(part, pair(size), filter, match) for part in parts))
