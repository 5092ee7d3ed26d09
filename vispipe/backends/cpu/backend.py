"""Runs batches on the CPU: each thread takes an image from its file to its final pixels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import numpy as np

from vispipe.backends.cpu.execute import Memory, execute
from vispipe.backends.cpu.resample import resample
from vispipe.backends.interface import Bound, check_buffer
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError, attempt
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.decode import arrays, host
from vispipe.decode.arrays import Tensor
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.geometry.views import View
from vispipe.plan.plan import Plan


class HostResult(NamedTuple):
    array: Array

    def numpy(self) -> Array:
        return self.array

    def torch(self) -> Any:
        return arrays.to_torch(self.array)

    def jax(self) -> Any:
        import jax

        return jax.device_put(self.array, jax.devices("cpu")[0])

    def rows(self, start: int, stop: int) -> "HostResult":
        return HostResult(self.array[start:stop])

    def wait(self) -> None:
        """It is ready when it is made."""


class HostBackend:
    name = "cpu"
    turn: AbstractContextManager[Any] = nullcontext()
    own_stream = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.workers = Workers()

    def begin(self, items: Sequence[Any], timings: Timings, stream: Any, ahead: bool) -> "HostRun":
        return HostRun(self.plan, self.workers, timings, items, {})

    def writers(self, array: Any) -> Callable[[], None]:
        arrays.to_host(array)  # the download waits, on this thread's stream
        return lambda: None

    def warmup(self, programs: Sequence[tuple[Program, Shapes]]) -> None:
        """There is nothing to compile."""

    def memory(self) -> dict[str, int]:
        return dict.fromkeys(("device_bytes", "pinned_bytes", "output_bytes"), 0)

    def close(self) -> None:
        self.workers.close()


class HostRun(NamedTuple):
    plan: Plan
    workers: Workers
    timings: Timings
    items: Sequence[Any]
    sizes: dict[int, tuple[int, int]]

    def load(self, early: bool = False) -> list[Any]:
        items = self.items
        if not self.plan.is_image:
            return [attempt(host.tensor, item, self.timings) for item in items]
        self.timings.route("cpu", len(items))
        return self.workers.map(lambda index: attempt(self._image, index), range(len(items)))

    def amended(self) -> None:
        """Nothing is taken for granted."""

    def _image(self, index: int) -> Array | list[Array]:
        pixels = host.pixels(self.items[index], self.plan.config.input, self.timings)
        cut = self.plan.cut(*pixels.shape[:2])
        self.sizes[index] = cut.size
        with self.timings.span("resize"):
            sheets = [resample(pixels, view) for view in cut.views]
        return sheets if len(sheets) > 1 else sheets[0]

    def adopt(self, array: Any) -> Tensor:
        return arrays.to_host(array)

    def resample(self, images: list[Any], views: list[View]) -> list[Tensor]:
        return list(map(resample, images, views))

    def patches(
        self, images: list[Any], size: int, group: int, edges: list[int], timings: Timings
    ) -> Tensor:
        patches = np.zeros((edges[-1], 3, size, size), np.uint8)

        def cut(index: int) -> None:
            height, width = (side // (size * group) for side in images[index].shape[:2])
            squares = images[index].reshape(height, group, size, width, group, size, 3)
            own = patches[edges[index] :][: height * width * group**2]
            own = own.reshape(height, width, group, group, 3, size, size)
            with timings.span("kernel: patches"):
                own[...] = squares.transpose(0, 3, 1, 4, 6, 2, 5)

        self.workers.map(cut, range(len(images)))
        return patches.transpose(0, 2, 3, 1)

    def execute(
        self,
        program: Program,
        shapes: Shapes,
        bound: Bound,
        timings: Timings,
        shape: Shape,
        out: Any,
    ) -> HostResult:
        memory = cast(Memory, dict(bound))
        return self.result(
            execute(program, shapes, memory, self.workers, timings).reshape(shape), out
        )

    def result(self, array: Array, out: Any) -> HostResult:
        if out is None:
            return HostResult(array)
        if (
            not arrays.is_array(out)
            or arrays.on_device(out)
            or not (buffer := arrays.to_host(out)).flags.writeable
        ):
            raise InputError("it must be a writable array on the CPU", "out")
        check_buffer(buffer, array.shape, array.dtype)
        buffer[: len(array)] = array
        return HostResult(buffer[: len(array)])

    def close(self) -> None:
        """Nothing is held between the calls."""

    def __enter__(self) -> "HostRun":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
