"""Value expressions: a few exactly defined primitives over tensors with named axes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import BOOL, F32, F64, Array, DType

BATCH, ROW, COLUMN, CHANNEL, FEATURE = "batch", "row", "column", "channel", "feature"


# What each primitive means is in `evaluate`, and each back end has its own spelling of it.
_PREDICATES = {"lt", "le", "eq", "ne"}


@dataclass(frozen=True, eq=False)
class Leaf:
    """A tensor in memory. Its value comes from the config, the call, or `recipe`."""

    label: str
    axes: tuple[str, ...]
    dtype: DType
    value: Array | None = None
    recipe: Expr | Fold | Product | Length | Inside | None = None
    # Axes along which padding follows the image, each with the mask of the image's part.
    padded: Mapping[str, Leaf] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Expr:
    """`op` is a primitive, "cast", "load" (of `leaf`) or "lookup" (of 8 or 16 bits in `leaf`).

    `axes` maps each axis, in order, to the leaves whose sizes must agree along it.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: DType
    axes: Mapping[str, tuple[Leaf, ...]]
    leaf: Leaf | None = None

    def _with(self, op: str, other: Expr | float, swap: bool = False) -> Expr:
        if not isinstance(other, Expr):
            other = constant(np.array(other, self.dtype))
        return apply(op, other, self) if swap else apply(op, self, other)

    def __add__(self, other: Expr | float) -> Expr:
        return self._with("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self._with("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self._with("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self._with("div", other)

    def __radd__(self, other: float) -> Expr:
        return self._with("add", other, swap=True)

    def __rsub__(self, other: float) -> Expr:
        return self._with("sub", other, swap=True)

    def __rmul__(self, other: float) -> Expr:
        return self._with("mul", other, swap=True)

    def __rtruediv__(self, other: float) -> Expr:
        return self._with("div", other, swap=True)

    def __lt__(self, other: Expr | float) -> Expr:
        return self._with("lt", other)

    def __gt__(self, other: Expr | float) -> Expr:
        return self._with("lt", other, swap=True)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def to(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else Expr("cast", (self,), dtype, self.axes)

    def like(self, other: Expr) -> Expr:
        """The same values over `other`'s axes too, and in its order if it has them all."""
        first, second = (other, self) if set(self.axes) <= set(other.axes) else (self, other)
        return replace(self, axes=_merge([first, second]))

    def ordered(self, axes: Iterable[str]) -> Expr:
        return replace(self, axes={axis: self.axes[axis] for axis in axes})

    def is_canonical(self) -> bool:
        """Whether any NaN that this gives is known to be in the stored form already."""
        sources = [self]
        seen: set[Expr] = set()
        while sources:
            node = sources.pop()
            if node.op == "where":
                sources += set(node.args[1:]) - seen  # the paths to a node can be countless
                seen.update(node.args[1:])
            elif node.op == "cast" and dtypes.is_narrow(node.dtype):
                continue
            elif node.leaf and (node.leaf.value is not None or isinstance(node.leaf.recipe, Expr)):
                continue  # `constant`, or the step that stored them, has made them canonical
            else:
                return not dtypes.is_float(self.dtype)
        return True

    def inside(self, axis: str) -> Leaf | None:
        """The mask of the image's part of `axis`, if padding follows it."""
        for leaf in self.axes[axis]:
            if axis in leaf.padded:
                return leaf.padded[axis]
        return None

    def padding(self, axes: Iterable[str]) -> dict[str, Leaf]:
        """Return the mask of `inside` for each of these axes that is padded."""
        return {axis: mask for axis in axes if (mask := self.inside(axis))}


class Fold(NamedTuple):
    """`of`, reduced along `axis` by a balanced tree of the primitive `op`."""

    of: Expr
    axis: str
    op: str
    identity: Array


class Product(NamedTuple):
    """The matrix product of two dense f32 tensors: [..., k] by [k, n]."""

    left: Expr
    right: Expr


class Length(NamedTuple):
    """The number of elements along an axis of `of`."""

    of: Expr
    axis: str


class Inside(NamedTuple):
    """Which positions along a padded axis show the image, or which output rows are not padding."""

    axis: str


def load(leaf: Leaf) -> Expr:
    return Expr("load", (), leaf.dtype, dict.fromkeys(leaf.axes, (leaf,)), leaf)


def constant(value: Array, axes: tuple[str, ...] = (), label: str = "a constant") -> Expr:
    """Return an expression for an array, which has one dimension for each name in `axes`."""
    dense = np.asarray(dtypes.canonical(value), order="C")
    return load(Leaf(label, axes, value.dtype, dense))


def apply(op: str, *args: Expr) -> Expr:
    dtype = BOOL if op in _PREDICATES else args[-1].dtype
    most_axes_first = sorted(args, key=lambda arg: -len(arg.axes))
    return Expr(op, args, dtype, _merge(most_axes_first))


def where(mask: Expr, then: Expr | float, otherwise: Expr | float) -> Expr:
    """Both sides have one type; a plain number is an f32."""
    sides = (s if isinstance(s, Expr) else constant(np.array(s, F32)) for s in (then, otherwise))
    return apply("where", mask, *sides)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """Compare two values of one type, narrow floats included."""
    if dtypes.is_narrow(a.dtype):
        a, b = a.to(F32), b.to(F32)
    swapped = {"gt": "lt", "ge": "le"}
    return apply(swapped[op], b, a) if op in swapped else apply(op, a, b)


def common_type(x: Expr, *operands: Expr) -> DType:
    """The type in which to choose among `operands`: that of `x` if they all fit it.

    Otherwise f32, unless that would harm an operand and another operand's type holds them all.
    A config's decimals are not evidence for f64.
    """

    def fit(operand: Expr, dtype: DType) -> bool:
        value = value_of(operand)
        return dtypes.holds(dtype, operand.dtype) if value is None else dtypes.fits(value, dtype)

    candidates = [x.dtype, F32]
    for operand in operands:
        is_decimal = operand.dtype == F64 and value_of(operand) is not None
        if not is_decimal:
            candidates.append(operand.dtype)
    for dtype in candidates:
        if all(fit(operand, dtype) for operand in operands):
            return dtype
    return F32


def value_of(x: Expr) -> Array | None:
    """The array, if `x` is a tensor or number straight from the config."""
    return x.leaf.value if x.op == "load" and x.leaf else None


def nodes(root: Expr, skip: Container[Expr] = ()) -> Iterator[Expr]:
    """Yield every node once, arguments first, without entering those in `skip`.

    It does not recurse, since chains can be long.
    """
    done: set[Expr] = set()
    stack = [root]
    while stack:
        node = stack[-1]
        if node in done or node in skip:
            stack.pop()
        elif waiting := [arg for arg in node.args if arg not in done and arg not in skip]:
            stack.extend(reversed(waiting))
        else:
            done.add(stack.pop())
            yield node


def leaves(root: Expr) -> list[Leaf]:
    return list(dict.fromkeys(node.leaf for node in nodes(root) if node.leaf))


def substitute(root: Expr, among: Iterable[Expr], changes: Mapping[Expr, Expr]) -> Expr:
    """Return `root` with the changes made in the nodes `among`, which come arguments first."""
    new = dict(changes)
    for node in among:
        if node not in new and any(arg in new for arg in node.args):
            new[node] = replace(node, args=tuple(new.get(arg, arg) for arg in node.args))
    return new.get(root, root)


def _merge(parts: list[Expr]) -> dict[str, tuple[Leaf, ...]]:
    """Return the axes of all the parts, in their order but with `batch` first."""
    merged: dict[str, tuple[Leaf, ...]] = {}
    if any(BATCH in part.axes for part in parts):
        merged[BATCH] = ()
    for part in parts:
        for axis, owners in part.axes.items():
            merged[axis] = tuple(dict.fromkeys(merged.get(axis, ()) + owners))
    return merged
