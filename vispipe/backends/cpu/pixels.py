"""The pixels step on the CPU, for one row of a table. The GPU's back end falls back on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from vispipe.backends.interface import Postponed
from vispipe.base import _native
from vispipe.base._native import Kind
from vispipe.base.dtypes import Array
from vispipe.base.table import Table
from vispipe.base.threads import checkpoint
from vispipe.base.timings import Timings
from vispipe.decode import host
from vispipe.decode.image import libjpeg
from vispipe.decode.samples import images
from vispipe.geometry import records
from vispipe.geometry.views import View
from vispipe.inputs.arrays import DeviceArray
from vispipe.plan.plan import Plan

_VALID_JPEGS = Kind.SEQUENTIAL_JPEG.value, Kind.PROGRESSIVE_JPEG.value
_DECODED = Kind.HOST_PIXELS.value
PIXEL_BYTES = 4  # of a decoded image at most, since Pillow pads RGB
_IMAGES_AT_ONCE = 16  # for each thread
_LARGE_IMAGE_BYTES = 3 << 19  # from half a megapixel, threads share one resize
# Rough nanoseconds for each pixel: of a resize, and of a decoding that the probe does not predict.
_RESIZE_TIME, _DECODE_TIME = 1, 10


def cpu_times(table: Table, rows: list[int]) -> list[int]:
    """Return the nanoseconds that one thread is expected to take for each table row."""
    sizes = table.size.tolist()
    predicted = table.cpu_time.tolist()
    kinds = table.kind.tolist()
    times = []
    for row in rows:
        pixels = math.prod(sizes[row])
        decoding = 0 if kinds[row] == _DECODED else predicted[row] or pixels * _DECODE_TIME
        times.append(decoding + pixels * _RESIZE_TIME)
    return times


def longest_first(table: Table, rows: list[int]) -> list[int]:
    """Return table rows in the order in which to begin them, so that none holds up the rest."""
    times = dict(zip(rows, cpu_times(table, rows), strict=True))
    return sorted(rows, key=times.__getitem__, reverse=True)


def unpostponed(table: Table, rows: list[int], max_cpu_time: float) -> list[int]:
    """Return the table rows that take at most so many nanoseconds, and postpone the others."""
    if max_cpu_time < math.inf:  # only `submit` sets a limit
        for row, time in zip(rows, cpu_times(table, rows), strict=True):
            if time > max_cpu_time:
                table.errors[row] = Postponed("it is slow to decode")
    return [row for row in rows if row not in table.errors]


def decode(plan: Plan, table: Table, row: int, timings: Timings) -> Array:
    """Return a row's upright u8 [height, width, 3]. It is planned again if its header was wrong.

    Kept samples are [height, width, bands], among which the row's `picks` choose.
    """
    content = table.contents[row]
    if table.keeps_samples:
        with timings.span("decode"):
            return images.opened(content, plan.config.input).samples()
    height, width = table.size[row].tolist()
    with timings.span("decode"):
        if table.kind.item(row) in _VALID_JPEGS:
            pixels = libjpeg.valid_samples(content, height, width, table.turn.item(row))
            if pixels is not None:
                return pixels
        source = content.owner if isinstance(content, DeviceArray) else content
        pixels = host.pixels(source, plan.config.input)
    if pixels.shape[:2] != (height, width):
        table.size[row] = pixels.shape[:2]
        table.replan(table, slice(row, row + 1))
        if row in table.errors:
            raise table.errors[row].named(None)
    return pixels


def records_of(table: Table, row: int, threads: int) -> Iterator[records.Records]:
    """Yield a row's views a few at a time, since native code cannot be interrupted."""
    address, number = table.views[row].tolist()
    for part in records.split(address, number, _IMAGES_AT_ONCE * max(threads, 1)):
        checkpoint()
        yield part


def is_shared(table: Table, row: int, pixels: Array, threads: int) -> bool:
    """Return whether so many threads share each of a table row's resizes, or else take one each."""
    return pixels.size >= _LARGE_IMAGE_BYTES and table.resized_count.item(row) < threads


def resized_images_of(table: Table, row: int, pixels: Array, threads: int = 1) -> Sequence[Array]:
    """Return the [height, width, channels] that each of a table row's views makes of its pixels."""
    resized: list[Array] = []
    make: Callable[..., list[Array]] = _native.resample
    if table.keeps_samples:
        make = partial(_native.resample_samples, table.cells, row)
    elif is_shared(table, row, pixels, threads):
        make = _native.resample_in_bands
    for part in records_of(table, row, threads):
        resized += make(pixels, part.address, part.number, threads)
    return resized


def resample(pixels: Array, view: View) -> Array:
    """Return what one view makes of u8 [height, width, 3], with any strides."""
    _held, address, count = records.pack([view], 1)
    return _native.resample(pixels, address, count)[0]
