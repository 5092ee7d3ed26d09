"""Goes forwards through the chosen frames of one video, and decodes some ahead of its reader.

Consecutive frames that share their keyframes make a *lane*, which one thread decodes. A lane that
reaches the cursor's horizon pauses with its decoder open, and its thread ends. So an idle cursor
has no thread, and no open file.
"""

import bisect
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from vispipe.base.errors import DeviceError, InputError, ResourceError, attempt
from vispipe.base.threads import CancelScope
from vispipe.decode.video import files, streaming
from vispipe.decode.video.chosen import Video, ended
from vispipe.decode.video.clips import Clip
from vispipe.decode.video.segments import Segment
from vispipe.decode.video.streaming import LazyFrame, Picture
from vispipe.inputs.items import Content

ENGINE_CORES = 5  # an engine decodes about as quickly as so many cores


class Engines(Protocol):
    """A GPU's video engines."""

    def active(self) -> AbstractContextManager[None]:
        """Make the GPU current for this thread."""

    def count_for(self, clip: Clip, start: int) -> int:
        """Return how many of them could decode a clip from this packet."""

    def free_bytes(self) -> int:
        """Return how many bytes of frames may wait on the GPU for their batches."""

    def pictures(self, stream: Any, clip: Clip, segment: Segment) -> Iterator[Picture]:
        """Yield a segment's pictures, or raise InputError to leave the rest to the CPU."""


@dataclass(eq=False)
class _Lane:
    """The chosen frames from `number` up to `stop`, which one decoder gives in turn."""

    number: int
    stop: int
    start: int  # the packet from which it decodes
    # Such a lane leaves no packet out and goes on to the end. Only it can find the video damaged.
    is_complete: bool = False
    may_use_engine: bool = True
    is_on_engine: bool = False
    is_running: bool = False
    frames: Iterator[LazyFrame] | None = None  # once it has begun
    scope: CancelScope = field(default_factory=CancelScope)


