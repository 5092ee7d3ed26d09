"""Queues the GPU's work for images, in groups that fit the scratch memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from vispipe.backends.cuda import jpeg as decoder
from vispipe.backends.cuda.memory import Scratch
from vispipe.backends.cuda.resample import Resampling, places_of
from vispipe.backends.cuda.routing import Routing, Work
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base.dtypes import Array
from vispipe.base.timings import Timings
from vispipe.decode.arrays import DeviceArray

# The bytes of device memory that an image needs, its position, its work, and its pixels or its
# file's address and size. A plain tuple, since one is made for every image.
Entry = tuple[int, int, Work, Any]
Sized = TypeVar("Sized", bound=tuple[int, *tuple[Any, ...]])


def within(limit: int, entries: Iterable[Sized]) -> Iterator[list[Sized]]:
    """Runs of entries whose first fields add up to the limit or less."""
    group: list[Sized] = []
    room = limit
    for entry in entries:
        if entry[0] > room and group:
            yield group
            group, room = [], limit
        group.append(entry)
        room -= entry[0]
    if group:
        yield group


class Groups:
    def __init__(
        self, routing: Routing, space: Workspace, scratch: Scratch, timings: Timings
    ) -> None:
        self.space, self.scratch, self.timings = space, scratch, timings
        self.limit, self.phase = routing.limit, f"kernel: {routing.plan.framing.name}"
        self.results: dict[int, Any] = {}
        # The positions of the files in each launch of the decoder, and a wait for their verdicts.
        self.unjudged: list[tuple[Sequence[int], Callable[[], list[int]]]] = []
        self._has_uploaded = False

    def upload(self, send: Callable[..., list[Any]], buffers: Sequence[Any]) -> list[Any]:
        """This takes the place of any upload before it, whose work must have been queued."""
        if self._has_uploaded:
            self.space.drain()
        self._has_uploaded = True
        with self.space.timed(self.timings, "upload"):
            return send(buffers, self.space.inbox)

    def decode(self, entries: Iterable[Entry]) -> None:
        space = self.space
        for group in within(self.limit, entries):
            needs, indices, works, files = zip(*group, strict=True)
            with self.scratch.lease(sum(needs), space.stream) as scratch:
                with space.timed(self.timings, "kernel: JPEG decoding"):
                    frames = [work.frame for work in works]
                    places, free, wait = decoder.decode(space, frames, files, scratch)
                # This does not wait for the verdicts: a rejected file's pixels are simply dropped.
                self._resize(indices, works, places, free)
            self.unjudged.append((indices, wait))

    def resize(self, entries: Iterable[Entry]) -> None:
        """The pixels are all on the host, or all on the device."""
        for group in within(self.limit, entries):
            _, indices, works, given = zip(*group, strict=True)
            is_resident = isinstance(given[0], DeviceArray)
            images = given if is_resident else self.upload(self.space.upload_arrays, given)
            need = sum([work.scratch_bytes for work in works])
            with self.scratch.lease(need, self.space.stream) as scratch:
                self._resize(indices, works, places_of(images), scratch)

    def _resize(
        self, indices: Sequence[int], works: Sequence[Work], places: Array, scratch: int
    ) -> None:
        resampling = Resampling([work.jobs for work in works], self.space, scratch)
        with self.space.timed(self.timings, self.phase):
            resampling.launch(places)
        self.results.update(zip(indices, resampling.results(), strict=True))
