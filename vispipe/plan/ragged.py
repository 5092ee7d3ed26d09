"""A batch at each of its levels. This is the only code that knows how they nest.

    inputs --image_offsets--> images --crop_offsets--> crops
    the caller's              decoded once:            planned: the whole
                              a file or a frame        image, a box or a warp

A level that has one element for each of the level above has no offsets, and shares its table. So a
batch of plain images is one table and nothing more. An error belongs to the level where it arose.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.base.table import Rois, Table
from vispipe.geometry.batch_layout import Sample

MAX_CROPS = 1 << 20  # of one input


class Selection(NamedTuple):
    """The crops of some inputs, in the order of the output.

    A region is one ROI of an input, or else the whole of it. It has a crop in each frame.
    """

    crops: Array  # [n, depth]: the rows of the crops' table. The frames of a patch share a line.
    input_offsets: Array  # [inputs + 1] into `crops`
    region_offsets: Array  # [inputs + 1] into the next two
    region_starts: Array  # [regions]: the line of `crops` for the first frame
    roi_numbers: Array  # [regions]: the index among the ROIs that the caller gave
    steps: Array  # [n]: the number of each line among those of its region


def offsets_of(counts: Sequence[int] | Array) -> Array:
    """Return where each of n groups starts, and then the total [n + 1]."""
    offsets = np.zeros(len(counts) + 1, I64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def members_of(counts: Array) -> tuple[Array, Array]:
    """Return each member's group [total] and its number within it [total], given the sizes."""
    groups = np.arange(len(counts)).repeat(counts)
    return groups, np.arange(len(groups)) - offsets_of(counts)[groups]


