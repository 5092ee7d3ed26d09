"""Reads a PNG's size and orientation, and keeps from Pillow the metadata that could fail it."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode import codecs, modes, orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MAX_CHUNKS = 1 << 20  # the largest file has half as many, at libpng's 8 kB each
_MAX_TEXT_BYTES = 16 << 20
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_PALETTE, _BANDS = 3, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by the type of colour
# Where each pass of an interlaced file starts, and its steps.
_PASSES = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]
_PIECE_BYTES = 1 << 14  # it inflates to 16 MB at most
_chunk_head = struct.Struct(">I4s").unpack_from
_LIBDEFLATE = ("alloc_decompressor", "zlib_decompress", "free_decompressor", "crc32")
_native.use_libdeflate(
    [codecs.address(codecs.function("deflate._deflate", f"libdeflate_{n}")) for n in _LIBDEFLATE]
)


def background(policy: Input) -> int:
    """Return the policy for alpha as native code takes it: a colour in one word, or else -1."""
    return -1 if isinstance(policy.alpha, str) else int.from_bytes(policy.alpha, "little")


def header(png: bytes) -> tuple[int, int, int]:
    """Return the height, the width and the orientation."""
    if png.startswith(b"CgBI", 12):
        raise modes.unsupported("Apple's CgBI format")
    if len(png) < 33 or not png.startswith(b"IHDR", 12):
        raise InputError("cannot read the PNG header: it does not start with a whole IHDR chunk")
    width, height = struct.unpack_from(">II", png, 16)
    return height, width, orientation.from_info(metadata(png))


def metadata(png: bytes, start: int = 0) -> dict[str, bytes]:
    """Return what may hold an orientation from `start` on, under the keys of Pillow's `info`.

    Checksums are ignored, since editors that patch metadata in place often leave the old one.
    """
    found, view = {}, memoryview(png)
    for kind, at, end in _chunks(png):
        if kind == b"eXIf" and at >= start:
            found["exif"] = kind, view[at + 8 : end - 4]
        elif kind in _TEXTS and at >= start:
            key = png[at + 8 : at + 32].partition(b"\0")[0].decode("latin-1")
            if key in orientation.INFO_KEYS:
                found[key] = kind, view[at + 9 + len(key) : end - 4]
    # Only the last of each key is inflated, so that many of them cost no more than one.
    return {key: _content(kind, bytes(body)) for key, (kind, body) in found.items()}


def without_metadata(png: bytes) -> bytes:
    """Return the file with only the chunks that bear on its first frame's pixels."""
    kept, start, view = [], 0, memoryview(png)
    for kind, at, end in _chunks(png):
        if kind[:1].islower() and kind != b"tRNS":
            kept.append(view[start:at])
            start = end
    return b"".join([*kept, view[start:]]) if kept else png


def ends_plainly(png: bytes) -> bool:
    """Return whether nothing follows the pixels on which Pillow could fail, or change them."""
    kinds = [kind for kind, _, _ in _chunks(png)]
    late = set(kinds[kinds.index(b"IDAT") :]) if b"IDAT" in kinds else {b""}
    return late <= {b"IDAT", b"tEXt", b"tIME", b"eXIf"} and png.endswith(b"IEND\xaeB`\x82")


def whole(png: bytes, samples: Array) -> Array:
    """Return a file's samples, unless its stream ends early. Pillow leaves the rest at zero."""
    width, height, bits, kind, _, _, is_interlaced = struct.unpack_from(">II5B", png, 16)
    # An interlaced file ends with its last odd row. Only if that is blank are the bytes counted.
    row = np.atleast_3d(samples)[-1 - (is_interlaced and height % 2 and height > 1)]
    if height > 1 and ((row != row[0]).any() or (kind != _PALETTE and row[0, 0])):
        return samples
    missing, stream = 0, zlib.decompressobj()
    for left, top, across, down in _PASSES if is_interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            row_bytes = 1 + (columns * bits * _BANDS[kind] + 7) // 8
            missing += len(range(top, height, down)) * row_bytes
    for name, at, end in _chunks(png):
        for start in range(at + 8, end - 4, _PIECE_BYTES) if name == b"IDAT" else ():
            piece = png[start : min(start + _PIECE_BYTES, end - 4)]
            missing -= len(stream.decompress(piece, missing))
            if not missing:
                return samples
    raise InputError("the PNG data is truncated")


def _chunks(png: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's kind, start and end. The last may end beyond a file that is cut."""
    at = len(SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        if at + 8 > len(png):
            return
        length, kind = _chunk_head(png, at)
        if kind == b"IEND":
            return
        yield kind, at, at + 12 + length
        at += 12 + length
    raise InputError(f"the PNG has more than {_MAX_CHUNKS:,} chunks")


def _content(kind: bytes, body: bytes) -> bytes:
    """Return a chunk's text or EXIF, given what follows its key."""
    if kind == b"iTXt":  # a flag, a method, a language and a translated key come first
        is_packed, body = body[:1] != b"\0", body[2:].split(b"\0", 2)[-1]
    else:
        is_packed, body = kind == b"zTXt", body[kind == b"zTXt" :]
    try:
        return zlib.decompressobj().decompress(body, _MAX_TEXT_BYTES) if is_packed else body
    except zlib.error:
        return b""
