"""Makes the rows of a batch from resized images in the GPU's memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vispipe.backends.cuda.decoders import DevicePixels
from vispipe.backends.cuda.driver import Kernel, Launch
from vispipe.backends.cuda.pixels import PixelStep
from vispipe.backends.cuda.records import Record, blocks_for, declarations
from vispipe.base.dtypes import F32, I64, NAMES, U8, Array, DType
from vispipe.base.pixel_format import SAMPLE_TYPES
from vispipe.base.table import Table
from vispipe.geometry import blur, records
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.geometry.many import matrix, numbers_of
from vispipe.geometry.views import View
from vispipe.inputs.arrays import DeviceArray, DeviceRows
from vispipe.plan.ragged import offsets_of

_THREADS = 256
_PICTURE = Record(
    "Picture",
    **dict.fromkeys(("first_block", "first_patch", "address"), "i64"),
    strides=("i64", 3),
    patches="u32",
    across="u32",
)
_ARGUMENTS = Record("Patches", pictures="u64", target="u64", count="i32", size="u32", group="u32")
_JOB = Record(
    "Job",
    **dict.fromkeys(("first_block", "target", "blur"), "i64"),
    blur_size=("i64", 2),
    source=("i64", 4),
    view=("i64", 15),
)
_JOBS = Record("Interpolation", jobs="u64", levels="u64", count="i32")
INTERPOLATE = Kernel(
    declarations({"THREADS": _THREADS}, _JOB, _JOBS) + '#include "resize/interpolate.cu"\n',
    "interpolate",
    _THREADS,
)
_IMAGE = Record("Image", first_block="i64", target="i64", size=("i64", 2), source=("i64", 4))
_IMAGES = Record("Images", images="u64", count="i32")
INTERLEAVE = Kernel(
    declarations({"THREADS": _THREADS}, _IMAGE, _IMAGES) + '#include "resize/interleave.cu"\n',
    "interleave",
    _THREADS,
)


@lru_cache(maxsize=64)
def patches_kernel(dtype: DType, bands: int) -> Kernel:
    shared = declarations({"THREADS": _THREADS, "BANDS": bands}, _PICTURE, _ARGUMENTS)
    source = f'{shared}using Pixel = {NAMES[dtype]};\n#include "resize/patches.cu"\n'
    return Kernel(source, "patches", _THREADS)


class DeviceImages(NamedTuple):
    """The GPU's `ResizedImages`."""

    places: Array  # [images, resized images, 4]: the address and the three strides
    step: PixelStep
    dtype: DType = U8
    bands: int = 3

    def regrouped(self, picks: Array, counts: Array) -> "DeviceImages":
        places = np.zeros((len(counts), counts.max(), 4), I64)
        places[np.arange(places.shape[1]) < counts[:, None]] = self.places[picks[:, 0], picks[:, 1]]
        return self._replace(places=places)

    def interpolated(self, views: Sequence[Sequence[View]], levels: Array) -> "DeviceImages":
        space = self.step.space
        places = np.zeros_like(self.places)
        jobs = []
        blocks = 0
        for image, image_views in enumerate(views):
            for number, view in enumerate(image_views):
                area = math.prod(view.size)
                weights = blur.kernel_of(view)
                target = space.kept.take(12 * area)  # three planes of f32
                job = _JOB.pack(
                    first_block=blocks,
                    target=target,
                    blur=space.put(weights.tobytes()) if weights.size > 1 else 0,
                    blur_size=weights.shape,
                    source=self.places[image, number].tolist(),
                    view=records.in_floats(view),
                )
                jobs.append(job)
                places[image, number] = target, 4 * view.size[1], 4, 4 * area
                blocks += blocks_for(area, _THREADS)
        table = space.put(b"".join(jobs))
        values = space.put(levels.tobytes())
        argument = _JOBS.pack(jobs=table, levels=values, count=len(jobs))
        launch = Launch(argument, [INTERPOLATE], [blocks])
        space.launch([launch], self.step.timings, "kernel: resize in floats")
        return DeviceImages(places, self.step, F32)

    def interleave(self, sizes: Array, targets: Array) -> None:
        """Write images of `sizes` [n, 2] as packed RGB at `targets` [n], each a multiple of 4."""
        space = self.step.space
        block_offsets = offsets_of(-(-sizes.prod(axis=1) // (4 * _THREADS)))
        images = np.column_stack([block_offsets[:-1], targets, sizes, self.places[:, 0]])
        argument = _IMAGES.pack(images=space.put(images.tobytes()), count=len(images))
        launch = Launch(argument, [INTERLEAVE], [int(block_offsets[-1])])
        space.launch([launch], self.step.timings, "kernel: interleave")

    def whole(self, layout: BatchLayout) -> DeviceRows:
        return DeviceRows(self.places[:, 0], (*layout.size, self.bands), self.dtype)

    def padded(self, layout: BatchLayout) -> DeviceRows:
        # Padding is one more resize, of a table whose inputs are the resized images.
        count = len(self.places)
        step = self.step
        top, left = numbers_of(layout.corners)
        view = View.whole(*numbers_of(layout.lengths)).window(-top, -left, *layout.size)
        table = Table([None] * count)
        _held, *views = records.pack([view], count)
        table.place[:] = self.places[:, 0]
        table.views[:] = matrix(views, count)
        table.resized_count[:] = 1
        if step.table.keeps_samples:
            table.keeps_samples = True
            table.size[:] = layout.lengths
            table.sample_type[:] = table.resized_type[:] = SAMPLE_TYPES.index(self.dtype)
            table.bands[:] = self.bands
        padding = PixelStep(
            step.plan, table, step.space, step.scratch, step.workers, step.capacity, step.timings
        )
        padding.queue(padding.share(DevicePixels(table, step.space, step.capacity), table.alive()))
        return DeviceImages(padding.resized, padding, self.dtype, self.bands).whole(layout)

    def windows(self, corners: Array, size: tuple[int, int]) -> DeviceRows:
        places = self.places[corners[:, 0], corners[:, 1]]
        places[:, 0] += np.sum(corners[:, 2:] * places[:, 1:3], axis=1)
        return DeviceRows(places, (*size, self.bands), self.dtype)

    def patches(self, layout: BatchLayout, group: int) -> DeviceArray:
        """Return the patches as [rows, size, size, bands]."""
        row_offsets = layout.row_offsets()
        size = layout.size[0]
        pictures = []
        blocks = 0
        for (address, *strides), (down, across), first in zip(
            self.places[:, 0].tolist(), layout.grids.tolist(), row_offsets, strict=False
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
            blocks += blocks_for(down * across * self.bands * size, _THREADS)
        return self._gathered(b"".join(pictures), blocks, row_offsets[-1], size, group)

    def temporal_patches(self, layout: BatchLayout, group: int, depth: int) -> DeviceArray:
        """Return the patches as [rows, depth, size, size, 3]."""
        # The patches of all the runs' first frames come first, then those of their second ones.
        row_offsets = np.array(layout.row_offsets())
        size = layout.size[0]
        down, across = layout.grids.repeat(depth, axis=0).T
        blocks = offsets_of(-(-down * across * 3 * size // _THREADS))
        firsts = (row_offsets[:-1, None] + row_offsets[-1] * np.arange(depth)).ravel()
        counts = np.column_stack([down * across, across]).astype(np.uint32).view(I64)
        pictures = np.column_stack([blocks[:-1], firsts, self.places[:, 0], counts])
        count = int(row_offsets[-1])
        flat = self._gathered(pictures.tobytes(), int(blocks[-1]), count * depth, size, group)
        step, *inner = flat.strides
        shape = count, depth, *flat.shape[1:]
        strides = step, count * step, *inner
        return DeviceArray(flat.address, shape, strides, self.dtype)

    def _gathered(
        self, pictures: bytes, blocks: int, count: int, size: int, group: int
    ) -> DeviceArray:
        """Return the patches [count, size, size, bands] that some records of pictures describe."""
        space = self.step.space
        area = size * size
        itemsize = self.dtype.itemsize
        table = space.put(pictures)
        target = space.kept.take(count * self.bands * area * itemsize)
        number = len(pictures) // _PICTURE.size
        argument = _ARGUMENTS.pack(
            pictures=table, target=target, count=number, size=size, group=group
        )
        launch = Launch(argument, [patches_kernel(self.dtype, self.bands)], [blocks])
        space.launch([launch], self.step.timings, "kernel: patches")
        strides = self.bands * area * itemsize, size * itemsize, itemsize, area * itemsize
        return DeviceArray(target, (count, size, size, self.bands), strides, self.dtype)
