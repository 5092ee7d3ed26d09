"""Describes a plan for people: each stage's type and shape, and which stages share a kernel."""

import json
from typing import Any

from vispipe.backends.cuda.program.execute import kernels_of
from vispipe.backends.wgpu import execute as wgpu
from vispipe.base import dtypes
from vispipe.base.errors import unknown
from vispipe.config.model import StageCall
from vispipe.expr.graph import Expr, load, nodes
from vispipe.expr.program import Multiply, Step
from vispipe.expr.shapes import Shapes
from vispipe.plan.plan import Plan

_FRAMES = 16  # of the example clip, unless the config gives their number


class Explanation:
    """What a plan does to an image or a clip of `size`. Tensors and kept samples are `dtype`."""

    def __init__(self, plan: Plan, size: tuple[int, int], dtype: str) -> None:
        self.plan = plan
        self.size = size
        self.given = dtypes.parse(dtype)
        self.frames = 1
        if plan.is_video:
            self.frames = plan.config.input.frames or _FRAMES
        self.trace = plan.trace(plan.source_type(self.given), {})
        self.program = self.trace.finish(plan.has_padding_rows)
        shape = plan.shape
        if plan.is_image:
            shape = (None, *plan.collation.spec(plan.batches.alone(*size, self.frames).size)[1])
        self.shapes = self.program.shapes((self.program.source, shape))

    def stages(self) -> list[tuple[str, str, str]]:
        """Return the name, type and shape of the input, each stage's result and each output."""
        plan = self.plan
        source = self.program.source
        output = plan.config.output
        geometry = plan.collation.geometry.calls
        rows = []
        for number, value in enumerate(self.trace.values):
            name = plan.config.calls[number - 1].place if number else "input"
            shapes = self.shapes
            if plan.is_image and number <= len(geometry):
                views = plan.collation.geometry.beginning(number).views(*self.size, self.frames)
                _, shape = plan.collation.spec(max(view.size for view in views))
                shapes = Shapes({source: (None, *shape)}, source)
            rows.append(_row(name, value, shapes))
        if plan.keeps_samples:
            rows[0] = "input", dtypes.NAMES[self.given], rows[0][2]
        rows.append(_row(f"output {output.name!r}", load(self.program.output), self.shapes))
        return rows + [(f"output {name!r}", "", extra.name) for name, extra in plan.extras.items()]

    def kernels(self) -> list[tuple[str, str]]:
        """Return the stages that each kernel runs, and its work."""
        geometry = self.plan.collation.geometry
        pixels = "stored samples" if self.plan.keeps_samples else "8-bit pixels"
        resize = [(geometry.name, f"resampling of {pixels}")] if geometry.calls else []
        return resize + [(step.name, _work(step)) for step in self.program.steps]

    def source(self, device: str) -> str:
        """Return the code that is generated for a kind of device."""
        if (kind := device.partition(":")[0]) == "wgpu":
            texts = [(name, kernel.own_text()) for name, kernel in wgpu.kernels_of(self.program)]
        elif kind == "cuda":
            texts = [
                (name, kernel.source) for name, kernel in kernels_of(self.program, self.shapes)
            ]
        else:
            raise unknown("device with source", device, ("cuda", "wgpu"))
        return "\n".join(f"// {name}\n{text}" for name, text in texts)


def _row(name: str, x: Expr, shapes: Shapes) -> tuple[str, str, str]:
    sizes = shapes.sizes(x).items()
    shape = ", ".join(axis if size is None else f"{axis} {size}" for axis, size in sizes)
    return name, dtypes.NAMES[x.dtype], shape


def _work(step: Step | Multiply) -> str:
    if isinstance(step, Multiply):
        return "a tiled matrix product"
    operations = [node.op for node in nodes(step.value) if node.op != "load"]
    lookups = operations.count("lookup")
    work = f"{lookups} table lookup(s) and {len(operations) - lookups} operation(s) an element"
    return f"{work}, reduced along {step.reduce.axis}" if step.reduce else work


def keys_of(call: StageCall) -> dict[str, str]:
    """Return the keys that a stage was given, with their values as text."""
    given = {name.rstrip("_"): value for name, value in call.arguments.items()}
    given |= {"from": call.start, "save": call.save}
    return {key: value_text(value) for key, value in given.items() if value is not None}


def value_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
