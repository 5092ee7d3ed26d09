"""Feeds requests' images to the pipeline within a budget of pixels, and collects their answers.

It lives on one event loop. Only `_on_done` runs on the pipeline's threads.
"""

import asyncio
import queue
import time
from collections import OrderedDict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from vispipe.base.errors import Error
from vispipe.runtime.batch import Batch
from vispipe.server.model import Model, answer_of
from vispipe.server.refusals import Cause, Refusal
from vispipe.server.replies import Answer

# A map has a number for each pixel of its image, however small the file is.
MAX_REPLY_VALUES = 1 << 27
_MAX_SMALL_COST = 1 << 22
_RETRY_SECONDS = 0.005
_HALF_LIFE_SECONDS = 2.0  # of the measured pace


class Failure(NamedTuple):
    """The image that has failed a request."""

    position: int
    error: BaseException


@dataclass(slots=True)
class Job:
    """One request's images. `done` is set when all have their `answers`, or one has failed."""

    done: asyncio.Future[Failure | None]
    images: list["_Image"] = field(default_factory=list)
    answers: dict[int, Answer] = field(default_factory=dict)  # by position
    size: int = 0  # the values in those


@dataclass(slots=True)
class _Lane:
    """Images that start in order, while those in the pipeline cost no more than the budget."""

    budget: int
    spent: int = 0
    waiting: OrderedDict["_Image", None] = field(default_factory=OrderedDict)


@dataclass(slots=True, eq=False)
class _Image:
    job: Job
    position: int
    file: bytes
    cost: int
    lane: _Lane
    future: Future[Batch] | None = None  # while it is in the pipeline


class Scheduler:
    """Small images and large ones have a lane each, so that the small never wait for the large.

    `images` and `bytes` count the files that it holds, until the pipeline has let go of them.
    """

    def __init__(self, model: Model, max_decoding_pixels: int) -> None:
        self._pipeline = model.pipeline
        self._loop = asyncio.get_running_loop()
        self._small = _Lane(max_decoding_pixels // 2)
        self._large = _Lane(max_decoding_pixels // 2)
        self._done: deque[_Image] = deque()
        self._is_woken = False
        self._is_retry_due = False
        self.images = 0
        self.bytes = 0
        self._values = 0  # in the answers of all jobs
        # The recent time in which it held images, and how many were answered in that time.
        self._busy_seconds = model.seconds_alone
        self._answered = 1.0
        self._busy_since = 0.0

    @property
    def decoding_pixels(self) -> int:
        return self._small.spent + self._large.spent

    @property
    def seconds_an_image(self) -> float:
        return self._busy_seconds / self._answered

    def start(self, files: list[bytes], costs: list[int]) -> Job:
        """Queue a request's images. The caller must `end` the job."""
        job = Job(self._loop.create_future())
        if not self.images:
            self._busy_since = time.perf_counter()
        for position, (file, cost) in enumerate(zip(files, costs, strict=True)):
            lane = self._small if cost <= _MAX_SMALL_COST else self._large
            image = _Image(job, position, file, cost, lane)
            job.images.append(image)
            lane.waiting[image] = None
            self.images += 1
            self.bytes += len(file)
        self._feed()
        return job

    def end(self, job: Job) -> None:
        """Let go of a job's answers, and drop those of its images that have not begun."""
        job.done.cancel()
        self._values -= job.size
        if len(job.answers) < len(job.images):
            for image in job.images:
                if image in image.lane.waiting:
                    del image.lane.waiting[image]
                    self._forget(image)
                elif image.future:
                    image.future.cancel()  # one that has begun goes on, and counts until it ends
            self._feed()
        job.images.clear()
        job.answers.clear()

    def _feed(self) -> None:
        # The large come first, since a stream of small ones could keep the pipeline's queue full.
        for lane in (self._large, self._small):
            while lane.waiting:
                image = next(iter(lane.waiting))
                if lane.spent and lane.spent + image.cost > lane.budget:
                    break
                try:
                    image.future = self._pipeline.submit(image.file, 0)
                except queue.Full:
                    self._retry_soon()
                    return
                except Error as error:  # it has been closed
                    _settle(image.job, Failure(image.position, error))
                    self._forget(image)
                else:
                    lane.spent += image.cost
                    image.future.add_done_callback(partial(self._on_done, image))
                del lane.waiting[image]

    def _retry_soon(self) -> None:
        """The pipeline's queue gains room as a batch begins, and nothing tells of that."""

        def retry() -> None:
            self._is_retry_due = False
            self._feed()

        if not self._is_retry_due:
            self._is_retry_due = True
            self._loop.call_later(_RETRY_SECONDS, retry)

    def _forget(self, image: _Image) -> None:
        self.images -= 1
        self.bytes -= len(image.file)
        image.file = b""

    def _on_done(self, image: _Image, future: Future[Batch]) -> None:
        """Hand an image to the event loop, which is woken once for all those of a batch."""
        self._done.append(image)
        if not self._is_woken and not self._loop.is_closed():
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._is_woken = False
        answered = 0
        while self._done:
            image = self._done.popleft()
            future = image.future
            assert future
            image.future = None  # its callback refers to the image, which would make a cycle
            image.lane.spent -= image.cost
            self._forget(image)
            if not future.cancelled():
                answered += 1
                self._record(image, future)
        if answered:
            self._measure_pace(answered)
        self._feed()

    def _record(self, image: _Image, future: Future[Batch]) -> None:
        job = image.job
        if job.done.done():
            return
        error = future.exception()
        if error is None:
            answer = job.answers[image.position] = answer_of(future.result())
            job.size += answer.size
            self._values += answer.size
            if job.size > MAX_REPLY_VALUES:
                message = f"the reply would have over {MAX_REPLY_VALUES:,} numbers"
                error = Refusal(Cause.REPLY_TOO_LARGE, message)
            elif self._values > 2 * MAX_REPLY_VALUES:
                error = Refusal(Cause.OVERLOADED, "too many replies wait; try again later")
        if error is not None:
            _settle(job, Failure(image.position, error))
        elif len(job.answers) == len(job.images):
            _settle(job, None)

    def _measure_pace(self, answered: int) -> None:
        now = time.perf_counter()
        seconds = now - self._busy_since
        kept = 0.5 ** (seconds / _HALF_LIFE_SECONDS)
        self._busy_seconds = kept * self._busy_seconds + seconds
        self._answered = kept * self._answered + answered
        self._busy_since = now


def _settle(job: Job, failure: Failure | None) -> None:
    if not job.done.done():
        job.done.set_result(failure)
