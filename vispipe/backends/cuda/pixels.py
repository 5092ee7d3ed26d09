"""The pixels step on the GPU: each table row goes to the decoder for its kind, then to the resize.

What no decoder takes, or one gives up, is decoded by the CPU's threads and comes back as pixels.
"""

import ctypes
import operator
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from vispipe.backends.cpu import pixels as on_cpu
from vispipe.backends.cpu.early import EarlyFiles, Pixels
from vispipe.backends.cuda import resample, samples
from vispipe.backends.cuda.decoders import DECODERS, Capacity, Decoder, HostPixels, is_sparse
from vispipe.backends.cuda.driver import Event
from vispipe.backends.cuda.scratch import Scratch
from vispipe.backends.cuda.workspace import Workspace, runs_within
from vispipe.base._native import Kind
from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.decode.samples import images
from vispipe.inputs.arrays import DeviceArray, lead
from vispipe.plan.plan import Plan

_UPLOAD_BYTES = 64 << 20  # of the CPU's pixels at a time, while it decodes the rest of their wave
# Why a kind that has no decoder goes to the CPU.
_REASONS = {
    Kind.OTHER.value: "not a file",
    Kind.OTHER_FILE.value: "another format",
    Kind.SEVERAL_SCANS_JPEG.value: "several scans",
    Kind.INCOMPLETE_JPEG.value: "missing scans",
    Kind.LOSSLESS_JPEG.value: "lossless",
    Kind.ARITHMETIC_JPEG.value: "arithmetic",
    Kind.CMYK_JPEG.value: "CMYK",
    Kind.DEEP_JPEG.value: "not 8-bit",
    Kind.SHORT_JPEG.value: "damaged",
    Kind.LONG_JPEG.value: "too large",
    Kind.UNUSUAL_JPEG.value: "unusual header",
}


def left_to_cpu(table: Table, kinds: dict[int, list[int]], capacity: Capacity) -> dict[int, str]:
    """Return those rows of each kind that no decoder takes, each with the reason."""
    left: dict[int, str] = {}
    for kind, rows in kinds.items():
        if kind in DECODERS:
            left |= DECODERS[kind].declines(table, rows, capacity)
        else:
            left |= dict.fromkeys(rows, _REASONS[kind])
    return left


class _Share(NamedTuple):
    """Some rows for one decoder, with the bytes that each needs on the GPU."""

    decoder: Decoder
    rows: list[int]
    scratch: list[int]
    needs: list[int]  # that, or its upload if that is greater


class _Unchecked(NamedTuple):
    """A group whose decode statuses are on their way to the host."""

    decoder: Decoder
    rows: list[int]
    address: int
    arrived: Event


