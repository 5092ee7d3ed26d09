"""`vispipe.frames`: the frames of a video, each as an input for a pipeline of images.

It yields references. With pixels, a list of frames would hold them all, and it would not know the
device to decode them on.
"""

import io
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import ConfigError, InputError, attempt, quoted
from vispipe.base.threads import CancelScope, Workers
from vispipe.config.model import Input
from vispipe.decode.video import demux
from vispipe.decode.video.chosen import Video, ended
from vispipe.decode.video.clips import Clip, open_clip
from vispipe.decode.video.files import ReopenedFile, SharedFile
from vispipe.inputs.items import BUFFERS, PATHS, Item, explained, name_of
from vispipe.inputs.video import FrameReference

_FLOAT_ERROR = 1e-9  # seconds by which a frame may miss `start` or `stop`, and still be at it
_CLOCK_ERROR = 1e-5  # and miss a tick of `fps`, since containers round their times
_MILLISECOND_ERROR = 5.1e-4  # likewise, where they round to milliseconds


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Frame(Item):
    """One frame of a video. It holds no pixels: the pipeline that takes it decodes it."""

    index: int  # among all the frames of the video
    time: float  # in seconds from the video's first frame


@dataclass(frozen=True)
class FrameChoice:
    """Which frames of a video are taken. The fields are the arguments of `frames`."""

    start: float | None = None
    stop: float | None = None
    step: int | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        for name in ("start", "stop"):
            value = getattr(self, name)
            if value is not None and not (_is_a(Real, value) and value >= 0):
                raise ConfigError(f"{name} must be 0 or more seconds, not {quoted(value)}")
        if self.stop is not None and self.stop < (self.start or 0):
            raise ConfigError(f"stop, {self.stop}, comes before start, {self.start}")
        if self.step is not None and not (_is_a(Integral, self.step) and self.step >= 1):
            raise ConfigError(f"step must be a whole number of at least 1, not {quoted(self.step)}")
        if self.fps is not None and not (_is_a(Real, self.fps) and 0 < self.fps < math.inf):
            raise ConfigError(f"fps must be a positive number, not {quoted(self.fps)}")
        if self.fps is not None and self.step not in (None, 1):
            raise ConfigError("give `step` or `fps`, not both")

    def indices(self, times: Array) -> Array:
        """Return i64 [chosen], given the ascending times of all frames as f64 [frames]."""
        start = float(self.start or 0)
        first, stop = np.searchsorted(times + _FLOAT_ERROR, [start, self._stop]).tolist()
        if self.fps is None:
            return np.arange(first, stop, min(self.step or 1, len(times)))
        is_rounded = np.allclose(times, times.round(3), rtol=0, atol=_FLOAT_ERROR)
        error = _MILLISECOND_ERROR if is_rounded else _CLOCK_ERROR
        ticks = np.floor((times[first:stop] - start + error) * float(self.fps))
        return np.arange(first, stop)[np.diff(ticks, prepend=-1) > 0]

    def goes_beyond(self, time: float) -> bool:
        """Return whether frames from this time on may be chosen."""
        return time + _FLOAT_ERROR < self._stop

    @property
    def _stop(self) -> float:
        return math.inf if self.stop is None else float(self.stop)


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


class FrameList:
    """The chosen frames of a video, from its packets alone. It keeps no file open.

    `source` is a path, bytes or a seekable binary file, which must stay open while frames are used.
    This raises InputError, under `name`, if the video has no frame that can be read.
    """

    def __init__(self, source: Any, choice: FrameChoice, name: str) -> None:
        clip = attempt(_opened, source)
        if isinstance(clip, InputError):
            raise explained(clip, source).named(name)
        self.name = name
        self.indices = choice.indices(clip.times)  # i64 [chosen]: in the whole video
        self.times = clip.times[self.indices]  # f64 [chosen], in seconds
        self.damage: InputError | None = None  # what follows the last frame, if any was lost
        if clip.damage and choice.goes_beyond(clip.duration):
            self.damage = ended(clip.duration, clip.damage).named(name)
        self._clip = clip

    def __len__(self) -> int:
        return len(self.indices)

    def frames(self, first: int = 0, stop: int | None = None) -> Generator[Frame, None, None]:
        """Yield the chosen frames from the `first` of them up to `stop`. It never raises `damage`.

        A pipeline decodes no frame outside these. Damage that it finds fails all from there on.
        """
        video = Video(self._clip, self.indices[first:stop])
        try:
            for number, index in enumerate(map(int, video.indices)):
                time = float(self._clip.times[index])
                reference = FrameReference(video, number)
                name = f"{self.name}/{index}"
                yield Frame(name, reference, {"time": time}, index=index, time=time)
        except BaseException:  # the iterator was dropped, so nothing further is worth decoding
            video.stop()
            raise


def _opened(source: Any) -> Clip:
    """Open a video on a thread, since PyAV loses a Ctrl-C that comes while FFmpeg reads."""
    file = source
    if not isinstance(source, PATHS):
        file = bytes(source) if isinstance(source, BUFFERS) else SharedFile(source)
    scope = CancelScope()
    with closing(Workers(1)) as worker:
        try:
            opening = partial(open_clip, file, Input(kind="video"), in_part=True)
            clip: Clip = worker.submit(scope.run, opening).result()
        finally:
            scope.cancel()
    return replace(clip, source=ReopenedFile(source)) if isinstance(source, PATHS) else clip


def frames(
    source: Any,
    *,
    start: float | None = None,
    stop: float | None = None,
    step: int | None = None,
    fps: float | None = None,
) -> Generator[Frame, None, None]:
    """Yield a video's frames as inputs for any pipeline of images, each with `index` and `time`.

    `source` is a path, bytes or a seekable binary file. It takes every `step`-th frame from the
    first at or after `start`, up to but without `stop`; both are in seconds. With `fps` it takes
    the first frame at or after each of the times `start + k / fps` instead.

    A file that is cut short or broken raises InputError, after the frames that came before.
    """
    choice = FrameChoice(start, stop, step, fps)
    demux.pyav()
    name = name_of(source, 0)
    if name == name_of(None, 0):
        name = "video"
    content = source.content if isinstance(source, Item) else source
    if isinstance(content, InputError):
        raise content.named(name)
    if not isinstance(content, (*PATHS, *BUFFERS)):
        _check_file(content)
    return _until_damage(content, choice, name)


def _check_file(file: Any) -> None:
    if not all(callable(getattr(file, method, None)) for method in ("read", "seek", "tell")):
        kind = type(file).__name__
        raise InputError(f"a video is a path, bytes or a seekable binary file, not {kind}")
    if isinstance(file, io.TextIOBase):
        raise InputError("the file is open as text; open it with the mode 'rb'")
    if getattr(file, "closed", False) or not getattr(file, "seekable", lambda: True)():
        raise InputError("a video's file must be open and seekable; save a stream to a file first")


def _until_damage(source: Any, choice: FrameChoice, name: str) -> Generator[Frame, None, None]:
    chosen = FrameList(source, choice, name)
    for frame in chosen.frames():
        if frame.content.video.end:  # a pipeline has reported that as the error of some frames
            return
        yield frame
    if chosen.damage:
        raise chosen.damage
