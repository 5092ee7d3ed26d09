"""Launches kernels/resize/: a few launches for each level of resizing, whatever the batch."""

from collections.abc import Sequence

from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.table import Table
from vispipe.config.model import StageCall
from vispipe.stages.geometry import bound_resize
from vispipe.stages.warps import warp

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
scratch_bytes = _native.resize_scratch_bytes
describe = _native.describe


def kernels_for(calls: Sequence[StageCall]) -> list[Kernel]:
    """Return the kernels that some geometry stages can launch."""
    rare = set()
    for call in calls:
        if call.stage.function is warp:
            rare.add("warp")
        elif "match" in call.stage.keys and "filter" in call.stage.keys:
            keys = {key: call.value_of(key) for key in ("filter", "match")}
            table = call.arguments.get("overview_size") or {}
            overview = bound_resize(table, keys["filter"], keys["match"])
            for resize in (keys, overview):
                if resize["match"] == "opencv" and resize["filter"] not in ("nearest", "bilinear"):
                    rare.add("opencv_filters")
    return [kernel for kernel in KERNELS if kernel.name in rare or kernel.name not in _RARE_SOURCES]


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
