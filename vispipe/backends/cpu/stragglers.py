"""Starts the files that would hold their batch up on the CPU's threads, long before its turn."""

import os
from concurrent.futures import Future

import numpy as np
from PIL import Image

from vispipe.backends.cpu.pixels import (
    PIXEL_BYTES,
    cpu_times,
    decode,
    longest_first,
    resized_images_of,
)
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.base.threads import Workers, spare_threads
from vispipe.base.timings import Timings
from vispipe.plan.plan import Plan

MIN_STRAGGLER_TIME = 4e6  # nanoseconds; a batch's other work hides a shorter file
# A decoded image [height, width, channels], or the list of its resized images.
Pixels = Array | list[Array]


class Stragglers:
    """Those of some table rows that each take longer than a thread's even share of them all.

    One that its resize makes much smaller waits resized, so that many can wait.
    """

    def __init__(
        self, plan: Plan, table: Table, rows: list[int], workers: Workers, timings: Timings
    ) -> None:
        self._plan = plan
        self._table = table
        self._timings = timings
        self.held_bytes = 0  # in their pixels, once all are done
        self.futures: dict[int, Future[Pixels | InputError]] = {}  # by table row
        for row in _longest(table, rows, workers.count):
            decoded_area = int(table.size[row].prod())
            resized_area = int(table.resized_size[row].prod() * table.resized_count[row])
            is_resized = 4 * resized_area <= decoded_area
            self.held_bytes += PIXEL_BYTES * (resized_area if is_resized else decoded_area)
            self.futures[row] = workers.submit(attempt, self._pixels, row, is_resized)

    def cancel(self) -> None:
        for future in self.futures.values():
            future.cancel()

    def _pixels(self, row: int, is_resized: bool) -> Pixels:
        pixels = decode(self._plan, self._table, row, self._timings)
        if not is_resized:
            return pixels
        with self._timings.span("resize"):
            return list(resized_images_of(self._table, row, pixels, spare_threads()))


def _longest(table: Table, rows: list[int], threads: int) -> list[int]:
    """Return the stragglers among some table rows, the longest first."""
    times = cpu_times(table, rows)
    even_share = max(times.sum() / threads, MIN_STRAGGLER_TIME)
    count = np.count_nonzero(times > even_share)
    longest = longest_first(table, rows)[:count] if count else []
    return [r for r in longest if isinstance(table.contents[r], bytes | os.PathLike | Image.Image)]
