"""Writes the records with which the kernels turn a batch's planes into RGB."""

from collections.abc import Sequence

import numpy as np

from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.records import Record, aligned, blocks_for, declarations
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base.dtypes import I64, Array
from vispipe.inputs import planes
from vispipe.inputs.orientation import TURNS
from vispipe.inputs.planes import Planes

_THREADS = 256
_ARGUMENTS = Record("Conversions", conversions="u64", count="i32")
_SOURCE = declarations({"THREADS": _THREADS}, _ARGUMENTS) + '#include "video/planes.cu"\n'
# The first converts frames that are like a clip's. Its threads make two rows, and the other's one.
KERNELS = [Kernel(_SOURCE, name, _THREADS) for name in ("planes_to_rgb", "other_planes_to_rgb")]


def rgb_bytes(frame: Planes) -> int:
    height, width = planes.stored_size(frame)
    return int(aligned(3 * height * aligned(width, 4)))


def prepare(
    space: Workspace, frames: Sequence[Planes], start: int
) -> tuple[Array, list[Launch], int]:
    """Prepare to write the upright RGB of some frames on the GPU, from the address `start` on.

    Return (each one's address and three strides [frames, 4], the launches, the end address).
    """
    records: list[list[list[int]]] = [[], []]  # these two are for each kernel
    blocks = [0, 0]
    places = []
    for frame in frames:
        record = planes.record(frame, list(map(planes.address_of, frame.parts)))
        kernel = 0 if planes.is_like_a_clips(frame) else 1
        records[kernel].append([blocks[kernel], start, *record])
        height, width = record[:2]
        places.append(_upright(start, height, width, planes.turn_of(frame)))
        threads = blocks_for(height, 1 if kernel else 2) * blocks_for(width, 4)
        blocks[kernel] += blocks_for(threads, _THREADS)
        start += rgb_bytes(frame)
    launches = []
    for kernel, conversions in enumerate(records):
        if conversions:
            table = space.put(np.array(conversions, I64).tobytes())
            argument = _ARGUMENTS.pack(conversions=table, count=len(conversions))
            launches.append(Launch(argument, [KERNELS[kernel]], [blocks[kernel]]))
    return np.array(places, I64), launches, start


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
