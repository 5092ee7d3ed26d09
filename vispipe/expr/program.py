"""The steps that a back end runs: one for each result of an expression that goes to memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import F32
from vispipe.expr.graph import Expr, Fold, Leaf, Product, leaves
from vispipe.expr.rewrite import fold
from vispipe.expr.shapes import PartialShape, Shapes

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Step:
    """Evaluate `value` over the axes of `frame` into the dense `target`, reducing if asked."""

    name: str
    target: Leaf
    frame: Expr
    value: Expr
    reduce: Fold | None = None


@dataclass(frozen=True, eq=False)
class Multiply:
    """`target` = `left` [..., k] times `right` [k, n], all dense f32."""

    name: str
    target: Leaf
    left: Leaf
    right: Leaf


class Check(NamedTuple):
    """A condition on per-call tensors that no element may meet."""

    fault: Expr
    message: str


class Program:
    def __init__(
        self, source: Leaf, output: Leaf, names: Mapping[Leaf, str], checks: list[Check]
    ) -> None:
        self.source, self.output, self.checks = source, output, checks
        self.steps: list[Step | Multiply] = []
        # What the steps read, other than constants and each other's results.
        self.needs: list[Leaf] = []
        self._names = names
        self._seen: set[Leaf] = set()
        self._lower(output)
        self.shapes = lru_cache(maxsize=256)(self._shapes)

    def _shapes(self, *given: tuple[Leaf, PartialShape]) -> Shapes:
        """Raises InputError if the shapes do not suit the stages."""
        shapes = Shapes(dict(given), self.source)
        for step in self.steps:
            shapes.of(step.target)
        return shapes

    def _lower(self, leaf: Leaf) -> None:
        if leaf in self._seen or leaf.value is not None:
            return
        self._seen.add(leaf)
        name = self._names.get(leaf, "")
        match leaf.recipe:
            case Expr() as whole:
                self._step(name, leaf, whole)
            case Fold() as reduction:
                self._step(name, leaf, reduction.of, reduction)
            case Product(left, right):
                self._product(name, leaf, left, right)
            case _:
                self.needs.append(leaf)

    def _step(self, name: str, target: Leaf, frame: Expr, reduce: Fold | None = None) -> None:
        value = fold(frame)
        for leaf in leaves(value):
            self._lower(leaf)
        self.steps.append(Step(name, target, frame, value, reduce))

    def _product(self, name: str, target: Leaf, left: Expr, right: Expr) -> None:
        inner, new = right.axes
        if _is_short(right):
            # A tile would be nearly empty. Up to three terms, a tree adds in order too.
            terms = (left * right + 0).ordered([*left.axes, new])
            self._step(name, target, terms, Fold(terms, inner, "add", np.zeros((), F32)))
            return
        self.steps.append(Multiply(name, target, self._dense(name, left), self._dense(name, right)))

    def _dense(self, name: str, x: Expr) -> Leaf:
        folded = fold(x)
        leaf = folded.leaf if folded.op == "load" else None
        if leaf and leaf.value is not None and leaf.axes == tuple(x.axes):
            return leaf
        leaf = Leaf(name, tuple(x.axes), x.dtype, recipe=x)
        self._step(f"operand of {name}", leaf, x)
        return leaf


def _is_short(matrix: Expr) -> bool:
    inner = next(iter(matrix.axes))
    owner = matrix.axes[inner][0]
    return owner.value is not None and 0 < owner.value.shape[owner.axes.index(inner)] <= 3
