"""A batch's clips once they are loaded: the frames that are taken of them are a table's rows."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.interface import Backend, Run
from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode import arrays, footage
from vispipe.decode.clips import Clip, open_clip
from vispipe.decode.footage import Footage
from vispipe.decode.frames import Request
from vispipe.decode.inputs import Content, content_of, explained
from vispipe.decode.probe import upright_size
from vispipe.decode.stacks import probe_frames
from vispipe.geometry.arrangement import Arrangement, Sample
from vispipe.plan.plan import Plan
from vispipe.runtime.call import Form, Source


def parts_of(contents: Sequence[Any]) -> list[Any]:
    """Return the parts of all the clips that have not failed, in order."""
    return [part for own in contents if isinstance(own, Footage) for part in own.parts]


def opened(policy: Input, clip: Footage) -> Footage:
    """Return a clip with its sample. A file's part is then a Clip, and nothing is decoded."""
    if clip.sample:
        return clip
    if isinstance(file := attempt(open_clip, clip.parts[0], policy), InputError):
        raise explained(file, clip.parts[0])
    sample = footage.sample_of(policy, file.count, file.rate, file.duration, file.times)
    return Footage("file", [file], sample)


def examined(plan: Plan, item: Any) -> tuple[Footage, Arrangement]:
    """Return a clip as it is `opened`, and its arrangement in a batch of its own, from headers."""
    if isinstance(content := content_of(item, plan.config.input), InputError):
        raise content
    assert isinstance(content, Footage)
    clip = opened(plan.config.input, content)
    assert clip.sample
    if clip.form == "file":
        return clip, plan.clips.alone(clip.sample, clip.parts[0].size)
    frames = clip.parts
    if clip.form == "stack":
        frames = footage.frames_in(arrays.form_of(frames[0]), clip.sample.indices[:1])
    sizes = np.array([upright_size(frame, plan.config.input) for frame in frames])
    if error := _unequal(sizes, clip.sample):
        raise error
    return clip, plan.clips.alone(clip.sample, tuple(sizes[0].tolist()))


def _unequal(sizes: Array, sample: Sample) -> InputError | None:
    """Return the error for a clip whose frames differ in size, if they do."""
    if not (is_odd := (sizes != sizes[0]).any(axis=1)).any():
        return None
    odd = int(is_odd.argmax())
    (height, width), (tall, wide) = sizes[[0, odd]].tolist()
    return InputError(
        f"frame {sample.indices[odd]:,} has {wide}x{tall} pixels, "
        f"but frame {sample.indices[0]:,} has {width}x{height}"
    )


class _Taken(NamedTuple):
    """The frames that are taken of one clip."""

    sample: Sample
    rows: slice  # of the table


