"""The C++ extension, which native/bindings.cpp defines. Images are rows x columns x 3."""

from vispipe.base.dtypes import Array
from vispipe.geometry.views import View

def look_up(pixels: Array, tables: Array, target: Array) -> None:
    """Write each byte's entry in its channel's table (3 x 256) to the same place in `target`.

    Both arrays may have any strides, and further axes before the rows.
    """

def resample(pixels: Array, view: View, target: Array) -> None:
    """Write the view's pixels to the contiguous `target`. `pixels` is what its parent gives."""

def use_vectors(wanted: bool) -> bool:
    """Choose the vector code or the portable code, for tests; return whether the first runs."""
