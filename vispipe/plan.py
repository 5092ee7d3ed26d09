"""Compiles a config into a Plan: a size rule for the pixels and a program for the values."""

from collections.abc import Mapping
from functools import lru_cache

from vispipe import dtypes
from vispipe.config import Call, Config
from vispipe.dtypes import BOOL, F32, U8, DType
from vispipe.errors import ConfigError, InputError, shape_text, unknown
from vispipe.evaluate import evaluate
from vispipe.expr import (
    BATCH,
    CHANNEL,
    COLUMN,
    ROW,
    Expr,
    Fold,
    Inside,
    Leaf,
    Product,
    constant,
    leaves,
    load,
)
from vispipe.program import Check, Program
from vispipe.rewrite import into_choices
from vispipe.schema import located
from vispipe.shapes import PartialShape, Shapes
from vispipe.stages import Checked, Kind, Scope, geometry, layout
from vispipe.views import View

# If the geometry gives all of these one size, it gives every image that size.
_PROBES = ((1, 1), (480, 640), (1001, 333))


class Plan:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.is_image = config.input.kind == "image"
        self.geometry = [call for call in config.calls if call.stage.kind is Kind.GEOMETRY]
        self.pads = [call for call in config.calls if call.stage.function is layout.pad]
        self.geometry_name = " + ".join(call.stage.name for call in self.geometry) or "copy"
        self.passed = {name: t for name, t in config.tensors.items() if t.value is None}
        self.axes = (BATCH, *(axis for axis in config.input.item_axes if axis != BATCH))
        self.view = lru_cache(maxsize=4096)(self._view)
        self.program = lru_cache(maxsize=64)(self._program)
        with located(config.name):
            self._check_order()
            size = self.pads[0].arguments.get("size") if self.pads else None
            self.pad_size = geometry.pair(size) if size else None
            self.shape: PartialShape = self._fixed_shape()
        # This finds the config's faults now. f32 stands in for types that only a call will tell.
        self.example = self.program(U8 if self.is_image else F32)

    def _check_order(self) -> None:
        for call in self.geometry + self.pads:
            if not self.is_image:
                raise ConfigError(f'{call.place}: it works on images, not on kind = "tensor"')
        for position, call in enumerate(self.geometry):
            if self.config.calls[position] is not call:
                before = self.config.calls[position].place
                raise ConfigError(
                    f"{call.place}: it works on 8-bit pixels; move it before {before}"
                )
            if call.start or (call.save and call is not self.geometry[-1]):
                raise ConfigError(
                    f"{call.place}: geometry takes no 'from', and only its last stage takes 'save'"
                )
        if len(self.pads) > 1:
            raise ConfigError(f"{self.pads[1].place}: a config can pad only once")

    def _fixed_shape(self) -> PartialShape:
        if not self.is_image:
            return (None,) * len(self.axes)
        try:
            sizes = {self.resample(*probe, self.geometry).size for probe in _PROBES}
        except InputError:
            sizes = set()
        fixed = sizes.pop() if len(sizes) == 1 and not self.pads else (None, None)
        height, width = self.pad_size or fixed
        if height and width and height * width > self.config.input.max_pixels:
            limit = f"{self.config.input.max_pixels:,}"
            raise ConfigError(
                f"it makes {width}x{height} pixels, above [input] max_pixels = {limit}"
            )
        return (None, height, width, 3)

    def resample(self, height: int, width: int, calls: list[Call]) -> View:
        view = View.whole(height, width)
        for call in calls:
            try:  # not `located`, since this runs for every new size
                view = call.stage.function(view, **call.arguments)
            except ConfigError as error:
                raise ConfigError(f"{call.place}: {error}") from None
        return view

    def _view(self, height: int, width: int) -> View:
        """What becomes of an upright image of this size. Raises InputError if it cannot be used."""
        view, limit = self.resample(height, width, self.geometry), self.config.input.max_pixels
        if view.peak_pixels() > limit:
            raise InputError(
                f"its {width}x{height} pixels would grow to {view.peak_pixels():,} in the resize, "
                f"above [input] max_pixels = {limit:,}"
            )
        if self.pad_size and (view.size[0] > self.pad_size[0] or view.size[1] > self.pad_size[1]):
            raise InputError(
                f"it is {shape_text(view.size)}, larger than pad's {shape_text(self.pad_size)}"
            )
        return view

    def takes_as_is(self, dtype: DType, shape: tuple[int, ...]) -> bool:
        """Whether such an array needs no check or change before the program."""
        if not self.is_image:
            return True
        return (
            dtype == U8
            and shape[2] == 3
            and 0 < shape[0] * shape[1] <= self.config.input.max_pixels
        )

    def _program(self, dtype: DType, *passed: tuple[str, DType]) -> Program:
        """The program for these types of the input and of the per-call tensors."""
        with located(self.config.name):
            return self.trace(dtype, dict(passed)).finish()

    def trace(self, dtype: DType, passed: Mapping[str, DType]) -> "Trace":
        padded = {
            axis: Leaf("the padding", (BATCH, axis), BOOL, recipe=Inside(axis))
            for axis in ((ROW, COLUMN) if self.pads else ())
        }
        source = Leaf(
            "the image" if self.is_image else "the input", self.axes, dtype, padded=padded
        )
        trace = Trace(self.config, source, Shapes({source: self.shape}, source), passed)
        for call in self.config.calls:
            with located(call.place):
                trace.run(call)
        return trace


