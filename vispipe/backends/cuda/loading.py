"""Takes a batch of images to their final 8-bit pixels on the GPU, each by its own route."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from vispipe.backends.cpu.resample import resample as resample_on_host
from vispipe.backends.cuda import jpeg as decoder
from vispipe.backends.cuda.groups import Entry, Groups, within
from vispipe.backends.cuda.reading import Reader
from vispipe.backends.cuda.routing import Routing
from vispipe.base.dtypes import U8, Array
from vispipe.base.errors import InputError, attempt
from vispipe.base.threads import Workers
from vispipe.decode import host
from vispipe.decode.arrays import DeviceArray, window
from vispipe.decode.inputs import BUFFERS, PATHS
from vispipe.decode.jpeg import Signature, signature

# The decoder's launches and its wait take as long as the CPU needs for about this many bytes of
# JPEG, where each 8x8 block counts as 8 bytes more.
TINY_BATCH_BYTES = 2500
_File = tuple[int, int, Signature, bytes]  # its size and position come first


class Loading:
    def __init__(self, routing: Routing, groups: Groups, reader: Reader, workers: Workers) -> None:
        self.routing, self.groups, self.reader, self.workers = routing, groups, reader, workers
        self.space, self.timings, self.results = groups.space, groups.timings, groups.results
        self.plan, self.policy = routing.plan, routing.plan.config.input
        self.items: Sequence[Any] = ()
        self.sizes: dict[int, tuple[int, int]] = {}
        self.routes: Counter[str] = Counter()
        self.decoding: list[tuple[int, Future[Array | InputError]]] = []

    def start(self, items: Sequence[Any]) -> None:
        """Arrays on the device come as DeviceArrays, or as the errors of describing them."""
        files: list[_File] = []
        arrays: dict[int, DeviceArray] = {}
        self.items, oriented = self._read(items), self.policy.orientation
        largest = min(decoder.MAX_FILE_BYTES, self.routing.limit)
        for index, item in enumerate(self.items):
            if type(item) is bytes:
                if isinstance(found := signature(item, oriented), str):
                    self._to_cpu(index, item, found)
                elif found[0] != "sequential":
                    self._to_cpu(index, item, found[0])
                elif (size := len(item)) > largest:
                    self._to_cpu(index, item, "too large")
                else:
                    files.append((size, index, found, item))
            elif type(item) is DeviceArray:
                arrays[index] = item
            elif isinstance(item, InputError):
                self.results[index] = item
            else:
                self._to_cpu(index, item, "not a file")
        for group in within(self.routing.limit, files):
            self.groups.decode(self._files(group))
        if arrays:
            self.groups.resize(self._arrays(arrays))

    def finish(self) -> bool:
        """Waits for the CPU's images and the GPU's verdicts. Gives whether it rejected any."""
        self.groups.resize(self._decoded())  # these do not wait for the verdicts
        while self.groups.unjudged:
            indices, wait = self.groups.unjudged.pop(0)
            verdicts = wait()
            self.routes["gpu: JPEG"] += verdicts.count(0)
            for k in [k for k, verdict in enumerate(verdicts) if verdict]:
                self._to_cpu(indices[k], self.items[indices[k]], decoder.VERDICTS[verdicts[k]])
        has_rejected = bool(self.decoding)
        self.groups.resize(self._decoded())
        for route, count in self.routes.items():
            self.timings.route(route, count)
        self.routes.clear()
        return has_rejected

    def cancel(self) -> None:
        for _, future in self.decoding:
            future.cancel()

    def _read(self, items: Sequence[Any]) -> Sequence[Any]:
        """With bytes in place of paths and of other buffers."""
        if set(map(type, items)) <= {bytes, DeviceArray}:
            return items
        found = [bytes(item) if isinstance(item, BUFFERS) else item for item in items]
        paths = {i: item for i, item in enumerate(items) if isinstance(item, PATHS)}
        contents = self.reader.read(list(paths.values()), self.timings) if paths else []
        for index, content in zip(paths, contents, strict=True):
            found[index] = content
        return found

    def _files(self, files: list[_File]) -> list[Entry]:
        """Those that the GPU can decode. The rest go to the CPU threads."""
        sizes, indices, signatures, contents = zip(*files, strict=True)
        if sum(sizes) < TINY_BATCH_BYTES and self._is_tiny(sum(sizes), signatures):
            for index, data in zip(indices, contents, strict=True):
                self._to_cpu(index, data, "tiny batch", inline=True)
            return []
        # The files cross the bus while the host plans for them.
        addresses = self.groups.upload(self.space.upload, list(zip(contents, sizes, strict=True)))
        works, limit = self.routing.jpegs(signatures), self.routing.limit
        entries: list[Entry] = []
        for index, work, address, size in zip(indices, works, addresses, sizes, strict=True):
            if isinstance(work, str):
                self._to_cpu(index, self.items[index], work)
            elif work.blocks > 4 * size:  # a block takes two bits or more
                self._to_cpu(index, self.items[index], "damaged")
            elif (need := work.scratch_bytes + decoder.stream_bytes(size)) > limit:
                self._to_cpu(index, self.items[index], "too large")
            else:
                entries.append((need, index, work, (address, size)))
                self.sizes[index] = work.size
        return entries

    def _is_tiny(self, size: int, signatures: Sequence[Signature]) -> bool:
        works = self.routing.jpegs(signatures)
        blocks = [work.blocks for work in works if not isinstance(work, str)]
        return len(blocks) == len(works) and size + 8 * sum(blocks) < TINY_BATCH_BYTES

    def _arrays(self, arrays: dict[int, DeviceArray]) -> list[Entry]:
        images = {
            index: rgb
            for index, x in arrays.items()
            if (rgb := x if x.shape[2:] == (3,) and x.dtype is U8 else self._as_rgb(index, x))
        }
        entries: list[Entry] = []
        works = self.routing.pixels([image.shape[:2] for image in images.values()])
        for (index, image), work in zip(images.items(), works, strict=True):
            if isinstance(work, str):
                self.results[index] = self._refusal(image)
                continue
            self.sizes[index] = work.size
            if work.is_crop:
                rows, columns, *_ = self.plan.cut(*work.size).views[0]
                top, left = rows.origin + rows.first, columns.origin + columns.first
                self.results[index] = window(image, top, left, rows.kept, columns.kept)
                self.routes["gpu: array"] += 1
            elif work.scratch_bytes > self.routing.limit:
                self._download(index, image, "too large")
            else:
                entries.append((work.scratch_bytes, index, work, image))
        self.routes["gpu: array"] += len(entries)
        return entries

    def _as_rgb(self, index: int, image: DeviceArray) -> DeviceArray | None:
        """Grey is repeated and alpha dropped through the strides."""
        channels = image.shape[2:]
        if error := attempt(host.check_pixels, image.shape, image.dtype, self.policy):
            self.results[index] = error
            return None
        if channels in ((2,), (4,)) and not isinstance(self.policy.alpha, str):
            self._download(index, image, "alpha on a background")
            return None
        strides = (*image.strides[:2], image.strides[2] if channels in ((3,), (4,)) else 0)
        return DeviceArray(image.address, (*image.shape[:2], 3), strides, U8, image.owner)

    def _refusal(self, image: Array | DeviceArray) -> Any:
        """Why an image of this size cannot be used."""
        error = attempt(host.check_pixels, image.shape, U8, self.policy)
        return error or attempt(self.plan.cut, *image.shape[:2])

    def _download(self, index: int, image: DeviceArray, why: str) -> None:
        self.space.stream.synchronize()  # the CPU thread knows nothing of the array's writer
        self._to_cpu(index, image.owner, why)

    def _to_cpu(self, index: int, item: Any, why: str, inline: bool = False) -> None:
        job = (host.pixels, item, self.policy, self.timings)
        self.decoding.append((index, self.workers.submit(attempt, *job, inline=inline)))
        self.routes[f"cpu: {why}"] += 1

    def _decoded(self) -> Iterator[Entry]:
        """The CPU's images, as they become ready."""
        finished: dict[int, list[Array]] = {}
        self.decoding.reverse()
        while self.decoding:
            index, future = self.decoding.pop()
            if isinstance(pixels := future.result(), InputError):
                self.results[index] = pixels
                continue
            (work,) = self.routing.pixels([pixels.shape[:2]])
            if isinstance(work, str):
                self.results[index] = self._refusal(pixels)
                continue
            self.sizes[index], need = work.size, work.scratch_bytes + 2 * pixels.nbytes
            if work.is_crop or need > self.routing.limit:
                views = self.plan.cut(*work.size).views
                finished[index] = [resample_on_host(pixels, view) for view in views]
            else:
                yield need, index, work, pixels
        if finished:
            self._upload(finished)

    def _upload(self, finished: dict[int, list[Array]]) -> None:
        sheets = [sheet for own in finished.values() for sheet in own]
        with self.space.timed(self.timings, "upload"):
            uploaded = iter(self.space.upload_arrays(sheets, self.space.kept))
        for index, own in finished.items():
            self.results[index] = [next(uploaded) for _ in own] if own[1:] else next(uploaded)
