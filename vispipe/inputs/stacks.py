"""The sampled frames of a batch's clips, as the contents of a table.

The frames of a file, or of a stack on a GPU, are all alike. So only one of them is probed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.table import Table
from vispipe.inputs.arranged import Arranged, frames_of
from vispipe.inputs.arrays import DeviceArray, lead
from vispipe.inputs.items import Content
from vispipe.inputs.video import VideoInput


class _DeviceStack(NamedTuple):
    """A stack on a GPU, with the frames that are taken of it."""

    array: DeviceArray | Arranged
    indices: Array  # i64 [frames taken]
    first_row: int  # in the table


class _Contents(list[Content | _DeviceStack]):
    """Each table row's content. A frame of a GPU's stack is made only if the CPU needs it."""

    def __getitem__(self, row: Any) -> Any:
        content = super().__getitem__(row)
        if type(content) is not _DeviceStack:
            return content
        return frames_of(content.array, content.indices[[row - content.first_row]])[0]


class ClipFrames:
    """The frames that are taken of some opened clips, of which `distinct` are to be probed."""

    def __init__(self, clips: Sequence[VideoInput]) -> None:
        self.distinct: list[Content] = []
        self._repeats: list[int] = []  # the table rows that each of those stands for
        self._stacks: list[_DeviceStack] = []
        row = 0
        for kind, parts, sample in clips:
            assert sample
            if kind != "stack":
                frames = parts
            elif type(lead(parts[0])) is DeviceArray:
                self._stacks.append(_DeviceStack(parts[0], sample.indices, row))
                frames = frames_of(parts[0], sample.indices[:1])
            else:
                frames = frames_of(parts[0], sample.indices)
            self.distinct += frames
            self._repeats += [len(sample.indices) // len(frames)] * len(frames)
            row += len(sample.indices)

    def repeated(self, probed: Table) -> Table:
        """Return a table with a row for every frame, given that of the `distinct` ones."""
        contents = _Contents()
        for content, count in zip(probed.contents, self._repeats, strict=True):
            contents += [content] * count
        origins = np.arange(len(self._repeats)).repeat(self._repeats)
        table = Table(contents)
        table.cells[:] = probed.cells[origins]
        table.held.append(probed)
        for stack in self._stacks:
            rows = slice(stack.first_row, stack.first_row + len(stack.indices))
            contents[rows] = [stack] * len(stack.indices)
            step = lead(stack.array).strides[0]
            table.place[rows, 0] += (stack.indices - stack.indices[0]) * step
        for origin, error in probed.errors.items():
            table.errors |= dict.fromkeys(np.flatnonzero(origins == origin).tolist(), error)
        return table
