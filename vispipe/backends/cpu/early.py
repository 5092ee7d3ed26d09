"""Starts files on the CPU's threads before their batch's turn, so that they do not hold it up."""

import math
import os
from concurrent.futures import Future
from functools import partial

from PIL import Image

from vispipe.backends.cpu.pixels import (
    PIXEL_BYTES,
    cpu_times,
    decode,
    longest_first,
    resized_images_of,
)
from vispipe.base.backlog import Backlog
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.base.threads import spare_threads
from vispipe.base.timings import Timings
from vispipe.plan.plan import Plan

MIN_STRAGGLER_TIME = 4e6  # nanoseconds; a batch's other work hides a shorter file
_MIN_SHRINKAGE = 16  # for less, uploading the pixels costs the CPU less than their resize
# A decoded image [height, width, channels], or the list of its resized images.
Pixels = Array | list[Array]


def stragglers_among(table: Table, rows: list[int], threads: int) -> list[int]:
    """Return the files that each take longer than a thread's even share of these table rows."""
    times = cpu_times(table, rows)
    even_share = max(sum(times) / threads, MIN_STRAGGLER_TIME)
    long = [row for row, time in zip(rows, times, strict=True) if time > even_share]
    return files_among(table, long)


def files_among(table: Table, rows: list[int]) -> list[int]:
    return [r for r in rows if isinstance(table.contents[r], bytes | os.PathLike | Image.Image)]


class EarlyFiles:
    """Decodes some table rows, the longest first, as long as their pixels stay within `max_bytes`.

    One that its resize makes much smaller waits resized, so that many can wait.
    """

    def __init__(
        self,
        plan: Plan,
        table: Table,
        rows: list[int],
        backlog: Backlog,
        timings: Timings,
        max_bytes: float = math.inf,
    ) -> None:
        self._plan = plan
        self._table = table
        self._timings = timings
        self.held_bytes = 0  # in their pixels, once all are done
        decoded_areas = table.size.prod(axis=1).tolist()
        resized_areas = (table.resized_size.prod(axis=1) * table.resized_count).tolist()
        functions = {}
        for row in longest_first(table, rows):
            is_resized = _MIN_SHRINKAGE * resized_areas[row] <= decoded_areas[row]
            size = PIXEL_BYTES * (resized_areas if is_resized else decoded_areas)[row]
            if self.held_bytes + size > max_bytes:
                break
            self.held_bytes += size
            functions[row] = partial(attempt, self._pixels, row, is_resized)
        times = cpu_times(table, list(functions))
        futures = backlog.add(list(functions.values()), times)
        self.futures: dict[int, Future[Pixels | InputError]] = dict(
            zip(functions, futures, strict=True)
        )

    def cancel(self) -> None:
        for future in self.futures.values():
            future.cancel()

    def _pixels(self, row: int, is_resized: bool) -> Pixels:
        pixels = decode(self._plan, self._table, row, self._timings)
        if not is_resized:
            return pixels
        with self._timings.span("resize"):
            return list(resized_images_of(self._table, row, pixels, spare_threads()))
