"""The plan step for the crops that boxes and matrices ask for.

Each crop is planned as an image of its own size. Its image's row then gets the views of all its
crops, so a back end only sees an image with many resized images.
"""

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.geometry.views import MAX_SIDE
from vispipe.plan.planner import Planner
from vispipe.plan.ragged import RaggedBatch

# Detectors' fractions overshoot a little. As pixels, such a box could hold no more than one.
_FRACTIONS = -0.25, 1.25
_ARE_FRACTIONS = (
    "its boxes all lie within about 0 to 1, so they are probably fractions of its sides; "
    "give x0, y0, x1, y1 in pixels"
)


def plan_crops(planner: Planner, batch: RaggedBatch, rows: range) -> None:
    """Fill in the plan's columns for some images and their crops, and fail each bad crop."""
    assert batch.crop_offsets is not None
    assert batch.crop_matrices is not None
    images, crops = batch.images, batch.crops
    offsets = batch.crop_offsets[rows.start : rows.stop + 1]
    span = slice(*offsets[[0, -1]].tolist())
    matrices = batch.crop_matrices[span]
    boxes, is_warped, whole_images = _gather(batch, rows, offsets - span.start, matrices)

    corners = np.rint(boxes)  # as Pillow rounds them
    warp = planner.collation.geometry.warp
    if warp and warp.follows_boxes:
        faults = _faults(boxes, np.inf)
        matrices[~is_warped] = warp.around(boxes[~is_warped])
        is_warped[:] = True
    else:
        faults = _faults(corners, planner.collation.limit)

    sources = np.zeros((len(boxes), 3), I64)  # `Crop` in native/core/crops.h
    if warp and is_warped.any():
        corners[is_warped] = 0, 0, warp.size[1], warp.size[0]
        records, is_unusable = warp.records(matrices[is_warped])
        images.held.append(records)
        steps = np.arange(len(records)) * records.strides[0]
        sources[is_warped, 2] = _native.address_of(records) + steps
        for crop in np.flatnonzero(is_warped)[is_unusable].tolist():
            faults.setdefault(crop, "it is not finite, or has no inverse")

    corners[list(faults)] = 0  # a crop of no size has no views
    # NumPy is slow along a short last axis, so each column is written by itself.
    left, top, right, bottom = corners.T
    sources[:, 0] = top
    sources[:, 1] = left
    crops.size[span, 0] = bottom - top
    crops.size[span, 1] = right - left
    np.negative(left, out=matrices[:, 0, 2], where=~is_warped)
    np.negative(top, out=matrices[:, 1, 2], where=~is_warped)
    planner.fill_afresh(crops, span)
    crops.errors |= {span.start + crop: InputError(cause) for crop, cause in faults.items()}
    for row, crop in whole_images.items():
        if error := crops.errors.get(span.start + crop):
            images.errors.setdefault(row, error)

    cells = images.cells[rows.start : rows.stop]
    counts = np.diff(offsets).tolist()
    images.held.append(_native.join_views(cells, crops.cells[span], sources, counts))


def _gather(
    batch: RaggedBatch, rows: range, offsets: Array, matrices: Array
) -> tuple[Array, Array, dict[int, int]]:
    """Collect the ROIs of some images, whose n crops start at `offsets` [rows + 1].

    Return their boxes [n, 4], which of them stand for a matrix [n], and the crop of each image that
    is taken whole. The caller's matrices are written to `matrices` [n, 3, 3].
    """
    assert batch.rois is not None
    boxes = np.zeros((len(matrices), 4))
    is_warped = np.zeros(len(boxes), bool)
    whole_images = {}
    inputs = batch.inputs_of(rows).tolist()
    crop_offsets = offsets.tolist()
    for row, index, start, stop in zip(rows, inputs, crop_offsets, crop_offsets[1:], strict=False):
        rois = batch.rois[index]
        if rois is None:
            boxes[start, 2:] = batch.images.size[row, ::-1]
            whole_images[row] = start
        elif rois.ndim == 3:
            boxes[start:stop, 2:] = 1
            matrices[start:stop] = rois
            is_warped[start:stop] = True
        else:
            boxes[start:stop] = rois
            if _are_fractions(rois) and batch.images.size[row].max() > 1:
                batch.fail(index, InputError(_ARE_FRACTIONS))
    return boxes, is_warped, whole_images


def _are_fractions(boxes: Array) -> bool:
    """Return whether an image's boxes [n, 4] look like fractions of its sides."""
    least, most = _FRACTIONS
    if not len(boxes) or boxes[0, 2] > most:  # this settles nearly all at no cost
        return False
    is_outside = (boxes < least) | (boxes > most)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)  # a detector's padding of zeros has none
    return bool(has_area.any() and not is_outside.any())


def _faults(boxes: Array, max_pixels: float) -> dict[int, str]:
    """Return what is wrong with each of the boxes [n, 4] that cannot be used."""
    with np.errstate(all="ignore"):
        sides = boxes.T.copy()  # NumPy is slow along a short last axis
        width, height = sides[2:] - sides[:2]
        reach = np.abs(sides).max(0)
        short = np.minimum(width, height)
        is_large = width * height > max_pixels
        causes = {
            "it is not finite": ~np.isfinite(reach),
            "it is inverted; give x0, y0, x1, y1": short < 0,
            "it is empty; give x0, y0, x1, y1 in pixels": short == 0,
            f"it reaches beyond {MAX_SIDE // 2:,}": reach > MAX_SIDE // 2,
            f"it has more pixels than [input] max_pixels = {max_pixels:,}": is_large,
        }
    faults: dict[int, str] = {}
    for cause, is_so in reversed(causes.items()):  # so the first cause that applies is kept
        for box in np.flatnonzero(is_so).tolist():
            faults[box] = cause
    return faults
