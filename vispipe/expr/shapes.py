"""Works out the shape of every tensor in a program, and says which two disagree if any do."""

import math
from collections.abc import Mapping

from vispipe.base.errors import InputError, shape_text
from vispipe.expr.graph import BATCH, Expr, Fold, Inside, Leaf, Length, Product

# None stands for a size that only the inputs will tell.
PartialShape = tuple[int | None, ...]


class Shapes:
    """The shapes of leaves and expressions, derived on demand from those that are given."""

    def __init__(self, given: Mapping[Leaf, PartialShape], source: Leaf) -> None:
        self._known = dict(given)
        self._sizes: dict[Expr, dict[str, int | None]] = {}
        self._source = source

    def of(self, leaf: Leaf) -> PartialShape:
        if leaf not in self._known:
            self._known[leaf] = self._derive(leaf)
        return self._known[leaf]

    def sizes(self, x: Expr) -> dict[str, int | None]:
        if x not in self._sizes:
            self._sizes[x] = {
                axis: self._broadcast(axis, owners) for axis, owners in x.axes.items()
            }
        return self._sizes[x]

    def _size(self, leaf: Leaf, axis: str) -> int | None:
        return self.of(leaf)[leaf.axes.index(axis)]

    def _derive(self, leaf: Leaf) -> PartialShape:
        match leaf.recipe:
            case Expr() as whole:
                if len(leaf.axes) == len(whole.axes):
                    return tuple(self.sizes(whole).values())
                # A patch is flattened to one axis.
                first, *rest = self.sizes(whole).values()
                if None in rest:
                    return first, None
                return first, math.prod(filter(None, rest))
            case Fold(of, folded):
                return tuple(size for axis, size in self.sizes(of).items() if axis != folded)
            case Product(left, right):
                *rows, inner = self.sizes(left).values()
                length, columns = self.sizes(right).values()
                if inner != length and None not in (inner, length):
                    axis = next(iter(right.axes))
                    raise self._clash(axis, left.axes[axis][0], right.axes[axis][0])
                return (*rows, columns)
            case Length() | Inside():
                return tuple(self._size(self._source, axis) for axis in leaf.axes)
        return (None,) * len(leaf.axes) if leaf.value is None else leaf.value.shape

    def _broadcast(self, axis: str, owners: tuple[Leaf, ...]) -> int | None:
        sizes = {leaf: self._size(leaf, axis) for leaf in owners}
        wide = [leaf for leaf, size in sizes.items() if size not in (None, 1)]
        for leaf in wide[1:]:
            if sizes[leaf] != sizes[wide[0]]:
                raise self._clash(axis, wide[0], leaf)
        if wide:
            return sizes[wide[0]]
        return None if None in sizes.values() else 1

    def _clash(self, axis: str, *pair: Leaf) -> InputError:
        def describe(leaf: Leaf) -> str:
            sizes = {a: self._size(leaf, a) for a in leaf.axes if a != BATCH}
            return f"{leaf.label} has shape {shape_text(sizes.values())} ({', '.join(sizes)})"

        first, second = map(describe, pair)
        return InputError(f"lengths along {axis!r} do not match: {first}, but {second}")
