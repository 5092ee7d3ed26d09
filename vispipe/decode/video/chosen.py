"""What the references to the chosen frames of one video share. It keeps no pixels alive."""

import weakref
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.decode.video.clips import Clip
from vispipe.decode.video.segments import Segmenter

_LANE_PACKETS = 32  # shorter groups of pictures share a lane, since each lane begins with a seek


class Video:
    """Some frames of a clip. A frame's *number* is its position among these."""

    def __init__(self, clip: Clip, indices: Array) -> None:
        self.clip = clip
        self.indices = indices  # i64 [chosen], ascending
        # The frames that some batch still holds, by their device and number.
        self.decoded = weakref.WeakValueDictionary[tuple[str, int], Any]()
        self.cursors = weakref.WeakValueDictionary[int, Any]()  # of all pipelines
        # The first number that a batch has found damaged, and the error of all from there on.
        self.end: tuple[int, InputError] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Video, (self.clip, self.indices)

    def stop(self) -> None:
        """Close the decoders. Frames that are asked for later open others."""
        with suppress(KeyError):
            while True:
                self.cursors.popitem()[1].close()

    @cached_property
    def segmenter(self) -> Segmenter:
        return Segmenter(self.clip)

    @cached_property
    def lanes(self) -> tuple[Array, Array] | None:
        """The groups of frames that decode apart from one another, unless the clip has none.

        They are (the number at which each stops, its first packet), both i64 [lanes].
        """
        if (starts := self.segmenter.starts(self.indices)) is None:
            return None
        offsets = np.flatnonzero(np.diff(starts // _LANE_PACKETS, prepend=-1))
        return np.append(offsets[1:], len(starts)), starts[offsets]


def ended(time: float, error: InputError) -> InputError:
    """Return the error for a video whose frames end at this time, in seconds."""
    return type(error)(f"it cannot be read from {time:.3f} s on: {error.cause}")
