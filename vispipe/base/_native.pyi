"""The C++ extension, which native/bindings.cpp defines. Images are rows x columns x 3."""

from vispipe.base.dtypes import Array

def look_up(pixels: Array, tables: Array, target: Array) -> None:
    """Write each byte's entry in its channel's table (3 x 256) to the same place in `target`."""
