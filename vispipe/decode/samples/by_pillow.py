"""Reads the samples of PIL images, and of the formats that the 8-bit path has decoders for."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from vispipe.base.dtypes import TYPES, U8, Array, DType
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import depth, libjpeg, pictures, png, webp
from vispipe.decode.image.other_formats import gif, jpeg2000
from vispipe.decode.image.pillow import own_pillow, plugins
from vispipe.decode.image.stored import StoredImage
from vispipe.decode.samples.stored import StoredSamples

_U16, _I16 = TYPES["u16"], TYPES["i16"]
# Pillow gives these as they are stored. It narrows or scales the deep samples of many others.
_SHALLOW_FORMATS = ("BMP", "DIB", "GIF", "TGA", "QOI", "PPM", "AVIF")
_DEEP_AVIF = re.compile(rb"av1C\x81.[\x40-\x7f\xc0-\xff]", re.DOTALL)


def open_samples(data: bytes, policy: Input) -> StoredSamples:
    """Open a file. A palette is not applied, and a transparent colour adds no band."""
    height, width, turn = pictures.stored_size(data, policy)  # this also refuses a bad header
    pictures.check_size(height, width, policy)
    decode: Callable[[], Array]
    if png.matches(data):
        if data[25] not in png.BANDS:
            raise InputError(f"cannot read the PNG header: there is no type of colour {data[25]}")
        name, bands, dtype = "PNG", png.BANDS[data[25]], _U16 if png.is_deep(data) else U8
        decode = partial(_png_samples, data, policy)
    elif libjpeg.matches(data):
        head = libjpeg.header(data)
        name, bands, dtype = "JPEG", min(len(head.components), 3), U8
        decode = partial(libjpeg.samples, data, head, policy.truncated == "fill")
    else:
        image = _opened(gif.without_comments(data) if gif.matches(data) else data, policy)
        name, bands, dtype = image.format, len(image.getbands()), U8
        decode = partial(pixels_of, image)
        if name == "JPEG2000":
            dtype = jpeg2000.sample_type(data)
            decode = partial(jpeg2000.stored_samples, image, data)
        elif not (name in _SHALLOW_FORMATS or webp.matches(data)) or _is_deep_avif(name, data):
            raise InputError(
                f"the samples of this {name} file cannot be read as they are stored; "
                "convert it to PNG or TIFF"
            )

    def read(wanted: Sequence[int]) -> Array:
        with own_pillow.checking(partial(pictures.check_size, policy=policy)):
            return np.atleast_3d(decode())

    return StoredSamples(name, height, width, bands, dtype, read, turn)


def _is_deep_avif(name: str, data: bytes) -> bool:
    return name == "AVIF" and _DEEP_AVIF.search(data.partition(b"mdat")[0]) is not None


def _opened(data: bytes, policy: Input) -> Any:
    """Return a file as the first plugin that takes it opens it."""
    opened = []

    def keep(image: Any, data: bytes, policy: Input) -> StoredImage:
        opened.append(image)
        return plugins.describe(image, data, policy)

    def refuse(data: bytes) -> StoredImage:
        raise InputError("its samples cannot be read as they are stored; convert it to PNG or TIFF")

    with own_pillow.checking(partial(pictures.check_size, policy=policy)):
        plugins.open_image(data, policy, keep, otherwise=refuse)
    return opened[-1]


def _png_samples(data: bytes, policy: Input) -> Array:
    """Return [rows, columns] or [rows, columns, bands]."""
    png.check_chunks(data)
    plain = png.without_metadata(data)
    image = _opened(plain, policy)
    bits, bands = data[24], png.BANDS[data[25]]
    if bits == 16 and bands == 2:
        return png.whole(data, png.grey_with_alpha(image))
    samples = png.whole(data, pixels_of(image))
    if bits == 16 and bands > 1:
        return depth.joined(samples, depth.low_bytes(plugins.open_as("PNG", plain)))
    if bits in (2, 4) and image.mode == "L":  # Pillow has stretched these to 8 bits
        return samples >> (8 - bits)
    return samples


def pixels_of(image: Any) -> Array:
    """Load an image, and return [rows, columns] or [rows, columns, bands] in its mode's type."""
    samples = np.asarray(image)
    if image.mode == "1":  # its bools have the byte 255 for true
        return np.minimum(samples.view(U8), 1)
    return samples[..., :3] if image.mode == "RGBX" else samples


def narrowed(samples: Array, format: str | None) -> Array:
    """Return the i32 of Pillow's mode I in the 16-bit type that holds all of its values."""
    least, most = samples.min(), samples.max()
    # Pillow gives this mode to signed samples, and to the unsigned ones of these two formats.
    candidates: list[DType] = [_U16, _I16] if format in ("PNG", "PPM") else [_I16, _U16]
    for dtype in candidates:
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return samples.astype(dtype)
    raise InputError(
        f"its mode is I, with values from {least:,} to {most:,} that no 16-bit type holds; "
        'convert it to the mode "F"'
    )
