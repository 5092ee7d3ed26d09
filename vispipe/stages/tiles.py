"""Geometry stages that make several pictures of one size out of an image."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from vispipe.base.errors import ConfigError, InputError
from vispipe.base.schema import located
from vispipe.geometry.views import Pair, Tiles, View
from vispipe.geometry.windows import window_starts
from vispipe.stages import grids
from vispipe.stages.geometry import (
    FLOAT_MATCHES,
    Aspect,
    Filter,
    Match,
    Size,
    bound_resize,
    centred,
    pair,
    resize,
    resized,
)
from vispipe.stages.registry import Count, Side, StageKind, stage

Canvases = Annotated[list[Size], msgspec.Meta(max_length=1024)]
Overlap = Annotated[float, msgspec.Meta(ge=0, lt=1)]


@stage(StageKind.GEOMETRY)
def tiles(
    view: View,
    *,
    size: Size,
    overlap: Overlap | None = None,
    canvases: Canvases | None = None,
    min_tiles: Count = 1,
    max_tiles: Count | None = None,
    grid: dict[str, Any] | None = None,
    ragged: bool = False,
    overview: Literal["none", "first", "first-of-several", "last", "instead"] = "none",
    overview_size: dict[str, Any] | None = None,
    stack: bool = False,
    pad_to: Count | None = None,
    filter: Filter = "bilinear",
    match: Match = "pillow-13",
) -> Tiles:
    """Cut the image into tiles of `size`, row by row. Later stages see each tile as an image.

    With `overlap`, a fraction of `size`, they are sliding windows over an image of any size, as in
    SAHI. The step is `size - int(overlap * size)`, and the last window of a row or a column is
    shifted back inside. A smaller image gets a black border below it and to its right, unless
    `ragged`.

    With `canvases`, the image is first fitted, centred on black, into the one that keeps the most
    pixels (LLaVA-NeXT). With `max_tiles`, it is stretched to the grid nearest to its aspect ratio
    (InternVL). A `min_tiles` above that gives one tile. `grid` is a table with another
    [`rule`](#grid-rules) and its keys. With none of them, its sides must be multiples of `size`,
    unless `ragged` lets the last tiles be smaller.

    `overview` adds the whole image, stretched to `size` or resized by the keys of `resize` in the
    table `overview_size`. `"last"` and `"first-of-several"` leave it out if there is only one
    tile, and `"instead"` if there is any. All images' tiles are concatenated, or with `stack` get
    an axis of their own, which is filled with zeros to the batch's greatest count or to `pad_to`.
    """
    chosen: grids.Canvas | None = grids.Canvas(view.size)
    if [bool(canvases), bool(max_tiles), bool(grid)].count(True) > 1:
        raise ConfigError("give the key 'canvases' or the key 'max_tiles' or 'grid', not both")
    if overlap is not None and (canvases or max_tiles or grid):
        raise ConfigError("key 'overlap' cannot be combined with 'canvases', 'max_tiles' or 'grid'")
    if overlap is not None and not ragged:
        height, width = map(max, view.size, pair(size))
        chosen = grids.Canvas((height, width), fitted=view.size)
    elif canvases:
        offered = [pair(canvas) for canvas in canvases]
        tall, wide = pair(size)
        if not ragged and any(height % tall or width % wide for height, width in offered):
            raise ConfigError("key 'canvases': their sides must be multiples of 'size'")
        chosen = grids.best_canvas(*view.size, offered)
    elif max_tiles:
        chosen = grids.nearest_aspect(
            *view.size, size=size, min_tiles=min_tiles, max_tiles=max_tiles
        )
    elif grid:
        chosen = grids.rule_of({"size": size, **grid})(*view.size)
    if overview_size:
        small = _overview(view, overview_size, filter, match)
    else:
        small = resized(view, pair(size), filter, match)
    if chosen is None:
        return Tiles(() if overview == "none" else (small,), overview=small.size)

    uncut = resized(view, chosen.fitted or chosen.size, filter, match)
    if chosen.fitted:
        uncut = centred(uncut, chosen.size) if canvases else uncut.window(0, 0, *chosen.size)
    tile = chosen.tile or pair(size)
    tops, lefts = _starts(chosen, tile, overlap, ragged)
    shape = len(tops), len(lefts)
    has_several = shape != (1, 1)
    views: tuple[View, ...] = (uncut,)
    uncut_index = 0
    if overview == "first" or (overview == "first-of-several" and has_several):
        views = (small, uncut)
        uncut_index = 1
    elif overview == "last" and has_several:
        views = (uncut, small)
    cut = Tiles(views, uncut_index, shape, tile, chosen.overlap, small.size, tops, lefts)
    return cut.apart() if chosen.overlap else cut


def _starts(
    canvas: grids.Canvas, tile: Pair, overlap: float | None, ragged: bool
) -> list[Sequence[int]]:
    """Return where the rows of tiles start on a canvas, and where their columns do."""
    sides = list(zip(canvas.size, tile, strict=True))
    if overlap is not None:
        return [window_starts(length, size, overlap) for length, size in sides]
    shared = canvas.overlap
    if shared >= min(tile):
        raise ConfigError("key 'grid': its 'overlap' must be below the 'size' of the tiles")
    if any(length % size for length, size in sides) and not (ragged or shared):
        height, width = canvas.size
        raise InputError(
            f"its {width}x{height} pixels are not whole tiles of {tile[1]}x{tile[0]}; "
            "with the key 'overlap' they need not be"
        )
    return [range(0, length - shared, size - shared) for length, size in sides]


def _overview(view: View, table: dict[str, Any], filter: Filter, match: Match) -> View:
    """Return the view that `overview_size` asks for, by default with the tiles' resampling."""
    with located("key 'overview_size'"):
        keys = bound_resize(table, filter, match)
        # The plan looks for a to_float only by the stage's own `match`.
        if keys["match"] in FLOAT_MATCHES and match not in FLOAT_MATCHES:
            raise ConfigError("its 'match' can be in floats only if that of the tiles is")
        return resize(view, **keys)


@stage(StageKind.GEOMETRY)
def quarters(view: View) -> Tiles:
    """The four quarters of the image, row by row, and then the whole of it (Idefics2)."""
    if min(view.size) < 2:
        raise InputError("a side of one pixel cannot be halved")
    height, width = view.size
    top, left = height // 2, width // 2
    parts = (
        view.window(0, 0, top, left),
        view.window(0, left, top, width - left),
        view.window(top, 0, height - top, left),
        view.window(top, left, height - top, width - left),
    )
    return Tiles((*parts, view), grid=(2, 2))


@stage(StageKind.GEOMETRY, "pan_and_scan")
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
    height, width = view.size
    short, long = sorted(view.size)
    count = min(math.floor(long / short + 0.5), long // min_length)
    count = min(max(count, 2), max_strips)
    length = -(-long // count)  # rounded up
    parts = [view]
    if long / short >= min_aspect and min(short, length) >= min_length:
        for start in range(0, long, length):
            kept = min(length, long - start)
            if width >= height:
                parts.append(view.window(0, start, height, kept))
            else:
                parts.append(view.window(start, 0, kept, width))
    return Tiles(tuple(resized(part, pair(size), filter, match) for part in parts))
