"""The ways in which an image's pixels reach the GPU. Each is one class in `DECODERS`."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from vispipe.backends.cuda import planes
from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base import _native
from vispipe.base._native import Kind
from vispipe.base.dtypes import I64, U8, Array
from vispipe.base.table import Table
from vispipe.base.timings import Timings

# The Python that each further image costs on the CPU's route, in nanoseconds.
HANDOVER_TIME = 150_000.0


class Prepared(NamedTuple):
    """A group of images that a decoder is ready to make."""

    places: Array  # i64 [images, 4]: the address and three strides of each one's upright RGB
    launches: list[Launch]
    free: int  # where the scratch memory that it leaves to the resize begins
    statuses: int = 0  # where in pinned memory a u32 for each is left, if any is


class Capacity(NamedTuple):
    """What the two sides have to spare for a batch."""

    threads: int
    # The nanoseconds that a kernel may take at no cost, since the batch waits for the CPU anyway.
    free_gpu_time: float = 0

    def cpu_share(
        self,
        core_times: Sequence[int],
        longest_times: Sequence[int],
        gpu_times: Sequence[int],
        gpu_weight: float = 1,
        handover: float = 0,
    ) -> list[int]:
        """Return the indices of the files that the CPU takes, so that the two times sum least.

        The GPU takes as long as its longest file. The CPU takes as long as the longest work that
        threads cannot share, or as a thread's share of all. It is their sum that counts, since
        other batches or a model want both.
        """
        order = sorted(range(len(gpu_times)), key=gpu_times.__getitem__, reverse=True)
        best = math.inf, 0  # the least sum, and how many of the longest the CPU takes for it
        on_cpu = shared = unshared = 0.0
        for count, index in enumerate(order):
            on_gpu = max(gpu_times[index] - self.free_gpu_time, 0) + handover
            best = min(best, (on_cpu + gpu_weight * on_gpu, count))
            shared += core_times[index] / self.threads
            unshared = max(unshared, longest_times[index])
            on_cpu = max(shared, unshared) + handover * (count + 1)
            if on_cpu >= best[0]:  # it only grows
                return order[: best[1]]
        return order


class Decoder:
    """Turns the table rows of one kind into RGB on the GPU. This base leaves pixels unchanged."""

    kind: ClassVar[Kind]
    route: ClassVar[str]  # its name in `timings`
    phase: ClassVar[str] = ""
    kernels: ClassVar[list[Kernel]] = []
    causes: ClassVar[list[str]] = []  # what each status but zero means
    # Whether a large image takes about as long as on the CPU, while most of the GPU is idle.
    # `upload` may change it for its group.
    is_slow: bool = False

    def __init__(self, table: Table, space: Workspace, capacity: Capacity) -> None:
        self.table = table
        self.space = space
        self.capacity = capacity

    @classmethod
    def declines(cls, table: Table, rows: list[int], capacity: Capacity) -> dict[int, str]:
        """Return the rows of its kind that it leaves to the CPU, each with the reason."""
        return {}

    def lasts(self, rows: list[int]) -> bool:
        """Return whether these rows' pixels stay until the batch ends, so a crop needs no copy."""
        return False

    def upload_bytes(self, rows: list[int]) -> list[int]:
        """Return the size of each row's upload."""
        lengths = self.table.length.tolist()
        return [lengths[row] for row in rows]

    def scratch_bytes(self, rows: list[int]) -> list[int]:
        """Return the scratch memory that each row needs."""
        return [0] * len(rows)

    def upload(self, rows: list[int], timings: Timings) -> list[int]:
        """Queue the uploads of a group. Return where each is on the GPU, and then their end."""
        spans = _native.spans_of(self.table.cells, rows)
        arena = self.space.kept if self.lasts(rows) else self.space.group_inputs
        return self.space.upload_spans(spans, arena, timings)

    def prepare(self, rows: list[int], uploads: list[int], scratch: int) -> Prepared:
        """Write the records for the group that was uploaded last."""
        places = self.table.place.take(rows, axis=0)
        places[:, 0] += uploads[:-1]
        return Prepared(places, [], scratch)


class DevicePixels(Decoder):
    """Reads a caller's arrays on the GPU in place."""

    kind = Kind.DEVICE_PIXELS
    route = "gpu: array"

    def lasts(self, rows: list[int]) -> bool:
        return True


class HostPixels(Decoder):
    """Uploads pixels with the strides that they have, so that the CPU rearranges nothing."""

    kind = Kind.HOST_PIXELS
    route = "cpu: not a file"

    @classmethod
    def declines(cls, table: Table, rows: list[int], capacity: Capacity) -> dict[int, str]:
        sizes = table.size.tolist()
        lengths = table.length.tolist()
        return {r: "not a file" for r in rows if is_sparse(sizes[r], lengths[r])}

    def lasts(self, rows: list[int]) -> bool:
        # An image that keeps its size takes about the memory that a resized copy would.
        sizes = self.table.size.tolist()
        resized_sizes = self.table.resized_size.tolist()
        return all(sizes[row] == resized_sizes[row] for row in rows)


