"""Runs batches through wgpu. Inputs and outputs are on the host, as those of the CPU are."""

from collections.abc import Sequence
from typing import Any

from vispipe.backends.cpu.backend import HostBackend, HostResult, HostRun
from vispipe.backends.cpu.pixels import decode, sheets_of
from vispipe.backends.interface import Bound, Result
from vispipe.backends.limits import Limits
from vispipe.backends.wgpu import driver, trust
from vispipe.backends.wgpu.execute import Executor, kernels_of
from vispipe.backends.wgpu.resize import RESAMPLE, Resizer
from vispipe.backends.wgpu.runner import Declined, Runner
from vispipe.backends.wgpu.sheets import AdapterSheets
from vispipe.backends.wgpu.tensors import Strided
from vispipe.base.dtypes import Array
from vispipe.base.errors import DeviceError
from vispipe.base.table import Table
from vispipe.base.timings import Timings
from vispipe.decode.inputs import Content
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.plan.plan import Plan


class WgpuBackend(HostBackend):
    """An adapter that has passed its trials, with a pipeline's threads and memory."""

    def __init__(self, index: int, limits: Limits) -> None:
        self.driver = driver.connect(index)
        if fault := trust.verdict(self.driver):
            raise DeviceError(f"{self.driver.name}, {self.driver.adapter}, is refused: {fault}")
        super().__init__(limits)
        self.name = self.driver.name
        self.runner = Runner(self.driver, limits)
        self.executor = Executor(self.runner)

    def begin(
        self, plan: Plan, contents: Sequence[Content], timings: Timings, stream: Any, ahead: bool
    ) -> "WgpuRun":
        return WgpuRun(self, plan, timings, contents)

    def warmup(self, plan: Plan, programs: Sequence[tuple[Program, Shapes]]) -> None:
        kernels = [kernel for program, _ in programs for _, kernel in kernels_of(program)]
        with self.driver.errors():
            for kernel in kernels + [RESAMPLE] * plan.is_image:
                self.driver.shader(kernel)

    def memory(self) -> dict[str, int]:
        return super().memory() | self.runner.memory()

    def close(self) -> None:
        super().close()
        self.executor.constant.cache_clear()
        self.runner.close()


class WgpuRun(HostRun):
    """One batch. The thread that decodes an image also takes it through its resize."""

    def __init__(
        self, backend: WgpuBackend, plan: Plan, timings: Timings, contents: Sequence[Content]
    ) -> None:
        super().__init__(backend, plan, timings, contents)
        self._look_up = None  # the program is the adapter's work, however simple it is
        self._backend, self._resized = backend, dict[int, list[Strided]]()
        self._resizer = Resizer(backend.runner, timings, self.plan.framing.geometry.name)

    def _image(self, table: Table, row: int) -> None:
        pixels = decode(self.plan, table, row, self.timings)
        try:
            sheets = self._resizer.sheets(Strided.of(pixels), *table.views[row].tolist())
        except Declined:
            with self.timings.span("resize"):
                sheets = list(map(Strided.of, sheets_of(table, row, pixels, self._threads)))
        channels = slice(None, None, -1 if self.plan.framing.geometry.is_bgr else 1)
        self._resized[row] = [sheet.cut(slice(None), slice(None), channels) for sheet in sheets]

    def sheets(self, rows: list[int]) -> Any:
        return AdapterSheets([self._resized[row] for row in rows], self._resizer, self.workers)

    def images(self, rows: list[int], sizes: Array) -> list[Result]:
        def copied(row: int) -> Result:
            sheet = self._backend.runner.fetch(self._resized[row][0], self.timings)
            return HostResult(sheet.copy())  # with no stages, it may be the caller's own array

        return self.workers.map(copied, rows)

    def execute(
        self,
        program: Program,
        shapes: Shapes,
        bound: Bound,
        timings: Timings,
        shape: Shape,
        out: Any,
    ) -> HostResult:
        backend = self._backend
        made = backend.executor.run(program, shapes, bound, timings).reshaped(shape)
        into = None if made.is_on_host else backend.outputs.new(shape, made.dtype)
        return self.result(backend.runner.fetch(made, timings, into), out)

    def close(self) -> None:
        self._resized.clear()
