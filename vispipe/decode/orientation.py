"""The orientation that a file's metadata asks for, and what it does to the pixels."""

import contextlib
from typing import Any

from vispipe.base import _native
from vispipe.base.dtypes import Array

TAG = 274
# The keys of a PIL image's `info` that may hold an orientation.
INFO_KEYS = ("exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp")

# For each orientation: whether rows and columns swap, and then whether each runs backwards.
TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def read(exif: bytes | memoryview | None, xmp: bytes | memoryview | None) -> int:
    """Return the orientation, from 1 to 8. As in Pillow, XMP counts when EXIF is silent."""
    return _native.orientation(exif or b"", xmp or b"")


def from_tag(value: Any) -> int:
    """Return the orientation for a tag that Pillow has parsed, which may hold anything."""
    return int(value) if value in TURNS else 1


def from_info(info: dict[Any, Any]) -> int:
    """Return the orientation that the `info` of a PIL image holds."""
    exif, profile, xmp_text, xmp = (_as_bytes(info.get(key)) for key in INFO_KEYS)
    if exif is None and profile:  # ImageMagick's PNGs: three lines, and then hexadecimal digits
        with contextlib.suppress(ValueError):
            exif = bytes.fromhex(profile.split(b"\n", 3)[-1].decode())
    return read(exif, xmp_text or xmp)


def _as_bytes(metadata: Any) -> bytes | None:
    if isinstance(metadata, str):
        return metadata.encode(errors="replace")
    return metadata if isinstance(metadata, bytes) else None  # a TIFF tag may have any type


def upright(pixels: Array, orientation: int) -> Array:
    swap, flip_rows, flip_columns = TURNS[orientation]
    turned = pixels.swapaxes(0, 1) if swap else pixels
    return turned[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
