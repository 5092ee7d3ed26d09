"""Runs batches on the CPU: each thread takes an image from its file to its final pixels."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from vispipe.backends.cpu.early import EarlyFiles, Pixels, stragglers_among
from vispipe.backends.cpu.execute import LookUp, Operands, execute, look_up_of
from vispipe.backends.cpu.outputs import Outputs
from vispipe.backends.cpu.pixels import (
    decode,
    is_shared,
    longest_first,
    records_of,
    resized_images_of,
    unpostponed,
)
from vispipe.backends.cpu.resized import HostImages, Written
from vispipe.backends.interface import Bound, Result, Started, check_buffer, shape_of
from vispipe.backends.limits import Limits
from vispipe.base import _native
from vispipe.base.backlog import Backlog
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.base.threads import Workers, spare_threads
from vispipe.base.timings import Timings
from vispipe.decode.video import frames
from vispipe.decode.video.frames import Frames, Request
from vispipe.decode.video.reader import FrameReader
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.inputs import arrays
from vispipe.inputs.arrays import Tensor
from vispipe.inputs.items import Content, are_files
from vispipe.plan.plan import Plan


class HostResult(NamedTuple):
    """An output in the host's memory."""

    array: Array

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> DType:
        return self.array.dtype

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
        """Return at once, since it is ready when it is made."""


class HostBackend:
    """The CPU, with a pipeline's threads and its outputs' memory."""

    name = "cpu"
    call_slots: AbstractContextManager[Any] = nullcontext()
    merges_many = False

    def __init__(self, limits: Limits) -> None:
        self.workers = Workers(limits.threads)
        self.backlog = Backlog(self.workers)
        self.frame_reader = FrameReader(self.workers.count)
        self.outputs = Outputs()
        self.look_up = cache(_look_up)

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def new_stream(self, is_urgent: bool = False) -> None:
        """Return nothing, since there are no streams."""

    def joined(self, results: Sequence[Result], stream: Any) -> Result:
        return HostResult(np.concatenate([result.array for result in results]))

    def hand_over(self, array: Any) -> tuple[Any, Callable[[], None]]:
        return _on_host(array), lambda: None  # the download has waited, on this thread's stream

    def frames(self, requests: Sequence[Request]) -> Frames:
        return frames.decode(requests, self.workers)

    def begin(
        self,
        plan: Plan,
        contents: Sequence[Content],
        timings: Timings,
        stream: Any,
        is_prefetched: bool,
    ) -> "HostRun":
        return HostRun(self, plan, timings, contents)

    def warmup(self, plan: Plan, programs: Sequence[tuple[Program, Shapes]]) -> None:
        """Do nothing, since there is nothing to compile."""

    def memory(self) -> dict[str, int]:
        return {"device_bytes": 0, "pinned_bytes": 0, "output_bytes": self.outputs.size}

    def close(self) -> None:
        self.frame_reader.close()
        self.outputs.release()


def _on_host(content: Content) -> Content:
    return attempt(arrays.each, arrays.to_host, content) if arrays.on_device(content) else content


def _look_up(plan: Plan) -> LookUp | None:
    """Return a plan's program as one look-up, if the thread that made the pixels can do that."""
    collation = plan.collation
    if not plan.is_image or plan.keeps_samples or plan.passed:
        return None
    if not collation.size or collation.mixes_sizes or not collation.is_direct:
        return None
    return look_up_of(plan.example)


