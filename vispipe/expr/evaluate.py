"""The meaning of an expression, in NumPy. It fills tables and is the CPU back end's core."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import F32, Array
from vispipe.expr.graph import Expr, Leaf, nodes

# The last axis of a lookup's table. Not an identifier, so no config can name it.
LEVEL = "table entry"


def _bits(x: Array) -> Array:
    return np.asarray(x).view(np.int32)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": np.where,
    # A NaN on either side wins.
    "min": lambda a, b: np.where((a < b) | (a != a), a, b),
    "max": lambda a, b: np.where((a > b) | (a != a), a, b),
    # 2^k for a whole k in -126..127. Adding 2^23 puts k + 127 in the low bits.
    "pow2": lambda k: np.asarray(_bits(k + np.float32(8388735)) << 23).view(F32),
    # The two fields of a positive normal f32.
    "exponent": lambda x: ((_bits(x) >> 23) - 127).astype(F32),
    "mantissa": lambda x: np.asarray(_bits(x) & 0x7FFFFF | 0x3F800000).view(F32),
}


def align(array: Array, axes: Sequence[str], order: Sequence[str]) -> Array:
    """Return a view of `array`, whose axes are named `axes`, with the axes in `order`.

    An axis that it lacks gets size one.
    """
    if axes == order:
        return array
    if not axes:
        return array.reshape([1] * len(order))
    moved = array.transpose([axes.index(axis) for axis in order if axis in axes])
    index = tuple(slice(None) if axis in axes else np.newaxis for axis in order)
    return np.asarray(moved[index])


def stored(leaf: Leaf) -> Array:
    """Return the array of a leaf whose value comes from the config."""
    assert leaf.value is not None
    return leaf.value


@np.errstate(all="ignore")
def evaluate(root: Expr, order: Sequence[str], read: Callable[[Leaf], Array] = stored) -> Array:
    """Return the values of `root`, in its type, with an axis for each name in `order`.

    An axis that they do not vary along has size one. `read` gives each leaf's array.
    """
    return Schedule(root, order).evaluate(read)


class Schedule:
    """An expression's nodes in order, for one that is evaluated many times."""

    def __init__(self, root: Expr, order: Sequence[str]) -> None:
        self._order = tuple(order)
        self._nodes = list(nodes(root))
        self._last_reader = {arg: node for node in self._nodes for arg in node.args}

    def evaluate(self, read: Callable[[Leaf], Array]) -> Array:
        """Work as the function does, but leave NumPy's warnings to the caller."""
        values: dict[Expr, Array] = {}
        for node in self._nodes:
            args = map(values.__getitem__, node.args)
            if node.leaf and node.op == "load":
                result = align(read(node.leaf), node.leaf.axes, self._order)
            elif node.leaf:
                tables = align(read(node.leaf), node.leaf.axes, (*self._order, LEVEL))
                result = _lookup(tables, next(args))
            elif node.op == "cast":
                result = dtypes.cast(next(args), node.dtype)
            else:
                result = PRIMITIVES[node.op](*args)
            values[node] = np.asarray(result)
            for arg in node.args:
                if self._last_reader[arg] is node:
                    values.pop(arg, None)  # frees memory that is still in the cache
        return values[node]


def _lookup(tables: Array, levels: Array) -> Array:
    """Return each level's entry, for `tables` [..., entries] and `levels` [...] that broadcast."""
    starts = np.arange(0, tables.size, tables.shape[-1]).reshape(tables.shape[:-1])
    bits = levels.view(f"u{levels.itemsize}")
    entries = np.add(bits, starts, order="C")  # `take` would copy any other order
    return np.asarray(tables.reshape(-1).take(entries, mode="wrap"))
