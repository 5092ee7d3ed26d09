"""The plan step for clips: which frames are taken, and where they lie in a batch.

To the framing each frame is an image, or each run of the frames that share their patches.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.base.table import Table
from vispipe.config.model import Config
from vispipe.geometry.arrangement import Arrangement, Sample
from vispipe.geometry.views import Pair
from vispipe.plan.excerpts import MAX_PIXELS
from vispipe.plan.planner import Planner


class ClipPlanner:
    """Plans the clips of one config. It keeps a planner for each number of frames that matters."""

    def __init__(self, config: Config, planner: Planner) -> None:
        self._policy, self._output = config.input, config.output
        self._planner, self._framing = planner, planner.framing
        self._counted = lru_cache(maxsize=1024)(lambda frames: Planner(self._framing, frames))

    def planner(self, sample: Sample) -> Planner:
        """Return the planner for the frames of a clip."""
        is_counted = self._framing.geometry.counts_frames
        return self._counted(len(sample.indices)) if is_counted else self._planner

    def checked(self, sample: Sample, size: Pair) -> Table:
        """Return the planned row of a clip's frame. Raise InputError if the clip cannot be used."""
        count, limit = len(sample.indices), self._policy.max_clip_pixels
        if (pixels := count * size[0] * size[1]) > limit:
            raise InputError(
                f"the {count:,} frames that would be taken have {pixels:,} pixels, "
                f"above [input] max_clip_pixels = {limit:,}"
            )
        table = Table([None])
        table.size[0] = size
        self.planner(sample).fill(table)
        if table.errors:
            raise table.errors[0].named(None)
        height, width = self._framing.size or table.sheet_size[0].tolist()
        rows = max(int(table.pieces[0]), self._framing.keys.get("pad_to", 0))
        if (pixels := count * rows * height * width) > MAX_PIXELS:
            raise InputError(f"its rows would have {pixels:,} pixels; the limit is {MAX_PIXELS:,}")
        return table

    def alone(self, sample: Sample, size: Pair) -> Arrangement:
        """Return the arrangement of a batch that holds one clip."""
        return self.arrange([sample], self.checked(sample, size), np.zeros(1, I64))

    def misfits(self, samples: Sequence[Sample], anew: bool) -> dict[int, InputError]:
        """Return the places of the clips whose number of frames keeps them out of a batch."""
        found: dict[int, InputError] = {}
        if not self._output.nested or self._output.pad_frames or not samples:
            return found
        expected = len(samples[0].indices)
        for place, sample in enumerate(samples):
            if (count := len(sample.indices)) != expected:
                found[place] = InputError(
                    f"{count:,} of its frames are taken, but {expected:,} of the batch's first "
                    "clip; set [input] frames or [output] pad_frames, or use Pipeline.map"
                )
                expected = count if anew else expected
        return found

    def arrange(self, samples: Sequence[Sample], table: Table, firsts: Array) -> Arrangement:
        """Return where some clips go, given the row of each one's first frame."""
        taken = np.array([len(sample.indices) for sample in samples], I64)
        counts = -(-taken // self._framing.depth)
        if self._output.pad_frames:
            counts[:] = counts.max(initial=0)
        rows = firsts.repeat(counts)
        batch = self._framing.arrange(table.size[rows], table.sheet_size[rows], table.pieces[rows])
        return batch._replace(
            excerpts=[0, *counts.cumsum().tolist()],
            clips=samples,
            clip_length=int(counts.max(initial=1)) * self._output.nested,
        )

    def rows(self, batch: Arrangement, firsts: Array) -> Array:
        """Return the row of each frame that a batch reads. A clip's last one fills any gap."""
        assert batch.clips is not None
        edges = np.array(batch.excerpts) * self._framing.depth
        counts, lasts = np.diff(edges), [len(sample.indices) - 1 for sample in batch.clips]
        numbers = np.arange(edges[-1]) - edges[:-1].repeat(counts)
        return np.asarray(firsts.repeat(counts) + np.minimum(numbers, np.repeat(lasts, counts)))
