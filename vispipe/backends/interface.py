"""What the runtime asks of a back end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from vispipe.base.dtypes import NAMES, Array, DType
from vispipe.base.errors import InputError, shape_text
from vispipe.base.timings import Timings
from vispipe.decode.arrays import Tensor, dense_strides
from vispipe.expr.graph import Expr, Leaf
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.geometry.views import View

# A leaf with a batch axis may come as one tensor for each row, since each has its own memory.
Bound = Mapping[Leaf, Tensor | list[Tensor]]


class Result(Protocol):
    """An output, and the ways to hand it on."""

    @property
    def array(self) -> Any: ...
    def numpy(self) -> Array: ...
    def torch(self) -> Any: ...
    def jax(self) -> Any: ...
    def rows(self, start: int, stop: int) -> "Result": ...
    def wait(self) -> None: ...


class Run(Protocol):
    """One batch on its way through a back end. Only `load` may be called from another thread."""

    @property
    def sizes(self) -> Mapping[int, tuple[int, int]]:
        """The upright size of each image that has been loaded."""

    def load(self, early: bool = False) -> list[Any]:
        """For each input an InputError, a Tensor, or a list with one for each view of its Cut.

        If `early`, this may take for granted that the GPU can decode the files that it was given.
        """

    def amended(self) -> list[Any] | None:
        """What an early `load` should have given, if it was wrong."""

    def adopt(self, array: Any) -> Tensor:
        """A per-call tensor."""

    def resample(self, images: list[Any], views: list[View]) -> list[Tensor]: ...

    def patches(
        self, images: list[Any], size: int, group: int, edges: list[int], timings: Timings
    ) -> Tensor:
        """Patches x rows x columns x 3. Image i's start at `edges[i]`; gaps hold anything."""

    def execute(
        self,
        program: Program,
        shapes: Shapes,
        bound: Bound,
        timings: Timings,
        shape: Shape,
        out: Any,
    ) -> Result:
        """`shape` is the output's, which may split the batch axis in two. `out` may be a buffer."""

    def result(self, array: Array, out: Any) -> Result:
        """An output with the values of a dense array."""

    def close(self) -> None: ...
    def __enter__(self) -> "Run": ...
    def __exit__(self, *details: object) -> None: ...


class Backend(Protocol):
    name: str
    turn: AbstractContextManager[Any]  # held during a call, to bound how many work at once
    own_stream: Any

    def writers(self, array: Any) -> Callable[[], None]:
        """A wait, for any thread, for the work that this thread has queued on a device array."""

    def warmup(self, programs: Sequence[tuple[Program, Shapes]]) -> None: ...
    def memory(self) -> dict[str, int]: ...

    def begin(self, items: Sequence[Any], timings: Timings, stream: Any, ahead: bool) -> Run:
        """`ahead` says that `load` will run beside the caller's own work."""

    def close(self) -> None: ...


def shape_of(shapes: Shapes, leaf: Leaf) -> Shape:
    """With the inputs at hand, every size is known."""
    return cast(Shape, shapes.of(leaf))


def sizes_of(shapes: Shapes, x: Expr) -> dict[str, int]:
    return cast(dict[str, int], shapes.sizes(x))


def check_buffer(buffer: Tensor, shape: Shape, dtype: DType) -> None:
    """A caller's buffer may have rows to spare, so that one serves every batch."""
    own, dense = buffer.shape, dense_strides(buffer.shape, dtype.itemsize)
    if buffer.dtype != dtype or own[1:] != shape[1:] or own[:1] < shape[:1]:
        found, wanted = (
            f"{NAMES[buffer.dtype]} {shape_text(own)}",
            f"{NAMES[dtype]} {shape_text(shape)}",
        )
        raise InputError(f"it is {found}, but the output is {wanted}", "out")
    if any(a != b and size > 1 for a, b, size in zip(buffer.strides, dense, own, strict=True)):
        raise InputError("it must be contiguous", "out")
