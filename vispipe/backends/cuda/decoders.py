"""The ways in which an image's pixels reach the GPU. Each is one class in `DECODERS`."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base import _native
from vispipe.base._native import Kind
from vispipe.base.dtypes import I64, Array
from vispipe.base.table import Table

JPEG_SOURCE = '#include "jpeg.cu"\n'
# The JPEG decoder's launches and its wait take as long as the CPU needs for about this many bytes,
# where each 8x8 block counts as 8 bytes more.
TINY_BATCH_BYTES = 2500
_TINY_BATCH_FILES = 20  # more cannot be so small


class Prepared(NamedTuple):
    """A group of images that a decoder is ready to make."""

    places: Array  # for each, the address and the three strides of its upright RGB
    launches: list[Launch]
    free: int  # where the scratch memory that it leaves to the resize begins
    verdicts: int = 0  # where in pinned memory its launches leave a u32 for each, if they do


class Decoder:
    """Turns the rows of one kind into RGB on the GPU. This base leaves the pixels as they are."""

    kind: ClassVar[Kind]
    route: ClassVar[str]  # its name in `timings`
    phase: ClassVar[str] = ""
    kernels: ClassVar[list[Kernel]] = []
    causes: ClassVar[list[str]] = []  # what each verdict but zero means
    is_lasting: ClassVar[bool] = False  # whether its pixels stay until the batch ends

    def __init__(self, table: Table, space: Workspace) -> None:
        self.table, self.space = table, space

    def declines(self, rows: list[int]) -> dict[int, str]:
        """Return the rows of its kind that it leaves to the CPU, each with the reason."""
        return {}

    def scratch_bytes(self, rows: list[int]) -> list[int]:
        """Return the scratch memory that each row needs."""
        return [0] * len(rows)

    def prepare(self, rows: list[int], uploads: list[int], scratch: int) -> Prepared:
        """Write the records for a group. `uploads` says where each row's span is on the GPU."""
        places = self.table.place.take(rows, axis=0)
        places[:, 0] += uploads[:-1]
        return Prepared(places, [], scratch)


class DevicePixels(Decoder):
    """Reads a caller's arrays on the GPU in place."""

    kind, route, is_lasting = Kind.DEVICE_PIXELS, "gpu: array", True


class HostPixels(Decoder):
    """Uploads pixels with the strides that they have, so that the CPU rearranges nothing."""

    kind, route = Kind.HOST_PIXELS, "cpu: not a file"

    def declines(self, rows: list[int]) -> dict[int, str]:
        sizes, lengths = self.table.size.tolist(), self.table.length.tolist()
        return {r: "not a file" for r in rows if is_sparse(sizes[r], lengths[r])}


def is_sparse(size: Sequence[int], length: int) -> bool:
    """Return whether under half of the bytes that an image spans are its own."""
    return length > 6 * size[0] * size[1]


class BaselineJpeg(Decoder):
    """Launches kernels/jpeg.cu: a fixed number of launches for any batch of sequential JPEGs."""

    kind, route, phase = Kind.SEQUENTIAL_JPEG, "gpu: JPEG", "kernel: JPEG decoding"
    kernels: ClassVar = [Kernel(JPEG_SOURCE, *kernel) for kernel in _native.JPEG_KERNELS]
    causes: ClassVar = _native.JPEG_VERDICTS

    def declines(self, rows: list[int]) -> dict[int, str]:
        if len(rows) > _TINY_BATCH_FILES:
            return {}
        lengths, blocks = self.table.length.tolist(), self.table.blocks.tolist()
        is_tiny = sum([lengths[row] + 8 * blocks[row] for row in rows]) < TINY_BATCH_BYTES
        return dict.fromkeys(rows, "tiny batch") if is_tiny else {}

    def scratch_bytes(self, rows: list[int]) -> list[int]:
        return _native.jpeg_scratch_bytes(self.table.cells, rows)

    def prepare(self, rows: list[int], uploads: list[int], scratch: int) -> Prepared:
        places = np.empty((len(rows), 4), I64)
        argument, blocks, free, verdicts = _native.pack_jpegs(
            self.table.cells, rows, uploads, scratch, places, self.space.reserve
        )
        return Prepared(places, [Launch(argument, self.kernels, blocks)], free, verdicts)


DECODERS: dict[int, type[Decoder]] = {
    decoder.kind.value: decoder for decoder in (BaselineJpeg, DevicePixels, HostPixels)
}
