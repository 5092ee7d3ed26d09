"""Takes a batch from its inputs to its outputs. Every entry point goes through here.

A call goes through all the phases at once. `map` loads on other threads, `submit` begins the next
batch before it asks for the result of the last, and `shapes` stops once the batch is planned.
A user's function comes after the last phase, in `Engine.apply_functions`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from enum import Enum, auto
from functools import partial
from typing import Any

from vispipe.backends.interface import Backend, Started
from vispipe.base.errors import Error
from vispipe.base.timings import Timings
from vispipe.decode.probe import probe
from vispipe.plan.plan import Plan
from vispipe.plan.ragged import RaggedBatch
from vispipe.plan.sample_checks import check_samples
from vispipe.runtime.clips import Expanded, decode_clips, expand_clips, has_frames, parts_of
from vispipe.runtime.masks import Masks
from vispipe.runtime.rows import ImageRows, Loaded, StackRows, TensorRows
from vispipe.runtime.work import Work

# The program step. It yields what the caller gets: one or more batches, or the decoded images.
ProgramStep = Callable[[Loaded, Work, Timings], Iterator[Any]]


class Phase(Enum):
    """How far a batch has come."""

    PLANNED = auto()  # its sizes are known, and only a prefetched batch has begun to decode
    LOADED = auto()  # its decoding and resizing are queued
    ENQUEUED = auto()  # so is its program, if that need not wait
    DONE = auto()  # the decoders' status is in, and `results` gives the outputs


class PendingBatch:
    """Holds a batch's memory on the device until `close`. It is used within `Backend.active`."""

    loaded: Loaded
    results: Iterator[Any]
    # Once a prefetched batch of images is planned: the bytes of its files, and what has begun.
    file_bytes = 0
    started = Started()

    def __init__(self, plan: Plan, backend: Backend, work: Work, program: ProgramStep) -> None:
        self.work = work
        timings = Timings()
        parts = parts_of(work.contents) if plan.is_video else work.contents
        self._max_cpu_time = work.max_cpu_time
        if has_frames(parts):
            # Batches begin in order, whichever threads load them, so a video is read forwards.
            with timings.span("decode clips"):
                parts = backend.frame_reader.decoded(parts)
            self._max_cpu_time = math.inf  # nothing is gained by postponing what is decoded
        self._run = backend.begin(plan, parts, timings, work.stream, work.is_prefetched)
        self._phases = self._execute(plan, backend, program, timings)

    def advance(self, goal: Phase) -> None:
        """Carry on until a phase is reached. Any one thread at a time may do so."""
        for phase in self._phases:
            if phase is goal:
                return

    def _execute(
        self, plan: Plan, backend: Backend, program: ProgramStep, timings: Timings
    ) -> Iterator[Phase]:
        work = self.work
        run = self._run
        policy = plan.config.input
        if work.is_stack:
            self.loaded = StackRows(plan, run, len(work.items), timings)
        elif not plan.is_image:
            yield Phase.PLANNED
            self.loaded = TensorRows(plan, run, timings)
        else:
            # Expand: a clip becomes its sampled frames, and an image stays as it is.
            expanded = Expanded(run.contents)
            if plan.is_video:
                expanded = expand_clips(
                    work.contents, run.contents, policy, backend.workers, timings
                )
            # Probe: the headers give each image its kind and its size.
            images = probe(expanded.images, policy, backend.workers, timings)
            # Plan: each crop gets its views.
            batch = RaggedBatch(images, expanded.samples, work.rois, expanded.errors)
            plan.batches.fill(batch)
            if plan.keeps_samples:
                check_samples(plan, batch)
            self.loaded = ImageRows(plan, run, batch)
            if work.is_prefetched and not plan.is_video:
                self.file_bytes = int(images.length.sum())
                self.started = run.start_early(images)
            yield Phase.PLANNED
            # Pixels: decode and resize.
            if plan.is_video:
                decode_clips(batch, policy, backend, timings)
            run.pixels(images, self._max_cpu_time)
            if work.masks is not None:
                run_masks = partial(_result_of, plan.masks, backend, program)
                self.loaded.masks = Masks(work, images, policy, backend.workers, run_masks)
        yield Phase.LOADED

        # Program. The GPU's decoders seldom give a file up, so it is queued before their status is
        # in. But a first attempt could write to rows of `out` that the second leaves, and a
        # prefetched batch has had time enough.
        early: list[object] | Error | None = None
        if not work.out and not work.is_prefetched:
            try:
                early = list(program(self.loaded, work, timings))
            except Error as error:
                early = error
        yield Phase.ENQUEUED

        if run.synchronize() or early is None:
            early = None  # this frees its memory for the second attempt
            self.results = program(self.loaded, work, timings)
        elif isinstance(early, Error):
            raise early
        else:
            self.results = iter(early)
        yield Phase.DONE

    def close(self) -> None:
        # The generator refers to this batch, and closing it frees nothing in Python 3.12.3.
        self._phases = iter(())
        self._run.close()


def _result_of(plan: Plan, backend: Backend, program: ProgramStep, work: Work) -> Any:
    """Take a batch that is part of another through all its phases, and return its one result."""
    with closing(PendingBatch(plan, backend, work, program)) as pending:
        pending.advance(Phase.DONE)
        return next(pending.results)
