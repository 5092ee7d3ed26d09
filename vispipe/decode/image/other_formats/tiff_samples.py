"""Reads a TIFF's samples as the numbers that they are, which Pillow can do for few of their types.

Each plane's strips or tiles are put behind a new header, which calls their bytes 8-bit grey.
Pillow decompresses that, and the predictor is undone here.
"""

import io
import struct
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.decode.image.pillow import own_pillow

# The numbers of tags.
WIDTH = 256
HEIGHT = 257
BITS = 258
COMPRESSION = 259
PHOTOMETRIC = 262
FILL_ORDER = 266
STRIP_OFFSETS = 273
BANDS = 277
STRIP_HEIGHT = 278
STRIP_BYTES = 279
PLANAR = 284
PREDICTOR = 317
TILE_WIDTH = 322
TILE_HEIGHT = 323
TILE_OFFSETS = 324
TILE_BYTES = 325
SAMPLE_FORMAT = 339

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # values of PHOTOMETRIC
UNSIGNED, SIGNED, FLOAT = 1, 2, 3  # of SAMPLE_FORMAT
UNCOMPRESSED = 1  # of COMPRESSION
SEPARATE_PLANES = 2  # of PLANAR
_JPEG_COMPRESSIONS = (6, 7)  # these are codecs of pixels, and not of bytes
_PREDICTED_COMPRESSIONS = (5, 8, 32946, 34925, 50000)  # LZW, Deflate twice, LZMA and Zstandard
_DIFFERENCES, _FLOAT_DIFFERENCES = 2, 3
_TYPES = {
    UNSIGNED: {16: "u2", 32: "u4", 64: "u8"},
    SIGNED: {8: "i1", 16: "i2", 32: "i4", 64: "i8"},
    FLOAT: {16: "f2", 32: "f4", 64: "f8"},
}
_LONG = 4


def dtype_of(tags: Any) -> np.dtype[Any] | None:
    """Return the type of a page's grey or RGB, if that is a type of NumPy's other than u8."""
    bits = set(tags.get(BITS, (1,)))
    formats = set(tags.get(SAMPLE_FORMAT, (UNSIGNED,)))
    photometric = tags.get(PHOTOMETRIC, WHITE_IS_ZERO)
    is_rgb = photometric == RGB and tags.get(BANDS, 1) >= 3
    if not is_rgb and photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO):
        return None
    if len(bits) != 1 or len(formats) != 1 or tags.get(COMPRESSION) in _JPEG_COMPRESSIONS:
        return None
    name = _TYPES.get(formats.pop(), {}).get(bits.pop())
    if not name:
        return None
    byte_order = "<" if tags.prefix == b"II" else ">"
    return np.dtype(byte_order + name)


