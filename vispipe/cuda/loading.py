"""Takes a batch of images to their final 8-bit pixels on the GPU, each by its own route."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from vispipe.backend import Workers, attempt
from vispipe.cuda import jpeg as decoder
from vispipe.cuda.resample import Packed, pack, resample
from vispipe.cuda.workspace import Scratch, Workspace
from vispipe.decode import jpeg, pillow, sources
from vispipe.decode.arrays import DeviceArray, Tensor
from vispipe.decode.jpeg import Jpeg
from vispipe.errors import InputError
from vispipe.host.resample import resample as resample_on_host
from vispipe.plan import Plan
from vispipe.timings import Timings
from vispipe.views import View

# The decoder's launches and its wait cost about as much as the CPU needs for this much work, where
# a block counts as much as 8 bytes of data.
TINY_BATCH_BYTES = 12_000


class _Entry(NamedTuple):
    index: int
    source: Jpeg | Tensor
    view: Packed
    scratch_bytes: int
    upload_bytes: int
    frame: decoder.Frame | None = None


@dataclass
class Loading:
    plan: Plan
    space: Workspace
    scratch: Scratch
    workers: Workers
    timings: Timings

    def __post_init__(self) -> None:
        self.policy = self.plan.config.input
        self.results: dict[int, Tensor | InputError] = {}
        self.routes: Counter[str] = Counter()
        self.decoding: list[tuple[int, Future[Tensor | InputError]]] = []
        self.used = False

    def run(self, items: Sequence[Any]) -> list[Tensor | InputError]:
        """Arrays on the device come as DeviceArrays, or as the errors of describing them."""
        try:
            self._in_groups(self._sort(self._read(items)))
            self._in_groups(self._decoded())
        finally:
            for _, future in self.decoding:
                future.cancel()
        for route, count in self.routes.items():
            self.timings.route(route, count)
        return [self.results[index] for index in range(len(items))]

    def resample(self, images: list[DeviceArray], views: list[Packed]) -> list[Tensor]:
        """For images that are loaded already."""
        pairs = enumerate(zip(images, views, strict=True))
        self._in_groups(_Entry(i, image, view, view.scratch_bytes, 0) for i, (image, view) in pairs)
        return [cast(Tensor, self.results[index]) for index in range(len(images))]

    def _read(self, items: Sequence[Any]) -> Iterable[tuple[int, Any]]:
        """Files are read a share at a time: a task for each would cost more than the reading."""

        def read(share: Sequence[Any]) -> list[Any]:
            with self.timings.span("read"):
                return [
                    attempt(sources.read_file, x) if isinstance(x, sources.PATHS) else x
                    for x in share
                ]

        if not any(issubclass(kind, sources.PATHS) for kind in set(map(type, items))):
            return enumerate(items)
        size = -(-len(items) // min(self.workers.count, 4))
        shares = self.workers.map(read, [items[i : i + size] for i in range(0, len(items), size)])
        return enumerate(item for share in shares for item in share)

    def _sort(self, items: Iterable[tuple[int, Any]]) -> list[_Entry]:
        """What the GPU can start on now. The rest goes to the CPU threads."""
        files, pixels = [], []
        for index, item in items:
            try:
                if isinstance(item, DeviceArray):
                    pixels += self._device_pixels(index, item)
                elif isinstance(item, sources.BUFFERS):
                    files += self._file(index, bytes(item))
                elif isinstance(item, InputError):
                    raise item
                else:
                    self._to_cpu(index, item, "not a file")
            except InputError as error:
                self.results[index] = InputError(error.cause)
        work = sum([entry.upload_bytes + 8 * entry.frame.blocks for entry in files if entry.frame])
        if work < TINY_BATCH_BYTES:
            for index, file, *_ in files:
                self._to_cpu(index, file, "tiny batch", at_once=True)
            return pixels
        return files + pixels

    def _file(self, index: int, data: bytes) -> list[_Entry]:
        file = jpeg.parse(data, self.policy.orientation)
        if isinstance(file, str):
            return self._to_cpu(index, data, file)
        _, height, width, turn, layout, _, interval, scan, _ = file
        pillow.check_size(height, width, self.policy)
        try:
            view = self.plan.view(*file.upright_size)
        except InputError:  # if it is damaged as well, that is the error the CPU would give
            return self._to_cpu(index, file, "unusable size")
        frame, packed = decoder.frame(layout, height, width, turn, interval, view), pack(view)
        scratch = decoder.scratch_bytes(file, frame) + packed.scratch_bytes
        if frame.blocks > 4 * (len(data) - scan):  # a block takes two bits or more
            return self._to_cpu(index, file, "damaged")
        if len(data) > decoder.MAX_FILE_BYTES or scratch + len(data) > self.scratch.limit:
            return self._to_cpu(index, file, "too large")
        return [_Entry(index, file, packed, scratch, len(data), frame)]

    def _device_pixels(self, index: int, image: DeviceArray) -> list[_Entry]:
        sources.check_pixels(image, self.policy)
        if image.shape[2:] != (3,):
            if image.shape[2:] in ((2,), (4,)) and not isinstance(self.policy.alpha, str):
                return self._to_cpu(index, image.owner, "alpha on a background")
            step = image.strides[2] if image.shape[2:] == (4,) else 0
            shape, strides = (*image.shape[:2], 3), (*image.strides[:2], step)
            image = DeviceArray(image.address, shape, strides, image.dtype, image.owner)
        view = self.plan.view(image.shape[0], image.shape[1])
        if view.parent is None and view.is_crop:
            self.results[index] = _crop(image, view)
            self.routes["gpu: array"] += 1
            return []
        packed = pack(view)
        if packed.scratch_bytes > self.scratch.limit:
            return self._to_cpu(index, image.owner, "too large")
        self.routes["gpu: array"] += 1
        return [_Entry(index, image, packed, packed.scratch_bytes, 0)]

    def _to_cpu(self, index: int, item: Any, why: str, at_once: bool = False) -> list[_Entry]:
        job = (attempt, sources.pixels, item, self.policy, self.timings)
        self.decoding.append((index, self.workers.submit(*job, inline=at_once)))
        self.routes[f"cpu: {why}"] += 1
        return []

    def _decoded(self) -> Iterator[_Entry]:
        """The CPU's images, as they become ready."""
        finished: dict[int, Any] = {}
        self.decoding.reverse()
        while self.decoding:
            index, future = self.decoding.pop()
            pixels: Any = future.result()
            view = (
                pixels
                if isinstance(pixels, InputError)
                else attempt(self.plan.view, *pixels.shape[:2])
            )
            if isinstance(view, InputError):
                self.results[index] = view
                continue
            packed = pack(view)
            if (view.parent is None and view.is_crop) or (
                packed.scratch_bytes + 2 * pixels.nbytes > self.scratch.limit
            ):
                finished[index] = resample_on_host(pixels, view)
            else:
                yield _Entry(index, pixels, packed, packed.scratch_bytes, pixels.nbytes)
        if finished:
            with self.space.timed(self.timings, "upload"):
                uploaded = self.space.upload_arrays(list(finished.values()), self.space.kept)
            self.results.update(zip(finished, uploaded, strict=True))

    def _in_groups(self, entries: Iterable[_Entry]) -> None:
        group: list[_Entry] = []
        size, limit = 0, self.scratch.limit
        for entry in entries:
            own = entry.scratch_bytes + entry.upload_bytes
            if size + own > limit and group:
                self._group(group)
                group, size = [], 0
            group.append(entry)
            size += own
        if group:
            self._group(group)

    def _group(self, group: list[_Entry]) -> None:
        """Any files lead the group."""
        space, timings = self.space, self.timings
        if self.used:
            space.drain()
        self.used = True
        indices, given, views, sizes, _, frames = zip(*group, strict=True)
        count = len(frames) - frames.count(None)
        files, images = given[:count], list(given[count:])
        if files or not isinstance(images[0], DeviceArray):
            with space.timed(timings, "upload"):
                if files:
                    addresses = space.upload([(f.data, len(f.data)) for f in files], space.inbox)
                else:
                    images = space.upload_arrays(images, space.inbox)
        with self.scratch.lease(sum(sizes), space.stream) as scratch:
            if files:
                with space.timed(timings, "kernel: JPEG decoding"):
                    free = scratch + sum([view.scratch_bytes for view in views])
                    decoded, wait = decoder.decode(space, files, frames[:count], addresses, free)
                images = decoded + images
            # This does not wait for the verdicts: a rejected file's pixels are simply dropped.
            with space.timed(timings, f"kernel: {self.plan.geometry_name}"):
                self.results.update(
                    zip(indices, resample(space, images, views, scratch), strict=True)
                )
        if files:
            verdicts = wait()
            self.routes["gpu: JPEG"] += verdicts.count(0)
            for index, file, verdict in zip(indices, files, verdicts, strict=False):
                if verdict:
                    self._to_cpu(index, file, decoder.VERDICTS[verdict])


def _crop(image: DeviceArray, view: View) -> DeviceArray:
    (rows, columns, *_), (row, column, _) = view, image.strides
    offset = (rows.origin + rows.first) * row + (columns.origin + columns.first) * column
    return DeviceArray(
        image.address + offset, (*view.size, 3), image.strides, image.dtype, image.owner
    )
