"""Runs batches on a GPU, and orders their work against the caller's streams."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from vispipe.backends.cpu.early import EarlyFiles, files_among, stragglers_among
from vispipe.backends.cpu.pixels import PIXEL_BYTES, cpu_times
from vispipe.backends.cuda import resample, samples
from vispipe.backends.cuda.decoders import DECODERS, Capacity
from vispipe.backends.cuda.driver import Driver
from vispipe.backends.cuda.nvdec import Nvdec
from vispipe.backends.cuda.pixels import PixelStep, left_to_cpu
from vispipe.backends.cuda.program.execute import Execution, Executor, kernels_of
from vispipe.backends.cuda.records import aligned
from vispipe.backends.cuda.resized import INTERPOLATE, DeviceImages, patches_kernel
from vispipe.backends.cuda.results import DeviceResult, Outputs
from vispipe.backends.cuda.scratch import Scratch
from vispipe.backends.cuda.workspace import Workspaces
from vispipe.backends.interface import Bound, Result, Started, check_buffer
from vispipe.backends.limits import CONCURRENT_CALLS, Limits
from vispipe.base import _native
from vispipe.base.backlog import Backlog
from vispipe.base.dtypes import I64, U8, Array, DType
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.base.threads import Slots, Workers
from vispipe.base.timings import Timings
from vispipe.decode.video import frames
from vispipe.decode.video.frames import Frames, Request
from vispipe.decode.video.reader import FrameReader
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.inputs import arrays
from vispipe.inputs.array_batches import DescribedArrays, GivenArrays
from vispipe.inputs.arrays import DeviceArray, Tensor
from vispipe.inputs.items import Content, are_files
from vispipe.plan.mixed import Patched
from vispipe.plan.plan import Plan

_SMALL_BYTES = 64 << 10  # an operand up to this size is copied sooner than its upload is set up


class CudaBackend:
    """One GPU, with a pipeline's memory and kernels on it."""

    merges_many = True

    def __init__(self, driver: Driver, limits: Limits) -> None:
        self.name = f"cuda:{driver.index}"
        self.driver = driver
        self.call_slots: AbstractContextManager[Any] = Slots(CONCURRENT_CALLS)
        self.workers = Workers(limits.threads)
        self.backlog = Backlog(self.workers)
        self.capacity = Capacity(self.workers.count)  # of a batch that meets no backlog
        self.workspaces = Workspaces(driver, limits, self.workers.count)
        self.scratch = Scratch(driver, self.workspaces.device, limits.scratch_bytes)
        self.executor = Executor(driver, self.workspaces.device)
        self.nvdec = Nvdec(driver, self.workspaces.device, limits.max_device_bytes, self.workers)
        self.frame_reader = FrameReader(self.workers.count, self.name, self.nvdec)
        with driver.active():
            self.outputs = Outputs(driver)

    def active(self) -> AbstractContextManager[None]:
        return self.driver.active()

    def new_stream(self, is_urgent: bool = False) -> Any:
        return self.driver.new_stream(is_urgent)

    def joined(self, results: Sequence[Any], stream: Any) -> Result:
        return self.outputs.joined(results, stream)

    def hand_over(self, array: Any) -> tuple[Any, Callable[[], None]]:
        written = self.driver.record(self.driver.stream_of(arrays.lead(array)))
        return array, written.synchronize

    def frames(self, requests: Sequence[Request]) -> Frames:
        return frames.decode(requests, self.workers, self.nvdec.work)

    def begin(
        self,
        plan: Plan,
        contents: Sequence[Content],
        timings: Timings,
        stream: Any,
        is_prefetched: bool,
    ) -> "CudaRun":
        return CudaRun(self, plan, contents, timings, self.driver.stream(stream), is_prefetched)

    def warmup(self, plan: Plan, programs: Sequence[tuple[Program, Shapes]]) -> None:
        kernels = []
        for program, shapes in programs:
            named = kernels_of(program, shapes, self.driver.max_shared_bytes)
            kernels += [kernel for _, kernel in named]
        if plan.keeps_samples:
            kernels += samples.PLAIN, samples.FUSED
        elif plan.is_image:
            for decoder in DECODERS.values():
                kernels += decoder.kernels
            for part in (plan, *plan.branches.values()):
                geometry = part.collation.geometry
                kernels += resample.kernels_for(geometry.calls)
                if geometry.is_in_floats:
                    kernels.append(INTERPOLATE)
            if isinstance(plan.collation, Patched):
                kernels.append(patches_kernel(plan.collation.dtype, 3))
        self.workers.map(self.driver.compile, list({kernel.source for kernel in kernels}))
        for kernel in kernels:
            self.driver.load(kernel)

    def memory(self) -> dict[str, int]:
        return {
            "device_bytes": self.workspaces.device.size,
            "pinned_bytes": self.workspaces.pinned.size,
            "output_bytes": self.outputs.size,
        }

    def close(self) -> None:
        self.frame_reader.close()
        self.nvdec.close()
        self.workspaces.reclaim()
        self.scratch.release()
        self.executor.constant.cache_clear()
        self.outputs.release()


