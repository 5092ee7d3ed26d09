"""Moves work from the kernels to plan time. Every value keeps its bits."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import BOOL, U8
from vispipe.base.errors import ConfigError, shape_text
from vispipe.expr.evaluate import LEVEL, evaluate
from vispipe.expr.graph import BATCH, CHANNEL, Expr, Leaf, apply, constant, load, nodes, substitute

# Tables for more channels than this would not stay in the GPU's cache.
_MAX_TABLES = 16
# Each choice gets its own copy of a function, and a `select` can double their number.
_MAX_CHOICES = 16
# A function of more nodes than this is worth a launch of its own for a short per-call tensor.
_CHEAP_NODES = 16
MAX_CONSTANT = 1 << 28


class Dependence(NamedTuple):
    """What an expression reads."""

    unknowns: Mapping[Leaf, Expr]  # the leaves that only a call fills, each with its first load
    lengths: Mapping[str, int]  # of the stored tensors, broadcast together

    @property
    def is_known(self) -> bool:
        """Whether plan time can list all its values: it is constant, or a function of one byte."""
        if len(self.unknowns) != 1:
            return not self.unknowns
        (leaf,) = self.unknowns
        is_byte = leaf.dtype.itemsize == 1 and leaf.dtype != BOOL
        return is_byte and all(
            axis == CHANNEL and length <= _MAX_TABLES for axis, length in self.lengths.items()
        )

    @property
    def axes(self) -> set[str]:
        axes = set(self.lengths)
        for leaf in self.unknowns:
            axes.update(leaf.axes)
        return axes

    @property
    def is_few(self) -> bool:
        """Whether it has far fewer values than a batch: it is known, or one line's worth."""
        return self.is_known or (BATCH not in self.axes and len(self.axes - {CHANNEL}) <= 1)

    def joined(self, other: "Dependence") -> "Dependence":
        """Return what a node reads, if its arguments read this and `other`."""
        if other is self or not (other.unknowns or other.lengths):
            return self
        lengths = {a: max(n, self.lengths.get(a, 0)) for a, n in other.lengths.items()}
        unknowns = {**other.unknowns, **self.unknowns}
        return Dependence(unknowns, {**self.lengths, **lengths})


class Rewriter:
    """Rewrites expressions that share nodes, and remembers each node so that it is visited once."""

    def __init__(self) -> None:
        self._dependences: dict[Expr, Dependence] = {}
        self._folded: dict[Expr, Expr] = {}
        self._listed: dict[Expr, Expr] = {}  # a known node's values, as a constant

    def dependence(self, root: Expr) -> Dependence:
        dependences = self._dependences
        for node in nodes(root, dependences):
            if not node.leaf:
                dependences[node] = dependences[node.args[0]]
                for arg in node.args[1:]:
                    dependences[node] = dependences[node].joined(dependences[arg])
            elif node.leaf.value is None:
                dependences[node] = Dependence({node.leaf: node}, {})
            else:
                lengths = zip(node.leaf.axes, node.leaf.value.shape, strict=True)
                dependences[node] = Dependence({}, dict(lengths))
        return dependences[root]

    def fold(self, root: Expr) -> Expr:
        """Replace constant parts by their values, and functions of one byte by 256-entry tables."""
        folded = self._folded
        stack = [root]
        while stack:
            node = stack[-1]
            if node in folded:
                stack.pop()
            elif node.args and self.dependence(node).is_known and not self._widens_tensor(node):
                folded[node] = self._tabulate(node)
            elif waiting := [arg for arg in node.args if arg not in folded]:
                stack.extend(reversed(waiting))
            else:
                folded[node] = replace(node, args=tuple(folded[arg] for arg in node.args))
        return folded[root]

    def _widens_tensor(self, node: Expr) -> bool:
        """Whether this is a widening cast, which costs the kernel less than a wider copy would."""
        if node.op != "cast" or node.dtype.itemsize < 4 or node.args[0].dtype.itemsize >= 4:
            return False
        unknowns, lengths = self.dependence(node)
        if unknowns:
            return node.args[0].op == "load"
        return bool(lengths)

    def _tabulate(self, node: Expr) -> Expr:
        """Return a known node as a constant, or as a lookup of the one byte that it reads."""
        unknowns, lengths = self.dependence(node)
        if math.prod(lengths.values()) > MAX_CONSTANT:
            raise ConfigError(
                f"its operands combine to the shape {shape_text(lengths.values())}; "
                f"the limit is {MAX_CONSTANT:,} elements"
            )
        unlisted = list(nodes(node, self._listed))
        changes: dict[Expr, Expr] = {}
        for inner in unlisted:
            changes |= {arg: self._listed[arg] for arg in inner.args if arg in self._listed}
        axes = tuple(axis for axis in node.axes if axis in lengths)
        for byte in unknowns:
            levels = constant(np.arange(256, dtype=U8).view(byte.dtype), (LEVEL,))
            changes |= {inner: levels for inner in unlisted if inner.leaf is byte}
            axes += (LEVEL,)
        values = evaluate(substitute(node, unlisted, changes), axes)
        listed = self._listed[node] = constant(values, axes, "a table")
        if not unknowns:
            return listed
        return Expr("lookup", tuple(unknowns.values()), node.dtype, node.axes, listed.leaf)

    def into_choices(self, result: Expr, x: Expr, earlier: Container[Expr]) -> Expr:
        """Turn f(where(m, a, b)) into where(m, f(a), f(b)), if a, b and f have few values.

        This keeps an activation out of the kernel when a clip or a select comes before it.
        The nodes of f are those of `result` that are not among the `earlier` ones, as `x` is.
        """
        if x.op != "where" or self.dependence(x).is_known:
            return result
        function = list(nodes(result, earlier))
        moved: dict[Expr, Expr] = {}
        stack = [x]
        while stack:
            choice = stack[-1]
            if len(stack) + len(moved) >= 2 * _MAX_CHOICES:  # n choices have n - 1 forks
                return result
            if self.dependence(choice).is_few:
                moved[choice] = self._applied(result, function, x, choice)
                if not self.dependence(moved[choice]).is_few:
                    return result
            elif choice.op != "where":
                return result
            elif waiting := [side for side in choice.args[1:] if side not in moved]:
                stack.append(waiting[0])
                continue
            else:
                mask, then, otherwise = choice.args
                moved[choice] = apply("where", mask, moved[then], moved[otherwise])
            stack.pop()
        return replace(moved[x], axes=result.axes)

    def _applied(self, result: Expr, function: list[Expr], x: Expr, choice: Expr) -> Expr:
        """Return f(choice). If that is costly and needs a call's tensor, a step stores it first."""
        is_costly = len(function) > _CHEAP_NODES
        if choice.leaf and isinstance(choice.leaf.recipe, Expr):  # one step serves all the stages
            choice = choice.leaf.recipe
            is_costly = True
        value = substitute(result, function, {x: choice})
        reads = self.dependence(value)
        if reads.is_known or not is_costly:
            return value
        axes = tuple(axis for axis in value.axes if axis in reads.axes)
        return load(Leaf("per-call operand", axes, value.dtype, recipe=value.ordered(axes)))
