"""Opens a rare WebP, such as an animation. Pillow would allocate its canvas to read its header."""

import re
import struct
from collections.abc import Iterator
from functools import partial

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image.pillow import plugins
from vispipe.decode.image.stored import StoredImage
from vispipe.inputs import orientation

matches = re.compile(rb"(?s)RIFF.{4}WEBP").match
_MAX_CHUNKS = 1 << 20
_FLAGS = {b"EXIF": 8, b"XMP ": 4}  # libwebp ignores metadata that the header does not announce


def open_image(data: bytes, policy: Input) -> StoredImage:
    height, width, exif_orientation = header(data, orientation.reads_xmp(policy))
    return StoredImage("WEBP", height, width, exif_orientation, partial(_samples, data, policy))


def _samples(data: bytes, policy: Input) -> Array:
    """Return u8 [rows, columns, 3 or 4]."""
    return plugins.open_image(data, policy).samples()


def header(webp: bytes, reads_xmp: bool = True) -> tuple[int, int, int]:
    """Return the height, the width and the orientation."""
    kind = webp[12:16]
    if kind == b"VP8 " and len(webp) >= 30:
        width, height = struct.unpack_from("<HH", webp, 26)
        return height & 0x3FFF, width & 0x3FFF, 1
    if kind == b"VP8L" and len(webp) >= 25:
        sides = int.from_bytes(webp[21:25], "little")
        return (sides >> 14 & 0x3FFF) + 1, (sides & 0x3FFF) + 1, 1
    if kind == b"VP8X" and len(webp) >= 30:
        sides = int.from_bytes(webp[24:30], "little")
        exif = _metadata(webp, b"EXIF")
        xmp = _metadata(webp, b"XMP ")
        exif_orientation = orientation.read(exif, xmp if reads_xmp else None)
        return (sides >> 24) + 1, (sides & 0xFFFFFF) + 1, exif_orientation
    raise InputError("cannot read the WEBP header: its first chunk is cut or of an unknown kind")


def _metadata(webp: bytes, wanted: bytes) -> memoryview | None:
    """Return the body of the first chunk of a kind, if the header announces it."""
    if webp[20] & _FLAGS[wanted]:
        for kind, start, end in _chunks(webp):
            if kind == wanted:
                return memoryview(webp)[start:end]
    return None


def _chunks(webp: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's kind, and its body's start and end."""
    at = 12
    end = min(8 + int.from_bytes(webp[4:8], "little"), len(webp))
    for _ in range(_MAX_CHUNKS):
        if at + 8 > end:
            return
        kind, length = struct.unpack_from("<4sI", webp, at)
        yield kind, at + 8, at + 8 + length
        at += 8 + length + length % 2
    raise InputError(f"the WEBP has more than {_MAX_CHUNKS:,} chunks")
