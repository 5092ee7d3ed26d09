"""Reads a WebP's size and orientation, for which Pillow would copy the file and make a canvas."""

import struct

from vispipe.base.errors import InputError
from vispipe.decode import orientation

_MAX_CHUNKS = 1 << 20
_FLAGS = {b"EXIF": 8, b"XMP ": 4}  # libwebp ignores metadata that the header does not announce


def header(webp: bytes) -> tuple[int, int, int]:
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
        exif, xmp = (_chunk(webp, name) if webp[20] & _FLAGS[name] else None for name in _FLAGS)
        return (sides >> 24) + 1, (sides & 0xFFFFFF) + 1, orientation.read(exif, xmp)
    raise InputError("cannot read the WEBP header: its first chunk is cut or of an unknown kind")


def _chunk(webp: bytes, wanted: bytes) -> memoryview | None:
    """Return the body of the first chunk of a kind."""
    at, end = 12, min(8 + int.from_bytes(webp[4:8], "little"), len(webp))
    for _ in range(_MAX_CHUNKS):
        if at + 8 > end:
            return None
        kind, length = struct.unpack_from("<4sI", webp, at)
        if kind == wanted:
            return memoryview(webp)[at + 8 : at + 8 + length]
        at += 8 + length + length % 2
    raise InputError(f"the WEBP has more than {_MAX_CHUNKS:,} chunks")
