"""Fails the images of kept samples that a plan cannot take, before any of them is decoded."""

import math

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import F32, Array
from vispipe.base.errors import InputError
from vispipe.base.pixel_format import MAX_ROW_BYTES, MAX_SAMPLE_BYTES, SAMPLE_TYPES
from vispipe.plan.collation import Collation
from vispipe.plan.plan import Plan
from vispipe.plan.ragged import RaggedBatch, offsets_of

_SAMPLE_BYTES = np.array([dtype.itemsize for dtype in SAMPLE_TYPES])


def check_samples(plan: Plan, batch: RaggedBatch) -> None:
    """Give each planned image the type of its resized images, or else fail it."""
    table = batch.images
    is_in_floats = plan.collation.geometry.is_in_floats
    table.resized_type[:] = SAMPLE_TYPES.index(F32) if is_in_floats else table.sample_type
    rows = table.alive()
    formats = table.pixel_formats(rows)
    faults = {pixels: plan.fault_of(pixels) for pixels in set(formats)}
    if any(faults.values()):
        for row, pixels in zip(rows, formats, strict=True):
            if fault := faults[pixels]:
                table.errors[row] = fault
    # The CPU needs the most, and every back end has the same limits.
    resized_bytes = np.maximum(*_native.sample_needs(table.cells, rows, is_on_gpu=False))
    row_bytes = _row_bytes(plan.collation, batch)[rows]
    for sizes, limit in [(resized_bytes, MAX_SAMPLE_BYTES), (row_bytes, MAX_ROW_BYTES)]:
        for index in np.flatnonzero(sizes > limit).tolist():
            cause = f"its stages would make {int(sizes[index]):,} bytes; the limit is {limit:,}"
            table.errors.setdefault(rows[index], InputError(cause))


def _row_bytes(collation: Collation, batch: RaggedBatch) -> Array:
    """Return the bytes in each input's output rows [inputs], if the config gives those a size."""
    table = batch.images
    counts = collation.padded_counts(batch.crops.pieces)
    totals = np.diff(offsets_of(counts)[batch.input_crop_offsets()]).astype(float)
    pixel_bytes = table.bands * _SAMPLE_BYTES[table.resized_type]
    return np.asarray(totals * math.prod(collation.size or [0]) * pixel_bytes)