def read(file: IO[bytes], tags: Any, open_tiff: Callable[[IO[bytes]], Any]) -> Array:
    """Return a page's samples [rows, columns, bands], of the type that `dtype_of` gives."""
    bands = tags.get(BANDS, 1)
    plane_count = bands if tags.get(PLANAR) == SEPARATE_PLANES else 1
    planes = [
        _plane(file, tags, open_tiff, number, bands // plane_count) for number in range(plane_count)
    ]
    samples = planes[0] if plane_count == 1 else np.concatenate(planes, axis=2)
    return samples[: tags[HEIGHT], : tags[WIDTH]]


def _plane(
    file: IO[bytes], tags: Any, open_tiff: Callable[[IO[bytes]], Any], number: int, bands: int
) -> Array:
    """Return one plane [rows, columns, `bands`], with all that its tiles cover."""
    dtype = dtype_of(tags)
    assert dtype is not None
    is_tiled = STRIP_OFFSETS not in tags
    width, height = tags[WIDTH], tags[HEIGHT]
    if is_tiled:
        piece_width, piece_height = tags[TILE_WIDTH], tags[TILE_HEIGHT]
        offsets_tag, counts_tag = TILE_OFFSETS, TILE_BYTES
    else:
        piece_width = width
        piece_height = min(tags.get(STRIP_HEIGHT) or height, height)
        offsets_tag, counts_tag = STRIP_OFFSETS, STRIP_BYTES
    across, down = -(-width // piece_width), -(-height // piece_height)
    piece_row_bytes = piece_width * bands * dtype.itemsize

    chosen = slice(number * across * down, (number + 1) * across * down)
    offsets = tags[offsets_tag][chosen]
    counts = tags.get(counts_tag, ())[chosen]
    if len(offsets) < across * down:
        raise OSError("it lacks some of its strips or tiles")
    compression = tags.get(COMPRESSION, UNCOMPRESSED)
    if compression == UNCOMPRESSED:  # writers often leave these out, or get them wrong
        counts = [piece_height * piece_row_bytes] * len(offsets)
    file_bytes = file.seek(0, io.SEEK_END)
    if not counts:
        counts = [file_bytes - offset for offset in offsets]
    start = min(offsets)
    end = max(offset + count for offset, count in zip(offsets, counts, strict=True))
    file.seek(start)
    data = file.read(max(min(end, file_bytes) - start, 0))

    fields = {
        WIDTH: [across * piece_row_bytes],
        HEIGHT: [down * piece_height if is_tiled else height],
        BITS: [8],
        COMPRESSION: [compression],
        PHOTOMETRIC: [BLACK_IS_ZERO],
        FILL_ORDER: [tags.get(FILL_ORDER, 1)],
        offsets_tag: offsets,
        counts_tag: counts,
    }
    if is_tiled:
        fields |= {TILE_WIDTH: [piece_row_bytes], TILE_HEIGHT: [piece_height]}
    else:
        fields[STRIP_HEIGHT] = [piece_height]
    moved = len(_header(fields)) - start
    fields[offsets_tag] = [offset + moved for offset in offsets]
    with own_pillow.checking(lambda height, width: None):  # the size in pixels has been checked
        stored = np.asarray(open_tiff(io.BytesIO(_header(fields) + data)))

    predictor = tags.get(PREDICTOR) if compression in _PREDICTED_COMPRESSIONS else None
    rows = _unpredicted(stored.reshape(-1, piece_row_bytes), predictor, dtype, bands)
    return rows.reshape(len(stored), across * piece_width, bands)


def _header(fields: dict[int, Sequence[int]]) -> bytes:
    """Return the start of a little-endian TIFF of one page, whose tags all hold 32-bit numbers."""
    entries = []
    lists = b""  # the values that do not fit into their entries
    lists_at = 8 + 2 + 12 * len(fields) + 4
    for tag, numbers in sorted(fields.items()):
        if len(numbers) == 1:
            value = numbers[0]
        else:
            value = lists_at + len(lists)
            lists += struct.pack(f"<{len(numbers)}I", *numbers)
        entries.append(struct.pack("<HHII", tag, _LONG, len(numbers), value))
    return b"".join([b"II*\0", struct.pack("<IH", 8, len(fields)), *entries, bytes(4), lists])


def _unpredicted(rows: Array, predictor: int | None, dtype: np.dtype[Any], bands: int) -> Array:
    """Return the samples in u8 [rows of strips or tiles, bytes], with the same first axis."""
    if predictor == _DIFFERENCES:  # each sample's bits are an integer, less the pixel before
        size = dtype.itemsize
        differences = rows.view(f"{dtype.str[0]}u{size}").reshape(len(rows), -1, bands)
        return np.asarray(
            differences.cumsum(axis=1, dtype=f"u{size}").view(dtype.newbyteorder("="))
        )
    if predictor == _FLOAT_DIFFERENCES:  # a row has all its samples' high bytes first, and so on
        summed = rows.reshape(len(rows), -1, bands).cumsum(axis=1, dtype=np.uint8)
        by_sample = summed.reshape(len(rows), dtype.itemsize, -1).transpose(0, 2, 1)
        return np.ascontiguousarray(by_sample).view(dtype.newbyteorder(">"))
    return rows.view(dtype)
