"""Geometry stages that put a border around the image."""

import math
from typing import Annotated, Any, Literal

import msgspec

from vispipe.base.errors import ConfigError, InputError
from vispipe.geometry.many import any_of, each, maximum, minimum, where
from vispipe.geometry.views import MAX_SIDE, View
from vispipe.stages import grids
from vispipe.stages.geometry import (
    Aspect,
    Fill,
    Filter,
    Match,
    Size,
    centred,
    colour,
    pair,
    resampled,
    resized,
)
from vispipe.stages.registry import Side, StageKind, Two, stage

Thickness = Annotated[int, msgspec.Meta(ge=0, le=MAX_SIDE)]


@stage(StageKind.GEOMETRY)
def extend(
    view: View,
    *,
    size: Size | None = None,
    square: bool = False,
    multiple: Side | None = None,
    margin: Two[Thickness] = (0, 0),
    align: Literal["top-left", "center"] = "top-left",
    fill: Fill = 0,
    mirror: bool = False,
    if_aspect_above: Aspect = 0,
    if_side_below: Side | None = None,
) -> View:
    """Add a border of `fill`, a level or a colour, up to `size`, a `square` or a `multiple`.

    An image larger than `size` fails. `margin` is the least that the height and width grow by.
    With `mirror`, the border is the image's mirror image, below it and to its right. A `square` is
    made only of images that meet `if_aspect_above` and `if_side_below`.
    """
    if [size is not None, square, multiple is not None].count(True) != 1:
        raise ConfigError("give one of the keys 'size', 'square' and 'multiple'")
    height, width = view.size[0] + margin[0], view.size[1] + margin[1]
    if size:
        new = pair(size)
        if any_of((height > new[0]) | (width > new[1])):
            raise InputError(f"its {width}x{height} pixels do not fit in {new[1]}x{new[0]}")
    elif multiple:
        new = height + -height % multiple, width + -width % multiple
    else:
        short, long = minimum(height, width), maximum(height, width)
        side_limit = if_side_below or math.inf
        is_squared = (long / short > if_aspect_above) & (short < side_limit)
        new = where(is_squared, long, height), where(is_squared, long, width)
    if mirror:
        if align == "center":
            raise ConfigError("key 'mirror' needs align = \"top-left\"")
        return resampled(view, new, "pick_mirror")
    if align == "center":
        return centred(view, new, colour(fill))
    return view.window(0, 0, *new, colour(fill))


@stage(StageKind.GEOMETRY)
def reflect(view: View) -> View:
    """Reflect the image about its outer pixels, by `3 * sqrt(side / 2)` at each end (ZoeDepth)."""

    def grown(*sides: int) -> tuple[int, ...]:
        return tuple(side + 2 * int(math.sqrt(side / 2) * 3) for side in sides)

    return resampled(view, each(grown, *view.size), "pick_reflect")


@stage(StageKind.GEOMETRY)
def canvas(
    view: View,
    *,
    grid: dict[str, Any],
    fill: Fill = 0,
    filter: Filter = "bilinear",
    match: Match = "pillow-13",
) -> View:
    """Fit the image into the top left of a canvas of `fill`, whose size a rule chooses.

    `grid` is a table with a [`rule`](#grid-rules) and its keys.
    """
    rule = grids.rule_of(grid)

    def sides(height: int, width: int) -> tuple[int, ...]:
        chosen = rule(height, width) or grids.Canvas((height, width))
        fitted = chosen.fitted or chosen.size
        return (*chosen.size, *fitted)

    height, width, *fitted = each(sides, *view.size)
    inner = resized(view, pair(tuple(fitted)), filter, match)
    return inner.window(0, 0, height, width, colour(fill))
