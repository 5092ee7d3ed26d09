"""Where a batch's images lie among the rows of its output."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.geometry.views import Tiles


class Sample(NamedTuple):
    """The frames that are taken of a clip, and what a prompt needs to give their times."""

    indices: Array  # i64 [taken]: their numbers among all of the clip's frames
    fps: float | None  # the clip's own rate, if that is known
    total_frames: int
    duration: float | None  # in seconds
    times: Array | None = None  # f64 [taken]: seconds from the clip's first frame

    @staticmethod
    def of_all(frames: int) -> "Sample":
        """Return the sample that takes every frame of a clip whose rate is not known."""
        return Sample(np.arange(frames), None, frames, None)


class BatchLayout(NamedTuple):
    """The shape of a batch's output, and where each image lies in it.

    An image here is one crop of a RaggedBatch, or the crops of the frames that share their patches.
    A picture is an image or, where tiles are padded or cut into patches, one of its tiles. A region
    is one ROI of an input, or else the whole of it, in all of its frames. An output row is one
    picture with any padding, one tile or one patch. All arrays hold integers, but the matrices.
    """

    sizes: Array  # [images, 2]: the height and width of the upright source
    lengths: Array  # [pictures, 2]: the height and width of its first resized image
    counts: Array  # [pictures]: its tiles or patches, or else 1
    size: tuple[int, int]  # the height and width of an output row
    pad_to: int = 0  # the output rows of each picture if stacked; 0 if they are concatenated
    merge: int = 1  # patches along the side of a token
    corners: Array | None = None  # [pictures, 2]: its top and left within its padding
    spans: Array | None = None  # [output rows, 2 axes, 2]: where the image starts and stops
    pictures: list[int] | None = None  # [images]: how many each has, unless that is always one
    is_nested: bool = False  # whether the output has an axis for the pictures of an image
    tiling: Callable[[int, int], Tiles] | None = None  # gives the views for a source's size
    branches: Mapping[str, "BatchLayout"] = {}  # of the outputs that have stages of their own
    # These six are None if each input is one image.
    crop_rows: Array | None = None  # the row in the table of crops of each frame that is read
    input_offsets: Sequence[int] | None = None  # [inputs + 1] into the images
    region_offsets: Sequence[int] | None = None  # [inputs + 1] into the regions
    region_starts: Array | None = None  # [regions]: the first image of each
    input_sizes: Array | None = None  # [inputs, 2]: the height and width of each, upright
    steps: Array | None = None  # [images]: which of its clip's sampled frames or patches of frames
    # These two are None unless there are ROIs.
    crop_matrices: Array | None = None  # [images, 3, 3], from the source to each
    roi_numbers: Array | None = None  # [regions]: the index of each among its input's ROIs
    samples: Sequence[Sample] | None = None  # of each input, if those are clips
    clip_length: int = 0  # the images of each region, if the output has an axis for them

    @property
    def clips(self) -> list[Sample]:
        """The sample of each region, if the inputs are clips."""
        counts = np.diff(self.region_offsets or [0]).tolist()
        clips: list[Sample] = []
        for sample, count in zip(self.samples or (), counts, strict=False):
            clips += [sample] * count
        return clips

    @property
    def grids(self) -> Array:
        """Each picture's patches, down and across: [pictures, 2]."""
        return self.lengths // self.size

    @property
    def lead(self) -> tuple[int, ...]:
        """The leading axes of the main output."""
        count = len(self.counts) if self.pad_to else sum(self.counts.tolist())
        axes: tuple[int, ...]
        if self.clip_length:
            axes = count // self.clip_length, self.clip_length
        elif self.is_nested:
            axes = len(self.sizes), max(self.pictures or [1])
        else:
            axes = (count,)
        return (*axes, self.pad_to) if self.pad_to else axes

    def tilings(self) -> list[Tiles]:
        """Return the views of each image."""
        assert self.tiling
        return [self.tiling(*size) for size in self.sizes.tolist()]

    def picture_offsets(self) -> Sequence[int]:
        """Return offsets [images + 1] into the pictures."""
        if self.pictures is None:
            return range(len(self.counts) + 1)
        return [0, *itertools.accumulate(self.pictures)]

    def row_offsets(self, of_images: bool = False) -> list[int]:
        """Return offsets into the output rows: [pictures + 1], or [images + 1] if `of_images`."""
        counts = [self.pad_to] * len(self.counts) if self.pad_to else self.counts.tolist()
        offsets = [0, *itertools.accumulate(counts)]
        if of_images and self.pictures:
            return [offsets[first] for first in self.picture_offsets()]
        return offsets

    def splits(self) -> Sequence[int]:
        """Return offsets [images + 1] along the output's first axis."""
        if self.is_nested:
            return range(len(self.sizes) + 1)
        return self.picture_offsets() if self.pad_to else self.row_offsets(of_images=True)

    def by_input(self, inner_offsets: Sequence[int], of_regions: bool = False) -> Sequence[int]:
        """Return offsets [inputs + 1], given offsets [images + 1] or [regions + 1]."""
        offsets = self.region_offsets if of_regions else self.input_offsets
        return inner_offsets if offsets is None else [inner_offsets[first] for first in offsets]

    def input_splits(self, output: "BatchLayout") -> Sequence[int]:
        """Return offsets [inputs + 1] along the first axis of an output.

        `output` is that output's layout: this one, or one of its `branches`.
        """
        if self.clip_length:
            return self.by_input(range(self.lead[0] + 1), of_regions=True)
        return self.by_input(output.splits())

    def has_values(self) -> Array:
        """Return bool [output rows]: whether each is neither padding nor an added frame."""
        is_real = self.is_real().ravel()
        if not self.clip_length or len(is_real) == 0:
            return is_real
        taken = np.array([[len(sample.indices)] for sample in self.clips])
        is_taken = (np.arange(self.clip_length) < taken).ravel()
        return np.asarray(is_real & is_taken.repeat(len(is_real) // len(is_taken)))

    def is_real(self) -> Array:
        """Return whether each output row is more than padding.

        The result is bool [pictures, pad_to] if they are stacked, and else [output rows].
        """
        if self.pad_to:
            return np.asarray(np.arange(self.pad_to) < self.counts[:, None])
        return np.ones(sum(self.counts.tolist()), bool)

    def inside(self, axis: int) -> Array:
        """Return bool [output rows, size[axis]]: which positions along an axis show the image."""
        if self.spans is not None:
            starts, stops = self.spans[:, axis].T
        elif self.corners is not None:
            starts = self.corners[:, axis]
            stops = starts + self.lengths[:, axis]
        else:
            return self.is_real().reshape(-1, 1).repeat(self.size[axis], 1)
        positions = np.arange(self.size[axis])
        return np.asarray((positions >= starts[:, None]) & (positions < stops[:, None]))
