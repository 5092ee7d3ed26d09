"""The rules that choose a canvas of whole tiles for an image, in their references' arithmetic."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from vispipe.base.errors import ConfigError, unknown
from vispipe.base.schema import bind, located
from vispipe.geometry.views import Pair
from vispipe.stages import areas
from vispipe.stages.geometry import Area, Offset, Size, pair
from vispipe.stages.registry import Count, Side, rules_in
from vispipe.stages.sizes import fit_down, nearest, up

Few = Annotated[int, msgspec.Meta(gt=0, le=128)]


class Canvas(NamedTuple):
    """What a rule chooses. It gives None for an image that it does not cut."""

    size: Pair
    fitted: Pair | None = None  # the image's size in it, unless it is stretched to fill it
    tile: Pair | None = None  # if the rule chooses that too
    overlap: int = 0


@cache
def up_to(most: int) -> list[Pair]:
    """Return the grids of at most so many tiles, by their number and then by their columns."""
    grids: list[Pair] = []
    for columns in range(1, most + 1):
        grids += [(rows, columns) for rows in range(1, most // columns + 1)]
    return sorted(grids, key=math.prod)


def _times(grid: Pair, size: Size) -> Pair:
    """Return the height and width in pixels of a grid of tiles of `size`."""
    return grid[0] * pair(size)[0], grid[1] * pair(size)[1]


def best_canvas(height: int, width: int, canvases: list[Pair]) -> Canvas:
    """Return the canvas that keeps the most pixels, and then wastes the fewest."""

    def merit(canvas: Pair) -> Pair:
        kept = min(math.prod(fit_down(height, width, size=canvas)), height * width)
        return kept, kept - canvas[0] * canvas[1]

    canvas = max(canvases, key=merit)
    tall, wide = canvas
    if wide / width < tall / height:
        return Canvas(canvas, (min(math.ceil(height * (wide / width)), tall), wide))
    return Canvas(canvas, (tall, min(math.ceil(width * (tall / height)), wide)))


def nearest_aspect(
    height: int,
    width: int,
    *,
    size: Size,
    min_tiles: Count = 1,
    max_tiles: Count,
    max_across: Count = 1024,
    if_side_above: Offset = 0,
    if_area_above: Area | None = None,
    multiple: Side = 1,
) -> Canvas | None:
    """The grid nearest in aspect ratio, with at most `max_across` tiles on a side (InternVL).

    Only an image that meets `if_side_above` (DeepSeek-OCR) is cut, and `if_area_above` once its
    sides are rounded to multiples (LFM2-VL).
    """
    area = math.prod(max(nearest(side, multiple), multiple // 2) for side in (height, width))
    if max(height, width) <= if_side_above or area <= (if_area_above or 0):
        return None
    best = (1, 1)
    best_gap = math.inf
    for grid in up_to(max_tiles):
        if grid[0] * grid[1] < min_tiles or max(grid) > max_across:
            continue
        gap = abs(width / height - grid[1] / grid[0])
        # A tie goes to the larger grid, if the image has more than half of its pixels.
        wins_tie = gap == best_gap and 2 * height * width > math.prod(_times(grid, size))
        if gap < best_gap or wins_tie:
            best = grid
            best_gap = gap
    return Canvas(_times(best, size))


def least_scale(
    height: int, width: int, *, size: Size, max_tiles: Count, overlap: Offset = 0
) -> Canvas:
    """The grid that holds the image with the least enlarging, or else shrinks it least (Cohere).

    Neighbours share `overlap` pixels (Molmo 2).
    """
    step = pair(tuple(side - overlap for side in pair(size)))
    if min(step) <= 0:
        raise ConfigError("key 'overlap' must be below 'size'")

    def merit(grid: Pair) -> tuple[bool, float]:
        sides = zip(_times(grid, step), (height - overlap, width - overlap), strict=True)
        scale = min(canvas_side / side if side else math.inf for canvas_side, side in sides)
        if scale >= 1:
            return True, -scale
        return False, scale

    tall, wide = _times(max(up_to(max_tiles), key=merit), step)
    return Canvas((tall + overlap, wide + overlap), overlap=overlap)


def least_scale_padded(
    height: int, width: int, *, size: Size, max_tiles: Count, f32: bool = False
) -> Canvas:
    """As `least-scale`, but the image keeps its shape, and grows only up to one tile (Mllama).

    With `f32`, it shrinks in that arithmetic (Llama 4).
    """
    canvas = least_scale(height, width, size=size, max_tiles=max_tiles).size
    tall, wide = (
        min(max(side, tile), np.float32(canvas_side) if f32 else canvas_side)
        for side, tile, canvas_side in zip((height, width), pair(size), canvas, strict=True)
    )
    if wide / width < tall / height:
        tall = min(max(int(height * (wide / width)), 1), tall)
    else:
        wide = min(max(int(width * (tall / height)), 1), wide)
    return Canvas(canvas, (int(tall), int(wide)))


def enough(height: int, width: int, *, size: Size, max_tiles: Count) -> Canvas:
    """The fewest tiles that hold the image, or else `nearest-aspect`. It is padded (Phi-4)."""
    tile = pair(size)
    tall, wide = up(height, tile[0]), up(width, tile[1])
    if tall * wide > max_tiles * math.prod(tile):
        canvas = nearest_aspect(height, width, size=size, max_tiles=max_tiles)
        tall, wide = canvas.size if canvas else tile
    if wide / width < tall / height:
        return Canvas((tall, wide), (int(height * (wide / width)), wide))
    return Canvas((tall, wide), (tall, int(width * (tall / height))))


def most_scale(height: int, width: int, *, size: Side, max_tiles: Count) -> Canvas:
    """The grid that enlarges most, or else the largest of a squarer shape (PerceptionLM)."""
    aspect = width / height
    shapes: dict[float, list[Pair]] = {}  # the grids of each aspect ratio, largest first
    for grid in sorted(up_to(max_tiles), key=lambda grid: -math.prod(grid)):
        shapes.setdefault(grid[1] / grid[0], []).append(grid)

    def short_side(canvas: Pair) -> float:
        scale = min(canvas[0] / height, canvas[1] / width)
        if aspect == 1:
            return scale * height
        return math.floor(scale * width / aspect if aspect > 1 else scale * height * aspect)

    canvases = [_times(grid, size) for grid in itertools.chain(*shapes.values())]
    holding = [(tall, wide) for tall, wide in canvases if tall >= height and wide >= width]
    if holding:
        return Canvas(max(reversed(holding), key=short_side))
    if aspect >= 1:
        shape = max(ratio for ratio in shapes if ratio <= aspect)
    else:
        shape = min(ratio for ratio in shapes if ratio > aspect)
    return Canvas(_times(shapes[shape][0], size))


def covering(height: int, width: int, *, size: Side, max_tiles: Few) -> Canvas:
    """The fewest tiles that keep nine tenths of the pixels (Ovis2, which transposes the grid)."""

    def parts(side: int, count: int) -> list[int]:
        return [side // count] * (count - 1) + [side // count + side % count]

    def pixels_kept(part: Pair) -> float:
        short, long = sorted(part)
        return size * (short / long * size) if long > size else short * long

    def merit(grid: Pair) -> tuple[int, float]:
        pieces = itertools.product(parts(height, grid[1]), parts(width, grid[0]))
        share = sum(map(pixels_kept, pieces)) / (height * width)
        if share > 0.9:
            return -math.prod(grid), share
        return -max_tiles - 1, share

    return Canvas(_times(max(up_to(max_tiles), key=merit), size))


def slices(
    height: int, width: int, *, size: Side, max_tiles: Count, multiple: Side
) -> Canvas | None:
    """Tiles of about the area of `size`, as many as the image holds, in its shape (MiniCPM-V)."""
    count = min(math.ceil(width * height / size**2), max_tiles)
    if count <= 1:
        return None

    def distance(grid: Pair) -> tuple[float, int]:
        return abs(math.log(width / height) - math.log(grid[1] / grid[0])), -grid[0]

    fewest = max(count - 1, 2)
    most = min(count + 1, max_tiles)
    candidates = [grid for grid in up_to(most) if math.prod(grid) >= fewest]
    rows, columns = min(candidates, key=distance)
    part = max(round(height / rows), 1), max(round(width / columns), 1)
    tile = areas.area(*part, size=(size, size), multiple=multiple)
    return Canvas(_times((rows, columns), tile), tile=tile)


def windows(
    height: int, width: int, *, size: Side, if_side_above: Side, longest: Side
) -> Canvas | None:
    """Squares of `size` or of the short side, over an image shrunk to `longest` (Step3).

    An image that does not meet `if_side_above` is cut only if its aspect ratio is above 1.5.
    """
    if max(height, width) > longest:
        height, width = (max(side, 1) for side in fit_down(height, width, size=(longest, longest)))
    short, long = sorted((height, width))
    if long <= if_side_above and long / short <= 1.5:
        return None
    if long <= if_side_above:
        side = short
    elif long / short > 4:
        side = min(short, size)
    else:
        side = size

    def in_whole_windows(length: int) -> int:
        if length < side:
            return length
        count, rest = divmod(length, side)
        if rest > 0.2 * side:
            count += 1
        return count * side

    tall, wide = in_whole_windows(height), in_whole_windows(width)
    return Canvas((tall, wide), tile=(min(tall, side), min(wide, side)))


def token_range(height: int, width: int, *, size: Side, min_tiles: Area, max_tiles: Area) -> Canvas:
    """Whole tiles around the image, which is scaled only to keep their count in range (GLM-5)."""
    least, most = min_tiles * size**2, max_tiles * size**2
    tall, wide = up(height, size), up(width, size)
    if tall * wide < least:
        scale = math.sqrt(least / (height * width))
        tall, wide = up(math.ceil(height * scale), size), up(math.ceil(width * scale), size)
    if tall * wide > most:
        # Search for the greatest height whose canvas fits.
        tall = wide = size
        low, high = 1, height
        while low <= high:
            middle = (low + high) // 2
            tried = up(middle, size), up(max(int(width * middle / height), 1), size)
            if math.prod(tried) <= most:
                tall, wide = tried
                low = middle + 1
            else:
                high = middle - 1
    scale = min(tall / height, wide / width)
    if height * width >= least:
        scale = min(scale, 1)
    return Canvas((tall, wide), (max(int(height * scale), 1), max(int(width * scale), 1)))


RULES: dict[str, Callable[..., Canvas | None]] = rules_in(globals())


def rule_of(table: Mapping[str, Any]) -> Callable[[int, int], Canvas | None]:
    """Return the rule that a stage's key `grid` names, with its keys."""
    with located("key 'grid'"):
        name = table.get("rule")
        if not isinstance(name, str) or name not in RULES:
            raise unknown("rule", name, RULES)
        return partial(RULES[name], **bind(RULES[name], table, also=("rule",)))