class RaggedBatch:
    """Some inputs, with a table of their images and one of their crops.

    `samples` has the frames that are taken of each input, if those are clips, or None for one that
    has failed. `rois` has each input's boxes or matrices, if any input has those.
    """

    def __init__(
        self,
        images: Table,
        samples: Sequence[Sample | None] | None = None,
        rois: Sequence[Rois] | None = None,
        input_errors: dict[int, InputError] | None = None,
    ) -> None:
        self.images = images
        self.samples = samples
        self.input_errors = input_errors or {}
        self.is_flat = samples is None and rois is None
        self.image_offsets: Array | None = None  # [inputs + 1]
        if samples is not None:
            self.image_offsets = offsets_of([len(s.indices) if s else 0 for s in samples])
        self.crops = images
        self.rois: list[Array | None] | None = None
        self.crop_offsets: Array | None = None  # [images + 1]
        self.crop_matrices: Array | None = None  # [crops, 3, 3], from each one's image to it
        if rois is not None:
            self._add_crops(rois)

    def __len__(self) -> int:
        return len(self.images.cells if self.samples is None else self.samples)

    def _add_crops(self, given: Sequence[Rois]) -> None:
        self.rois = []
        errors = self.errors()
        image_counts = np.diff(self._image_offsets())
        for index, (rois, frames) in enumerate(zip(given, image_counts.tolist(), strict=True)):
            if isinstance(rois, np.ndarray) and (count := frames * len(rois)) > MAX_CROPS:
                rois = InputError(f"it would give {count:,} crops; the limit is {MAX_CROPS:,}")
            if index in errors:
                rois = errors[index]
            if isinstance(rois, InputError):
                self.fail(index, rois)
                rois = np.empty((0, 4))
            self.rois.append(rois)
        self.crop_offsets = offsets_of(self._roi_counts().repeat(image_counts))
        count = int(self.crop_offsets[-1])
        self.crops = Table([None] * count)
        self.crop_matrices = np.tile(np.eye(3), (count, 1, 1))

    def _image_offsets(self) -> Array:
        return np.arange(len(self) + 1) if self.image_offsets is None else self.image_offsets

    def _roi_counts(self) -> Array:
        """Return the crops that each input has in one image [inputs]."""
        if self.rois is None:
            return np.ones(len(self), I64)
        return np.array([1 if rois is None else len(rois) for rois in self.rois], I64)

    def input_crop_offsets(self) -> Array:
        """Return where each input's crops start, and then their number [inputs + 1]."""
        images = self._image_offsets()
        return images if self.crop_offsets is None else self.crop_offsets[images]

    def images_of(self, index: int) -> range:
        """Return the table rows of an input's images."""
        if self.image_offsets is None:
            return range(index, index + 1)
        return range(*self.image_offsets[index : index + 2].tolist())

    def inputs_of(self, rows: range) -> Array:
        """Return the input of each of some images [rows]."""
        return np.searchsorted(self._image_offsets(), rows, "right") - 1

    def fail(self, index: int, error: InputError) -> None:
        """Fail an input, so that none of its images is decoded."""
        self.input_errors.setdefault(index, error)
        self.images.errors |= dict.fromkeys(self.images_of(index), error)

    def errors(self) -> dict[int, InputError]:
        """Return the error of each input that has failed, by itself or through an image."""
        if self.samples is None:
            return self.images.errors | self.input_errors
        errors = dict(self.input_errors)
        failed_rows = sorted(self.images.errors)
        for index, sample in enumerate(self.samples):
            if index in errors or sample is None:
                continue
            rows = self.images_of(index)
            first = bisect.bisect_left(failed_rows, rows.start)
            if first < len(failed_rows) and failed_rows[first] in rows:
                row = failed_rows[first]
                error = self.images.errors[row]
                frame = sample.indices[row - rows.start]
                errors[index] = type(error)(f"frame {frame:,}: {error.cause}")
            elif unequal := _unequal_frames(self.images.size[rows.start : rows.stop], sample):
                errors[index] = unequal
        return errors

    def roi_errors(self) -> dict[int, dict[int, InputError]]:
        """Return the error of each bad ROI, by its input and its number there, in order."""
        errors: dict[int, dict[int, InputError]] = {}
        if self.rois is None or not self.crops.errors:
            return errors
        offsets = self.input_crop_offsets().tolist()
        for row in sorted(self.crops.errors):
            index = bisect.bisect_right(offsets, row) - 1
            rois = self.rois[index]
            number = row - offsets[index]
            if rois is not None and number < len(rois):  # later frames repeat the first
                kind = "box" if rois.ndim == 2 else "transform"
                values = ", ".join(f"{value:g}" for value in rois[number].ravel().tolist())
                cause = f"{kind} {number} ({values}): {self.crops.errors[row].cause}"
                errors.setdefault(index, {})[number] = InputError(cause)
        return errors

    def select(
        self, inputs: list[int], depth: int = 1, pads: bool = False, by_region: bool = False
    ) -> Selection:
        """Return the crops of some inputs, without those of their bad ROIs.

        They come frame by frame or, `by_region`, with each region's frames together. `depth` frames
        share a line. With `pads`, all inputs get as many lines. The last frame fills any gap.
        """
        chosen = np.array(inputs, I64)
        first_crops = self.input_crop_offsets()[chosen]
        frame_counts = np.diff(self._image_offsets())[chosen]
        roi_counts = self._roi_counts()[chosen]

        region_inputs, roi_numbers = members_of(roi_counts)
        if self.rois is not None and self.crops.errors:
            is_valid = ~np.isin(first_crops[region_inputs] + roi_numbers, list(self.crops.errors))
            region_inputs, roi_numbers = region_inputs[is_valid], roi_numbers[is_valid]
        region_counts = np.bincount(region_inputs, minlength=len(chosen))
        region_offsets = offsets_of(region_counts)
        if self.samples is None and depth == 1:  # without frames, a region is one crop
            crops = first_crops[region_inputs] + roi_numbers
            starts = np.arange(len(crops))
            steps = np.zeros(len(crops), I64)
            offsets = region_offsets
            return Selection(crops[:, None], offsets, offsets, starts, roi_numbers, steps)

        step_counts = -(-frame_counts // depth)
        if pads:
            step_counts[:] = step_counts.max(initial=0)
        line_counts = step_counts * region_counts
        owners, lines = members_of(line_counts)
        if by_region:
            regions, steps = np.divmod(lines, step_counts[owners])
        else:
            steps, regions = np.divmod(lines, region_counts[owners])
        frames = steps[:, None] * depth + np.arange(depth)
        frames = np.minimum(frames, frame_counts[owners, None] - 1)
        in_first_frame = first_crops[owners] + roi_numbers[region_offsets[owners] + regions]
        crops = in_first_frame[:, None] + frames * roi_counts[owners, None]
        region_starts = np.flatnonzero(steps == 0)
        input_offsets = offsets_of(line_counts)
        return Selection(crops, input_offsets, region_offsets, region_starts, roi_numbers, steps)

    def input_sizes(self, inputs: list[int]) -> Array:
        """Return the upright height and width of some inputs [inputs, 2]."""
        return np.asarray(self.images.size[self._image_offsets()[inputs]])

    def locate_resized(self, crops: Array) -> tuple[list[int], Array, Array]:
        """Return where the resized images of some crops [n] are among those of their images.

        That is the images' rows; for each resized image, its image in that list and its number
        there [resized images, 2]; and the number of resized images of each crop [n].
        """
        assert self.crop_offsets is not None
        images = np.searchsorted(self.crop_offsets, crops, "right") - 1
        resized_offsets = offsets_of(self.crops.resized_count)
        first_resized = resized_offsets[crops] - resized_offsets[self.crop_offsets[images]]
        rows, positions = np.unique(images, return_inverse=True)
        counts = self.crops.resized_count[crops]
        owners, numbers = members_of(counts)
        picks = np.stack([positions[owners], first_resized[owners] + numbers], 1)
        return rows.tolist(), picks, counts


def _unequal_frames(sizes: Array, sample: Sample) -> InputError | None:
    """Return the error for a clip whose frames differ in size [frames, 2], if they do."""
    is_odd = sizes != sizes[0]
    if not is_odd.any():
        return None
    odd = int(is_odd.any(axis=1).argmax())
    (height, width), (odd_height, odd_width) = sizes[[0, odd]].tolist()
    return InputError(
        f"frame {sample.indices[odd]:,} has {odd_width}x{odd_height} pixels, "
        f"but frame {sample.indices[0]:,} has {width}x{height}"
    )
