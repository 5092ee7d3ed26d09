"""Runs ever longer beginnings of a config, to get the value after each stage."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import BOOL, Array, DType
from vispipe.base.errors import InputError
from vispipe.config.model import Config, Output
from vispipe.pipeline import Pipeline
from vispipe.plan.plan import Plan
from vispipe.plan.rules import runnable
from vispipe.tools.drawing.layout import Layout
from vispipe.tools.drawing.values import floats
from vispipe.tools.explain import keys_of
from vispipe.tools.stills import source_of

# A 100-megapixel image is 300 MB as it is decoded.
MAX_BYTES = 1 << 29


class Value(NamedTuple):
    array: Array
    layout: Layout
    extras: dict[str, Array]


class Snapshot(NamedTuple):
    """The value after one step of a config, or the reason why there is none."""

    title: str
    keys: dict[str, str]
    value: Value | str
    clipped: tuple[Array, ...] = ()  # masks of what was too low and too high, if it clips


class _Source(NamedTuple):
    """An input that has been decoded."""

    values: Array
    item: Any


class Stepper(ExitStack):
    """Holds a pipeline for each beginning of the config, and closes them on leaving."""

    def __init__(self, config: Config, device: str) -> None:
        super().__init__()
        self._plan = Plan(config)
        self._device = device
        self._beginning = cache(self._open)

    def steps(self, file: str) -> Iterator[Snapshot]:
        """Yield the source, each stage's result and the output. A bad file raises InputError."""
        config = self._plan.config
        source = _Source(*source_of(self._plan, file))
        latest = self._run(0, source)
        yield Snapshot("source", {}, latest)
        saved: dict[str | None, Value | str] = {}
        for number, call in enumerate(config.calls, 1):
            start = saved.get(call.start, latest)
            latest = self._run(number, source)
            if call.save:
                saved[call.save] = latest
            clipped = _clipped(start, latest, call.stage.name)
            yield Snapshot(f"{number}  {call.stage.name}", keys_of(call), latest, clipped)
        output = self._run(len(config.calls) + 1, source)
        is_regrouped = config.output.nested or config.output.layout == "strip"
        clipped = () if is_regrouped else _clipped(latest, output, "cast")
        yield Snapshot("output", {"name": config.output.name}, output, clipped)

    def _run(self, count: int, source: _Source) -> Value | str:
        """Return the value after `count` stages; one more than there are gives the output."""
        pipe, plan = self._beginning(count, source.values.dtype)
        try:
            if count and plan.is_image and _bytes(pipe, plan, source) > MAX_BYTES:
                return f"not shown, since it takes over {MAX_BYTES >> 20} MiB"
            outputs = pipe([source.item]).numpy()
        except InputError as error:
            # A later crop may save an image that is too large here, so only the end can fail it.
            if count in (0, len(self._plan.config.calls) + 1):
                raise
            return error.cause
        layout = Layout.of(plan, source.values.shape)
        return Value(outputs.pop(plan.config.output.name), layout, outputs)

    def _open(self, count: int, source: DType) -> tuple[Pipeline, Plan]:
        """Open a pipeline of `count` stages, whose output keeps the last one's type and axes."""
        config = self._plan.config
        if count <= len(config.calls):
            calls = runnable(config.calls[:count], self._plan.collation)
            source = Plan(replace(config, calls=calls, output=Output())).source_type(source)
            dtype = self._plan.trace(source, {}).values[count].dtype
            is_ordered = not self._plan.is_image or any(c.stage.name == "transpose" for c in calls)
            output = Output(layout=None if is_ordered else "hwc", dtype=dtypes.NAMES[dtype])
            config = replace(config, calls=calls, output=output)
        return self.enter_context(Pipeline(config, self._device)), Plan(config)


def _bytes(pipe: Pipeline, plan: Plan, source: _Source) -> int:
    shape = pipe.shapes([source.item])[0]["shapes"][plan.config.output.name]
    return int(math.prod(shape) * plan.example.output.dtype.itemsize)


def _clipped(before: Value | str, after: Value | str, stage: str) -> tuple[Array, ...]:
    """Return masks of what a `clip` changed, or of what did not fit the type of a `cast`."""
    if stage not in ("clip", "cast") or isinstance(before, str) or isinstance(after, str):
        return ()
    old = _aligned(before, after)
    new = after.array
    if stage == "clip":
        old = dtypes.cast(old, new.dtype)
        with np.errstate(invalid="ignore"):  # bf16 warns of comparisons with NaN
            return old < new, old > new
    if new.dtype == BOOL or dtypes.holds(new.dtype, old.dtype):
        return ()
    low, high = (np.float64(limit) for limit in dtypes.limits(new.dtype))
    old = floats(old)
    return old < low, old > high


def _aligned(before: Value, after: Value) -> Array:
    """Return the earlier value in the later one's shape; an operand may have added axes."""
    axes, wanted = before.layout.axes, after.layout.axes
    moved = before.array.transpose([axes.index(axis) for axis in wanted if axis in axes])
    added = [index for index, axis in enumerate(wanted) if axis not in axes]
    return np.broadcast_to(np.expand_dims(moved, added), after.array.shape)
