"""Takes a batch of images to their final 8-bit pixels on the GPU, each by its own route."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from vispipe.backend import Workers, attempt
from vispipe.cuda import jpeg as decoder
from vispipe.cuda.memory import Scratch
from vispipe.cuda.resample import places_of, resample
from vispipe.cuda.routing import Routing, Work, work_for
from vispipe.cuda.workspace import Workspace
from vispipe.decode import sources
from vispipe.decode.arrays import DeviceArray, Tensor, window
from vispipe.decode.jpeg import signature
from vispipe.dtypes import Array
from vispipe.errors import InputError
from vispipe.host.resample import resample as resample_on_host
from vispipe.timings import Timings
from vispipe.views import Cut, View

# The decoder's launches and its wait take as long as the CPU needs for about this many bytes of
# JPEG, where each 8x8 block counts as 8 bytes more.
TINY_BATCH_BYTES = 2500
_READERS = 4

# The position, the file or the pixels, the work, and the bytes of device memory that it needs.
# A plain tuple, since one is made for every image.
_Entry = tuple[int, Any, Work, int]


class Loading:
    def __init__(
        self,
        routing: Routing,
        space: Workspace,
        scratch: Scratch,
        workers: Workers,
        timings: Timings,
    ) -> None:
        self.routing, self.space, self.scratch = routing, space, scratch
        self.workers, self.timings = workers, timings
        self.policy = routing.plan.config.input
        self.results: dict[int, Any] = {}
        self.cuts: dict[int, Cut] = {}
        self.routes: Counter[str] = Counter()
        self.decoding: list[tuple[int, Future[Array | InputError]]] = []
        self.has_uploaded = False

    def run(self, items: Sequence[Any]) -> list[Any]:
        """Arrays on the device come as DeviceArrays, or as the errors of describing them."""
        try:
            files, arrays = self._sort(self._read(items))
            for entries in (arrays, files, self._decoded()):
                self._in_groups(entries)
        finally:
            for _, future in self.decoding:
                future.cancel()
        for route, count in self.routes.items():
            self.timings.route(route, count)
        return [self.results[index] for index in range(len(items))]

    def resample(self, images: Sequence[Tensor], views: Sequence[View]) -> list[Any]:
        """For images that are loaded already."""
        works = [work_for(Cut(view.size, (view,))) for view in views]
        pairs = enumerate(zip(images, works, strict=True))
        self._in_groups((i, image, work, work.scratch_bytes) for i, (image, work) in pairs)
        return [self.results[index] for index in range(len(images))]

    def _read(self, items: Sequence[Any]) -> Sequence[Any]:
        """Files are read a share at a time: a task for each would cost more than the reading."""

        def read(item: Any) -> Any:
            if isinstance(item, sources.PATHS):
                return attempt(sources.read_file, item)
            return bytes(item) if isinstance(item, sources.BUFFERS) else item

        def read_share(start: int) -> list[Any]:
            with self.timings.span("read"):
                return [read(item) for item in items[start : start + size]]

        if set(map(type, items)) <= {bytes, DeviceArray}:
            return items
        size = -(-len(items) // _READERS)
        return [
            x for share in self.workers.map(read_share, range(0, len(items), size)) for x in share
        ]

    def _sort(self, items: Sequence[Any]) -> tuple[list[_Entry], list[_Entry]]:
        """The files and the arrays that the GPU can start on. The rest goes to the CPU threads."""
        files: list[_Entry] = []
        arrays: list[_Entry] = []
        route, oriented, limit = self.routing.jpeg, self.policy.orientation, self.routing.limit
        effort = 0
        for index, item in enumerate(items):
            if type(item) is bytes:
                work, size = route(signature(item, oriented)), len(item)
                if isinstance(work, str):
                    self._to_cpu(index, item, work)
                    continue
                need = work.scratch_bytes + decoder.stream_bytes(size) + size
                if work.blocks > 4 * size:  # a block takes two bits or more
                    self._to_cpu(index, item, "damaged")
                elif need > limit or size > decoder.MAX_FILE_BYTES:
                    self._to_cpu(index, item, "too large")
                else:
                    files.append((index, item, work, need))
                    effort += size + 8 * work.blocks
            elif isinstance(item, DeviceArray):
                if isinstance(
                    error := attempt(self._device_array, index, item, arrays), InputError
                ):
                    self.results[index] = error
            elif isinstance(item, InputError):
                self.results[index] = item
            else:
                self._to_cpu(index, item, "not a file")
        if effort < TINY_BATCH_BYTES:
            for index, data, _, _ in files:
                self._to_cpu(index, data, "tiny batch", inline=True)
            files = []
        self.routes["gpu: array"] += len(arrays)
        return files, arrays

    def _device_array(self, index: int, image: DeviceArray, arrays: list[_Entry]) -> None:
        work, channels = self.routing.pixels(image.shape, image.dtype), image.shape[2:]
        if channels != (3,):
            if channels in ((2,), (4,)) and not isinstance(self.policy.alpha, str):
                return self._download(index, image, "alpha on a background")
            strides = (*image.strides[:2], image.strides[2] if channels == (4,) else 0)
            image = DeviceArray(
                image.address, (*image.shape[:2], 3), strides, image.dtype, image.owner
            )
        if work.is_crop:
            (rows, columns, *_), self.cuts[index] = work.cut.views[0], work.cut
            top, left = rows.origin + rows.first, columns.origin + columns.first
            self.results[index] = window(image, top, left, rows.kept, columns.kept)
            self.routes["gpu: array"] += 1
        elif work.scratch_bytes > self.routing.limit:
            self._download(index, image, "too large")
        else:
            arrays.append((index, image, work, work.scratch_bytes))

    def _download(self, index: int, image: DeviceArray, why: str) -> None:
        self.space.stream.synchronize()  # the CPU thread knows nothing of the array's writer
        self._to_cpu(index, image.owner, why)

    def _to_cpu(self, index: int, item: Any, why: str, inline: bool = False) -> None:
        job = (sources.pixels, item, self.policy, self.timings)
        self.decoding.append((index, self.workers.submit(attempt, *job, inline=inline)))
        self.routes[f"cpu: {why}"] += 1

    def _decoded(self) -> Iterator[_Entry]:
        """The CPU's images, as they become ready."""
        finished: dict[int, Work] = {}
        sheets: list[Array] = []
        self.decoding.reverse()
        while self.decoding:
            index, future = self.decoding.pop()
            if isinstance(pixels := future.result(), InputError):
                self.results[index] = pixels
            elif isinstance(
                work := attempt(self.routing.pixels, pixels.shape, pixels.dtype), InputError
            ):
                self.results[index] = work
            elif (
                work.is_crop
                or (need := work.scratch_bytes + 2 * pixels.nbytes) > self.routing.limit
            ):
                finished[index] = work
                sheets += [resample_on_host(pixels, view) for view in work.cut.views]
            else:
                yield index, pixels, work, need
        if finished:
            with self.space.timed(self.timings, "upload"):
                uploaded = self.space.upload_arrays(sheets, self.space.kept)
            self._keep(list(finished), list(finished.values()), uploaded)

    def _keep(self, indices: Sequence[int], works: Sequence[Work], made: list[Any]) -> None:
        """`made` has an image for each view."""
        if len(made) > len(works):
            flat = iter(made)
            lists = [list(itertools.islice(flat, len(work.views))) for work in works]
            made = [sheets if len(sheets) > 1 else sheets[0] for sheets in lists]
        self.results.update(zip(indices, made, strict=True))
        self.cuts.update(zip(indices, [work.cut for work in works], strict=True))

    def _in_groups(self, entries: Iterable[_Entry]) -> None:
        group: list[_Entry] = []
        room = self.routing.limit
        for entry in entries:
            if entry[3] > room and group:
                self._group(group)
                group, room = [], self.routing.limit
            group.append(entry)
            room -= entry[3]
        if group:
            self._group(group)

    def _group(self, group: list[_Entry]) -> None:
        """All are files, or all pixels on the host, or all pixels on the device."""
        space, timings = self.space, self.timings
        indices, given, works, _ = zip(*group, strict=True)
        _, own_views, needs, frames, _ = zip(*works, strict=True)
        views = list(itertools.chain.from_iterable(own_views))
        are_files, images, need = isinstance(given[0], bytes), list(given), sum(needs)
        if not isinstance(given[0], DeviceArray):
            if self.has_uploaded:
                space.drain()
            self.has_uploaded = True
            with space.timed(timings, "upload"):
                if are_files:
                    sizes = list(map(len, given))
                    addresses = space.upload(list(zip(given, sizes, strict=True)), space.inbox)
                    need += decoder.stream_bytes(sum(sizes))
                else:
                    images = space.upload_arrays(given, space.inbox)
        with self.scratch.lease(need, space.stream) as scratch:
            if are_files:
                free = scratch + sum([view.scratch_bytes for view in views])
                with space.timed(timings, "kernel: JPEG decoding"):
                    places, wait = decoder.decode(space, frames, addresses, sizes, free)
            else:
                places = places_of(images)
            if len(views) > len(group):
                places = places.repeat(list(map(len, own_views)), axis=0)
            # This does not wait for the verdicts: a rejected file's pixels are simply dropped.
            with space.timed(timings, f"kernel: {self.routing.plan.framing.name}"):
                made = resample(space, places, views, scratch)
        self._keep(indices, works, made)
        if are_files:
            verdicts = wait()
            self.routes["gpu: JPEG"] += verdicts.count(0)
            for position in [position for position, verdict in enumerate(verdicts) if verdict]:
                self._to_cpu(
                    indices[position], given[position], decoder.VERDICTS[verdicts[position]]
                )