def tensor_label(name: str) -> str:
    return f"tensor {name!r}"


class Trace:
    """The value after each stage, found by running the stages on expressions."""

    def __init__(
        self, config: Config, source: Leaf, shapes: Shapes, passed: Mapping[str, DType]
    ) -> None:
        self.config, self.source, self.shapes = config, source, shapes
        self.values = [load(source)]
        self.tensors: dict[str, Expr] = {}
        for name, tensor in config.tensors.items():
            if tensor.value is None:
                dtype = passed.get(name, tensor.dtype or F32)
                value = load(Leaf(tensor_label(name), tensor.axes, dtype))
                self.tensors[name] = value.to(tensor.dtype or dtype)
            else:
                self.tensors[name] = constant(tensor.value, tensor.axes, tensor_label(name))
        self.axes = dict.fromkeys((*source.axes, ROW, COLUMN, CHANNEL, "feature"))
        self.saved: dict[str, Expr] = {}
        self.checks: list[Check] = []
        self.fused: dict[Expr, list[str]] = {}  # the stages since each value was last in memory
        self.names: dict[Leaf, str] = {}

    def run(self, call: Call) -> None:
        if call.start not in (None, "x", *self.saved):
            raise ConfigError(f"key 'from': {unknown('saved value', call.start, self.saved)}")
        x = self.saved.get(call.start or "x", self.values[-1])
        result = x if call.stage.kind is Kind.GEOMETRY else self._apply(call, x)
        self.values.append(result)
        if call.save in self.tensors:
            raise ConfigError(f"key 'save': {call.save!r} is already a tensor's name")
        if call.save:
            self.saved[call.save] = result

    def _apply(self, call: Call, x: Expr) -> Expr:
        scope = Scope(x, self.tensors | self.saved, call.place)
        subject = x.to(F32) if call.stage.kind is Kind.POINTWISE else scope
        outcome = call.stage.function(subject, **call.arguments)
        result, faults = outcome if isinstance(outcome, Checked) else (outcome, [])
        assert isinstance(result, Expr)
        whole = result if call.stage.kind is Kind.AXES else result.like(x)
        if call.stage.kind is Kind.VALUE:
            # Broadcasting over a misspelt axis would quietly add it to the output.
            for axis in whole.axes:
                if axis not in self.axes:
                    raise ConfigError(f"an operand has an {unknown('axis', axis, self.axes)}")
        self.axes |= dict.fromkeys(whole.axes)
        try:
            self.shapes.sizes(whole)
        except InputError as error:
            raise ConfigError(error.cause) from None
        for fault, message in faults:
            self._check(fault, message, call.place)
        if call.stage.kind is not Kind.AXES:
            whole = into_choices(result, x).like(whole).ordered(whole.axes)
        return self._record(whole, [*self.fused.get(x, []), call.stage.name])

    def _check(self, fault: Expr, message: str, place: str) -> None:
        unknowns = [leaf for leaf in leaves(fault) if leaf.value is None]
        if not unknowns:
            if evaluate(fault, list(fault.axes)).any():
                raise ConfigError(message)
        elif all(leaf.recipe is None and leaf is not self.source for leaf in unknowns):
            self.checks.append(Check(fault, f"{place}: {message}"))

    def _record(self, result: Expr, stages: list[str]) -> Expr:
        """Name the kernels that this stage ends."""
        pending, ended = leaves(result), False
        while pending:
            leaf = pending.pop()
            if isinstance(leaf.recipe, Fold | Product) and leaf not in self.names:
                self.names[leaf], ended = " + ".join(stages), True
                pending += leaves(leaf.recipe[0])
        if not self.config.fused:
            return load(self._store(result, stages[-1]))
        self.fused[result] = [] if ended else stages
        return result

    def _store(self, x: Expr, name: str) -> Leaf:
        leaf = Leaf(
            f"the result of {name}", tuple(x.axes), x.dtype, recipe=x, padded=x.padding(x.axes)
        )
        self.names[leaf] = name
        return leaf

    def finish(self) -> Program:
        x, output = self.values[-1], self.config.output
        result = into_choices(x.to(dtypes.parse(output.dtype)), x)
        transposed = any(call.stage.function is layout.transpose for call in self.config.calls)
        is_image = self.config.input.kind == "image"
        if output.layout or (is_image and not transposed):
            # After a projection, its new axis plays the channel's part.
            others = [a for a in x.axes if a not in (BATCH, ROW, COLUMN) and is_image]
            channel = CHANNEL if CHANNEL in x.axes else next(iter(others), None)
            if channel:
                result = layout.arrange(result, output.layout or "chw", channel)
        leaf = self._store(result, " + ".join([*self.fused.get(x, []), "output"]))
        return Program(self.source, leaf, self.names, self.checks)
