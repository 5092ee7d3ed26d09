"""Runs a config's value stages on expressions, and so finds its program."""

import logging
from collections.abc import Mapping

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import BOOL, F32, DType
from vispipe.base.errors import ConfigError, InputError, unknown
from vispipe.config.model import Config, StageCall
from vispipe.expr.evaluate import Schedule, evaluate
from vispipe.expr.graph import (
    BATCH,
    CHANNEL,
    COLUMN,
    FEATURE,
    ROW,
    Expr,
    Fold,
    Inside,
    Leaf,
    Product,
    constant,
    load,
    nodes,
    where,
)
from vispipe.expr.lossy_casts import is_lossy_cast
from vispipe.expr.program import Check, Program
from vispipe.expr.rewrite import Rewriter
from vispipe.expr.shapes import Shapes
from vispipe.stages import Checked, Scope, StageKind, layout


def tensor_label(name: str) -> str:
    return f"tensor {name!r}"


class Trace:
    """The value after each stage, found by running the stages on expressions."""

    def __init__(
        self, config: Config, source: Leaf, shapes: Shapes, passed: Mapping[str, DType]
    ) -> None:
        self.config = config
        self.source = source
        self.shapes = shapes
        self.values = [load(source)]
        self.tensors: dict[str, Expr] = {}
        for name, tensor in config.tensors.items():
            if tensor.value is None:
                dtype = passed.get(name, tensor.dtype or F32)
                value = load(Leaf(tensor_label(name), tensor.axes, dtype))
                self.tensors[name] = value.to(tensor.dtype or dtype)
            else:
                self.tensors[name] = constant(tensor.value, tensor.axes, tensor_label(name))
        self.axes = dict.fromkeys((*source.axes, ROW, COLUMN, CHANNEL, FEATURE))
        self.saved: dict[str, Expr] = {}
        self.checks: list[Check] = []
        self.fused: dict[Expr, list[str]] = {}  # the stages since each value was last in memory
        self.names: dict[Leaf, str] = {}
        # With these two, a stage costs as much as its own nodes, however many came before.
        self.rewriter = Rewriter()
        self.earlier: set[Expr] = set()

    def run(self, call: StageCall) -> None:
        if call.start not in (None, "x", *self.saved):
            raise ConfigError(f"key 'from': {unknown('saved value', call.start, self.saved)}")
        x = self.saved.get(call.start or "x", self.values[-1])
        result = x if call.stage.kind is StageKind.GEOMETRY else self._apply(call, x)
        self.values.append(result)
        if call.save in self.tensors:
            raise ConfigError(f"key 'save': {call.save!r} is already a tensor's name")
        if call.save:
            self.saved[call.save] = result

    def _apply(self, call: StageCall, x: Expr) -> Expr:
        scope = Scope(x, self.tensors | self.saved, call.place)
        subject = x.to(F32) if call.stage.kind is StageKind.POINTWISE else scope
        outcome = call.stage.function(subject, **call.arguments)
        result, faults = outcome if isinstance(outcome, Checked) else (outcome, [])
        assert isinstance(result, Expr)
        whole = result if call.stage.kind is StageKind.AXES else result.like(x)
        if call.stage.kind is StageKind.VALUE:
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
        if call.stage.kind is not StageKind.AXES:
            moved = self.rewriter.into_choices(result, x, self.earlier)
            whole = moved.like(whole).ordered(whole.axes)
        self.rewriter.fold(whole)  # later stages then start from this one's tables
        return self._record(whole, [*self.fused.get(x, []), call.stage.name])

    def _check(self, fault: Expr, message: str, place: str) -> None:
        unknowns = self.rewriter.dependence(fault).unknowns
        if not unknowns:
            if evaluate(self.rewriter.fold(fault), list(fault.axes)).any():
                raise ConfigError(message)
        elif all(leaf.recipe is None and leaf is not self.source for leaf in unknowns):
            schedule = Schedule(self.rewriter.fold(fault), tuple(fault.axes))
            self.checks.append(Check(schedule, f"{place}: {message}", unknowns))

    def _record(self, result: Expr, stages: list[str]) -> Expr:
        """Name the kernels that this stage ends."""
        pending = [result]
        ended = False
        while pending:
            for node in nodes(pending.pop(), self.earlier):
                self.earlier.add(node)
                leaf = node.leaf
                if not leaf or leaf in self.names:
                    continue
                if isinstance(leaf.recipe, Fold | Product | Expr) and BATCH in leaf.axes:
                    self.names[leaf] = " + ".join(stages)
                    ended = True
                    pending.append(leaf.recipe if isinstance(leaf.recipe, Expr) else leaf.recipe[0])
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

    def listed_bands(self) -> dict[int, str]:
        """Return each length of the operands along the source's channels, with its first stage."""
        lengths: dict[int, str] = {}
        for call, value in zip(self.config.calls, self.values[1:], strict=True):
            owners = value.axes.get(CHANNEL, ())
            for leaf in owners if self.source in owners else ():
                length = self.shapes.of(leaf)[leaf.axes.index(CHANNEL)]
                if length and length > 1:
                    lengths.setdefault(length, call.place)
        return lengths

    def finish(self, has_padding_rows: bool) -> Program:
        """Return the program, which ends with the output's cast, padding and order of axes."""
        x = self.values[-1]
        output = self.config.output
        stages = self.fused.get(x, [])
        flat = x.leaf if x.op == "load" and x.leaf and self.config.fused else None
        if flat and isinstance(flat.recipe, Expr) and tuple(x.axes) == flat.axes:
            x = flat.recipe  # patches go straight to the output
            stages = [self.names[flat]]
        else:
            flat = None
        dtype = dtypes.parse(output.dtype)
        if self.config.is_retyped and is_lossy_cast(dtype, x, self.rewriter):
            logging.getLogger("vispipe").warning(
                "the output type %s holds only whole numbers from %d to %d, so it will lose much "
                "of what the stages compute; a float type such as bf16 or f32 keeps it",
                output.dtype,
                *dtypes.limits(dtype),
            )
        result = self.rewriter.into_choices(x.to(dtype), x, self.earlier)
        if has_padding_rows:
            is_real = load(Leaf("the padding rows", (BATCH,), BOOL, recipe=Inside(BATCH)))
            filler = np.full((), self.config.filler, dtype)
            result = where(is_real, result, constant(filler)).like(result)
        functions = {call.stage.function for call in self.config.calls}
        is_image = self.config.input.kind != "tensor"
        is_arranged = output.layout or (is_image and layout.transpose not in functions)
        if output.layout == "strip":
            result = result.ordered([CHANNEL, ROW, BATCH, COLUMN])
        elif is_arranged and layout.patches not in functions:
            # After a projection, its new axis plays the channel's part.
            others = [a for a in x.axes if a not in (BATCH, ROW, COLUMN) and is_image]
            channel = CHANNEL if CHANNEL in x.axes else next(iter(others), None)
            if channel:
                result = layout.arrange(result, output.layout or "chw", channel)
        leaf = Leaf("the output", flat.axes if flat else tuple(result.axes), dtype, recipe=result)
        self.names[leaf] = " + ".join([*stages, "output"])
        return Program(self.source, leaf, self.names, self.checks, self.rewriter)
