"""Launches kernels/patches.cu."""

from collections.abc import Sequence

from vispipe.backends.cuda.driver import Kernel
from vispipe.backends.cuda.records import Record, blocks_for, declarations
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base.dtypes import U8
from vispipe.decode.arrays import DeviceArray

_THREADS = 256
_PICTURE = Record(
    "Picture",
    **dict.fromkeys(("first_block", "first_patch", "address"), "i64"),
    strides=("i64", 3),
    patches="u32",
    across="u32",
)
_ARGUMENTS = Record("Patches", pictures="u64", target="u64", count="i32", size="u32", group="u32")
KERNEL = Kernel(
    declarations({"THREADS": _THREADS}, _PICTURE, _ARGUMENTS) + '#include "patches.cu"\n',
    "patches",
    _THREADS,
)


def gather(
    space: Workspace, images: Sequence[DeviceArray], size: int, group: int, edges: Sequence[int]
) -> DeviceArray:
    pictures, blocks = [], 0
    for image, first in zip(images, edges, strict=False):
        across = image.shape[1] // size
        patches = image.shape[0] // size * across
        pictures.append(
            _PICTURE.pack(blocks, first, image.address, *image.strides, patches, across)
        )
        blocks += blocks_for(patches * 3 * size, _THREADS)
    area = size * size
    table, target = space.put(b"".join(pictures), space.kept), space.kept.take(edges[-1] * 3 * area)
    space.launch(_ARGUMENTS.pack(table, target, len(images), size, group), (KERNEL, blocks))
    return DeviceArray(target, (edges[-1], size, size, 3), (3 * area, size, 1, area), U8)
