"""Makes the rows of a batch from sheets in the GPU's memory."""

from typing import NamedTuple

import numpy as np

from vispipe.backends.cuda.decoders import DevicePixels
from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.pixels import PixelStep
from vispipe.backends.cuda.records import Record, blocks_for, declarations
from vispipe.base.dtypes import U8, Array
from vispipe.base.table import Table
from vispipe.decode.arrays import DeviceArray, DeviceRows
from vispipe.geometry import records
from vispipe.geometry.arrangement import Arrangement
from vispipe.geometry.many import matrix, numbers_of
from vispipe.geometry.views import View

_THREADS = 256
_PICTURE = Record(
    "Picture",
    **dict.fromkeys(("first_block", "first_patch", "address"), "i64"),
    strides=("i64", 3),
    patches="u32",
    across="u32",
)
_ARGUMENTS = Record("Patches", pictures="u64", target="u64", count="i32", size="u32", group="u32")
PATCHES = Kernel(
    declarations({"THREADS": _THREADS}, _PICTURE, _ARGUMENTS) + '#include "patches.cu"\n',
    "patches",
    _THREADS,
)


class DeviceSheets(NamedTuple):
    """The GPU's `Sheets`."""

    places: Array  # for each image and each of its sheets, the address and the three strides
    step: PixelStep

    def whole(self, batch: Arrangement) -> DeviceRows:
        return DeviceRows(self.places[:, 0].tolist(), (*batch.size, 3), U8)

    def padded(self, batch: Arrangement) -> DeviceRows:
        # Padding is one more resize, of a table whose inputs are the sheets.
        count, step = len(self.places), self.step
        top, left = numbers_of(batch.corners)
        view = View.whole(*numbers_of(batch.lengths)).window(-top, -left, *batch.size)
        table, (_held, *views) = Table([None] * count), records.pack([view], count)
        table.place[:], table.views[:], table.sheets[:] = self.places[:, 0], matrix(views, count), 1
        padding = PixelStep(step.plan, table, step.space, step.scratch, step.workers, step.timings)
        padding.queue(padding.share(DevicePixels(table, step.space), table.alive()))
        return DeviceSheets(padding.sheets, padding).whole(batch)

    def windows(self, corners: Array, size: tuple[int, int]) -> DeviceRows:
        places = self.places[corners[:, 0], corners[:, 1]]
        places[:, 0] += np.sum(corners[:, 2:] * places[:, 1:3], axis=1)
        return DeviceRows(places.tolist(), (*size, 3), U8)

    def patches(self, batch: Arrangement, group: int) -> DeviceArray:
        space, edges, (size, _) = self.step.space, batch.edges(), batch.size
        pictures, blocks, area = [], 0, size * size
        for (address, *strides), (down, across), first in zip(
            self.places[:, 0].tolist(), batch.grids.tolist(), edges, strict=False
        ):
            picture = _PICTURE.pack(
                first_block=blocks,
                first_patch=first,
                address=address,
                strides=strides,
                patches=down * across,
                across=across,
            )
            pictures.append(picture)
            blocks += blocks_for(down * across * 3 * size, _THREADS)
        table, target = space.put(b"".join(pictures)), space.kept.take(edges[-1] * 3 * area)
        argument = _ARGUMENTS.pack(
            pictures=table, target=target, count=len(pictures), size=size, group=group
        )
        space.launch([Launch(argument, [PATCHES], [blocks])], self.step.timings, "kernel: patches")
        return DeviceArray(target, (edges[-1], size, size, 3), (3 * area, size, 1, area), U8)
