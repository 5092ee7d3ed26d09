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
    """Prepare to write the upright RGB of some frames on the GPU, from the address `start` on.

    Return (each one's address and three strides [frames, 4], the launch, the end address).
    """
    records = []
    places = []
    blocks = 0
    for frame in frames:
        record = planes.record(frame, list(map(planes.address_of, frame.parts)))
        records.append([blocks, start, *record])
        height, width = record[:2]
        places.append(_upright(start, height, width, planes.turn_of(frame)))
        threads = ((height + 1) // 2) * ((width + 3) // 4)  # each converts 2 x 4 pixels
        blocks += -(-threads // _THREADS)
        start += rgb_bytes(frame)
    table = space.put(np.array(records, I64).tobytes())
    argument = _ARGUMENTS.pack(conversions=table, count=len(records))
    return np.array(places, I64), Launch(argument, KERNELS, [blocks]), start


def _upright(address: int, height: int, width: int, orientation: int) -> list[int]:
    """Return the address and the three strides that show stored RGB upright."""
    swaps, *flips = TURNS[orientation]
    axes = [(height, 3 * aligned(width, 4)), (width, 3)]  # each one's length and stride
    if swaps:
        axes.reverse()
    strides = []
    for (length, stride), is_flipped in zip(axes, flips, strict=True):
        if is_flipped:
            address += (length - 1) * stride
        strides.append(-stride if is_flipped else stride)
    return [address, *strides, 1]
