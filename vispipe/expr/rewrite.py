"""Moves work from the kernels to plan time. Every value keeps its bits."""

from dataclasses import replace

import numpy as np

from vispipe.base.dtypes import BOOL, U8, canonical
from vispipe.expr.evaluate import LEVEL, evaluate
from vispipe.expr.graph import CHANNEL, Expr, Leaf, apply, constant, leaves, nodes

# Tables for more channels than this would not stay in the GPU's cache.
_MAX_TABLES = 16


def _known(node: Expr) -> bool:
    """Whether plan time can list all its values: it is constant, or a function of one byte."""
    used = leaves(node)
    unknown = [leaf for leaf in used if leaf.value is None]
    if len(unknown) != 1:
        return not unknown
    return (
        unknown[0].dtype.itemsize == 1
        and unknown[0].dtype != BOOL
        and all(
            leaf.axes in ((), (CHANNEL,)) and leaf.value.size <= _MAX_TABLES
            for leaf in used
            if leaf.value is not None
        )
    )


def fold(root: Expr) -> Expr:
    """Replace constant parts by their values, and functions of one byte by 256-entry tables."""
    folded: dict[Expr, Expr] = {}
    reached, stack = {root}, [root]
    while stack:
        node = stack.pop()
        if node.args and _known(node) and not _widens_tensor(node):
            folded[node] = _tabulate(node)
        else:
            stack.extend(arg for arg in node.args if arg not in reached)
            reached.update(node.args)
    for node in nodes(root):
        if node in reached and node not in folded:
            folded[node] = replace(node, args=tuple(folded[arg] for arg in node.args))
    return folded[root]


def _widens_tensor(node: Expr) -> bool:
    """Widening is cheaper in the kernel than reading a wider copy, or a table."""
    if node.op != "cast" or node.dtype.itemsize < 4 or node.args[0].dtype.itemsize >= 4:
        return False
    used = leaves(node)
    is_constant = all(leaf.value is not None for leaf in used)
    return any(leaf.axes for leaf in used) if is_constant else node.args[0].op == "load"


def _tabulate(node: Expr) -> Expr:
    used = leaves(node)
    axes = tuple(a for a in node.axes if any(a in x.axes for x in used if x.value is not None))
    byte = next((leaf for leaf in used if leaf.value is None), None)
    if byte is None:
        return constant(evaluate(node, axes), axes)
    levels = constant(np.arange(256, dtype=U8).view(byte.dtype), (LEVEL,))
    loads = [n for n in nodes(node) if n.leaf is byte]
    table = evaluate(substitute(node, dict.fromkeys(loads, levels)), (*axes, LEVEL))
    leaf = Leaf("a table", (*axes, LEVEL), node.dtype, np.ascontiguousarray(canonical(table)))
    return Expr("lookup", (loads[0],), node.dtype, node.axes, leaf)


def substitute(root: Expr, changes: dict[Expr, Expr]) -> Expr:
    new = dict(changes)
    for node in nodes(root):
        if node not in new and any(arg in new for arg in node.args):
            new[node] = replace(node, args=tuple(new.get(arg, arg) for arg in node.args))
    return new.get(root, root)


def into_choices(result: Expr, x: Expr) -> Expr:
    """Turn f(where(m, a, b)) into where(m, f(a), f(b)), if plan time can then evaluate every f.

    This keeps an activation out of the kernel when a clip or a select comes before it.
    """
    if x.op != "where" or _known(x):
        return result
    moved: dict[Expr, Expr] = {}
    stack = [x]
    while stack:
        choice = stack[-1]
        if _known(choice):
            moved[choice] = substitute(result, {x: choice})
            if not _known(moved[choice]):
                return result
        elif choice.op != "where":
            return result
        elif waiting := [side for side in choice.args[1:] if side not in moved]:
            stack.append(waiting[0])
            continue
        else:
            moved[choice] = apply("where", choice.args[0], *(moved[s] for s in choice.args[1:]))
        stack.pop()
    return replace(moved[x], axes=result.axes)
