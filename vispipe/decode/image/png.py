"""Reads a PNG's size and orientation, and keeps from Pillow the metadata that could fail it."""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import alpha, codecs, depth
from vispipe.decode.image.pillow import modes, own_pillow, plugins
from vispipe.decode.image.stored import StoredImage
from vispipe.inputs import orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"
matches = re.compile(re.escape(SIGNATURE)).match
_MAX_CHUNKS = 1 << 20  # the largest file has half as many, at libpng's 8 kB each
_MAX_TEXT_BYTES = 16 << 20
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_GREY, _RGB, _PALETTE, _GREY_WITH_ALPHA = 0, 2, 3, 4
BANDS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by the type of colour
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
_DROPPED, _KEYS_DECLINED = -1, -2  # as in native/formats/png.h
_FRAME_CONTROL_BYTES = 38
_PIECE_BYTES = 1 << 14  # it inflates to 16 MB at most
_chunk_head = struct.Struct(">I4s").unpack_from
_read_header = struct.Struct(">II5B").unpack_from  # the fields of IHDR
_native.use_libdeflate(codecs.LIBDEFLATE.addresses())


def open_image(data: bytes, policy: Input) -> StoredImage:
    height, width, exif_orientation = header(data, orientation.reads_xmp(policy))
    return StoredImage("PNG", height, width, exif_orientation, partial(_samples, data, policy))


def _samples(data: bytes, policy: Input) -> Array:
    """Return u8 [rows, columns] or [rows, columns, 1 to 4], by native code if it can."""
    if (pixels := _native.decode_png(data, background(policy))) is not None:
        return pixels
    check_chunks(data)
    plain = without_metadata(data)
    opened = plugins.open_image(plain, policy)  # this says what is wrong with a header
    if is_deep(data):
        return deep_samples(data, partial(plugins.open_as, "PNG", plain), policy.range)
    if alpha.whitens_keys(policy):
        image = plugins.open_as("PNG", plain)
        whole(data, modes.samples(image))
        return plugins.with_white_key(image, policy)
    return whole(data, opened.samples())


def background(policy: Input) -> int:
    """Return the policy for alpha as native code takes it: a packed colour, or a negative code."""
    if not isinstance(policy.alpha, str):
        return int.from_bytes(policy.alpha, "little")
    return _KEYS_DECLINED if alpha.whitens_keys(policy) else _DROPPED


def header(png: bytes, reads_xmp: bool = True) -> tuple[int, int, int]:
    """Return the height, the width and the orientation."""
    if png.startswith(b"CgBI", 12):
        raise modes.unsupported("Apple's CgBI format")
    if len(png) < 33 or not png.startswith(b"IHDR", 12):
        raise InputError("cannot read the PNG header: it does not start with a whole IHDR chunk")
    width, height = struct.unpack_from(">II", png, 16)
    return height, width, orientation.from_info(metadata(png), reads_xmp)


def metadata(png: bytes, start: int = 0) -> dict[str, bytes]:
    """Return what may hold an orientation from `start` on, under the keys of Pillow's `info`.

    Checksums are ignored, since editors that patch metadata in place often leave the old one.
    """
    chunks = {}
    view = memoryview(png)
    for kind, at, end in _chunks(png):
        if kind == b"eXIf" and at >= start:
            chunks["exif"] = kind, view[at + 8 : end - 4]
        elif kind in _TEXTS and at >= start:
            key = png[at + 8 : at + 32].partition(b"\0")[0].decode("latin-1")
            if key in orientation.INFO_KEYS:
                chunks[key] = kind, view[at + 9 + len(key) : end - 4]
    # Only the last of each key is inflated, so that many of them cost no more than one.
    return {key: _content(kind, bytes(body)) for key, (kind, body) in chunks.items()}


def without_metadata(png: bytes) -> bytes:
    """Return the file with only the chunks that bear on its first frame's pixels."""
    view = memoryview(png)
    kept = []
    start = 0
    for kind, at, end in _chunks(png):
        if kind[:1].islower() and kind != b"tRNS":
            kept.append(view[start:at])
            start = end
    return b"".join([*kept, view[start:]]) if kept else png


def ends_plainly(png: bytes) -> bool:
    """Return whether nothing follows the pixels on which Pillow could fail, or change them."""
    kinds = [kind for kind, _, _ in _chunks(png)]
    if b"IDAT" not in kinds:
        return False
    late = set(kinds[kinds.index(b"IDAT") :])
    return late <= {b"IDAT", b"tEXt", b"tIME", b"eXIf"} and png.endswith(b"IEND\xaeB`\x82")


