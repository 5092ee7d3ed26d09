"""Reads a WebP's header and a plain file's pixels, for which Pillow would make several copies."""

import ctypes
import itertools
import re
import struct
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import U8, Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import codecs
from vispipe.decode.image.pillow import plugins
from vispipe.decode.image.stored import StoredImage
from vispipe.inputs import orientation

matches = re.compile(rb"(?s)RIFF.{4}WEBP").match
_MAX_CHUNKS = 1 << 20
_FLAGS = {b"EXIF": 8, b"XMP ": 4}  # libwebp ignores metadata that the header does not announce
_ALPHA, _ANIMATED_OR_RESERVED = 0x10, 0xC3
_PIXEL_CHUNKS = (b"ALPH", b"VP8 ", b"VP8L")
_PLAIN_CHUNKS = re.compile(b"VP8[ L]|VP8X(ICCP)?(ALPHVP8 |VP8[ L])(EXIF|XMP ){0,2}")


def open_image(data: bytes, policy: Input) -> StoredImage:
    height, width, exif_orientation = header(data, orientation.reads_xmp(policy))
    return StoredImage("WEBP", height, width, exif_orientation, partial(_samples, data, policy))


def _samples(data: bytes, policy: Input) -> Array:
    """Return u8 [rows, columns, 3 or 4]."""
    if (pixels := plain_samples(data)) is not None:
        return pixels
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


def plain_samples(webp: bytes) -> Array | None:
    """Return u8 [rows, columns, 3 or 4] for a valid, still image, and None for any other.

    The libwebp that Pillow uses decodes it straight into the array.
    """
    chunks = list(itertools.islice(_chunks(webp), 8))
    kinds = [kind for kind, _, _ in chunks]
    if not _PLAIN_CHUNKS.fullmatch(b"".join(kinds)):
        return None
    if not _even(chunks[-1][2]) == _stated_length(webp) <= len(webp):
        return None
    parts = [(start - 8, _even(stop)) for kind, start, stop in chunks if kind in _PIXEL_CHUNKS]
    first = parts[0][0]
    last, end = parts[-1]
    is_lossless_with_alpha = b"VP8L" in kinds and bool(_byte(webp, last + 12) & _ALPHA)
    has_alpha = b"ALPH" in kinds or is_lossless_with_alpha
    height, width, _ = header(webp)
    if b"VP8X" in kinds:  # libwebp is given only the frame, so the header must agree with that
        flags = _byte(webp, 20) & (_ALPHA | _ANIMATED_OR_RESERVED)
        expected_flags = _ALPHA if has_alpha else 0
        frame = webp[:12] + webp[last : last + 18].ljust(18)
        if header(frame)[:2] != (height, width) or flags != expected_flags:
            return None
    if not (decode := _decoder(has_alpha)):
        return None
    pixels = np.empty((height, width, 4 if has_alpha else 3), U8)
    source = _native.address_of(np.frombuffer(webp, U8)) + first
    target = _native.address_of(pixels)
    is_decoded = decode(source, end - first, target, pixels.size, pixels.strides[0])
    return pixels if is_decoded else None


def _stated_length(webp: bytes) -> int:
    return 8 + int.from_bytes(webp[4:8], "little")


def _even(number: int) -> int:
    return number + number % 2


def _byte(webp: bytes, at: int) -> int:
    return int.from_bytes(webp[at : at + 1])


@cache
def _decoder(has_alpha: bool) -> Any:
    name = "WebPDecodeRGBAInto" if has_alpha else "WebPDecodeRGBInto"
    if decode := codecs.LIBWEBP.function(name):
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        decode.argtypes = (pointer, size, pointer, size, ctypes.c_int)
        decode.restype = pointer
    return decode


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
    end = min(_stated_length(webp), len(webp))
    for _ in range(_MAX_CHUNKS):
        if at + 8 > end:
            return
        kind, length = struct.unpack_from("<4sI", webp, at)
        yield kind, at + 8, at + 8 + length
        at += 8 + _even(length)
    raise InputError(f"the WEBP has more than {_MAX_CHUNKS:,} chunks")
