"""The steps that a back end runs: one for each result of an expression that goes to memory."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import F32
from vispipe.expr.evaluate import Schedule
from vispipe.expr.graph import Expr, Fold, Leaf, Product, nodes
from vispipe.expr.large_tables import TableRule, with_large_tables
from vispipe.expr.rewrite import Rewriter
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
    # Whether it only makes a tensor dense for a matrix product, which it may be already.
    only_packs: bool = False
    _tabulated: dict[TableRule, "Step"] = field(default_factory=dict, init=False, repr=False)

    @property
    def reduced_axis(self) -> str | None:
        return self.reduce.axis if self.reduce else None

    def tabulated(self, rule: TableRule) -> "Step":
        """Return the step with the large tables that a rule allows. They are filled only once."""
        if rule not in self._tabulated:
            self._tabulated[rule] = replace(self, value=with_large_tables(self.value, rule))
        return self._tabulated[rule]


@dataclass(frozen=True, eq=False)
class Multiply:
    """`target` = `left` [..., k] times `right` [k, n], all dense f32. NaNs become canonical."""

    name: str
    target: Leaf
    left: Leaf
    right: Leaf


class Check(NamedTuple):
    """A condition on per-call tensors that no element may meet."""

    fault: Schedule
    message: str
    reads: Collection[Leaf]  # those tensors


class Program:
    """The steps that compute `output` from `source`, and the checks on the tensors they read."""

    def __init__(
        self,
        source: Leaf,
        output: Leaf,
        names: Mapping[Leaf, str],
        checks: list[Check],
        rewriter: Rewriter | None = None,
    ) -> None:
        self.source = source
        self.output = output
        lowering = _Lowering(output, names, rewriter or Rewriter())
        self.steps = lowering.steps
        self.needs = lowering.needs
        self.checks = [check for check in checks if set(self.needs).issuperset(check.reads)]
        self.shapes = lru_cache(maxsize=256)(self._shapes)

    def _shapes(self, *given: tuple[Leaf, PartialShape]) -> Shapes:
        """Return every tensor's shape, or raise InputError if the given ones do not suit."""
        shapes = Shapes(dict(given), self.source)
        for step in self.steps:
            shapes.of(step.target)
        return shapes


class _Lowering:
    """Finds the steps that fill a leaf, in the order in which they run.

    Its methods yield the leaves that must be filled first, since recursion would go too deep.
    """

    def __init__(self, output: Leaf, names: Mapping[Leaf, str], rewriter: Rewriter) -> None:
        self.steps: list[Step | Multiply] = []
        # What the steps read, other than constants and each other's results.
        self.needs: list[Leaf] = []
        self._output = output
        self._names = names
        self._fold = rewriter.fold
        self._ready: set[Expr] = set()  # nodes whose leaves are all filled
        seen = {output}
        stack = [self._lower(output)]
        while stack:
            leaf = next(stack[-1], None)
            if leaf is None:
                stack.pop()
            elif leaf not in seen and leaf.value is None:
                seen.add(leaf)
                stack.append(self._lower(leaf))

    def _lower(self, leaf: Leaf) -> Iterator[Leaf]:
        name = self._names.get(leaf, leaf.label)
        match leaf.recipe:
            case Expr(leaf=Leaf(recipe=Product(left, right)) as product) as whole if (
                leaf is self._output and _is_plain_load(whole) and not _is_short(right)
            ):
                name = f"{self._names.get(product, product.label)} + {name}"
                yield from self._product(name, leaf, left, right)
            case Expr() as whole:
                yield from self._step(name, leaf, whole)
            case Fold() as reduction:
                yield from self._step(name, leaf, reduction.of, reduction)
            case Product(left, right):
                yield from self._product(name, leaf, left, right)
            case _:
                self.needs.append(leaf)

    def _step(
        self,
        name: str,
        target: Leaf,
        frame: Expr,
        reduce: Fold | None = None,
        only_packs: bool = False,
    ) -> Iterator[Leaf]:
        value = self._fold(frame)
        for node in nodes(value, self._ready):
            if node.leaf:
                yield node.leaf
            self._ready.add(node)
        self.steps.append(Step(name, target, frame, value, reduce, only_packs))

    def _product(self, name: str, target: Leaf, left: Expr, right: Expr) -> Iterator[Leaf]:
        inner, new = right.axes
        if _is_short(right):
            # A tile would be nearly empty. Up to three terms, a tree adds in order too.
            terms = (left * right + 0).ordered([*left.axes, new])
            yield from self._step(name, target, terms, Fold(terms, inner, "add", np.zeros((), F32)))
            return
        dense = []
        for x in (left, right):
            folded = self._fold(x)
            leaf = folded.leaf if folded.op == "load" else None
            if not leaf or leaf.value is None or leaf.axes != tuple(x.axes):
                leaf = Leaf(name, tuple(x.axes), x.dtype, recipe=x)
                yield from self._step(f"operand of {name}", leaf, x, only_packs=_is_plain_load(x))
            dense.append(leaf)
        self.steps.append(Multiply(name, target, *dense))


def _is_plain_load(x: Expr) -> bool:
    """Return whether `x` is a leaf as it lies: with its axes in order, and stretched along none."""
    if x.op != "load" or not x.leaf:
        return False
    return list(x.axes.items()) == [(axis, (x.leaf,)) for axis in x.leaf.axes]


def _is_short(matrix: Expr) -> bool:
    """Return whether a matrix [k, n] is a constant whose k is at most 3."""
    inner = next(iter(matrix.axes))
    owner = matrix.axes[inner][0]
    return owner.value is not None and 0 < owner.value.shape[owner.axes.index(inner)] <= 3