class Clips:
    """Takes clips through the first three steps. Files are decoded after their limits are checked.

    `contents` are the batch's, whose parts the run has been given.
    """

    def __init__(
        self, plan: Plan, backend: Backend, run: Run, timings: Timings, contents: Sequence[Content]
    ) -> None:
        self._plan, self._framing, self._run = plan, plan.framing, run
        self._errors: dict[int, InputError] = {}
        clips, parts = dict[int, Footage](), iter(run.contents)
        for place, own in enumerate(contents):
            if isinstance(own, Footage):
                own = own._replace(parts=list(itertools.islice(parts, len(own.parts))))
                if own.form == "stack" and isinstance(own.parts[0], InputError):
                    own = own.parts[0]  # the back end cannot read it
            if isinstance(own, Footage):
                clips[place] = own
            else:
                assert isinstance(own, InputError)
                self._errors[place] = own
        clips, start = self._decoded(clips, backend, timings), 0
        self._taken: dict[int, _Taken] = {}
        for place, (_, _, sample) in clips.items():
            assert sample
            self._taken[place] = _Taken(sample, slice(start, start + len(sample.indices)))
            start += len(sample.indices)
        self.table = probe_frames(list(clips.values()), plan.config.input, backend.workers, timings)

    def _decoded(
        self, clips: dict[int, Footage], backend: Backend, timings: Timings
    ) -> dict[int, Footage]:
        """Return the clips with each file replaced by its frames, and without those that fail."""
        places = [place for place, clip in clips.items() if clip.form == "file"]
        if not places:
            return clips
        submit = partial(backend.workers.submit, attempt, self._open, inline=len(places) == 1)
        opening = {submit(clips[place], timings): place for place in places}
        samples: dict[int, Sample] = {}

        def requests() -> Iterator[Request]:
            for future in as_completed(opening):
                if isinstance(own := future.result(), InputError):
                    self._errors[opening[future]] = own
                else:
                    file, samples[opening[future]] = own
                    yield file, own[1].indices.tolist()

        try:
            with timings.span("decode clips"):
                decoded = backend.frames(requests())
        finally:
            for future in opening:
                future.cancel()
        for (place, sample), frames in zip(samples.items(), decoded, strict=True):
            if isinstance(frames, InputError):
                self._errors[place] = frames
            else:
                clips[place] = Footage("images", frames, sample)
        return {place: clip for place, clip in clips.items() if place not in self._errors}

    def _open(self, clip: Footage, timings: Timings) -> tuple[Clip, Sample]:
        with timings.span("read"):
            _, (file,), sample = opened(self._plan.config.input, clip)
        assert sample
        self._plan.clips.checked(sample, file.size)
        return file, sample

    def load(self) -> None:
        """Make the sheets. No frame is postponed, since all the requests for clips are slow."""
        table, clips = self.table, self._plan.clips
        failed = self.errors
        for place, (sample, rows) in self._taken.items():
            size = tuple(table.size[rows.start].tolist())
            outcome = failed[place] if place in failed else attempt(clips.checked, sample, size)
            if isinstance(outcome, InputError):
                self._errors[place] = outcome
                table.errors |= dict.fromkeys(range(rows.start, rows.stop), outcome)
            else:
                table.planned[rows] = outcome.planned
                table.held.append(outcome)
        table.replan = partial(_replan, self._plan, list(self._taken.values()))
        self._run.pixels(table, math.inf)

    @property
    def errors(self) -> dict[int, InputError]:
        table, found, bad = self.table, dict(self._errors), sorted(self.table.errors)
        # The rows whose size differs from that of the row before.
        changes = (np.flatnonzero(np.diff(table.size, axis=0)) // 2 + 1).tolist()
        if not bad and {own.rows.start for own in self._taken.values()}.issuperset(changes):
            return found
        for place, (sample, rows) in self._taken.items():
            if place in found:
                continue
            first = bisect.bisect_left(bad, rows.start)
            if first < len(bad) and bad[first] < rows.stop:
                error, number = table.errors[bad[first]], sample.indices[bad[first] - rows.start]
                found[place] = type(error)(f"frame {number:,}: {error.cause}")
            elif unequal := _unequal(table.size[rows], sample):
                found[place] = unequal
        return found

    def forms(self, places: list[int]) -> Sequence[Form]:
        framing = self._framing
        if framing.mixes_sizes:
            return []
        return [framing.form(size) for size in self.table.sheet_size[self._firsts(places)].tolist()]

    def misfits(self, places: list[int], anew: bool) -> dict[int, InputError]:
        found = self._plan.clips.misfits([self._taken[place].sample for place in places], anew)
        if self._framing.depends_on_batch:
            found |= self._framing.misfits(self.table.sheet_size[self._firsts(places)], anew)
        return {places[index]: error for index, error in found.items()}

    def arrange(self, places: list[int]) -> Arrangement:
        samples = [self._taken[place].sample for place in places]
        return self._plan.clips.arrange(samples, self.table, self._firsts(places))

    def source(
        self, places: list[int], positions: list[int], batch: Arrangement, branch: str | None = None
    ) -> Source:
        framing = self._framing
        sheets = self._run.sheets(self._plan.clips.rows(batch, self._firsts(places)).tolist())
        if framing.is_direct:
            rows = framing.rows(sheets, batch)
        else:
            rows = framing.derived_rows(sheets, batch, None)
        edges = batch.by_input(batch.edges(of_images=True))
        return Source(rows, framing.form(batch.size), positions, edges, batch)

    def _firsts(self, places: list[int]) -> Array:
        return np.array([self._taken[place].rows.start for place in places], I64)


def _replan(plan: Plan, clips: list[_Taken], table: Table, rows: slice) -> None:
    """Plan a frame again whose pixels have another size than its header gave."""
    sample = next(own.sample for own in clips if rows.start < own.rows.stop)
    plan.clips.planner(sample).fill(table, rows)
