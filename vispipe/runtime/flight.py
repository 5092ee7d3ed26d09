"""One batch on its way through a back end, from its inputs to its outputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vispipe.backends.interface import Backend
from vispipe.base.errors import Error
from vispipe.base.timings import Timings
from vispipe.decode.inputs import Content
from vispipe.plan.plan import Plan
from vispipe.runtime.assemble import Assembly
from vispipe.runtime.batch import Batch
from vispipe.runtime.call import Call
from vispipe.runtime.rows import Images, Loaded, Tensors

Divide = Callable[[Assembly], Iterator[Batch]]
PerCall = Mapping[str, Any] | None


class Flight:
    """Holds a batch's place on the device until `close`. It is used within `Backend.active`.

    `items` are the inputs as they were given, by which errors name them.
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
    ) -> None:
        self.plan, self.workers, self.items, self.timings = plan, backend.workers, items, Timings()
        self.run = backend.begin(contents, self.timings, stream, ahead)
        self._attempt: list[Batch] | Error = []

    def load(self, max_cpu_pixels: float = math.inf) -> None:
        """Bring the inputs to the device. The GPU's decoders may yet give some of them up."""
        if self.plan.is_image:
            self.loaded = Images(self.plan, self.run, self.workers, self.timings, max_cpu_pixels)
        else:
            self.loaded = Tensors(self.plan, self.run, self.timings)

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
