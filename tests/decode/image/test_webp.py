"""WebP that is decoded straight into an array, against Pillow."""

import io

import numpy as np
from PIL import Image
from support import encode, jpeg_maker

from vispipe.decode.image import webp


def files():
    pixels = jpeg_maker.PHOTO[:37, :50]
    for image in (pixels, np.dstack([pixels, pixels[..., 0]])):
        for lossless in (False, True):
            for extra in ({}, {"exif": jpeg_maker.exif(6), "icc_profile": b"odd"}):
                yield encode(image, "WEBP", lossless=lossless, **extra)


def test_plain_files_equal_pillow():
    for data in files():
        assert np.array_equal(webp.plain_samples(data), Image.open(io.BytesIO(data)))


def test_an_animation_is_left_to_pillow():
    first, second = (Image.new("RGB", (9, 9), colour) for colour in ("red", "blue"))
    assert webp.plain_samples(encode(first, "WEBP", save_all=True, append_images=[second])) is None


def test_what_it_makes_of_a_damaged_file_pillow_makes_too():
    rng, decoded = np.random.default_rng(0), 0
    for valid in files():
        for _ in range(300):
            data = bytearray(valid)
            data[rng.integers(12, rng.choice([70, len(data)]))] ^= 1 << rng.integers(8)
            data = bytes(data[: rng.choice([len(data), len(data), rng.integers(30, len(data))])])
            if (pixels := webp.plain_samples(data)) is not None:
                assert np.array_equal(pixels, Image.open(io.BytesIO(data)))
                decoded += 1
    assert 300 < decoded < 2000
