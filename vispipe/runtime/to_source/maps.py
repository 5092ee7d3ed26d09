"""`Batch.maps_to_source`: takes a model's maps from the output's pictures to the upright images.

The centre of each source pixel is projected into each picture, and the map is read there. Those
places are worked out on the host, and only the reading happens where the maps are.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import BOOL, F32, F64, I64, Array, DType
from vispipe.base.errors import InputError, quoted, shape_text
from vispipe.runtime.to_source.libraries import Library, library_of
from vispipe.runtime.to_source.placement import Pictures

IGNORED_LABEL = 255
_BAND_VALUES = 1 << 22  # a band of rows has about so many values, which bounds the temporaries
_NUDGE = 1e-7  # of a pixel, so that rounding cannot move a centre that lies on an edge


class _Band(NamedTuple):
    """Some source pixels, and their places in one picture.

    The arrays are [rows, columns], with a length of 1 where they do not vary.
    """

    rows: slice
    columns: slice
    y: Array
    x: Array
    is_seen: Array | None  # None if the picture shows them all


def maps_to_source(pictures: Pictures, given: Any, fill: float | None) -> list[Any]:
    """Return a map [..., height, width] for each image, given one for each picture."""
    entries = pictures.entries(given, "maps")
    library = library_of(entries[0] if entries else given)
    with library.device:
        maps = list(map(library.take, entries))
        channels, dtype = _spec(maps, given, library)
        is_blended = dtype.kind not in "biu"
        if is_blended:
            dtype = F64 if dtype == F64 else F32
        fill = _fill_for(dtype, fill)
        numbers_by_image: list[list[int]] = [[] for _ in pictures.image_sizes]
        for number in np.flatnonzero(pictures.is_real).tolist():
            numbers_by_image[pictures.images[number]].append(number)
        paint = _average if is_blended else _pick
        results = []
        for size, numbers in zip(pictures.image_sizes.tolist(), numbers_by_image, strict=True):
            result = library.full((*channels, *size), fill, dtype)
            with np.errstate(invalid="ignore"):  # a map may hold infinities
                paint(result, {number: maps[number] for number in numbers}, pictures, library)
            results.append(result)
    return results


def _spec(maps: list[Any], given: Any, library: Library) -> tuple[tuple[int, ...], DType]:
    """Return the maps' axis of channels, if they have one, and their type."""
    specs = set()
    for one in maps:
        shape = tuple(one.shape)
        if len(shape) not in (2, 3) or 0 in shape:
            cause = f"each row needs a map of [H, W] or [C, H, W], not {shape_text(shape)}"
            raise InputError(cause, "maps")
        specs.add((shape[:-2], library.dtype_of(one)))
    if len(specs) > 1:
        raise InputError("they differ in their type or their number of channels", "maps")
    if not specs and hasattr(given, "shape"):
        return tuple(given.shape[1:-2]), library.dtype_of(library.take(given))
    return specs.pop() if specs else ((), F32)


def _fill_for(dtype: DType, fill: float | None) -> float:
    if dtype.kind == "f":
        return float(fill or 0)
    least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if fill is None:
        return 0 if dtype == BOOL else min(IGNORED_LABEL, most)
    if not (least <= fill <= most and fill == int(fill)):
        raise InputError(f"maps of {dtype.name} cannot hold {quoted(fill)}", "fill")
    return int(fill)


def _average(result: Any, maps: dict[int, Any], pictures: Pictures, library: Library) -> None:
    """Write the mean of the maps, each read bilinearly, wherever a picture shows the image."""
    xp = library.module
    dtype = library.dtype_of(result)
    counts = np.zeros(result.shape[-2:], F32)
    for number, one in maps.items():
        values = library.cast(one, dtype)
        for band in _bands(pictures, number, result.shape):
            part = _bilinear(values, band, pictures, number, library)
            earlier = result[..., band.rows, band.columns]
            counted = counts[band.rows, band.columns]
            if counted.any():
                part = xp.where(library.upload(counted > 0), earlier + part, part)
            if band.is_seen is not None:
                part = xp.where(library.upload(band.is_seen), part, earlier)
            result[..., band.rows, band.columns] = part
            counted += 1 if band.is_seen is None else band.is_seen
    if len(maps) > 1:
        result /= library.upload(np.maximum(counts, 1))


def _pick(result: Any, maps: dict[int, Any], pictures: Pictures, library: Library) -> None:
    """Write the nearest label. Labels have no mean, so the picture whose centre is nearest wins."""
    nearest = np.full(result.shape[-2:], np.inf, F32) if len(maps) > 1 else None
    for number, labels in maps.items():
        for band in _bands(pictures, number, result.shape):
            (rows, _), (columns, _) = _places(band, pictures, number, labels.shape, _NUDGE)
            part = _gathered(labels, rows.astype(I64), columns.astype(I64), library)
            wins = band.is_seen
            if nearest is not None:
                distances = _distances(band, pictures, number)
                wins = distances < nearest[band.rows, band.columns]
                if band.is_seen is not None:
                    wins &= band.is_seen
                np.copyto(nearest[band.rows, band.columns], distances, where=wins)
            if wins is not None:
                earlier = result[..., band.rows, band.columns]
                part = library.module.where(library.upload(wins), part, earlier)
            result[..., band.rows, band.columns] = part


def _distances(band: _Band, pictures: Pictures, number: int) -> Array:
    """Return each pixel's squared distance from a picture's centre, f32 [rows, columns]."""
    middle_y, middle_x = pictures.spans[number].mean(axis=1)
    x, y, weight = np.linalg.solve(pictures.centre_matrices[number], [middle_x, middle_y, 1])
    rows, columns = _centres(band.rows, band.columns)
    return np.asarray((rows - y / weight) ** 2 + (columns - x / weight) ** 2, F32)


