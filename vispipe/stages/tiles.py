"""Geometry stages that make several pictures of one size out of an image."""

import math
from typing import Annotated, Any, Literal

import msgspec

from vispipe.base.errors import ConfigError, InputError
from vispipe.base.schema import bind, located
from vispipe.geometry.views import Tiles, View
from vispipe.stages import grids
from vispipe.stages.geometry import (
    FLOAT_MATCHES,
    Aspect,
    Filter,
    Match,
    Size,
    centred,
    pair,
    resize,
    resized,
)
from vispipe.stages.registry import Count, Side, StageKind, stage

Canvases = Annotated[list[Size], msgspec.Meta(max_length=1024)]


@stage(StageKind.GEOMETRY)
def tiles(
    view: View,
    *,
    size: Size,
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
    found: grids.Canvas | None = grids.Canvas(view.size)
    if bool(canvases) + bool(max_tiles) + bool(grid) > 1:
        raise ConfigError("give the key 'canvases' or the key 'max_tiles' or 'grid', not both")
    if canvases:
        sides = (
            side % own for c in canvases for side, own in zip(pair(c), pair(size), strict=True)
        )
        if any(sides) and not ragged:
            raise ConfigError("key 'canvases': their sides must be multiples of 'size'")
        found = grids.best_canvas(*view.size, [pair(canvas) for canvas in canvases])
    elif max_tiles:
        found = grids.nearest_aspect(
            *view.size, size=size, min_tiles=min_tiles, max_tiles=max_tiles
        )
    elif grid:
        found = grids.rule_of({"size": size, **grid})(*view.size)
    if overview_size:
        small = _overview(view, overview_size, filter, match)
    else:
        small = resized(view, pair(size), filter, match)
    if found is None:
        return Tiles((small,) * (overview != "none"), overview=small.size)

    uncut = resized(view, found.fitted or found.size, filter, match)
    if found.fitted:
        uncut = centred(uncut, found.size) if canvases else uncut.window(0, 0, *found.size)
    (height, width), tile, shared = found.size, found.tile or pair(size), found.overlap
    if shared >= min(tile):
        raise ConfigError("key 'grid': its 'overlap' must be below the 'size' of the tiles")
    if (height % tile[0] or width % tile[1]) and not (ragged or shared):
        raise InputError(f"its {width}x{height} pixels are not whole tiles of {tile[1]}x{tile[0]}")
    counts = -((shared - height) // (tile[0] - shared)), -((shared - width) // (tile[1] - shared))
    before = overview == "first" or (overview == "first-of-several" and counts != (1, 1))
    after = overview == "last" and counts != (1, 1)
    views = (small,) * before + (uncut,) + (small,) * after
    cut = Tiles(views, int(before), counts, tile, shared, small.size)
    return cut.apart() if shared else cut


def _overview(view: View, table: dict[str, Any], filter: Filter, match: Match) -> View:
    """Return the view that `overview_size` asks for, by default with the tiles' resampling."""
    with located("key 'overview_size'"):
        keys: dict[str, Any] = {"filter": filter, "match": match} | bind(resize, table)
        # The plan looks for a to_float only by the stage's own `match`.
        if keys["match"] in FLOAT_MATCHES and match not in FLOAT_MATCHES:
            raise ConfigError("its 'match' can be in floats only if that of the tiles is")
        return resize(view, **keys)


@stage(StageKind.GEOMETRY)
def quarters(view: View) -> Tiles:
    """The four quarters of the image, row by row, and then the whole of it (Idefics2)."""
    if min(view.size) < 2:
        raise InputError("a side of one pixel cannot be halved")
    rows, columns = ([(0, n // 2), (n // 2, n - n // 2)] for n in view.size)
    parts = (view.window(top, left, tall, wide) for top, tall in rows for left, wide in columns)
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