class Yuv(Decoder):
    """Turns planes into RGB. Those on the GPU are read in place, and the others are uploaded."""

    kind = Kind.PLANES
    route = "gpu: planes"
    phase = "kernel: planes"
    kernels = planes.KERNELS

    def upload_bytes(self, rows: list[int]) -> list[int]:
        frames = [self.table.contents[row] for row in rows]
        return [
            sum(part.nbytes for part in frame.parts if isinstance(part, np.ndarray))
            for frame in frames
        ]

    def scratch_bytes(self, rows: list[int]) -> list[int]:
        return [planes.rgb_bytes(self.table.contents[row]) for row in rows]

    def upload(self, rows: list[int], timings: Timings) -> list[int]:
        frames = [self.table.contents[row] for row in rows]
        hosts = []
        for frame in frames:
            for part in frame.parts:
                if isinstance(part, np.ndarray):
                    hosts.append(part)
        sent = iter(self.space.upload_arrays(hosts, timings, self.space.group_inputs))
        self._frames = [
            frame.mapped(lambda part: next(sent) if isinstance(part, np.ndarray) else part)
            for frame in frames
        ]
        return []

    def prepare(self, rows: list[int], uploads: list[int], scratch: int) -> Prepared:
        places, launches, free = planes.prepare(self.space, self._frames, scratch)
        return Prepared(places, launches, free)


def is_sparse(size: Sequence[int], length: int) -> bool:
    """Return whether under half of the bytes that an image spans are its own."""
    return length > 6 * size[0] * size[1]


def _kernels(file: str, native: _native.GpuDecoder) -> list[Kernel]:
    return [Kernel(f'#include "{file}"\n', *kernel) for kernel in native.kernels]


class FileDecoder(Decoder):
    """Decodes files of one format, with a fixed number of launches for any batch."""

    native: ClassVar[_native.GpuDecoder]
    if_quicker: ClassVar[str]  # the reason for a file that the CPU would be done with sooner

    @classmethod
    def declines(cls, table: Table, rows: list[int], capacity: Capacity) -> dict[int, str]:
        """Leave the longest files to the CPU, if that is quicker."""
        times = table.times if len(rows) == len(table.cells) else table.times.take(rows, axis=0)
        on_cpu, on_gpu = times.T.tolist()
        cheapest_move = min(on_cpu) + HANDOVER_TIME * min(len(rows), 2)
        if max(on_gpu) + HANDOVER_TIME <= cheapest_move:
            return {}
        moved = capacity.cpu_share(on_cpu, on_cpu, on_gpu, handover=HANDOVER_TIME)
        return {rows[index]: cls.if_quicker for index in moved}

    def scratch_bytes(self, rows: list[int]) -> list[int]:
        return self.native.scratch_bytes(self.table.cells, rows)

    def prepare(self, rows: list[int], uploads: list[int], scratch: int) -> Prepared:
        places = np.empty((len(rows), 4), I64)
        argument, blocks, free, statuses = self.native.pack(
            self.table.cells, rows, uploads, scratch, places, self.space.reserve
        )
        return Prepared(places, [Launch(argument, self.kernels, blocks)], free, statuses)


class SequentialJpeg(FileDecoder):
    kind = Kind.SEQUENTIAL_JPEG
    route = "gpu: JPEG"
    phase = "kernel: JPEG decoding"
    native = _native.SEQUENTIAL_DECODER
    kernels = _kernels("jpeg/sequential.cu", native)
    causes = native.status_names
    if_quicker = "tiny batch"


class ProgressiveJpeg(FileDecoder):
    """Has the host's threads index the files whose scans the GPU would take long to follow."""

    kind = Kind.PROGRESSIVE_JPEG
    route = "gpu: progressive JPEG"
    phase = "kernel: progressive JPEG decoding"
    native = _native.PROGRESSIVE_DECODER
    kernels = _kernels("jpeg/progressive.cu", native)
    causes = native.status_names
    if_quicker = "progressive"
    is_slow = True
    # How much the GPU's time counts against the host's. The skip passes of several batches run
    # side by side, while the host's share takes every core.
    gpu_weight: ClassVar[float] = 0.5

    def upload(self, rows: list[int], timings: Timings) -> list[int]:
        """Queue each file's upload, with its index behind it if the host makes one."""
        costs = np.empty((len(rows), 4), I64)
        _native.jpeg_index_costs(self.table.cells, rows, costs)
        core_times, longest_times, gpu_times, index_bytes = costs.T.tolist()
        moved = self.capacity.cpu_share(core_times, longest_times, gpu_times, self.gpu_weight)
        self.is_slow = len(moved) < len(rows)
        if not moved:
            return super().upload(rows, timings)
        moved.sort()
        indexes = np.empty(sum(index_bytes[number] for number in moved), U8)
        chosen = [rows[number] for number in moved]
        with timings.span("index progressive JPEG"):
            _native.index_jpegs(self.table.cells, chosen, indexes, self.capacity.threads)
        spans = np.zeros((len(rows), 2, 2), I64)  # of each file, and of its index
        spans[:, 0] = self.table.span[rows]
        address = _native.address_of(indexes)
        for number in moved:
            spans[number, 1] = address, index_bytes[number]
            address += index_bytes[number]
        return self.space.upload_spans(spans.tobytes(), self.space.group_inputs, timings)[::2]


class Png(FileDecoder):
    kind = Kind.PNG
    route = "gpu: PNG"
    phase = "kernel: PNG decoding"
    native = _native.PNG_DECODER
    kernels = _kernels("png/decoder.cu", native)
    causes = native.status_names
    if_quicker = "PNG"
    is_slow = True


class LossyWebp(FileDecoder):
    kind = Kind.LOSSY_WEBP
    route = "gpu: WebP"
    phase = "kernel: WebP decoding"
    native = _native.WEBP_DECODER
    kernels = _kernels("webp/decoder.cu", native)
    causes = native.status_names
    if_quicker = "WebP"
    is_slow = True


# The slow ones start early, and those with large uploads late, so that the GPU works meanwhile.
DECODERS: dict[int, type[Decoder]] = {
    decoder.kind.value: decoder
    for decoder in (DevicePixels, LossyWebp, ProgressiveJpeg, Png, SequentialJpeg, Yuv, HostPixels)
}
