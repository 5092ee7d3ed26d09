"""Where in a config to measure, and the config that gives those values with no rounding."""

from dataclasses import replace

from vispipe import stages
from vispipe.base import dtypes
from vispipe.base.dtypes import F32, U8, DType
from vispipe.base.errors import ConfigError, unknown
from vispipe.config.model import Config, Output, StageCall
from vispipe.expr.graph import BATCH, CHANNEL, COLUMN
from vispipe.plan.plan import Plan
from vispipe.plan.rules import runnable
from vispipe.stages import StageKind

WHOLE = "none"  # in place of an axis
_PADDING_KEYS = ("stack", "pad_to")


class MeasuringPoint:
    """The point after `after` stages of a config; by default where a `normalize` is or belongs."""

    def __init__(self, config: Config, after: int | None = None, axis: str | None = None) -> None:
        self.config = config
        calls = config.calls
        if config.input.kind == "video":
            raise ConfigError('stats measures images and tensors, not kind = "video"')
        collation = Plan(config).collation
        geometry = len(collation.geometry.calls)
        self.after = _usual_place(calls) if after is None else after
        if not geometry <= self.after <= len(calls):
            reason = ", since geometry stages come first" if geometry else ""
            raise ConfigError(f"--after must be from {geometry} to {len(calls)}{reason}")
        following = calls[self.after] if self.after < len(calls) else None
        self.replaces = following if following and following.stage.name == "normalize" else None
        # Where a stage must go to receive the measured values.
        self.position = f"before {following.place}" if following else "as the last stage"
        self._calls = runnable(_measured_calls(config, self.after, self.replaces), collation)
        has_levels = config.input.kind == "image" and collation.dtype == U8
        self.is_pixels = has_levels and all(map(_keeps_pixels, self._calls))
        if self.is_pixels:  # 8-bit values are much quicker to count
            self._calls = [call for call in self._calls if call.stage.name != "cast"]
        self._plan = Plan(self.measuring(F32))
        self.axes = self._plan.example.output.axes
        self.axis = self._usual_axis() if axis is None else axis
        if self.axis != WHOLE and self.axis not in self.axes[1:]:
            raise unknown("axis", self.axis, [*self.axes[1:], WHOLE])
        program = self._plan.example
        for leaf in program.needs:
            if leaf.recipe is None and leaf is not program.source:
                raise ConfigError(
                    f"{config.name}: {leaf.label} has no 'file' or 'values', "
                    "and only Python can pass one"
                )

    def __str__(self) -> str:
        if self.replaces:
            return f"the values that {self.replaces.place} receives"
        previous = self.config.calls[self.after - 1].place if self.after else "reading"
        return f"the values after {previous}"

    def _usual_axis(self) -> str:
        candidates = [CHANNEL]
        if self.replaces and self.replaces.arguments.get("axis"):
            candidates.insert(0, self.replaces.arguments["axis"])
        if self.config.input.kind == "tensor":
            candidates.append(COLUMN)
        return next((axis for axis in candidates if axis != BATCH and axis in self.axes), WHOLE)

    def dtype(self, given: DType = U8) -> DType:
        """Return the type of the measured values, for inputs of this type."""
        given = self._plan.collation.dtype if self._plan.is_image else given
        return self._plan.trace(given, {}).values[-1].dtype

    def measuring(self, dtype: DType) -> Config:
        return replace(self.config, calls=self._calls, output=Output(dtype=dtypes.NAMES[dtype]))


def _usual_place(calls: list[StageCall]) -> int:
    names = [call.stage.name for call in calls]
    if "normalize" in names:
        return len(names) - 1 - names[::-1].index("normalize")
    # A stage after these would change the padding, or find no channels.
    if names[-1:] in (["pad"], ["patches"]) and not calls[-1].start:
        return len(names) - 1
    return len(names)


def _measured_calls(config: Config, after: int, replaces: StageCall | None) -> list[StageCall]:
    calls = config.calls[:after]
    if replaces and replaces.start not in (None, "x"):
        while calls[-1].save != replaces.start:
            calls.pop()
    calls = [_without(call, _PADDING_KEYS) for call in calls]
    # Earlier stages' operands have the padded size, and padding lets all sizes share a batch.
    for call in config.calls[len(calls) :]:
        if call.stage.name == "pad":
            early = _without(call, ("value",))._replace(start=None, save=None)
            geometry = sum(kept.stage.kind is StageKind.GEOMETRY for kept in calls)
            calls.insert(geometry, early)
    return calls


def _without(call: StageCall, keys: tuple[str, ...]) -> StageCall:
    if call.stage.name not in ("pad", "patches", "tiles"):
        return call
    return call._replace(arguments={k: v for k, v in call.arguments.items() if k not in keys})


def _keeps_pixels(call: StageCall) -> bool:
    """Return whether the stage leaves the levels 0 to 255 as they are."""
    if call.start:
        return False
    if call.stage.function is stages.values.cast:
        return not call.save and dtypes.holds(dtypes.parse(call.arguments["to"]), U8)
    only_moves = call.stage.name in ("pad", "patches", "transpose")
    return call.stage.kind is StageKind.GEOMETRY or only_moves
