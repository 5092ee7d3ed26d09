"""Replaces costly functions of one 16-bit value by tables of their 65,536 results.

Such a table takes milliseconds to fill, and only some devices have quick memory for it. So a back
end asks for this rewrite when a tensor is large enough, where `Rewriter` works at plan time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vispipe.expr.evaluate import LEVEL, evaluate
from vispipe.expr.graph import Expr, Leaf, constant, load, nodes, substitute

LARGE_TABLE = 1 << 16  # its entries


class TableRule(NamedTuple):
    """When large tables pay on a device."""

    max_bytes: int  # of one expression's tables together
    cost: Callable[[Expr], int]  # of an operation
    lookup_cost: int  # a part must cost more than this


def with_large_tables(root: Expr, rule: TableRule) -> Expr:
    """Return a folded expression, with lookups for the largest parts that the rule allows."""
    order = list(nodes(root))
    arguments = _lone_arguments(order)
    tables: dict[Expr, Expr] = {}
    free_bytes = rule.max_bytes
    needed = {root}
    for node in reversed(order):
        if node not in needed:
            continue
        argument = arguments.get(node)
        size = LARGE_TABLE * node.dtype.itemsize
        if argument and size <= free_bytes:
            part = list(nodes(node, {argument}))
            if sum(rule.cost(inner) for inner in part if inner.args) > rule.lookup_cost:
                tables[node] = _table(node, part, argument)
                free_bytes -= size
                needed.add(argument)
                continue
        needed.update(node.args)
    if not tables:
        return root

    new: dict[Expr, Expr] = {}
    for node in filter(needed.__contains__, order):
        if node in tables:
            level = new[arguments[node]]
            new[node] = Expr("lookup", (level,), node.dtype, node.axes, tables[node].leaf)
        else:
            new[node] = replace(node, args=tuple(new[arg] for arg in node.args))
    return new[root]


def _lone_arguments(order: list[Expr]) -> dict[Expr, Expr]:
    """Map each node that is a function of one 16-bit value to the earliest such value."""
    arguments: dict[Expr, Expr] = {}
    first_loads: dict[object, Expr] = {}  # a leaf may have several loads
    for node in order:
        if node.leaf:
            continue
        varying = set()
        for arg in node.args:
            if arg.op == "load" and arg.leaf:
                if arg.leaf.axes or arg.leaf.value is None:
                    varying.add(first_loads.setdefault(arg.leaf, arg))
            else:
                varying.add(arguments.get(arg, arg))
        if len(varying) == 1 and (argument := varying.pop()).dtype.itemsize == 2:
            arguments[node] = argument
    return arguments


def _table(node: Expr, part: list[Expr], argument: Expr) -> Expr:
    """Return a node's value for each bit pattern of its argument [65536], as a constant."""
    patterns = np.arange(LARGE_TABLE, dtype=np.uint16).view(argument.dtype)
    levels = load(Leaf("the levels", (LEVEL,), argument.dtype, patterns))
    changes = {argument: levels}
    if argument.op == "load":
        changes |= {inner: levels for inner in part if inner.leaf is argument.leaf}
    return constant(evaluate(substitute(node, part, changes), (LEVEL,)), (LEVEL,), "a table")
