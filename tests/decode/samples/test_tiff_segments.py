"""The native decoder of a TIFF's strips and tiles, on valid and on random segments."""

import zlib

import numpy as np
from support import assert_same_bits
from support.rasters import TYPES, raster

from vispipe.base import _native
from vispipe.decode.image import codecs, png  # noqa: F401 (it gives native code the inflater)


def encoded(rng):
    """Return an image, and the bytes, the coding and the segments that hold it."""
    image = raster(rng, rng.choice(list(TYPES)), *rng.integers(1, 20, 2), rng.integers(1, 5))
    is_deflated = all(codecs.LIBDEFLATE.addresses()) and rng.integers(4)
    predictor = rng.integers(1, 4) if is_deflated else 1
    is_big_endian, is_tiled = rng.integers(2, size=2)
    rows, columns = rng.integers(1, 12), rng.integers(1, 12) if is_tiled else image.shape[1]
    bits = image.view(f"u{image.itemsize}")
    padded = np.pad(bits, [(0, rows), (0, columns), (0, 0)]) if is_tiled else bits
    data, segments = b"", []
    for top in range(0, image.shape[0], rows):
        for left in range(0, image.shape[1], columns):
            part = padded[top : top + rows, left : left + columns]
            if predictor == 3:
                by_byte = part.astype(part.dtype.newbyteorder(">"))[..., None].view("u1")
                part = by_byte.transpose(0, 3, 1, 2).reshape(len(part), -1, part.shape[2])
            if predictor > 1:
                part = np.diff(part, axis=1, prepend=np.zeros_like(part[:, :1]))
            stream = part.astype(part.dtype.newbyteorder("<>"[is_big_endian])).tobytes()
            stream = zlib.compress(stream) if is_deflated else stream
            segments.append([len(data), len(stream), 0, top, left])
            data += stream
    coding = [8 if is_deflated else 1, predictor, is_big_endian, is_tiled, rows, columns]
    return image, data, np.array(coding, np.int64), np.array(segments, np.int64)


def test_valid_segments():
    rng = np.random.default_rng(0)
    for _ in range(200):
        image, data, coding, segments = encoded(rng)
        target = np.empty_like(image[None])
        assert _native.decode_tiff_segments(data, coding, segments, target, 0, 2)
        assert_same_bits(target[0], image, coding)
        assert not _native.decode_tiff_segments(data[:-1], coding, segments, target, 0, 2)


def test_any_numbers_and_bytes_stay_within_the_target():
    rng = np.random.default_rng(1)
    outcomes = set()
    for _ in range(200):
        image, data, coding, segments = encoded(rng)
        guarded = np.full((3, *image.shape), 77, image.dtype)
        for _ in range(5):
            numbers = (coding, segments)[rng.integers(2)]
            numbers.flat[rng.integers(numbers.size)] = rng.choice(
                [-1, 0, 1, 2, 3, 5, 40, 2**63 - 1]
            )
            given = b"\x80" + rng.bytes(len(data)) if coding[0] == 5 else data
            outcomes.add(_native.decode_tiff_segments(given, coding, segments, guarded[1:2], 0, 1))
        assert (guarded[::2] == 77).all()
    assert outcomes == {False, True}
