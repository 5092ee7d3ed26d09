"""Makes the pixels that a View describes, with the extension's routines."""

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import U8, Array
from vispipe.geometry.views import View


def resample(pixels: Array, view: View) -> Array:
    """Return the view's pixels, from rows x columns x 3 of any strides. A crop copies nothing."""
    for step in view.chain():
        rows, columns = step.rows, step.columns
        if step.is_crop:
            top, left = rows.origin + rows.first, columns.origin + columns.first
            pixels = pixels[top : top + rows.kept, left : left + columns.kept]
        else:
            source, pixels = pixels, np.empty((rows.extent, columns.extent, 3), U8)
            _native.resample(source, step, pixels)
    return pixels
