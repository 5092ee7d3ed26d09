"""Runs programs through wgpu. The CPU decodes and resizes, and the outputs are on the host."""

from collections.abc import Sequence
from typing import Any

from vispipe.backends.cpu.backend import HostBackend, HostResult, HostRun
from vispipe.backends.interface import Bound
from vispipe.backends.limits import Limits
from vispipe.backends.wgpu import driver, self_test
from vispipe.backends.wgpu.execute import Executor, kernels_of
from vispipe.backends.wgpu.runner import Runner
from vispipe.base.errors import DeviceError
from vispipe.base.timings import Timings
from vispipe.expr.graph import nodes
from vispipe.expr.program import Multiply, Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.inputs.items import Content
from vispipe.plan.plan import Plan

_ARITHMETIC = {"add", "sub", "mul", "div", "sqrt"}


def repays_upload(program: Program) -> bool:
    """Return whether a program does arithmetic.

    The CPU looks values up, selects and casts them in less time than they take to cross the bus.
    """
    for step in program.steps:
        if isinstance(step, Multiply) or step.reduce:
            return True
        if any(node.op in _ARITHMETIC for node in nodes(step.value)):
            return True
    return False


class WgpuBackend(HostBackend):
    """An adapter that has passed its self-test, with a pipeline's threads and memory."""

    def __init__(self, index: int, limits: Limits) -> None:
        self.driver = driver.connect(index)
        if fault := self_test.result(self.driver):
            raise DeviceError(f"{self.driver.name}, {self.driver.adapter}, is refused: {fault}")
        super().__init__(limits)
        self.name = self.driver.name
        self.runner = Runner(self.driver, limits)
        self.executor = Executor(self.runner)

    def begin(
        self,
        plan: Plan,
        contents: Sequence[Content],
        timings: Timings,
        stream: Any,
        is_prefetched: bool,
    ) -> HostRun:
        run = WgpuRun if repays_upload(plan.example) else HostRun
        return run(self, plan, timings, contents)

    def warmup(self, plan: Plan, programs: Sequence[tuple[Program, Shapes]]) -> None:
        if not repays_upload(plan.example):
            return
        with self.driver.errors():
            for program, _ in programs:
                for _, kernel in kernels_of(program):
                    self.driver.shader(kernel)

    def memory(self) -> dict[str, int]:
        return super().memory() | self.runner.memory()

    def close(self) -> None:
        super().close()
        self.executor.constant.cache_clear()
        self.runner.close()


class WgpuRun(HostRun):
    """One batch, whose program runs on the adapter."""

    def __init__(
        self, backend: WgpuBackend, plan: Plan, timings: Timings, contents: Sequence[Content]
    ) -> None:
        super().__init__(backend, plan, timings, contents)
        self._backend = backend
        self._look_up = None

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
