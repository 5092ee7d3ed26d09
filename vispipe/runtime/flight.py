"""One batch on its way through a back end, from its inputs to its outputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vispipe.backends.interface import Backend
from vispipe.base.errors import Error
from vispipe.base.table import Wanted
from vispipe.base.timings import Timings
from vispipe.decode.inputs import Content
from vispipe.plan.plan import Plan
from vispipe.runtime.assemble import Assembly
from vispipe.runtime.batch import Batch
from vispipe.runtime.call import Call
from vispipe.runtime.clips import Clips, parts_of
from vispipe.runtime.images import Excerpted, Images
from vispipe.runtime.rows import Loaded, Tensors

Divide = Callable[[Assembly], Iterator[Batch]]
PerCall = Mapping[str, Any] | None


class Flight:
    """Holds a batch's place on the device until `close`. It is used within `Backend.active`.

    `items` are the inputs as they were given, by which errors name them. `wanted` has each one's
    boxes or matrices, if any input has those.
    """

    loaded: Loaded

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        items: Sequence[Any],
        contents: Sequence[Content],
        stream: Any,
        ahead: bool = False,
        wanted: Sequence[Wanted] | None = None,
    ) -> None:
        self.plan, self.workers, self.items, self.timings = plan, backend.workers, items, Timings()
        self._backend, self._contents = backend, contents
        parts = parts_of(contents) if plan.is_video else contents
        self.run = backend.begin(plan, parts, self.timings, stream, ahead)
        warp = plan.framing.geometry.warp
        self._wanted = wanted or [None] * len(items) * bool(warp and warp.follows_boxes)
        self._attempt: list[Batch] | Error = []

    def load(self, max_cpu_pixels: float = math.inf) -> None:
        """Bring the inputs to the device. The GPU's decoders may yet give some of them up."""
        if not self.plan.is_image:
            self.loaded = Tensors(self.plan, self.run, self.timings)
            return
        if self.plan.is_video:
            clips = Clips(self.plan, self._backend, self.run, self.timings, self._contents)
            self.loaded = clips
            clips.load()
            return
        shared = self.plan, self.run, self.workers, self.timings
        self.loaded = images = Excerpted(*shared, self._wanted) if self._wanted else Images(*shared)
        images.load(max_cpu_pixels)

    def assembly(self, call: Call, skip: bool, sources: Sequence[Any] | None = None) -> Assembly:
        return Assembly(call, self.items, sources or self.items, self.loaded, self.timings, skip)

    def queue_outputs(self, call: Call, skip: bool, divide: Divide) -> None:
        """Queue the program before the decoders' verdicts are in, since they seldom reject."""
        self._assemble = call, skip, divide
        try:
            self._attempt = list(divide(self.assembly(call, skip)))
        except Error as error:
            self._attempt = error

    def outputs(self) -> list[Batch]:
        """Return the queued batches, which are made again if a verdict has changed an input."""
        attempt, self._attempt = self._attempt, []
        if self.run.settle():
            del attempt  # this frees its memory for the next
            call, skip, divide = self._assemble
            return list(divide(self.assembly(call, skip)))
        if isinstance(attempt, Error):
            raise attempt
        return attempt

    def close(self) -> None:
        self.run.close()