class PixelStep:
    """Resizes one table. `resized` [table rows, views, 4] gets the addresses and strides."""

    def __init__(
        self,
        plan: Plan,
        table: Table,
        space: Workspace,
        scratch: Scratch,
        workers: Workers,
        capacity: Capacity,
        timings: Timings,
    ) -> None:
        self.plan = plan
        self.table = table
        self.space = space
        self.scratch = scratch
        self.workers = workers
        self.capacity = capacity
        self.timings = timings
        self._resampler = samples if table.keeps_samples else resample
        most_resized = max(table.resized_count.tolist(), default=1)
        self.resized = np.zeros((len(table.cells), most_resized, 4), I64)
        self._max_cpu_time = 0.0
        self._unchecked: list[_Unchecked] = []
        self._decoding: dict[int, Future[Pixels | InputError]] = {}

    def start(
        self, max_cpu_time: float, left: dict[int, str] | None, early: EarlyFiles | None
    ) -> None:
        """Queue all the work, and wait for the CPU's images but not for the GPU's statuses.

        `left` is the result of `left_to_cpu`, if that is known already.
        """
        self._max_cpu_time = max_cpu_time
        if early:
            self._decoding = early.futures
        shares = []
        kinds = self.table.alive_by_kind()
        if left is None:
            left = left_to_cpu(self.table, kinds, self.capacity)
        for kind in filter(kinds.__contains__, DECODERS):
            decoder = DECODERS[kind](self.table, self.space, self.capacity)
            rows = kinds[kind]
            if left:
                rows = [row for row in rows if row not in left]
            share = self._fitting(decoder, rows, left)
            shares.append(share)
            self.timings.route(decoder.route, len(share.rows))
        self._beside_the_cpu(shares, left)

    def synchronize(self) -> bool:
        """Wait for the statuses, and redo the rejected rows. Return whether there were any."""
        rejected: dict[int, str] = {}
        while self._unchecked:
            decoder, rows, address, arrived = self._unchecked.pop()
            arrived.synchronize()
            # An array of ctypes would make a class for each length, which only the collector frees.
            statuses = memoryview(ctypes.string_at(address, 4 * len(rows))).cast("I")
            if any(statuses):
                pairs = zip(rows, statuses, strict=True)
                causes = {row: decoder.causes[status] for row, status in pairs if status}
                self.timings.route(decoder.route, -len(causes))
                rejected |= causes
        if rejected:
            self._beside_the_cpu([], rejected)
        return bool(rejected)

    def cancel(self) -> None:
        for future in self._decoding.values():
            future.cancel()

    def share(self, decoder: Decoder, rows: list[int]) -> _Share:
        """Return these rows with what each needs for its decoding and its resize."""
        resizes = self._resampler.scratch_bytes(self.table.cells, rows, decoder.lasts(rows))
        scratch = list(map(operator.add, decoder.scratch_bytes(rows), resizes))
        return _Share(decoder, rows, scratch, list(map(max, scratch, decoder.upload_bytes(rows))))

    def queue(self, share: _Share) -> None:
        """Upload, decode and resize some rows, in groups that fit the scratch memory."""
        decoder = share.decoder
        space = self.space
        table = self.table
        for run in runs_within(self.scratch.limit, share.needs):
            rows = share.rows[run]
            uploads = decoder.upload(rows, self.timings)
            with self.scratch.lease(sum(share.scratch[run])) as scratch:
                places, launches, free, statuses = decoder.prepare(rows, uploads, scratch)
                resizes = self._resampler.prepare(
                    space, table, rows, places, decoder.lasts(rows), free, self.resized
                )
                space.flush()  # before the wait, so that no kernel waits for the bus
                self.scratch.wait_for_block(space, decoder.is_slow)
                # The resize does not wait for the statuses: a rejected image is simply dropped.
                space.launch(launches, self.timings, decoder.phase)
                if statuses:
                    self._unchecked.append(_Unchecked(decoder, rows, statuses, space.mark()))
                phase = f"kernel: {self.plan.collation.geometry.name}"
                space.launch(resizes, self.timings, phase, follows=bool(launches))

    def _fitting(self, decoder: Decoder, rows: list[int], left: dict[int, str]) -> _Share:
        """Return the share of the rows that fit the scratch memory, and leave the others."""
        share = self.share(decoder, rows)
        limit = self.scratch.limit
        if max(share.needs, default=0) <= limit:
            return share
        left |= {row: "too large" for row, n in zip(rows, share.needs, strict=True) if n > limit}
        return self.share(decoder, [row for row in rows if row not in left])

    def _beside_the_cpu(self, shares: list[_Share], left: dict[int, str]) -> None:
        """Queue the shares while the CPU decodes what is left, two waves at a time."""
        waves = self._waves(left) if left else []
        is_alone = len(left) == 1 and not any(share.rows for share in shares)
        for wave in waves[:1]:
            self._start_decoding(wave, is_alone)
        for share in shares:
            self.queue(share)
        for wave, following in zip(waves, [*waves[1:], {}], strict=False):
            self._start_decoding(following, inline=False)
            rows = list(wave)
            for run in runs_within(_UPLOAD_BYTES, list(wave.values())):
                self._take_decoded(rows[run])
        self.space.join()

    def _waves(self, left: dict[int, str]) -> list[dict[int, int]]:
        """Return the rows for the CPU with their pixels' bytes, in runs that fit in memory."""
        table = self.table
        rows = on_cpu.unpostponed(table, sorted(left), self._max_cpu_time)
        rows = on_cpu.longest_first(table, rows)
        for row in rows:
            self.timings.route(f"cpu: {left[row]}")
        if any(isinstance(lead(table.contents[row]), DeviceArray) for row in rows):
            self.space.stream.synchronize()  # a thread that downloads knows nothing of the writer
        needs = (on_cpu.PIXEL_BYTES * table.size[rows].prod(axis=1)).tolist()
        if table.keeps_samples:
            policy = self.plan.config.input
            needs = [images.opened(table.contents[row], policy).bytes_read for row in rows]
        runs = runs_within(self.scratch.limit, needs)
        return [dict(zip(rows[run], needs[run], strict=True)) for run in runs]

    def _start_decoding(self, rows: Iterable[int], inline: bool) -> None:
        for row in rows:
            if row not in self._decoding:
                self._decoding[row] = self.workers.submit(attempt, self._decode, row, inline=inline)

    def _decode(self, row: int) -> Array:
        pixels = on_cpu.decode(self.plan, self.table, row, self.timings)
        if self.table.keeps_samples:
            return samples.compact(pixels)
        low, high = np.lib.array_utils.byte_bounds(pixels)
        return pixels.copy() if is_sparse(pixels.shape, high - low) else pixels

    def _take_decoded(self, rows: list[int]) -> None:
        """Wait for the CPU's pixels, and queue their resize. It resizes those too large for us."""
        table = self.table
        decoded: dict[int, Array] = {}
        resized: dict[int, Sequence[Array]] = {}
        too_large: dict[int, str] = {}
        for row in rows:
            pixels = self._decoding.pop(row).result()
            if isinstance(pixels, InputError):
                table.errors[row] = pixels
            elif isinstance(pixels, list):
                resized[row] = pixels
            else:
                decoded[row] = pixels
                self._resampler.describe(table.cells, row, pixels)
        more = max(table.resized_count.tolist()) - self.resized.shape[1]
        if more > 0:  # a row was planned again, and has more views
            self.resized = np.pad(self.resized, [(0, 0), (0, more), (0, 0)])
        uploader = HostPixels(table, self.space, self.capacity)
        self.queue(self._fitting(uploader, list(decoded), too_large))
        for row in too_large:
            resized[row] = on_cpu.resized_images_of(table, row, decoded[row])
        if resized:
            self._upload_resized(resized)

    def _upload_resized(self, resized: dict[int, Sequence[Array]]) -> None:
        """Upload the resized images [height, width, channels] of some rows, all in one copy."""
        hosts = [image for row_images in resized.values() for image in row_images]
        uploaded = self.space.upload_arrays(hosts, self.timings)
        places = iter([(image.address, *image.strides) for image in uploaded])
        for row, row_images in resized.items():
            self.resized[row, : len(row_images)] = [next(places) for _ in row_images]
