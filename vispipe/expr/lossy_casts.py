"""Judges whether the cast to an output type would lose the values that the stages compute."""

from vispipe.base.dtypes import U8, DType, fits, holds, is_float
from vispipe.expr.graph import Expr, Fold, Product
from vispipe.expr.rewrite import Rewriter

_ROUNDING = {"floor", "ceil", "rint"}
# From whole numbers that are not negative, these make more of them.
_KEEPING = {"where", "cast", "add", "mul", "abs", "min", "max"}


def is_lossy_cast(dtype: DType, x: Expr, rewriter: Rewriter) -> bool:
    """Return whether `dtype` is not a float, and `x` may have fractions or signs that it lacks.

    Tables and constants are judged by their values. Inputs count as suitable, since only the
    caller knows theirs.
    """
    if is_float(dtype):
        return False
    stack = [rewriter.fold(x)]
    seen: set[Expr] = set()
    while stack:
        node = stack.pop()
        if node in seen or holds(dtype, node.dtype) or node.op in _ROUNDING:
            continue
        seen.add(node)
        leaf = node.leaf
        if leaf is None:
            if node.op not in _KEEPING:
                return True
            stack += node.args[1:] if node.op == "where" else node.args
        elif leaf.value is not None:
            if not fits(leaf.value, dtype) and not fits(leaf.value, U8):
                return True
        elif isinstance(leaf.recipe, Expr):
            stack.append(rewriter.fold(leaf.recipe))
        elif isinstance(leaf.recipe, Fold | Product):
            stack += [rewriter.fold(part) for part in leaf.recipe if isinstance(part, Expr)]
    return False
