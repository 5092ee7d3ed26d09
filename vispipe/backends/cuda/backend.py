"""Runs batches on a GPU, and orders their work against the caller's streams."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, cast

from vispipe.backends.cuda import jpeg, patches, resample
from vispipe.backends.cuda.driver import Driver
from vispipe.backends.cuda.execute import Execution, Executor, kernels_of, stacked
from vispipe.backends.cuda.groups import Groups
from vispipe.backends.cuda.loading import Loading
from vispipe.backends.cuda.memory import Scratch
from vispipe.backends.cuda.reading import Reader
from vispipe.backends.cuda.results import DeviceResult
from vispipe.backends.cuda.routing import Routing, works_for
from vispipe.backends.cuda.workspace import Workspaces
from vispipe.backends.interface import Bound, Result, check_buffer
from vispipe.backends.limits import CONCURRENT_CALLS, Limits
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError, attempt
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.decode import arrays, host
from vispipe.decode.arrays import DeviceArray, Tensor
from vispipe.expr.graph import Leaf
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.geometry.views import View
from vispipe.plan.plan import Plan


class CudaBackend:
    def __init__(self, plan: Plan, driver: Driver, limits: Limits) -> None:
        self.name = f"cuda:{driver.index}"
        self.plan, self.driver = plan, driver
        self.turn: AbstractContextManager[Any] = threading.Semaphore(CONCURRENT_CALLS)
        self.workers = Workers()
        self.reader = Reader(self.workers)
        self.workspaces = Workspaces(driver, limits)
        self.scratch = Scratch(driver, self.workspaces.device, limits.scratch_bytes)
        self.executor = Executor(driver, self.workspaces.device)
        self.routing = Routing(plan, limits.scratch_bytes)
        with driver.active():
            self.outputs, self.own_stream = driver.new_outputs(), driver.new_stream()

    def begin(self, items: Sequence[Any], timings: Timings, stream: Any, ahead: bool) -> "CudaRun":
        with self.driver.active():
            return CudaRun(self, items, timings, self.driver.stream(stream), ahead)

    def writers(self, array: Any) -> Callable[[], None]:
        with self.driver.active():
            (producer,) = self.driver.producers([array])
            return cast(Callable[[], None], self.driver.record(producer).synchronize)

    def warmup(self, programs: Sequence[tuple[Program, Shapes]]) -> None:
        kernels = [kernel for program in programs for _, kernel in kernels_of(*program)]
        if self.plan.is_image:
            kernels += [jpeg.IDCT, resample.TAPS]  # each loads its whole module
            kernels += [patches.KERNEL] * (self.plan.framing.kind == "patches")
        with self.driver.active():
            for kernel in kernels:
                self.driver.load(kernel)

    def memory(self) -> dict[str, int]:
        with self.driver.active():
            return {
                "device_bytes": self.workspaces.device.size,
                "pinned_bytes": self.workspaces.pinned.size,
                "output_bytes": self.outputs.size,
            }

    def close(self) -> None:
        with self.driver.active(), ExitStack() as turns:
            for _ in range(CONCURRENT_CALLS):  # calls on other threads finish first
                turns.enter_context(self.turn)
            self.workers.close()
            self.workspaces.copiers.shutdown()
            self.workspaces.reclaim()
            self.scratch.release()
            self.executor.constant.cache_clear()
            self.outputs.release()


class CudaRun:
    """Outputs are made on the caller's stream. Loading ahead uses the workspace's own."""

    def __init__(
        self, backend: CudaBackend, items: Sequence[Any], timings: Timings, stream: Any, ahead: bool
    ) -> None:
        self.backend, self.driver, self.timings = backend, backend.driver, timings
        self.stream = stream
        self.space = backend.workspaces.acquire()
        self.space.stream = self.space.own_stream if ahead else stream
        self.producers: dict[int, Any] = {}
        self.items = self._describe(items)
        self.sizes: dict[int, tuple[int, int]] = {}
        self._loading: Loading | None = None

    def _describe(self, items: Sequence[Any]) -> list[Any]:
        """Replace arrays on the device by descriptions, and queue our work behind their writers."""
        described, kinds = list(items), {}
        for index, item in enumerate(items):
            if type(item) is not bytes and arrays.on_device(item):
                described[index] = attempt(self.driver.describe, item)
                kinds[type(item)] = item
                if getattr(described[index], "owner", item) is not item:
                    self.space.held.append(described[index])  # DLPack's lender knows no streams
        for producer in self.driver.producers(kinds.values()):
            self.producers[producer.ptr] = producer
            self._order(producer, self.space.stream)
        if kinds and self.stream.ptr not in self.producers:
            self._order(self.stream, self.space.stream)
        return described

    def _order(self, earlier: Any, later: Any) -> None:
        if earlier.ptr != later.ptr:
            later.wait_event(self.driver.record(earlier))

    def _join_caller(self) -> None:
        self._order(self.space.stream, self.stream)
        self.space.stream = self.stream

    def load(self, early: bool = False) -> list[Any]:
        backend = self.backend
        with self.driver.active():
            if not backend.plan.is_image:
                return self._tensors()
            loading = Loading(backend.routing, self._groups(), backend.reader, backend.workers)
            self._loading, self.sizes = loading, loading.sizes
            loading.start(self.items)
            if loading.decoding or not early:
                loading.finish()
            return [loading.results[index] for index in range(len(self.items))]

    def amended(self) -> list[Any] | None:
        with self.driver.active():
            if self._loading and self._loading.finish():
                return [self._loading.results[index] for index in range(len(self.items))]
        return None

    def _tensors(self) -> list[Any]:
        loaded: list[Any] = [
            item
            if isinstance(item, DeviceArray | InputError)
            else attempt(host.tensor, item, self.timings)
            for item in self.items
        ]
        hosts = {i: x for i, x in enumerate(loaded) if not isinstance(x, DeviceArray | InputError)}
        if hosts:
            with self.space.timed(self.timings, "upload"):
                uploaded = self.space.upload_arrays(list(hosts.values()), self.space.kept)
            for index, tensor in zip(hosts, uploaded, strict=True):
                loaded[index] = tensor
        return loaded

    def _groups(self) -> Groups:
        backend = self.backend
        return Groups(backend.routing, self.space, backend.scratch, self.timings)

    def adopt(self, array: Any) -> Tensor:
        with self.driver.active():
            self._join_caller()
            (tensor,) = self._describe([array])
            if isinstance(tensor, InputError):
                raise tensor
            if isinstance(tensor, DeviceArray):
                return tensor
            return self.space.upload_arrays([arrays.to_host(array)], self.space.kept)[0]

    def resample(self, images: list[Any], views: list[View]) -> list[Tensor]:
        with self.driver.active():
            self._join_caller()
            groups, works = self._groups(), [works_for([v], 1, v.size)[0] for v in views]
            needs = [work.scratch_bytes for work in works]
            groups.resize(zip(needs, range(len(images)), works, images, strict=True))
            return [groups.results[index] for index in range(len(images))]

    def patches(
        self, images: list[Any], size: int, group: int, edges: list[int], timings: Timings
    ) -> Tensor:
        with self.driver.active():
            self._join_caller()
            with self.space.timed(timings, "kernel: patches"):
                return patches.gather(self.space, images, size, group, edges)

    def execute(
        self,
        program: Program,
        shapes: Shapes,
        bound: Bound,
        timings: Timings,
        shape: Shape,
        out: Any,
    ) -> Result:
        with self.driver.active():
            self._join_caller()
            result = self._output(shape, program.output.dtype, out)
            memory: dict[Leaf, Any] = dict(bound)
            memory |= {
                leaf: stacked(rows) for leaf, rows in memory.items() if isinstance(rows, list)
            }
            execution = Execution(self.backend.executor, self.space, memory)
            result.finish(execution.run(program, shapes, result.address, timings))
            return result

    def result(self, array: Array, out: Any) -> Result:
        with self.driver.active():
            self._join_caller()
            result = self._output(array.shape, array.dtype, out)
            if array.size:
                self.space.send(array.tobytes(), result.address)
            result.finish()
            return result

    def _output(self, shape: Shape, dtype: DType, out: Any) -> DeviceResult:
        if out is None:
            return self.backend.outputs.new(shape, dtype, self.stream)
        (buffer,) = self._describe([out])
        if not isinstance(buffer, DeviceArray):
            raise InputError(f"it must be an array on {self.backend.name}", "out")
        check_buffer(buffer, shape, dtype)
        return self.backend.outputs.within(buffer, shape, self.stream)

    def __enter__(self) -> "CudaRun":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        if self._loading:
            self._loading.cancel()
        with self.driver.active():
            self._join_caller()
            self.space.done = self.driver.record(self.stream)
            # The caller may now free or overwrite its arrays, on their own streams.
            for producer in self.producers.values():
                if producer.ptr != self.stream.ptr:
                    producer.wait_event(self.space.done)
            self.backend.workspaces.release(self.space)
