"""The probe step for clips' frames. Of a stack on a GPU, one frame speaks for all the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.table import Table
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode.arrays import DeviceArray
from vispipe.decode.footage import Footage, frames_in
from vispipe.decode.probe import probe


class _Stack(NamedTuple):
    """A stack on a GPU, with the frames that are taken of it."""

    array: DeviceArray
    indices: Array
    first: int  # its first row in the table


class _Contents(Sequence[Any]):
    """Each row's content. A stack's frame is made only if the CPU has to take it over."""

    def __init__(self, probed: Sequence[Any], origins: Array, stacks: dict[int, _Stack]) -> None:
        self._probed, self._origins, self._stacks = probed, origins, stacks

    def __len__(self) -> int:
        return len(self._origins)

    def __getitem__(self, row: Any) -> Any:
        if (stack := self._stacks.get(origin := int(self._origins[row]))) is None:
            return self._probed[origin]
        return frames_in(stack.array, stack.indices[[row - stack.first]])[0]


def probe_frames(
    clips: Sequence[Footage], policy: Input, workers: Workers, timings: Timings
) -> Table:
    """Return a table with a row for each frame that is taken of some decoded clips."""
    frames, stacks, rows = list[Any](), dict[int, _Stack](), 0
    for form, parts, sample in clips:
        assert sample
        if form == "stack" and type(parts[0]) is DeviceArray:
            stacks[len(frames)] = _Stack(parts[0], sample.indices, rows)
            frames += frames_in(parts[0], sample.indices[:1])
        else:
            frames += frames_in(parts[0], sample.indices) if form == "stack" else parts
        rows += len(sample.indices)
    probed = probe(frames, policy, workers, timings)
    if not stacks:
        return probed
    counts = np.ones(len(frames), I64)
    counts[list(stacks)] = [len(stack.indices) for stack in stacks.values()]
    origins = np.arange(len(frames)).repeat(counts)
    table = Table(_Contents(probed.contents, origins, stacks))
    table.cells[:] = probed.cells[origins]
    for array, indices, first in stacks.values():
        table.place[first : first + len(indices), 0] += (indices - indices[0]) * array.strides[0]
    for origin, error in probed.errors.items():
        table.errors |= dict.fromkeys(np.flatnonzero(origins == origin).tolist(), error)
    table.held.append(probed)
    return table
