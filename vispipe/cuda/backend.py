"""Runs batches on a GPU, and orders their work against the caller's streams."""

from collections.abc import Sequence
from typing import Any

from vispipe.backend import Bound, Result, Workers, attempt
from vispipe.cuda import patches
from vispipe.cuda.driver import Driver
from vispipe.cuda.execute import Execution, Executor, stacked
from vispipe.cuda.loading import Loading
from vispipe.cuda.routing import Routing
from vispipe.cuda.workspace import Scratch, Workspaces
from vispipe.decode import arrays, sources
from vispipe.decode.arrays import DeviceArray, Tensor
from vispipe.dtypes import Array
from vispipe.errors import InputError
from vispipe.expr import Leaf
from vispipe.plan import Plan
from vispipe.program import Program, Shape
from vispipe.shapes import Shapes
from vispipe.timings import Timings
from vispipe.views import Cut, View


class CudaBackend:
    def __init__(self, plan: Plan, driver: Driver, max_scratch_bytes: int) -> None:
        self.name = f"cuda:{driver.index}"
        self.plan, self.driver = plan, driver
        self.workers = Workers()
        self.workspaces = Workspaces(driver)
        self.scratch = Scratch(driver, max_scratch_bytes)
        self.executor = Executor(driver)
        self.routing = Routing(plan, max_scratch_bytes)

    def begin(self, items: Sequence[Any], timings: Timings, stream: Any, ahead: bool) -> "CudaRun":
        with self.driver.active():
            return CudaRun(self, items, timings, self.driver.stream(stream), ahead)

    def close(self) -> None:
        self.workers.close()
        with self.driver.active():
            self.workspaces.close()
            self.scratch.release()
            self.executor.constant.cache_clear()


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
        self.cuts: dict[int, Cut] = {}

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

    def load(self) -> list[Any]:
        backend = self.backend
        with self.driver.active():
            if backend.plan.is_image:
                loading = self._loading()
                self.cuts = loading.cuts
                return loading.run(self.items)
            loaded: list[Any] = [
                item
                if isinstance(item, DeviceArray | InputError)
                else attempt(sources.tensor, item, self.timings)
                for item in self.items
            ]
            hosts = {
                i: x for i, x in enumerate(loaded) if not isinstance(x, DeviceArray | InputError)
            }
            if hosts:
                with self.space.timed(self.timings, "upload"):
                    uploaded = self.space.upload_arrays(list(hosts.values()), self.space.kept)
                for index, tensor in zip(hosts, uploaded, strict=True):
                    loaded[index] = tensor
            return loaded

    def _loading(self) -> Loading:
        backend = self.backend
        return Loading(backend.routing, self.space, backend.scratch, backend.workers, self.timings)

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
            return self._loading().resample(images, views)

    def patches(
        self, images: list[Any], size: int, group: int, edges: list[int], timings: Timings
    ) -> Tensor:
        with self.driver.active():
            self._join_caller()
            with self.space.timed(timings, "kernel: patches"):
                return patches.gather(self.space, images, size, group, edges)

    def execute(
        self, program: Program, shapes: Shapes, bound: Bound, timings: Timings, shape: Shape
    ) -> Result:
        with self.driver.active():
            self._join_caller()
            result = self.driver.output(shape, program.output.dtype, self.stream)
            memory: dict[Leaf, Any] = dict(bound)
            memory |= {
                leaf: stacked(rows) for leaf, rows in memory.items() if isinstance(rows, list)
            }
            execution = Execution(self.backend.executor, self.space, memory)
            execution.run(program, shapes, result.address, timings)
            return result

    def result(self, array: Array) -> Result:
        with self.driver.active():
            self._join_caller()
            result = self.driver.output(array.shape, array.dtype, self.stream)
            if array.size:
                self.space.send(array.tobytes(), result.address)
            return result

    def close(self) -> None:
        with self.driver.active():
            self._join_caller()
            self.space.done = self.driver.record(self.stream)
            # The caller may now free or overwrite its arrays, on their own streams.
            for producer in self.producers.values():
                if producer.ptr != self.stream.ptr:
                    producer.wait_event(self.space.done)
            self.backend.workspaces.release(self.space)
