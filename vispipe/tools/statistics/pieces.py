"""Streams inputs through the pipeline, and hands over their values in pieces of bounded size."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from vispipe.backends.cuda import connection
from vispipe.base import dtypes
from vispipe.base.dtypes import F32, F64, DType
from vispipe.base.errors import ConfigError, DeviceError, InputError, ResourceError, attempt
from vispipe.decode import host
from vispipe.jobs.summary import Summary
from vispipe.pipeline import Pipeline
from vispipe.plan.plan import Plan
from vispipe.runtime.batch import layout_of
from vispipe.sources.remote.retries import UnavailableError
from vispipe.sources.selection import Entry
from vispipe.tools.statistics.keys import SortKeys, countable
from vispipe.tools.statistics.point import WHOLE, MeasuringPoint
from vispipe.tools.statistics.regions import Regions

MAX_GROUPS = 1 << 16
# Elements in a piece: few enough for a CPU's cache, and enough to hide a GPU's launches.
HOST_PIECE, DEVICE_PIECE = 1 << 16, 1 << 24
EntrySource = Callable[[], Iterable[Entry]]  # each call starts a pass


class NeedsType(Exception):
    """A tensor gives values that the type in use does not hold, so the work must start again."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype


def _array_library(pipe: Pipeline) -> Any:
    """Return NumPy or CuPy, whichever this pipeline's outputs belong to."""
    (empty,) = pipe([]).values()
    xp = sys.modules[type(empty).__module__.partition(".")[0]]
    try:
        xp.arange(4).sum()
    except Exception as error:  # CuPy compiles kernels of its own, which the pipeline never does
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"CuPy cannot compute ({cause}); run `vispipe doctor`, or use --device cpu"
        ) from None
    return xp


class PieceStream:
    """Runs passes over the inputs, and gives their values as `dtype` until `resources` closes.

    `summary` and `lengths`, which are those of the measured axis, describe the latest pass.
    """

    def __init__(
        self, point: MeasuringPoint, dtype: DType, device: str, resources: ExitStack
    ) -> None:
        self.point = point
        self._dtype = dtype
        self._resources = resources
        self._types: dict[DType, DType] = {}
        self._regions = Regions(Plan(point.measuring(dtype)))
        self._axis = None if point.axis == WHOLE else point.axes.index(point.axis)
        self._pipe = resources.enter_context(Pipeline(point.measuring(dtype), device))
        self.device = self._pipe.device
        if self.device.startswith("cuda"):
            resources.enter_context(connection.connect(int(self.device.partition(":")[2])).active())
        self.xp = _array_library(self._pipe)
        self.keys = SortKeys(dtype, self.xp)

    def pieces(
        self, entries: EntrySource, batch_size: int, on_progress: Callable[[int], None]
    ) -> Iterator[tuple[Any, Any]]:
        """Yield raw values [groups, lines, elements] and a bool mask of that shape, or None.

        A group is one index along the measured axis. With no mask, every value counts.
        """
        self.summary = Summary(self.device)
        self.lengths: set[int] = set()
        names: dict[int, str] = {}  # of the inputs in the pipeline, by their positions
        # On an error or Ctrl-C, the batches in flight must end before the pipeline does.
        batches: Any = self._pipe.map(self._items(entries(), names), batch_size, on_error="skip")
        for batch in self._resources.enter_context(closing(batches)):
            for position, error in batch.errors.items():
                if isinstance(error, ResourceError):  # the figures would silently lack a good input
                    raise UnavailableError(f"{names[position]}: {error.cause}")
                self.summary.add_errors([error.named(names.pop(position))])
            for position in batch.indices:
                del names[position]
            self.summary.succeeded += len(batch.indices)
            (array,) = batch.values()
            if array.size:
                self.lengths.add(self._groups(array.shape))
                mask = self._regions.mask(self.xp, layout_of(batch), array.shape)
                yield from self._split(self._lead(array.view(self.keys.raw)), self._lead(mask))
            on_progress(self.summary.inputs)

    def _items(self, entries: Iterable[Entry], names: dict[int, str]) -> Iterator[Any]:
        is_tensor = self.point.config.input.kind == "tensor"
        position = 0
        for entry in entries:
            item = entry.content
            if is_tensor and not isinstance(item, InputError):
                item = attempt(self._tensor, item)
            if isinstance(item, InputError):
                self.summary.add_errors([InputError(item.cause, entry.name)])
            else:
                names[position] = entry.name
                position += 1
                yield item if is_tensor else entry.for_pipeline

    def _tensor(self, item: Any) -> Any:
        array = host.tensor(item)
        if array.dtype not in self._types:
            self._types[array.dtype] = countable(self.point.dtype(array.dtype))
        needed = self._types[array.dtype]
        if not dtypes.holds(self._dtype, needed):
            both = [needed] if len(self._types) == 1 else [needed, self._dtype]
            raise NeedsType(
                next(t for t in (needed, F32, F64) if all(dtypes.holds(t, one) for one in both))
            )
        return array

    def _groups(self, shape: tuple[int, ...]) -> int:
        groups = 1 if self._axis is None else shape[self._axis]
        if groups > MAX_GROUPS:
            axis = f"the axis {self.point.axis!r}"
            raise ConfigError(f"{axis} has {groups:,} elements; the limit is {MAX_GROUPS:,}")
        return groups

    def _lead(self, array: Any) -> Any:
        """Return the array with the groups along its first axis."""
        if array is None:
            return None
        return array[None] if self._axis is None else self.xp.moveaxis(array, self._axis, 0)

    def _split(self, raw: Any, mask: Any) -> Iterator[tuple[Any, Any]]:
        limit = max(HOST_PIECE if self.xp is np else DEVICE_PIECE, 64 * len(raw))
        if raw.size <= limit:
            yield self._dense(raw), None if mask is None else self._dense(mask)
            return
        axis = next(axis for axis in range(1, raw.ndim) if raw.shape[axis] > 1)
        step = max(limit * raw.shape[axis] // raw.size, 1)
        for start in range(0, raw.shape[axis], step):
            part = (slice(None),) * axis + (slice(start, start + step),)
            yield from self._split(raw[part], None if mask is None else mask[part])

    def _dense(self, array: Any) -> Any:
        return self.xp.ascontiguousarray(array).reshape(len(array), -1, array.shape[-1])
