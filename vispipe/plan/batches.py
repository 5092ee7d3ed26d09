"""The plan step for a whole batch: the views of its crops, its limits, and its layout."""

import itertools
import weakref
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.base.table import Table
from vispipe.config.model import Config
from vispipe.geometry.batch_layout import BatchLayout, Sample
from vispipe.plan.collation import Collation
from vispipe.plan.crops import plan_crops
from vispipe.plan.planner import Planner
from vispipe.plan.ragged import RaggedBatch

MAX_ROW_PIXELS = 1 << 30  # in all the rows of one input, if it has several crops


class BatchPlanner:
    """Plans the batches of one config.

    If an output `describes_clips` as wholes, each ROI of a clip gives a clip of its own. Otherwise
    the crops come frame by frame.
    """

    def __init__(self, config: Config, collation: Collation, describes_clips: bool) -> None:
        self._policy = config.input
        self._output = config.output
        self._collation = collation
        self._describes_clips = describes_clips
        self.planner = Planner(collation)
        self._planner_for_frames = lru_cache(maxsize=1024)(partial(Planner, collation))

    def fill(self, batch: RaggedBatch) -> None:
        """Give each crop its views, and fail the inputs that cannot be used or are too large."""
        if batch.is_flat:
            batch.images.replan = self.planner.fill
            self.planner.fill(batch.images)
            return
        # A cycle would keep the batch's files in memory until the next collection.
        batch.images.replan = partial(self._replan, weakref.proxy(batch))
        for index, error in batch.errors().items():
            batch.fail(index, error)
        if batch.samples is None:
            self._fill_images(self.planner, batch, range(len(batch)))
        for index, sample in enumerate(batch.samples or ()):
            if sample and index not in batch.input_errors:
                self._fill_clip(batch, index, sample)
        self._check_output_rows(batch, range(len(batch)))

    def _replan(self, batch: RaggedBatch, images: Table, rows: slice) -> None:
        """Plan an image again whose pixels have another size than its header gave."""
        (index,) = batch.inputs_of(range(rows.start, rows.stop)).tolist()
        planner = self._planner_of(batch.samples[index] if batch.samples else None)
        self._fill_images(planner, batch, range(rows.start, rows.stop))
        self._check_output_rows(batch, range(index, index + 1))

    def _planner_of(self, sample: Sample | None) -> Planner:
        if sample and self._collation.geometry.counts_frames:
            return self._planner_for_frames(len(sample.indices))
        return self.planner

    def _fill_images(self, planner: Planner, batch: RaggedBatch, rows: range) -> None:
        if batch.rois is None:
            planner.fill(batch.images, slice(rows.start, rows.stop))
        else:
            plan_crops(planner, batch, rows)

    def _fill_clip(self, batch: RaggedBatch, index: int, sample: Sample) -> None:
        rows = batch.images_of(index)
        limit = self._policy.max_clip_pixels
        height, width = batch.images.size[rows.start].tolist()
        pixels = len(rows) * height * width
        if pixels > limit:
            cause = (
                f"the {len(rows):,} frames that would be taken have {pixels:,} pixels, "
                f"above [input] max_clip_pixels = {limit:,}"
            )
            batch.fail(index, InputError(cause))
            return
        self._fill_images(self._planner_of(sample), batch, rows)
        if error := batch.images.errors.get(rows.start):  # its frames all have one size
            batch.fail(index, error)

    def _check_output_rows(self, batch: RaggedBatch, inputs: range) -> None:
        """Fail those of the inputs whose output rows are too large in all, or differ in size."""
        collation = self._collation
        crops = batch.crops
        offsets = batch.input_crop_offsets()[inputs.start : inputs.stop + 1]
        sizes = crops.resized_size[offsets[0] : offsets[-1]]
        pieces = crops.pieces[offsets[0] : offsets[-1]]
        is_valid = pieces > 0
        pixels = np.prod(collation.size or sizes, -1) * collation.padded_counts(pieces)
        may_differ = not (collation.size or collation.mixes_sizes) and batch.rois is not None
        if pixels.sum() <= MAX_ROW_PIXELS and not may_differ:
            return
        spans = itertools.starmap(slice, itertools.pairwise((offsets - offsets[0]).tolist()))
        for index, span in zip(inputs, spans, strict=True):
            valid_sizes = sizes[span][is_valid[span]]
            total = int(pixels[span].sum())
            if total > MAX_ROW_PIXELS:
                cause = f"its rows would have {total:,} pixels; the limit is {MAX_ROW_PIXELS:,}"
                batch.fail(index, InputError(cause))
            elif may_differ and (valid_sizes != valid_sizes[:1]).any():
                cause = "its boxes come out in different sizes; resize, crop or pad to one size"
                batch.fail(index, InputError(cause))

    def row_sizes(self, batch: RaggedBatch, inputs: list[int]) -> Array:
        """Return each input's first resized size [inputs, 2], or none if no input has one."""
        if batch.is_flat:
            return batch.crops.resized_size[inputs]
        selection = batch.select(inputs)
        crops = selection.crops[:, 0]
        if len(crops):  # an input with no crop fits anywhere, so it takes a neighbour's size
            crops = crops[np.minimum(selection.input_offsets[:-1], len(crops) - 1)]
        return batch.crops.resized_size[crops]

    def incompatible(
        self, batch: RaggedBatch, inputs: list[int], anew: bool
    ) -> dict[int, InputError]:
        """Return the inputs that cannot join those before them, whatever the size of their rows.

        Each is then left out, or with `anew` starts another batch.
        """
        errors: dict[int, InputError] = {}
        if batch.samples and self._output.nested and not self._output.pad_frames:
            errors |= _unequal_lengths(batch, inputs, anew)
        pixel_bytes = 0
        if batch.images.keeps_samples and inputs:
            errors |= unlike_formats(batch.images, inputs, anew)
            inputs = inputs if anew else [index for index in inputs if index not in errors]
            formats = batch.images.pixel_formats(inputs, once_resized=True)
            pixel_bytes = max(pixels.size for pixels in set(formats))
        if not self._collation.depends_on_batch:
            return errors
        crops: Sequence[int] | Array = inputs
        owners: Sequence[int] | Array = inputs
        if not batch.is_flat:
            selection = batch.select(inputs)
            crops = selection.crops[selection.region_starts, 0]
            owners = np.repeat(inputs, np.diff(selection.region_offsets))
        sizes = batch.crops.resized_size[crops]
        for position, error in self._collation.incompatible(sizes, anew, pixel_bytes).items():
            errors[int(owners[position])] = error
        return errors

    def layout(self, batch: RaggedBatch, inputs: list[int]) -> BatchLayout:
        """Return where the crops of some inputs go in the outputs."""
        table = batch.crops
        collation = self._collation
        if batch.is_flat:
            rows = slice(None) if len(inputs) == len(table.cells) else np.array(inputs, int)
            return collation.layout(table.size[rows], table.resized_size[rows], table.pieces[rows])
        selection = batch.select(
            inputs, collation.depth, self._output.pad_frames, by_region=self._describes_clips
        )
        crops = selection.crops[:, 0]
        layout = collation.layout(table.size[crops], table.resized_size[crops], table.pieces[crops])
        layout = layout._replace(
            crop_rows=selection.crops.ravel(),
            input_offsets=selection.input_offsets.tolist(),
            region_offsets=selection.region_offsets.tolist(),
            region_starts=selection.region_starts,
            input_sizes=batch.input_sizes(inputs),
            steps=selection.steps,
        )
        if batch.crop_matrices is not None:
            matrices = batch.crop_matrices[crops]
            layout = layout._replace(crop_matrices=matrices, roi_numbers=selection.roi_numbers)
        if batch.samples is None:
            return layout
        samples = [sample for index in inputs if (sample := batch.samples[index])]
        regions = len(selection.region_starts)
        length = len(selection.crops) // regions if regions else 1
        return layout._replace(samples=samples, clip_length=length if self._output.nested else 0)

    def alone(self, height: int, width: int, frames: int) -> BatchLayout:
        """Return the layout of one image, or of one clip that gives so many frames."""
        if self._policy.kind != "video":
            return self._collation.alone(height, width)
        batch = RaggedBatch(Table([None] * frames), [Sample.of_all(frames)])
        batch.images.size[:] = height, width
        self.fill(batch)
        if errors := batch.errors():
            raise errors[0].named(None)
        return self.layout(batch, [0])


def unlike_formats(images: Table, inputs: list[int], anew: bool) -> dict[int, InputError]:
    """Return the images whose kept samples differ from those of their batch's first."""
    errors = {}
    formats = images.pixel_formats(inputs)
    expected = formats[0]
    for index, pixels in zip(inputs, formats, strict=True):
        if pixels != expected:
            errors[index] = InputError(
                f"it has {pixels}, but the batch's first input has {expected}; use Pipeline.map"
            )
            if anew:
                expected = pixels
    return errors


def _unequal_lengths(batch: RaggedBatch, inputs: list[int], anew: bool) -> dict[int, InputError]:
    """Return the clips whose number of frames keeps them out of a nested batch."""
    errors = {}
    counts = [len(batch.images_of(index)) for index in inputs]
    expected = counts[0] if counts else 0
    for index, count in zip(inputs, counts, strict=True):
        if count != expected:
            errors[index] = InputError(
                f"{count:,} of its frames are taken, but {expected:,} of the batch's first "
                "clip; set [input] frames or [output] pad_frames, or use Pipeline.map"
            )
            if anew:
                expected = count
    return errors