class HostRun:
    """One batch on the CPU."""

    # With a look-up, `pixels` sets these: its name in the timings, and where each row writes.
    _phase: str
    _output: Array
    _output_rows: dict[int, range]

    def __init__(
        self, backend: HostBackend, plan: Plan, timings: Timings, contents: Sequence[Content]
    ) -> None:
        self.plan = plan
        self.workers = backend.workers
        self._backlog = backend.backlog
        self.timings = timings
        self.contents = contents if are_files(contents) else list(map(_on_host, contents))
        self._look_up = backend.look_up(plan)
        self._outputs = backend.outputs
        self._resized: dict[int, list[Array]] = {}
        self._early: EarlyFiles | None = None

    def start_early(self, table: Table) -> Started:
        rows = stragglers_among(table, table.alive(), self.workers.count)
        if not rows:
            return Started()
        self._early = EarlyFiles(self.plan, table, rows, self._backlog, self.timings)
        return Started(self._early.held_bytes, has_stragglers=True)

    def pixels(self, table: Table, max_cpu_time: float) -> None:
        rows = unpostponed(table, table.alive(), max_cpu_time)
        self.timings.route("cpu", len(rows))
        if self._look_up:
            program = self.plan.example
            self._phase = f"kernel: {program.steps[0].name}"
            row_offsets = [0, *itertools.accumulate(table.resized_count[rows].tolist())]
            shapes = program.shapes((program.source, (row_offsets[-1], *self.plan.shape[1:])))
            self._output = self._outputs.new(shape_of(shapes, program.output), program.output.dtype)
            spans = map(range, row_offsets, row_offsets[1:])
            self._output_rows = dict(zip(rows, spans, strict=True))
        started = self._early.futures if self._early else {}
        order = longest_first(table, rows) if len(rows) > 1 else rows
        order = [row for row in order if row not in started]
        outcomes = self.workers.map(partial(attempt, self._image, table), order)
        failures = dict(zip(order, outcomes, strict=True))
        for row in list(started):
            made = started.pop(row).result()
            if isinstance(made, InputError):
                failures[row] = made
            else:
                failures[row] = attempt(self._finish, table, row, made)
        for row in rows:
            if error := failures[row]:
                table.errors[row] = error

    def _image(self, table: Table, row: int) -> None:
        self._finish(table, row, decode(self.plan, table, row, self.timings))

    def _finish(self, table: Table, row: int, pixels: Pixels) -> None:
        """Resize one table row, if that is still to do. With a look-up, also write its output."""
        if isinstance(pixels, list):
            self._keep(row, pixels)
            return
        # This is asked only now, since the other images may have ended during a long decoding.
        threads = spare_threads()
        if is_shared(table, row, pixels, threads) or not self._look_up:
            with self.timings.span("resize"):
                resized = resized_images_of(table, row, pixels, threads)
            self._keep(row, resized)
            return
        is_bgr = self.plan.collation.geometry.is_bgr
        target = self._target(row, self._look_up)
        for address, number, part in records_of(table, row, threads):
            resizing, writing = _native.write_resized(
                pixels, address, number, threads, is_bgr, self._look_up.tables, target[part]
            )
            self.timings.add("resize", resizing)
            self.timings.add(self._phase, writing)

    def _keep(self, row: int, resized: Sequence[Array]) -> None:
        """Keep a table row's resized images, or else write its output through the look-up."""
        step = -1 if self.plan.collation.geometry.is_bgr else 1
        images = [image[..., ::step] for image in resized]
        if not self._look_up:
            self._resized[row] = images
            return
        with self.timings.span(self._phase):
            for image, written in zip(images, self._target(row, self._look_up), strict=True):
                _native.look_up(image, self._look_up.tables, written)

    def _target(self, row: int, look_up: LookUp) -> Array:
        """Return a table row's part of the output, as [resized images, height, width, channels]."""
        output_rows = self._output_rows[row]
        return self._output[output_rows.start : output_rows.stop].transpose(look_up.order)

    def synchronize(self) -> bool:
        return False

    def resized_images(self, rows: list[int]) -> Any:
        if not self._look_up:
            return HostImages([self._resized[row] for row in rows], self.workers, self.timings)
        return Written(self._output, [self._output_rows[row].start for row in rows])

    def images(self, rows: list[int], sizes: Array) -> list[Result]:
        if self.plan.keeps_samples or self.plan.collation.geometry.is_bgr:  # in planes, or reversed
            strided = [self._resized.pop(row)[0] for row in rows]
            return list(map(HostResult, self.workers.map(np.ascontiguousarray, strided)))
        return [HostResult(self._resized[row][0]) for row in rows]

    def adopt(self, tensors: Sequence[Any], timings: Timings | None = None) -> list[Tensor]:
        return list(map(arrays.to_host, tensors))

    def execute(
        self,
        program: Program,
        shapes: Shapes,
        bound: Bound,
        timings: Timings,
        shape: Shape,
        out: Any,
    ) -> HostResult:
        source = bound.get(program.source)
        if isinstance(source, Written):
            return self.result(source.rows().reshape(shape), out)
        output = execute(program, shapes, cast(Operands, dict(bound)), self.workers, timings)
        return self.result(output.reshape(shape), out)

    def result(self, array: Array, out: Any) -> HostResult:
        if out is None:
            return HostResult(array)
        is_on_host = arrays.is_array(out) and not arrays.on_device(out)
        buffer = arrays.to_host(out) if is_on_host else None
        if buffer is None or not buffer.flags.writeable:
            raise InputError("it must be a writable array on the CPU", "out")
        check_buffer(buffer, array.shape, array.dtype)
        buffer[: len(array)] = array
        return HostResult(buffer[: len(array)])

    def close(self) -> None:
        if self._early:
            self._early.cancel()
        self._resized.clear()
