"""Reads a PNG's size and orientation, and keeps from Pillow the metadata that could fail it."""

import struct
import zlib
from collections.abc import Iterator

from vispipe.base.errors import InputError
from vispipe.decode import modes, orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MAX_CHUNKS = 1 << 20  # the largest file has half as many, at libpng's 8 kB each
_MAX_TEXT_BYTES = 16 << 20
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_chunk_head = struct.Struct(">I4s").unpack_from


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
