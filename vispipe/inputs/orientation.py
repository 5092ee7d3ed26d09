"""The orientation that a file's metadata asks for, and what it does to the pixels."""

import contextlib
from enum import IntEnum
from typing import Any

from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.config.model import Input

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


class Metadata(IntEnum):
    """Which of a file's metadata may turn it, as in native/formats/orientation.h."""

    NONE = 0
    EXIF_AND_XMP = 1
    EXIF = 2
    TORCHVISION = 3


_COUNTED = {
    True: Metadata.EXIF_AND_XMP,
    "files": Metadata.EXIF_AND_XMP,
    "torchcodec": Metadata.EXIF,
    "torchvision": Metadata.TORCHVISION,
}


def counted(policy: Input) -> Metadata:
    """Return the metadata that turns a JPEG, a PNG or a WebP that is given as a path or bytes."""
    return _COUNTED.get(policy.orientation, Metadata.NONE)


def reads_xmp(policy: Input) -> bool:
    """Return whether the orientation that a file states may come from its XMP."""
    return _COUNTED.get(policy.orientation) is not Metadata.EXIF


def of_file(data: bytes, format: str, stated: int, policy: Input) -> int:
    """Return the orientation to apply to a file, whose metadata states this one."""
    if format == "TIFF":  # Pillow turns it as it loads it
        return stated if policy.orientation else 1
    metadata = counted(policy)
    if metadata is Metadata.TORCHVISION and format in ("JPEG", "PNG", "WEBP"):
        return _native.torchvision_orientation(data)
    return 1 if metadata is Metadata.NONE else stated


def read(exif: bytes | memoryview | None, xmp: bytes | memoryview | None) -> int:
    """Return the orientation, from 1 to 8. As in Pillow, XMP counts when EXIF is silent."""
    return _native.orientation(exif or b"", xmp or b"")


def from_tag(value: Any) -> int:
    """Return the orientation for a tag that Pillow has parsed, which may hold anything."""
    return int(value) if value in TURNS else 1


def from_info(info: dict[Any, Any], reads_xmp: bool = True) -> int:
    """Return the orientation that the `info` of a PIL image holds."""
    exif, profile, xmp_text, xmp = (_as_bytes(info.get(key)) for key in INFO_KEYS)
    if exif is None and profile:  # ImageMagick's PNGs: three lines, and then hexadecimal digits
        with contextlib.suppress(ValueError):
            exif = bytes.fromhex(profile.split(b"\n", 3)[-1].decode())
    return read(exif, (xmp_text or xmp) if reads_xmp else None)


def _as_bytes(metadata: Any) -> bytes | None:
    if isinstance(metadata, str):
        return metadata.encode(errors="replace")
    return metadata if isinstance(metadata, bytes) else None  # a TIFF tag may have any type


def upright(pixels: Array, orientation: int) -> Array:
    """Return a view of pixels [rows, columns, channels] with an EXIF orientation applied."""
    swap, flip_rows, flip_columns = TURNS[orientation]
    turned = pixels.swapaxes(0, 1) if swap else pixels
    row_step = -1 if flip_rows else 1
    column_step = -1 if flip_columns else 1
    return turned[::row_step, ::column_step]