def _has_device_arrays(contents: Sequence[Content]) -> bool:
    return not are_files(contents) and any(map(arrays.on_device, contents))


class CudaRun:
    """One batch on a GPU. Its outputs are made on the caller's stream, also if it loads ahead."""

    def __init__(
        self,
        backend: CudaBackend,
        plan: Plan,
        contents: Sequence[Content],
        timings: Timings,
        stream: Any,
        is_prefetched: bool,
    ) -> None:
        self.backend = backend
        self.driver = backend.driver
        self.plan = plan
        self.timings = timings
        self.stream = stream
        # Images that load ahead may wait long for their turn, and need no memory until then.
        may_wait = is_prefetched and plan.is_image and not _has_device_arrays(contents)
        self._has_space = not may_wait
        if self._has_space:
            self.space = backend.workspaces.acquire(None if is_prefetched else stream)
        self._writers: dict[int, Any] = {}  # the streams of the caller's arrays
        self._step: PixelStep | None = None
        self._left: dict[int, str] | None = None  # the rows for the CPU, once `start_early` knows
        self._early: EarlyFiles | None = None
        self._capacity = backend.capacity
        self.contents = contents
        if type(contents) is GivenArrays:
            self.contents = self._described_together(contents) or self._described(contents)
        elif not are_files(contents):
            self.contents = self._described(contents)

    def _described_together(self, given: GivenArrays) -> DescribedArrays | None:
        """Work as `_described` does, if the arrays are alike and none is at fault."""
        if not arrays.is_torch(given.owners[0]):
            return DescribedArrays.of_each(given, self._described(given.owners))
        self._wait_for_writers(given.owners[:1])
        return DescribedArrays.of_torch(given, self.driver.index)

    def _described(self, items: Sequence[Content]) -> list[Content]:
        """Return the items with each array on a GPU described, and wait behind their writers."""
        described = list(items)
        libraries = {}  # one array of each library, which tells that library's current stream
        for index, item in enumerate(items):
            if arrays.on_device(item):
                description = attempt(arrays.each, self.driver.describe, item)
                described[index] = description
                array = arrays.lead(item)
                libraries[type(array)] = array
                if getattr(arrays.lead(description), "owner", array) is not array:
                    self.space.held.append(description)  # DLPack's lender knows no streams
        if libraries:
            self._wait_for_writers(libraries.values())
        return described

    def _wait_for_writers(self, given: Iterable[Any]) -> None:
        """Put further work behind the current streams of some arrays' libraries."""
        streams = {self.stream.ptr: self.stream}
        for stream in map(self.driver.stream_of, given):
            streams[stream.ptr] = self._writers[stream.ptr] = stream
        for stream in streams.values():
            if stream.ptr != self.space.stream.ptr:
                self.space.wait_for(self.driver.record(stream))

    def start_early(self, table: Table) -> Started:
        backend = self.backend
        threads = backend.workers.count
        kinds = table.alive_by_kind()
        self._left = left_to_cpu(table, kinds, self._capacity)
        if not self._left:
            return Started()
        # While the CPU is behind, the GPU takes longer files, up to the time of this batch's turn.
        if behind := backend.backlog.waiting_time():
            turn = sum(cpu_times(table, list(self._left))) / threads
            self._capacity = Capacity(threads, min(behind, turn))
            self._left = left_to_cpu(table, kinds, self._capacity)
        # The pixels step holds two waves. Those being decoded may take as much, and a batch's
        # waiting ones a quarter of that.
        wave = backend.scratch.limit
        most = 2 * wave // (threads * PIXEL_BYTES)
        files = files_among(table, list(self._left))
        rows = [row for row in files if math.prod(table.size[row].tolist()) <= most]
        if not rows:
            return Started()
        self._early = EarlyFiles(self.plan, table, rows, backend.backlog, self.timings, wave // 2)
        return Started(self._early.held_bytes, bool(stragglers_among(table, rows, threads)))

    def pixels(self, table: Table, max_cpu_time: float) -> None:
        backend = self.backend
        if not self._has_space:
            self.space = backend.workspaces.acquire(None)
            self._has_space = True
        self._step = PixelStep(
            self.plan,
            table,
            self.space,
            backend.scratch,
            backend.workers,
            self._capacity,
            self.timings,
        )
        self._step.start(max_cpu_time, self._left, self._early)

    def synchronize(self) -> bool:
        return self._step is not None and self._step.synchronize()

    def resized_images(self, rows: list[int]) -> DeviceImages:
        assert self._step
        self.space.move_to(self.stream)
        places = self._step.resized.take(rows, axis=0)
        if self.plan.collation.geometry.is_bgr:  # start at the last channel, and step backwards
            places[..., 0] += 2 * places[..., 3]
            places[..., 3] *= -1
        if self.plan.keeps_samples:
            (pixels,) = self._step.table.pixel_formats(rows[:1], once_resized=True)
            return DeviceImages(places, self._step, *pixels)
        return DeviceImages(places, self._step)

    def images(self, rows: list[int], sizes: Array) -> list[Result]:
        if self.plan.keeps_samples:
            return self._images_of_samples(rows, sizes)
        byte_counts = aligned(3 * aligned(sizes.prod(axis=1), 4), 256)
        byte_offsets = [0, *itertools.accumulate(byte_counts.tolist())]
        block = self._output((byte_offsets[-1],), U8, None)
        self.resized_images(rows).interleave(sizes, block.address + np.array(byte_offsets[:-1]))
        block.finish(self.space.mark())
        return [
            block.part(at, (*size, 3))
            for at, size in zip(byte_offsets, sizes.tolist(), strict=False)
        ]

    def _images_of_samples(self, rows: list[int], sizes: Array) -> list[Result]:
        assert self._step
        table = self._step.table
        _, byte_counts = _native.sample_needs(table.cells, rows, is_on_gpu=True)
        block = self._output((sum(byte_counts),), U8, None)
        places = np.ascontiguousarray(self._step.resized[rows, 0])
        launches, starts = samples.interleave(self.space, table, rows, places, block.address)
        self.space.launch(launches, self.timings, "kernel: interleave")
        block.finish(self.space.mark())
        images = zip(starts, sizes.tolist(), table.pixel_formats(rows), strict=True)
        return [
            block.part(start - block.address, (*size, pixels.bands), pixels.dtype)
            for start, size, pixels in images
        ]

    def adopt(self, tensors: Sequence[Any], timings: Timings | None = None) -> list[Tensor]:
        adopted = self._described(tensors)
        hosts = {}
        for index, item in enumerate(adopted):
            if isinstance(item, InputError):
                raise item
            if type(item) is not DeviceArray:
                hosts[index] = arrays.to_host(item)
        if len(adopted) == len(hosts) == 1 and not timings and hosts[0].nbytes <= _SMALL_BYTES:
            return [self.space.put_array(hosts[0])]
        if hosts:
            uploaded = self.space.upload_arrays(list(hosts.values()), timings)
            for index, tensor in zip(hosts, uploaded, strict=True):
                adopted[index] = tensor
        return adopted  # type: ignore[return-value]  # all are DeviceArrays by now

    def execute(
        self,
        program: Program,
        shapes: Shapes,
        bound: Bound,
        timings: Timings,
        shape: Shape,
        out: Any,
    ) -> Result:
        result = self._output(shape, program.output.dtype, out)
        execution = Execution(self.backend.executor, self.space, bound, timings)
        execution.run(program, shapes, result.address)
        result.finish(self.space.mark())
        return result

    def result(self, array: Array, out: Any) -> Result:
        result = self._output(array.shape, array.dtype, out)
        span = np.array([array.ctypes.data, array.nbytes], I64).tobytes()
        self.space.send(span, array.nbytes, result.address)
        result.finish(self.space.mark())
        return result

    def _output(self, shape: Shape, dtype: DType, out: Any) -> DeviceResult:
        self.space.move_to(self.stream)
        if out is None:
            return self.backend.outputs.new(shape, dtype, self.stream)
        (buffer,) = self._described([out])
        if not isinstance(buffer, DeviceArray):
            raise InputError(f"it must be an array on {self.backend.name}", "out")
        check_buffer(buffer, shape, dtype)
        return self.backend.outputs.within(buffer, shape, self.stream)

    def close(self) -> None:
        if self._step:
            self._step.cancel()  # it has taken over the early files
        elif self._early:
            self._early.cancel()
        if not self._has_space:
            return
        # The caller may now free or overwrite its arrays, on their own streams.
        for stream in self._writers.values():
            if stream.ptr != self.space.stream.ptr:
                stream.wait_event(self.space.mark())
        self.backend.workspaces.release(self.space)
