"""Launches kernels/resize/: a few launches for each level of resizing, whatever the batch."""

from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.table import Table

SOURCE = '#include "resize/resample.cu"\n'
# Few configs need these, so the others need not compile them.
_RARE_SOURCES = {
    "warp": '#include "resize/warp.cu"\n',
    "opencv_filters": '#include "resize/opencv.cu"\n',
}
KERNELS = [
    Kernel(_RARE_SOURCES.get(name, SOURCE), name, threads)
    for name, threads in _native.RESIZE_KERNELS
]


def prepare(
    space: Workspace,
    table: Table,
    rows: list[int],
    places: Array,
    are_lasting: bool,
    scratch: int,
    resized: Array,
) -> list[Launch]:
    """Return the launches that resize the images at `places`, and write where the results go.

    `places` [rows, 4] and `resized` [table rows, views, 4] hold an address and three strides.
    If the images `are_lasting` until the batch ends, a mere crop is a window on its image.
    """
    levels = _native.pack_resizes(
        table.cells, rows, places, are_lasting, scratch, resized, space.reserve, space.kept.take
    )
    return [Launch(argument, KERNELS, blocks) for argument, blocks in levels]
