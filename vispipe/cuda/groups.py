"""Queues the GPU's work for images, in groups that fit the scratch memory."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from vispipe.cuda import jpeg as decoder
from vispipe.cuda.memory import Scratch
from vispipe.cuda.resample import Resampling, places_of
from vispipe.cuda.routing import Routing, Work
from vispipe.cuda.workspace import Workspace
from vispipe.decode.arrays import DeviceArray
from vispipe.timings import Timings

# Files are sent in up to this many parts, each on its own stream, so that the GPU decodes one
# while the host gathers the next. Less than `PART_BYTES` would not repay a part's launches.
MAX_PARTS, PART_BYTES = 4, 12 << 20

# The position, the file or the pixels, the work, and the bytes of device memory that it needs.
# A plain tuple, since one is made for every image.
Entry = tuple[int, Any, Work, int]


class _Part(NamedTuple):
    indices: Sequence[int]
    given: Sequence[Any]
    works: Sequence[Work]


class Groups:
    def __init__(
        self, routing: Routing, space: Workspace, scratch: Scratch, timings: Timings, parts: int
    ) -> None:
        self.space, self.scratch, self.timings, self.max_parts = space, scratch, timings, parts
        self.limit, self.phase = routing.limit, f"kernel: {routing.plan.framing.name}"
        self.results: dict[int, Any] = {}
        # The positions and files that the decoder was given, each with a wait for its verdicts.
        self.unjudged: list[tuple[Sequence[int], Sequence[bytes], Callable[[], list[int]]]] = []
        self._has_uploaded = False

    def run(self, entries: Iterable[Entry]) -> None:
        """All are files, or all pixels on the host, or all pixels on the device."""
        group: list[Entry] = []
        room = self.limit
        for entry in entries:
            if entry[3] > room and group:
                self._group(group)
                group, room = [], self.limit
            group.append(entry)
            room -= entry[3]
        if group:
            self._group(group)

    def _group(self, group: list[Entry]) -> None:
        space, whole = self.space, _Part(*list(zip(*group, strict=True))[:3])
        if not isinstance(whole.given[0], DeviceArray):
            if self._has_uploaded:
                space.drain()
            self._has_uploaded = True
        target = space.kept.take(sum([work.target_bytes for work in whole.works]))
        if len(parts := self._split(whole)) == 1:
            sources = self._upload(whole)  # first, so that other batches can use the scratch
            with self.scratch.lease(_scratch_bytes(whole), space.stream) as scratch:
                made = [self._launch(whole, sources, target, scratch)]
        else:
            made, needs = [], list(map(_scratch_bytes, parts))
            with self.scratch.lease(sum(needs), space.stream) as scratch, space.fork() as branch:
                for part, need in zip(parts, needs, strict=True):
                    branch()
                    made.append(self._launch(part, self._upload(part), target, scratch))
                    target, scratch = target + made[-1].target_bytes, scratch + need
        for part, resampling in zip(parts, made, strict=True):
            self.results.update(zip(part.indices, resampling.results(), strict=True))

    def _split(self, whole: _Part) -> list[_Part]:
        if not isinstance(whole.given[0], bytes) or len(whole.given) == 1:
            return [whole]
        ends = list(itertools.accumulate(map(len, whole.given)))
        count = min(ends[-1] // PART_BYTES, self.max_parts)
        cuts = {bisect.bisect(ends, ends[-1] * number // count) for number in range(1, count)}
        edges = itertools.pairwise(sorted({0, *cuts, len(ends)}))
        return [_Part._make(column[start:stop] for column in whole) for start, stop in edges]

    def _upload(self, part: _Part) -> Sequence[Any]:
        """Gives the files' addresses, or the images on the device."""
        space, given = self.space, part.given
        if isinstance(given[0], DeviceArray):
            return given
        with space.timed(self.timings, "upload"):
            if isinstance(given[0], bytes):
                return space.upload(list(zip(given, map(len, given), strict=True)), space.inbox)
            return space.upload_arrays(given, space.inbox)

    def _launch(self, part: _Part, sources: Sequence[Any], target: int, scratch: int) -> Resampling:
        space, (indices, given, works) = self.space, part
        if isinstance(given[0], bytes):
            frames, sizes = [work.frame for work in works], list(map(len, given))
            with space.timed(self.timings, "kernel: JPEG decoding"):
                places, scratch, wait = decoder.decode(space, frames, sources, sizes, scratch)
            self.unjudged.append((indices, given, wait))
        else:
            places = places_of(sources)
        # This does not wait for the verdicts: a rejected file's pixels are simply dropped.
        resampling = Resampling([work.jobs for work in works], target, scratch)
        with space.timed(self.timings, self.phase):
            resampling.launch(space, places)
        return resampling


def _scratch_bytes(part: _Part) -> int:
    files = sum(map(len, part.given)) if isinstance(part.given[0], bytes) else 0
    return sum([work.scratch_bytes for work in part.works]) + decoder.stream_bytes(files) // 16 * 16
