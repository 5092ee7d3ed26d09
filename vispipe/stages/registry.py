"""The table of stages, and the operands that their keys can name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from vispipe.base.dtypes import F64, I64, NAMES, U64, Array
from vispipe.base.errors import ConfigError, shape_text, unknown
from vispipe.base.schema import located, parameters, squash
from vispipe.expr.graph import BATCH, Expr, constant
from vispipe.geometry.views import MAX_SIDE

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")
# msgspec reads this type. It must pass a list's items unchecked, since `literal` checks them.
Operand = bool | int | float | str | list[Any]
# Not tuple[T, T]: msgspec 0.23 crashes on a fixed tuple in a union with a bounded number.
Two = Annotated[tuple[T, ...], msgspec.Meta(min_length=2, max_length=2)]
Three = Annotated[tuple[T, ...], msgspec.Meta(min_length=3, max_length=3)]
Side = Annotated[int, msgspec.Meta(gt=0, le=MAX_SIDE)]
Count = Annotated[int, msgspec.Meta(gt=0, le=1024)]
MAX_INTEGER = (1 << 63) - 1  # geometry is worked out in i64

_REAL = (int, float, np.integer, np.floating, np.bool_)


class StageKind(Enum):
    """What a stage works on. The values head the sections of docs/stages.md."""

    GEOMETRY = "Geometry"  # takes a View
    VALUE = "Types and operands"  # takes a Scope, and works element by element
    POINTWISE = "Functions"  # takes an f32 Expr
    AXES = "Reductions, products and order"  # takes a Scope, and may drop or move axes


class Stage(NamedTuple):
    name: str
    kind: StageKind
    function: Callable[..., Any]

    @property
    def keys(self) -> dict[str, inspect.Parameter]:
        return parameters(self.function)

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""


class Checked(NamedTuple):
    """A stage's result, with conditions that no element may meet and the message for each."""

    value: Expr
    faults: list[tuple[Expr, str]]


STAGES: dict[str, Stage] = {}
SPELLINGS: dict[str, Stage] = {}


def stage(kind: StageKind, *synonyms: str) -> Callable[[Function], Function]:
    """Register a function under its name, less any trailing underscore."""

    def register(function: Function) -> Function:
        name = function.__name__.rstrip("_")
        STAGES[name] = Stage(name, kind, function)
        SPELLINGS.update({squash(word): STAGES[name] for word in (name, *synonyms)})
        return function

    return register


def find(op: str) -> Stage:
    if squash(op) not in SPELLINGS:
        raise unknown("op", op, STAGES)
    return SPELLINGS[squash(op)]


def rules_in(module: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """Return the rules among a module's globals: its own functions that have keyword-only keys."""
    return {
        name.replace("_", "-"): rule
        for name, rule in module.items()
        if getattr(rule, "__module__", "") == module["__name__"] and parameters(rule)
    }


def check_keys(name: str, rule: Callable[..., Any], given: Collection[str]) -> None:
    """Refuse a key that a rule does not take, or the lack of one that it needs."""
    known = parameters(rule)
    required = {key for key, parameter in known.items() if parameter.default is parameter.empty}
    if not required <= set(given) <= set(known):
        takes = ", ".join(repr(key) if key in required else f"{key!r} (optional)" for key in known)
        raise ConfigError(f"the {name} takes the keys {takes}")


def literal(value: Any) -> Array:
    """Return a config's numbers as an array in the shape of their lists.

    Its type is bool, i64, u64 or f64, so that 64-bit integers are unharmed. An array of one of our
    types keeps that.
    """
    if isinstance(value, np.ndarray) and value.dtype in NAMES:
        return value.copy()
    try:
        numbers = np.array(value, dtype=object)
    except ValueError:  # arrays of several shapes in one list
        numbers = np.array(None)
    kinds = {type(number) for number in numbers.flat}
    if not all(issubclass(kind, _REAL) for kind in kinds):
        raise ConfigError("expected numbers, in lists of equal length")
    if kinds == {bool}:
        return numbers.astype(bool)
    if kinds == {int}:
        for dtype in (I64, U64):
            if all(np.iinfo(dtype).min <= n <= np.iinfo(dtype).max for n in numbers.flat):
                return numbers.astype(dtype)
    try:
        return numbers.astype(F64)
    except OverflowError:
        raise ConfigError("a number is too large for any type") from None


@dataclass(frozen=True)
class Scope:
    """A value stage's input `x`, and the tensors and saved values that it may name."""

    x: Expr
    names: Mapping[str, Expr]
    place: str  # where the stage is in the config, for messages

    def axis(self, name: str) -> str:
        """Return the name, or raise ConfigError if a stage cannot work along that axis."""
        if name == BATCH:
            raise ConfigError("cannot work along 'batch': a result must not depend on its batch")
        if name not in self.x.axes:
            raise unknown("axis", name, [axis for axis in self.x.axes if axis != BATCH])
        return name

    def operand(self, key: str, value: Operand, axis: str) -> Expr:
        """Return the expression for a key's value: a number, a list along `axis`, or a name."""
        with located(f"key {key!r}"):
            if isinstance(value, str):
                names = {**self.names, "x": self.x}
                if value not in names:
                    raise unknown("name", value, names)
                return names[value]
            array = literal(value)
            if array.ndim > 1:
                raise ConfigError(
                    f"a list has one axis, not shape {shape_text(array.shape)}; "
                    "declare it under [tensors] and give its name"
                )
            axes = (self.axis(axis),) if array.ndim else ()
            return constant(array, axes, f"key {key!r} of {self.place}")
