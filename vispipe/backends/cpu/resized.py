"""Makes the rows of a batch from resized images in the host's memory."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.backends.cpu.pixels import resample
from vispipe.base import _native
from vispipe.base.dtypes import F32, U8, Array
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.geometry import blur, records
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.geometry.views import View


def regroup(images: Sequence[Sequence[Array]], picks: Array, counts: Array) -> list[list[Array]]:
    """Return the resized images at `picks` [n, 2] (image, number), in groups of `counts`."""
    picked = (images[image][number] for image, number in picks.tolist())
    return [list(itertools.islice(picked, count)) for count in counts.tolist()]


class Written(NamedTuple):
    """Stands for resized images that have already been taken through the program."""

    output: Array  # with a row for each resized image of the batch
    starts: list[int]  # the row of each image's first resized image

    def regrouped(self, picks: Array, counts: Array) -> "Written":
        starts = np.array(self.starts)[picks[:, 0]] + picks[:, 1]
        return Written(self.output, starts.tolist())

    def rows(self) -> Array:
        """Return the output of each image, which has one resized image."""
        is_whole = self.starts == list(range(len(self.output)))
        return self.output if is_whole else self.output[self.starts]

    def whole(self, layout: BatchLayout) -> "Written":
        return self


class HostImages(NamedTuple):
    """The CPU's `ResizedImages`."""

    images: Sequence[Sequence[Array]]
    workers: Workers
    timings: Timings

    def regrouped(self, picks: Array, counts: Array) -> "HostImages":
        return self._replace(images=regroup(self.images, picks, counts))

    def interpolated(self, views: Sequence[Sequence[View]], levels: Array) -> "HostImages":
        def make(job: tuple[Array, View]) -> Array:
            resized, view = job
            target = np.empty((3, *view.size), F32).transpose(1, 2, 0)
            with self.timings.span("resize"):
                record = np.array(records.in_floats(view))
                _native.interpolate(resized, record, levels, blur.kernel_of(view), target)
            return target

        jobs = zip(itertools.chain(*self.images), itertools.chain(*views), strict=True)
        made = iter(self.workers.map(make, list(jobs)))
        return self._replace(images=[[next(made) for _ in image_views] for image_views in views])

    def whole(self, layout: BatchLayout) -> list[Array]:
        return [images[0] for images in self.images]

    def padded(self, layout: BatchLayout) -> list[Array]:
        def pad(image: int) -> Array:
            assert layout.corners is not None
            resized = self.images[image][0]
            top, left = layout.corners[image].tolist()
            height, width, bands = resized.shape
            if resized.dtype == U8 and bands == 3:
                return resample(
                    resized, View.whole(height, width).window(-top, -left, *layout.size)
                )
            padded = np.zeros((bands, *layout.size), resized.dtype).transpose(1, 2, 0)
            padded[top : top + height, left : left + width] = resized
            return padded

        return self.workers.map(pad, range(len(self.images)))

    def windows(self, corners: Array, size: tuple[int, int]) -> list[Array]:
        return [
            self.images[image][number][top : top + size[0], left : left + size[1]]
            for image, number, top, left in corners.tolist()
        ]

    def patches(self, layout: BatchLayout, group: int) -> Array:
        return self.temporal_patches(layout, group, 1)[:, 0]

    def temporal_patches(self, layout: BatchLayout, group: int, depth: int) -> Array:
        """Return the patches as [rows, depth, size, size, bands]."""
        row_offsets = layout.row_offsets()
        size = layout.size[0]
        dtype, bands = self.images[0][0].dtype, self.images[0][0].shape[2]
        patches = np.zeros((depth, row_offsets[-1], bands, size, size), dtype)

        def cut(image: int) -> None:
            resized = self.images[image][0]
            down, across = (side // (size * group) for side in resized.shape[:2])
            squares = resized.reshape(down, group, size, across, group, size, bands)
            first = row_offsets[image // depth]
            target = patches[image % depth, first : first + down * across * group**2]
            target = target.reshape(down, across, group, group, bands, size, size)
            with self.timings.span("kernel: patches"):
                target[...] = squares.transpose(0, 3, 1, 4, 6, 2, 5)

        self.workers.map(cut, range(len(self.images)))
        return patches.transpose(1, 0, 3, 4, 2)
