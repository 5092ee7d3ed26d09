"""Rules that choose a clip's frames. The order of each one's arithmetic is its reference's.

Each returns the numbers of the frames to take, as i64 [taken].
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import F32, I64, Array
from vispipe.base.errors import InputError
from vispipe.stages.registry import rules_in

MAX_FRAMES = 1 << 14  # that are taken of one clip
_LANES = 8  # in a vector of torch's `arange`


class Timeline(NamedTuple):
    """How many frames a clip has, and how long they take, if that is known."""

    total: int
    fps: float | None
    duration: float | None

    @property
    def rate(self) -> float:
        if self.fps is None:
            raise InputError(
                'its rate is not known; give it as {"frames": ..., "fps": ...}, '
                "or set [input] assumed_fps"
            )
        return self.fps

    def frames_at(self, fps: float) -> float:
        """Return how many frames it would have at another rate."""
        return self.total / self.rate * fps


def check_count(count: int) -> int:
    """Return a number of frames to take, if it is within the limit."""
    if count > MAX_FRAMES:
        raise InputError(
            f"{count:,} of its frames would be taken; the limit is {MAX_FRAMES:,}, "
            "so set or lower [input] frames or fps"
        )
    return count


def _available(clip: Timeline, count: int) -> int:
    if not 0 < count <= clip.total:
        raise InputError(f"it has {clip.total:,} frame(s), of which {count:,} cannot be taken")
    return check_count(count)


def _stepped(first: float, total: int, count: int) -> Array:
    """Return torch's `arange(first, total, total / count).int()`, less any index past the end.

    It works in f32, and rounds twice in its pairs of whole vectors.
    """
    step = total / count
    numbers = np.arange(count)
    in_vectors = count - count % (2 * _LANES)
    lanes = np.where(numbers < in_vectors, numbers % _LANES, 0)
    bases = (first + step * (numbers - lanes)).astype(F32)
    indices = (bases + step * lanes).astype(F32).astype(I64)
    return np.asarray(np.minimum(indices, total - 1))


def starts(
    clip: Timeline,
    *,
    frames: int | None = None,
    fps: float | None = None,
    max_frames: int | None = None,
) -> Array:
    """The first frame of each of n equal parts (LLaVA-OneVision). A rate gives at least one."""
    if frames:
        count = frames
    elif fps:
        count = max(int(clip.frames_at(fps)), 1)
    else:
        count = clip.total
    if max_frames:
        count = min(count, max_frames)
    count = _available(clip, count)
    return np.arange(count) * clip.total // count


def grouped(
    clip: Timeline,
    *,
    frames: int | None = None,
    fps: float | None = None,
    min_frames: int = 1,
    max_frames: int | None = None,
    frame_multiple: int = 1,
) -> Array:
    """As `starts`, with a count rounded and a rate's count lowered to a multiple (Qwen2-VL)."""
    count = round(frames / frame_multiple) * frame_multiple if frames else clip.total
    if fps:
        most = min(max_frames or clip.total, clip.total)
        wanted = min(max(clip.frames_at(fps), min_frames), most)
        count = math.floor(wanted / frame_multiple) * frame_multiple
    return _stepped(0, clip.total, _available(clip, count))


def middles(clip: Timeline, *, frames: int | None = None, fps: float | None = None) -> Array:
    """The middle frame of each of n equal parts (InternVL)."""
    if frames:
        count = frames
    elif fps:
        count = int(clip.frames_at(fps))
    else:
        count = clip.total
    count = _available(clip, count)
    return _stepped(clip.total / count / 2, clip.total, count)


def ends(
    clip: Timeline,
    *,
    frames: int | None = None,
    fps: float | None = None,
    min_frames: int = 1,
    max_frames: int | None = None,
) -> Array:
    """Even steps from the first frame to the last, rounded; frames may repeat (Qwen3-VL)."""
    count = int(clip.frames_at(fps)) if fps else clip.total
    count = max(count, min_frames)
    if max_frames:
        count = min(count, max_frames)
    if fps:
        count = min(count, clip.total)
    if frames:
        count = frames
    return np.linspace(0, clip.total - 1, check_count(count)).round().astype(I64)


def trimmed(clip: Timeline, *, fps: float, max_frames: int) -> Array:
    """As `ends`, truncated and with no repeats; long clips lose a second at each end (SmolVLM)."""
    rate = clip.rate
    first, last = 0, clip.total - 1
    duration = clip.duration or clip.total / rate
    if duration - 2 > max_frames * fps:
        inner_first = int(rate)
        inner_last = min(int(clip.total - rate), last)
        if inner_first < inner_last:
            first, last = inner_first, inner_last
    count = max(min(round(fps * duration), max_frames), 1)
    return np.unique(np.linspace(first, last, check_count(count), dtype=I64))


RULES: dict[str, Callable[..., Array]] = rules_in(globals())