def check_chunks(png: bytes) -> None:
    """Raise InputError if the chunks before the pixels make the image ambiguous."""
    width, height, _, colour_type = struct.unpack_from(">IIBB", png, 16)
    has_palette = False
    for kind, at, end in _chunks(png):
        if kind == b"IDAT":
            if colour_type == _PALETTE and not has_palette:
                raise InputError("the PNG has no palette before its pixels")
            return
        has_palette |= kind == b"PLTE"
        if kind == b"fdAT" and _has_checksum(png[at:end]):
            raise InputError("the PNG has a later frame (fdAT) before its first")
        if kind == b"fcTL" and end - at >= _FRAME_CONTROL_BYTES and _has_checksum(png[at:end]):
            # Pillow would paint only this frame, and other decoders the whole image.
            across, down = struct.unpack_from(">II", png, at + 12)
            if across <= width and down <= height and (across, down) != (width, height):
                raise InputError(
                    f"the PNG's header says {width}x{height} pixels, "
                    f"but the fcTL chunk of its first frame {across}x{down}"
                )


def is_deep(png: bytes) -> bool:
    return png[24] == 16


def deep_samples(png: bytes, opened: Callable[[], Any], range: tuple[float, float] | None) -> Array:
    """Return u8 [rows, columns] or [rows, columns, 2 to 4] for a 16-bit file.

    Each call of `opened` opens the file anew in Pillow.
    """
    image = opened()
    colour_type = png[25]
    white = _stated_white(png)
    meaning = depth.Depth(range, white, may_be_scaled=white is not None)
    if colour_type == _GREY_WITH_ALPHA:
        stored = whole(png, grey_with_alpha(image))
        return np.dstack([meaning.levels(stored[..., 0]), depth.of_alpha(stored[..., 1])])
    stored = whole(png, np.asarray(image))
    key = image.info.get("transparency")
    if colour_type == _GREY:
        return modes.keyed(meaning.levels(stored), stored, key)
    if key is not None and colour_type == _RGB:
        stored = depth.joined(stored, depth.low_bytes(opened()))
        return modes.keyed(meaning.levels(stored), stored, key)
    colours = meaning.levels_of_bytes(stored[..., :3], lambda: depth.low_bytes(opened())[..., :3])
    return np.dstack([colours, stored[..., 3:]])


def grey_with_alpha(image: Any) -> Array:
    """Load an opened file as u16 [rows, columns, 2], by taking each pixel's bytes for RGBA."""
    own_pillow.require(image, "_mode")
    image._mode = "RGBA"
    image.tile = [tile._replace(args="RGBA") for tile in image.tile]
    return np.asarray(image).view(">u2")


def _stated_white(png: bytes) -> int | None:
    """Return the greatest sample of the depth that an sBIT chunk gives to grey or colour."""
    colours = 1 if png[25] in (_GREY, _GREY_WITH_ALPHA) else 3
    for kind, at, end in _chunks(png):
        if kind == b"sBIT":
            bits = max(png[at + 8 : end - 4][:colours], default=0)
            return (1 << bits) - 1 if 0 < bits <= 16 else None
    return None


def _has_checksum(chunk: bytes) -> bool:
    return zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]


def whole(png: bytes, samples: Array) -> Array:
    """Return `samples` ([rows, columns] or [rows, columns, bands]), unless the file is truncated.

    Where its stream ends early, Pillow leaves the rest at zero.
    """
    _, height, _, colour_type, _, _, is_interlaced = _read_header(png, 16)
    # An interlaced file ends with its last odd row. Only if that is blank are the bytes counted.
    ends_a_row_early = is_interlaced and height % 2 == 1 and height > 1
    last_row = np.atleast_3d(samples)[-2 if ends_a_row_early else -1]
    if height > 1:
        if (last_row != last_row[0]).any():
            return samples
        if colour_type != _PALETTE and last_row[0, 0]:
            return samples
    missing = _inflated_bytes(png)
    stream = zlib.decompressobj()
    for kind, at, end in _chunks(png):
        if kind != b"IDAT":
            continue
        for start in range(at + 8, end - 4, _PIECE_BYTES):
            piece = png[start : min(start + _PIECE_BYTES, end - 4)]
            missing -= len(stream.decompress(piece, missing))
            if not missing:
                return samples
    raise InputError("the PNG data is truncated")


def _inflated_bytes(png: bytes) -> int:
    """Return the length that the header implies for the filtered rows."""
    width, height, bits, colour_type, _, _, is_interlaced = _read_header(png, 16)
    passes = _PASSES if is_interlaced else [(0, 0, 1, 1)]
    total = 0
    for left, top, across, down in passes:
        if columns := len(range(left, width, across)):
            row_bytes = 1 + (columns * bits * BANDS[colour_type] + 7) // 8
            total += len(range(top, height, down)) * row_bytes
    return total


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
        is_packed = body[:1] != b"\0"
        body = body[2:].split(b"\0", 2)[-1]
    elif kind == b"zTXt":  # a method comes first
        is_packed = True
        body = body[1:]
    else:
        is_packed = False
    if not is_packed:
        return body
    try:
        return zlib.decompressobj().decompress(body, _MAX_TEXT_BYTES)
    except zlib.error:
        return b""
