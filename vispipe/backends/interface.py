"""What the runtime asks of a back end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

from vispipe.base.dtypes import NAMES, Array, DType
from vispipe.base.errors import InputError, shape_text
from vispipe.base.table import Table
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.decode.video.frames import Frames, Request
from vispipe.decode.video.reader import FrameReader
from vispipe.expr.graph import Expr, Leaf
from vispipe.expr.program import Program, Shape
from vispipe.expr.shapes import Shapes
from vispipe.inputs.arrays import DeviceRows, Tensor, is_dense
from vispipe.inputs.items import Content
from vispipe.plan.collation import ResizedImages
from vispipe.plan.plan import Plan

# A leaf with a batch axis may come as one tensor for each row, since each has its own memory.
Rows = Tensor | Sequence[Tensor] | DeviceRows
Bound = Mapping[Leaf, Rows]  # in the back end's memory, except for a `Length` that has no axes


class Postponed(InputError):
    """An image was left undone, since decoding it would hold up its batch."""


class Result(Protocol):
    """An output, and the ways to hand it on."""

    @property
    def array(self) -> Any: ...
    def numpy(self) -> Array: ...
    def torch(self) -> Any: ...
    def jax(self) -> Any: ...
    def rows(self, start: int, stop: int) -> "Result": ...
    def wait(self) -> None: ...


class Started(NamedTuple):
    """What a batch has begun to decode before its turn."""

    held_bytes: int = 0  # in those files' pixels
    has_stragglers: bool = False  # whether a few of them take longer than all the others


class Run(Protocol):
    """One batch on its way through a back end. Its methods are called within `Backend.active`."""

    @property
    def contents(self) -> Sequence[Content]:
        """The inputs, with each array on a GPU in the form that this back end reads."""

    def start_early(self, table: Table) -> Started:
        """Start to decode on the CPU the files that would hold `pixels` up.

        This takes no device memory, so it may come long before `pixels`.
        """

    def pixels(self, table: Table, max_cpu_time: float) -> None:
        """The pixels step: start to make each table row's resized images, or else fail the row.

        A row is Postponed if the CPU would have to work on it for over `max_cpu_time` nanoseconds.
        """

    def synchronize(self) -> bool:
        """Wait for the decoders' statuses. Return whether they changed any row's outcome."""

    def resized_images(self, rows: list[int]) -> ResizedImages[Rows]:
        """Return the resized images of these table rows, in the config's order of channels."""

    def images(self, rows: list[int], sizes: Array) -> list[Result]:
        """Return the rows' images, dense [height, width, channels], given `sizes` [rows, 2]."""

    def adopt(self, tensors: Sequence[Any], timings: Timings | None = None) -> list[Tensor]:
        """Return arrays in this back end's memory."""

    def execute(
        self,
        program: Program,
        shapes: Shapes,
        bound: Bound,
        timings: Timings,
        shape: Shape,
        out: Any,
    ) -> Result:
        """The program step. `shape` may split the batch axis in two, and `out` may be a buffer."""

    def result(self, array: Array, out: Any) -> Result:
        """Return an output with the values of a dense array."""

    def close(self) -> None: ...


class Backend(Protocol):
    """A device, with the threads and memory that one pipeline uses on it."""

    name: str
    workers: Workers
    call_slots: AbstractContextManager[Any]  # held during a call, to bound how many work at once
    frame_reader: FrameReader  # decodes the inputs that are frames of videos
    merges_many: bool  # whether a batch costs much beside its inputs, so that large ones pay

    def active(self) -> AbstractContextManager[None]:
        """Make the device current for this thread, and turn its errors into ours."""

    def new_stream(self, is_urgent: bool = False) -> Any:
        """Return a stream for `begin`. The work of an urgent one passes that of the others."""

    def joined(self, results: Sequence[Result], stream: Any) -> Result:
        """Return a new output with the rows of several, which have one type and one shape."""

    def hand_over(self, array: Any) -> tuple[Any, Callable[[], None]]:
        """Return a device array for another thread, and its wait for this thread's work on it."""

    def frames(self, requests: Sequence[Request]) -> Frames:
        """Return each clip's frames at its ascending indices, or its error.

        A frame is an input like any image. This uses `workers`, so none of them may call it.
        """

    def begin(
        self,
        plan: Plan,
        contents: Sequence[Content],
        timings: Timings,
        stream: Any,
        is_prefetched: bool,
    ) -> Run:
        """Start a batch. If it `is_prefetched`, its pixels are made beside the caller's work."""

    def warmup(self, plan: Plan, programs: Sequence[tuple[Program, Shapes]]) -> None: ...
    def memory(self) -> dict[str, int]: ...

    def close(self) -> None:
        """Release the memory. No batch is in flight."""


def shape_of(shapes: Shapes, leaf: Leaf) -> Shape:
    """Return a leaf's shape. With the inputs at hand, every size is known."""
    return cast(Shape, shapes.of(leaf))


def sizes_of(shapes: Shapes, x: Expr) -> dict[str, int]:
    return cast(dict[str, int], shapes.sizes(x))


def check_buffer(buffer: Tensor, shape: Shape, dtype: DType) -> None:
    """Raise InputError unless a caller's buffer suits an output. It may have rows to spare."""
    if buffer.dtype != dtype or buffer.shape[1:] != shape[1:] or buffer.shape[:1] < shape[:1]:
        given = f"{NAMES[buffer.dtype]} {shape_text(buffer.shape)}"
        wanted = f"{NAMES[dtype]} {shape_text(shape)}"
        raise InputError(f"it is {given}, but the output is {wanted}", "out")
    if not is_dense(buffer):
        raise InputError("it must be contiguous", "out")
