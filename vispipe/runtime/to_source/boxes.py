"""`Batch.boxes_to_source`: takes a model's boxes from the output to the upright images."""

import itertools
from typing import Any

import numpy as np

from vispipe.base.dtypes import F32, F64
from vispipe.base.errors import InputError, shape_text
from vispipe.runtime.to_source.libraries import Library, library_of
from vispipe.runtime.to_source.placement import Pictures


def boxes_to_source(pictures: Pictures, given: Any) -> list[Any]:
    """Return each image's boxes [n, 4], given those of each picture as x0, y0, x1, y1."""
    entries = pictures.entries(given, "boxes")
    library = library_of(next((entry for entry in entries if hasattr(entry, "shape")), given))
    with library.device:
        parts = [_checked(entry, library) for entry in entries]
        is_f64 = any(len(part) and library.dtype_of(part) == F64 for part in parts)
        # The boxes of one image are made consecutive, in the order of their pictures.
        order = np.argsort(pictures.images, kind="stable")
        ordered = [library.cast(parts[picture], F64) for picture in order.tolist()]
        boxes = library.module.concatenate([library.full((0, 4), 0, F64), *ordered])
        owners = order.repeat(list(map(len, ordered)))
        moved = library.cast(_moved(boxes, owners, pictures, library), F64 if is_f64 else F32)
    offsets = np.searchsorted(pictures.images[owners], range(len(pictures.image_sizes) + 1))
    return [moved[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


def _checked(entry: Any, library: Library) -> Any:
    boxes = library.take(entry)
    if tuple(boxes.shape) == (0,):
        return boxes.reshape(0, 4)
    if tuple(boxes.shape[1:]) != (4,):
        cause = f"each row needs boxes of shape [n, 4], not {shape_text(boxes.shape)}"
        raise InputError(cause, "boxes")
    return boxes


def _moved(boxes: Any, owners: Any, pictures: Pictures, library: Library) -> Any:
    """Return the clipped bounds [n, 4] of boxes f64 [n, 4] that lie in the pictures `owners`."""
    xp = library.module
    inverses = np.full_like(pictures.matrices, np.nan)
    inverses[pictures.is_real] = np.linalg.inv(pictures.matrices[pictures.is_real])
    inverse = library.upload(inverses[owners][..., None])  # [n, 3, 3, 1]
    sides = library.upload(pictures.image_sizes[pictures.images[owners], ::-1].astype(F64))
    x = boxes[:, None, [0, 2, 0, 2]]
    y = boxes[:, None, [1, 1, 3, 3]]
    with np.errstate(all="ignore"):  # a corner may lie on a perspective's horizon
        mapped = inverse[:, :, 0] * x + inverse[:, :, 1] * y + inverse[:, :, 2]
        corners = mapped[:, :2] / mapped[:, 2:]  # [n, x and y, 4]
        corners = xp.minimum(corners.clip(0, None), sides[..., None])
        return xp.concatenate([xp.amin(corners, 2), xp.amax(corners, 2)], 1)