def _centres(rows: slice, columns: slice) -> tuple[Array, Array]:
    """Return the centres of some source pixels: their y [rows, 1] and their x [1, columns]."""
    y = np.arange(rows.start, rows.stop) + 0.5
    x = np.arange(columns.start, columns.stop) + 0.5
    return y[:, None], x[None, :]


def _bands(pictures: Pictures, number: int, shape: tuple[int, ...]) -> Iterator[_Band]:
    """Yield the pixels that a picture may show, of a source map [..., height, width]."""
    matrix = pictures.centre_matrices[number]
    (top, bottom), (left, right) = pictures.spans[number]
    all_rows, columns = _reach(matrix, pictures.spans[number], shape[-2:])
    values_in_row = math.prod(shape[:-2]) * (columns.stop - columns.start)
    if values_in_row <= 0:
        return
    step = max(_BAND_VALUES // values_in_row, 1)
    for start in range(all_rows.start, all_rows.stop, step):
        rows = slice(start, min(start + step, all_rows.stop))
        y, x = _projected(matrix, *_centres(rows, columns))
        is_within_rows = (y + _NUDGE >= top) & (y + _NUDGE < bottom)
        is_within_columns = (x + _NUDGE >= left) & (x + _NUDGE < right)
        if is_within_rows.all() and is_within_columns.all():
            yield _Band(rows, columns, y, x, None)
        else:
            yield _Band(rows, columns, y, x, is_within_rows & is_within_columns)


def _reach(matrix: Array, spans: Array, size: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the source's rows and columns whose centres lie within the bounds of a picture."""
    corners = np.array([(x, y, 1) for y in spans[0] for x in spans[1]]) @ np.linalg.inv(matrix).T
    weights = corners[:, 2:]
    if not ((weights > 0).all() or (weights < 0).all()):  # it shows a perspective's horizon
        return slice(0, size[0]), slice(0, size[1])
    points = corners[:, 1::-1] / weights
    starts = np.ceil(points.min(axis=0) - 0.5 - _NUDGE).clip(0, size).astype(int).tolist()
    stops = np.floor(points.max(axis=0) + 0.5 + _NUDGE).clip(0, size).astype(int).tolist()
    return slice(starts[0], stops[0]), slice(starts[1], stops[1])


def _projected(matrix: Array, y: Array, x: Array) -> tuple[Array, Array]:
    """Return the y and x of points under a matrix. Each has only the axes along which it varies."""

    def combined(coefficients: Array) -> Any:
        terms = [
            weight * axis for weight, axis in zip(coefficients, (x, y), strict=False) if weight
        ]
        return sum(terms, coefficients[2])

    with np.errstate(all="ignore"):
        weights = combined(matrix[2])
        places = combined(matrix[1]) / weights, combined(matrix[0]) / weights
    return np.nan_to_num(places[0], nan=-1), np.nan_to_num(places[1], nan=-1)


def _places(
    band: _Band, pictures: Pictures, number: int, shape: tuple[int, ...], shift: float
) -> list[tuple[Array, int]]:
    """Return, for y and for x, a band's places in a map [..., H, W] and the last cell to read.

    They stay among the cells that show the image, so that nothing of a border leaks in.
    """
    places = []
    extents = pictures.extents[number]
    for axis, in_picture in enumerate((band.y, band.x)):
        cells = shape[-2:][axis]
        scale = cells / extents[axis]
        start, stop = pictures.spans[number, axis] * scale
        first = min(math.floor(start + _NUDGE), cells - 1)
        last = min(max(math.ceil(stop - _NUDGE) - 1, first), cells - 1)
        places.append(((in_picture * scale + shift).clip(first, last), last))
    return places


def _gathered(values: Any, rows: Array, columns: Array, library: Library) -> Any:
    return values[..., library.upload(rows), library.upload(columns)]


class _Taps(NamedTuple):
    """The two cells that each place lies between, and the share of the second."""

    low: Array
    high: Array
    share: Array

    def blend(self, low_values: Any, high_values: Any, library: Library) -> Any:
        share = self.share.astype(library.dtype_of(low_values))
        blended = low_values * library.upload(1 - share) + high_values * library.upload(share)
        # A weight of zero would still turn an infinite neighbour into NaN.
        is_exact = share == 0
        if is_exact.any():
            return library.module.where(library.upload(is_exact), low_values, blended)
        return blended


def _taps(places: Array, last: int) -> _Taps:
    low = np.floor(places + _NUDGE)
    share = np.where(places - low < _NUDGE, 0, places - low)
    return _Taps(low.astype(I64), np.minimum(low + 1, last).astype(I64), share)


def _bilinear(values: Any, band: _Band, pictures: Pictures, number: int, library: Library) -> Any:
    """Return a map [..., H, W] read at a band's pixels [..., rows, columns], columns first."""
    places = _places(band, pictures, number, values.shape, -0.5)
    rows, columns = (_taps(*axis) for axis in places)
    if band.y.shape[1] == 1 and band.x.shape[0] == 1:
        # Unless the picture is turned or warped, each row of the map is blended only once.
        first = int(rows.low.min())
        lines = values[..., first : int(rows.high.max()) + 1, :]
        left, right = (lines[..., library.upload(cells[0])] for cells in columns[:2])
        lines = columns.blend(left, right, library)
        upper, lower = (lines[..., library.upload(cells[:, 0] - first), :] for cells in rows[:2])
        return rows.blend(upper, lower, library)

    def along(line: Array) -> Any:
        left, right = (_gathered(values, line, cells, library) for cells in columns[:2])
        return columns.blend(left, right, library)

    return rows.blend(along(rows.low), along(rows.high), library)