class Cursor:
    """One pass through a video, from any number on. It serves one reader at a time.

    The reader that makes it has it, as after `acquire`.
    """

    def __init__(self, video: Video, threads: int, engines: Engines | None) -> None:
        self.video = video
        self.position = 0  # the least number that can still be read
        self.served = 0  # the frames that have been asked of it
        self.is_closed = False
        self._threads = threads
        self._engines = engines
        self._in_use = threading.Lock()
        self._in_use.acquire()
        self._changed = threading.Condition()  # it guards all that follows
        self._wanted: list[int] = []  # the numbers of the latest request
        self._horizon = 0  # it decodes all from the position up to this number
        self._planned = 0  # the first number after those of the lanes
        self._lanes: list[_Lane] = []  # ascending
        self._ready: dict[int, Content] = {}
        self._failure: tuple[int, BaseException] | None = None  # from this number on
        self._streams: streaming.IdleStreams = []
        video.cursors[id(self)] = self

    def acquire(self) -> bool:
        """Take the cursor for one request, unless it is closed or another reader has it."""
        return not self.is_closed and self._in_use.acquire(blocking=False)

    def release(self) -> None:
        self._in_use.release()
        if self.is_closed:
            self.close()

    def close(self) -> None:
        """Stop and free everything, once no reader has it. A finaliser may call this anywhere."""
        self.is_closed = True
        if self._in_use.acquire(blocking=False):
            self._horizon = 0
            self._drop(self._lanes)
            self._ready = {}
            self._streams = []

    def engine_count(self, number: int) -> int:
        """Return how many engines could decode the frame with this number."""
        return self._engines_for(self._lane_from(number))

    def request(self, numbers: list[int], ahead: int) -> None:
        """Start on some ascending numbers from the position on, and on so many after the last."""
        with self._changed:
            self._wanted = numbers
            self.position = numbers[-1] + 1
            self._horizon = min(self.position + ahead, len(self.video.indices))
            self.served += len(numbers)
            self._ready = {n: frame for n, frame in self._ready.items() if self._is_wanted(n)}
            self._drop([lane for lane in self._lanes if not self._has_future(lane)])
            for number in numbers:
                self._plan(number)
            while not self._failure and self._planned < self._horizon:
                self._plan(self._planned)
            self._start_lanes()

    def result(self) -> dict[int, Content]:
        """Wait for the frames that were requested. Return each by its number, or its error."""
        frames: dict[int, Content] = {}
        with self._changed:
            for number in self._wanted:
                while number not in self._ready and not self._has_failed(number):
                    self._changed.wait()
                frames[number] = (
                    self._error() if self._has_failed(number) else self._ready.pop(number)
                )
        if self.position == len(self.video.indices):
            self.close()
        return frames

    def _has_failed(self, number: int) -> bool:
        return self._failure is not None and self._failure[0] <= number

    def _error(self) -> InputError:
        """Return the error of the frames from the failure on, or raise it if it is not theirs."""
        assert self._failure
        number, cause = self._failure
        self.close()
        if not isinstance(cause, InputError):
            raise cause
        video = self.video
        error = ended(video.clip.times[video.indices[number]], cause)
        if not isinstance(error, ResourceError):
            video.end = number, error
        return error

    def _is_wanted(self, number: int) -> bool:
        return number >= self.position or self._first_wanted(number) == number

    def _first_wanted(self, number: int) -> int:
        """Return the first number from this one on that has been requested, or may yet be."""
        wanted = self._wanted
        at = bisect.bisect_left(wanted, number)
        return wanted[at] if at < len(wanted) else number

    def _has_future(self, lane: _Lane) -> bool:
        return self._first_wanted(lane.number) < lane.stop

    def _is_due(self, lane: _Lane) -> bool:
        return self._first_wanted(lane.number) < min(lane.stop, self._horizon)

    def _lane_from(self, number: int) -> _Lane:
        if self.video.lanes is None:
            return _Lane(number, len(self.video.indices), 0, is_complete=True)
        stops, starts = self.video.lanes
        lane = np.searchsorted(stops, number, side="right")
        return _Lane(number, int(stops[lane]), int(starts[lane]))

    def _plan(self, number: int) -> None:
        """Add a lane from a number on, unless there is one for it."""
        if number >= self._planned and not self._failure:
            self._lanes.append(self._lane_from(number))
            self._planned = self._lanes[-1].stop

    def _drop(self, lanes: list[_Lane]) -> None:
        for lane in lanes:
            lane.scope.cancel()
        self._lanes = [lane for lane in self._lanes if not lane.scope.is_cancelled]

    def _engines_for(self, lane: _Lane) -> int:
        if not self._engines or lane.is_complete or not lane.may_use_engine:
            return 0
        return self._engines.count_for(self.video.clip, lane.start)

    def _start_lanes(self) -> None:
        """Give a thread to each lane that has work to do, in order, while decoders are free."""
        busy = Counter(lane.is_on_engine for lane in self._lanes if lane.is_running)
        for place, lane in enumerate(self._lanes):
            if not lane.is_running and self._is_due(lane) and self._find_decoder(lane, place, busy):
                lane.is_running = True
                busy[lane.is_on_engine] += 1
                threading.Thread(target=self._run, args=(lane,), name="vispipe-video").start()

    def _find_decoder(self, lane: _Lane, place: int, busy: Counter[bool]) -> bool:
        """Choose between an engine and a core for a lane. Return whether it can run now.

        `busy` counts the running lanes by whether they are on an engine.
        """
        if lane.frames:
            return True
        engines = self._engines_for(lane)
        lane.is_on_engine = busy[True] < engines
        # A core is slower, so it must not take a lane that the engines would reach before its end.
        is_far = place >= ENGINE_CORES * engines
        return lane.is_on_engine or (is_far and busy[False] < self._threads)

    def _run(self, lane: _Lane) -> None:
        """Decode a lane up to its stop or the horizon. This is a thread's whole life."""
        failure: BaseException | None = None
        try:
            with self._engines.active() if self._engines and lane.is_on_engine else nullcontext():
                failure = attempt(lane.scope.run, self._advance, lane)
        except CancelledError:
            pass
        except BaseException as error:  # the reader raises it
            failure = error
        with self._changed:
            lane.is_running = False
            if failure and not lane.scope.is_cancelled:
                self._recover(lane, failure)
            elif lane.number == lane.stop:
                self._drop([lane])
            try:
                self._start_lanes()
            except RuntimeError as error:  # no thread can start, as when Python exits
                self._failure = 0, error
            self._changed.notify_all()

    def _advance(self, lane: _Lane) -> None:
        files.check_unchanged(self.video.clip.source)
        lane.frames = lane.frames or self._frames_of(lane)
        for lazy_frame in lane.frames:
            frame = lazy_frame() if self._is_wanted(lane.number) else None
            if lane.number + 1 == lane.stop:
                attempt(next, lane.frames, None)  # this frees its decoder for another lane
            with self._changed:
                if frame is not None and not lane.scope.is_cancelled:
                    self._ready[lane.number] = frame
                if lane.number == self._wanted[-1]:
                    self._changed.notify_all()
                lane.number += 1
                if not self._is_due(lane):
                    return

    def _frames_of(self, lane: _Lane) -> Iterator[LazyFrame]:
        video = self.video
        indices = video.indices[lane.number : lane.stop]
        if lane.is_complete:
            return streaming.from_every_packet(video.clip, video.segmenter, lane.start, indices)
        segment = video.segmenter.shortest(lane.start, indices)
        decode: streaming.Decode = streaming.pyav_pictures
        if self._engines and lane.is_on_engine:
            decode = self._engines.pictures
        return streaming.from_segment(video.clip, video.segmenter, segment, decode, self._streams)

    def _recover(self, lane: _Lane, failure: BaseException) -> None:
        """Hand the rest of a failed lane from an engine to a core, or to a complete lane."""
        if lane.is_on_engine and isinstance(failure, InputError | DeviceError):
            lane.is_on_engine = lane.may_use_engine = False
            lane.frames = None
            return
        self._drop([other for other in self._lanes if other.stop >= lane.stop])
        self._planned = len(self.video.indices)
        if lane.is_complete or not isinstance(failure, InputError):
            self._failure = lane.number, failure
        else:
            start = self.video.segmenter.start_before(lane.start)
            self._failure = None
            self._lanes.append(_Lane(lane.number, self._planned, start, is_complete=True))
