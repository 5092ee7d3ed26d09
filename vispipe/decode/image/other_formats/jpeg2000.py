"""Refuses the JPEG 2000 files that Pillow would misread in silence."""

import math
import struct
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image.depth import Depth
from vispipe.decode.image.pillow import modes, plugins
from vispipe.decode.image.stored import StoredImage

_CODESTREAM = b"\xff\x4f\xff\x51"
_TILE_PART, _PART_LENGTHS, _END = b"\xff\x90", b"\xff\x55", b"\xff\xd9"  # SOT, TLM and EOC
_FIRST_WITH_LENGTH = b"\xff\x50"
# What a part of a tile starts with: the tile's number, its own length, and the tile's parts or 0.
_PART_HEADER = struct.Struct(">4xHIxB")


def describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    opened = plugins.describe(image, data, policy)
    check_depth(data)
    return opened._replace(samples=partial(samples, image, data, policy.range))


def check_depth(data: bytes) -> None:
    """Raise InputError unless Pillow can turn the file's samples into the right 8 bits."""
    count, bits, is_signed = _precision(data)
    if bits > 16:
        raise modes.unsupported(f"{bits}-bit JPEG 2000")
    if count > 1 and is_signed:
        raise modes.unsupported("JPEG 2000 with signed samples, other than plain grey,")
    if count > 1 and bits > 8:
        raise InputError(
            f"Pillow turns the brightest samples of {bits}-bit JPEG 2000 black, unless it is "
            "plain grey; convert it to PNG or TIFF"
        )


def samples(image: Any, data: bytes, range: tuple[float, float] | None) -> Array:
    """Return u8 [rows, columns] or [rows, columns, 1 to 4]."""
    _, bits, is_signed = _precision(data)
    if bits <= 8 and not is_signed:
        _load(image, data)
        return modes.samples(image)
    white = (1 << bits) - 1 if bits < 16 else None
    return Depth(range, white).levels(stored_samples(image, data))


def sample_type(data: bytes) -> DType:
    _, bits, is_signed = _precision(data)
    return np.dtype(f"{'i' if is_signed else 'u'}{1 if bits <= 8 else 2}")


def stored_samples(image: Any, data: bytes) -> Array:
    """Return [rows, columns] or [rows, columns, bands] of the `sample_type`."""
    _load(image, data)
    _, bits, is_signed = _precision(data)
    # Pillow moves signed samples up by half their span, and aligns all with its type's high bit.
    aligned = np.asarray(image)
    spare = 8 * aligned.itemsize - bits
    stored = aligned >> spare if spare >= 0 else aligned.astype(np.uint16) << -spare
    if is_signed:
        stored = stored.astype(np.int32) - (1 << (bits - 1))
    return stored.astype(sample_type(data), copy=False)


def _load(image: Any, data: bytes) -> None:
    """Load a file, unless it lacks a tile or a part of one, which Pillow would pass over."""
    start = _start(data)
    right, bottom, _, _, width, height, left, top = struct.unpack_from(">8I", data, start + 8)
    image.load()  # first, since the decoder refuses a grid that makes no sense
    tiles = math.ceil((right - left) / width) * math.ceil((bottom - top) / height)
    first, listed = _main_header(data, start)
    present, stated = _parts(data, first)
    if len(present) < tiles or present.total() < listed or not stated <= present:
        raise _truncated()


def _precision(data: bytes) -> tuple[int, int, bool]:
    """Return the number of components, the first one's bits, and whether it is signed."""
    count, form = struct.unpack_from(">HB", data, _start(data) + 40)
    return count, (form & 0x7F) + 1, form >= 0x80


def _main_header(data: bytes, at: int) -> tuple[int, int]:
    """Return where the main header ends, and how many parts of tiles it lists the lengths of."""
    listed = 0
    while at + 6 <= len(data) and (marker := data[at : at + 2]) != _TILE_PART:
        length, form = struct.unpack_from(">HxB", data, at + 2)
        if marker == _PART_LENGTHS:
            number_bytes = form >> 4 & 3
            length_bytes = 4 if form & 0x40 else 2
            listed += (length - 4) // (number_bytes + length_bytes)
        at += 2 + (length if marker >= _FIRST_WITH_LENGTH else 0)
    return at, listed


def _parts(data: bytes, at: int) -> tuple[Counter[int], Counter[int]]:
    """Return how many parts each tile has, and how many they say that it has."""
    present, stated = Counter[int](), Counter[int]()
    end = len(data) - len(_END) if data.endswith(_END) else len(data)
    while data.startswith(_TILE_PART, at) and at + _PART_HEADER.size <= len(data):
        tile, length, count = _PART_HEADER.unpack_from(data, at)
        if at + length > end:
            raise _truncated()
        present[tile] += 1
        stated[tile] = max(stated[tile], count)
        at += length or len(data)  # the last part need not state its length
    return present, stated


def _start(data: bytes) -> int:
    """Return the offset of the codestream, which may be bare or in a box."""
    if (start := data.find(_CODESTREAM)) < 0:
        raise _truncated()
    return start


def _truncated() -> InputError:
    return InputError("the JPEG 2000 data is truncated")
