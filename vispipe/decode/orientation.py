"""The orientation that a file's metadata asks for, and what it does to the pixels."""

import contextlib
import re
import struct
from typing import Any

from vispipe.base.dtypes import Array

TAG = 274
# The keys of a PIL image's `info` that may hold an orientation.
INFO_KEYS = ("exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp")
_XMP = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_PREFIXES = re.compile(rb"(?:Exif\0\0)++")
_FORMATS = {3: "H", 4: "I"}  # the standard says SHORT; some writers use LONG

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
    value = _from_exif(exif) if exif else None
    if value is None and xmp and (match := _XMP.search(xmp)):
        value = int(match[1])
    return value if value in TURNS else 1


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


def _from_exif(exif: bytes | memoryview) -> int | None:
    if prefixes := _PREFIXES.match(exif):
        exif = memoryview(exif)[prefixes.end() :]
    order = {b"II": "<", b"MM": ">"}.get(bytes(exif[:2]))
    if order is None:
        return None
    try:
        (start,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == TAG and kind in _FORMATS:
                return int(struct.unpack_from(order + _FORMATS[kind], exif, entry + 8)[0])
    except struct.error:
        pass  # the directory runs off the end
    return None


def upright(pixels: Array, orientation: int) -> Array:
    swap, flip_rows, flip_columns = TURNS[orientation]
    turned = pixels.swapaxes(0, 1) if swap else pixels
    return turned[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
