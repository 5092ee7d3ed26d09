"""Writes the records with which one kernel turns a batch's planes into RGB."""

from collections.abc import Sequence

import numpy as np

from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.records import Record, aligned, declarations
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base.dtypes import I64, Array
from vispipe.inputs import planes
from vispipe.inputs.orientation import TURNS
from vispipe.inputs.planes import Planes

_THREADS = 256
_ARGUMENTS = Record("Conversions", conversions="u64", count="i32")
_SOURCE = declarations({"THREADS": _THREADS}, _ARGUMENTS) + '#include "video/planes.cu"\n'
KERNELS = [Kernel(_SOURCE, "planes_to_rgb", _THREADS)]


def rgb_bytes(frame: Planes) -> int:
    height, width = planes.stored_size(frame)
    return int(aligned(3 * height * aligned(width, 4)))


def prepare(space: Workspace, frames: Sequence[Planes], start: int) -> tuple[Array, Launch, int]:
    """Return the places of some frames' upright RGB from `start`, their launch, and their end.

    Their parts are on the GPU.
    """
    records, places, blocks = [], [], 0
    for frame in frames:
        record = planes.record(frame, list(map(planes.address_of, frame.parts)))
        records.append([blocks, start, *record])
        height, width = record[:2]
        places.append(_upright(start, height, width, planes.turn_of(frame)))
        blocks += -(-((height + 1) // 2) * ((width + 3) // 4) // _THREADS)
        start += rgb_bytes(frame)
    table = space.put(np.array(records, I64).tobytes())
    argument = _ARGUMENTS.pack(conversions=table, count=len(records))
    return np.array(places, I64), Launch(argument, KERNELS, [blocks]), start


def _upright(address: int, height: int, width: int, turn: int) -> list[int]:
    swaps, *flips = TURNS[turn]
    axes, strides = [(height, 3 * aligned(width, 4)), (width, 3)], []
    for (length, stride), is_flipped in zip(axes[:: -1 if swaps else 1], flips, strict=True):
        address += is_flipped * (length - 1) * stride
        strides.append(-stride if is_flipped else stride)
    return [address, *strides, 1]
