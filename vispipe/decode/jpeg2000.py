"""Refuses the JPEG 2000 files that Pillow would misread in silence."""

import math
import re
import struct
from typing import Any

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.decode import modes

_CODESTREAM = b"\xff\x4f\xff\x51"
# Each part of a tile starts with this marker and the tile's number. Coded data never holds it.
_TILE_PART = re.compile(rb"\xff\x90\0\x0a(..)", re.DOTALL)


def check_depth(data: bytes) -> None:
    """Raise InputError unless Pillow can turn the file's samples into the right 8 bits."""
    count, depth = struct.unpack_from(">HB", data, _start(data) + 40)
    if depth & 0x80:
        raise modes.no_range("signed")
    if depth >= 16:
        raise modes.no_range(f"{depth + 1}-bit")
    if count > 1 and depth >= 8:
        raise InputError(
            f"Pillow turns the brightest samples of {depth + 1}-bit JPEG 2000 black, unless it is "
            "plain grey; convert it to PNG or TIFF"
        )


def samples(image: Any, data: bytes) -> Array:
    """Load an opened file, unless it lacks a tile, which Pillow would leave black."""
    start = _start(data)
    right, bottom, _, _, width, height, left, top = struct.unpack_from(">8I", data, start + 8)
    pixels = modes.samples(image)  # first, since the decoder refuses a grid that makes no sense
    tiles = {found[1] for found in _TILE_PART.finditer(data, start)}
    if len(tiles) < math.ceil((right - left) / width) * math.ceil((bottom - top) / height):
        raise _truncated()
    return pixels


def _start(data: bytes) -> int:
    """Return the place of the codestream, which may be bare or in a box."""
    if (start := data.find(_CODESTREAM)) < 0:
        raise _truncated()
    return start


def _truncated() -> InputError:
    return InputError("the JPEG 2000 data is truncated")
