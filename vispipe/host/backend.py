"""Runs batches on the CPU: each thread takes an image from its file to its final pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from vispipe.backend import Bound, Workers, attempt
from vispipe.decode import arrays, sources
from vispipe.decode.arrays import Tensor
from vispipe.dtypes import Array, DType
from vispipe.errors import InputError
from vispipe.host.execute import Memory, execute
from vispipe.host.resample import resample
from vispipe.plan import Plan
from vispipe.program import Program, Shape
from vispipe.shapes import Shapes
from vispipe.timings import Timings
from vispipe.views import View


class HostResult(NamedTuple):
    array: Array

    def numpy(self) -> Array:
        return self.array

    def torch(self) -> Any:
        return arrays.to_torch(self.array)


class HostBackend:
    name = "cpu"

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.workers = Workers()

    def begin(self, items: Sequence[Any], timings: Timings, stream: Any, ahead: bool) -> "HostRun":
        return HostRun(self.plan, self.workers, timings, items)

    def close(self) -> None:
        self.workers.close()


class HostRun(NamedTuple):
    plan: Plan
    workers: Workers
    timings: Timings
    items: Sequence[Any]

    def load(self) -> list[Tensor | InputError]:
        items = self.items
        if not self.plan.is_image:
            return [attempt(sources.tensor, item, self.timings) for item in items]
        self.timings.route("cpu", len(items))
        return self.workers.map(lambda item: attempt(self._image, item), items)

    def _image(self, item: Any) -> Tensor:
        pixels = sources.pixels(item, self.plan.config.input, self.timings)
        view = self.plan.view(*pixels.shape[:2])
        with self.timings.span("resize"):
            return resample(pixels, view)

    def adopt(self, array: Any) -> Tensor:
        return arrays.to_host(array)

    def extend(self, images: list[Tensor], size: tuple[int, int]) -> list[Tensor]:
        return [
            resample(image, View.whole(*image.shape[:2]).window(0, 0, *size))
            for image in cast(list[Array], images)
        ]

    def execute(
        self, program: Program, shapes: Shapes, bound: Bound, timings: Timings
    ) -> HostResult:
        memory = cast(Memory, dict(bound))
        return HostResult(execute(program, shapes, memory, self.workers, timings))

    def empty(self, shape: Shape, dtype: DType) -> HostResult:
        return HostResult(np.empty(shape, dtype))

    def close(self) -> None:
        """Nothing is held between the calls."""
