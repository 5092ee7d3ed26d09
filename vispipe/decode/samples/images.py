"""Opens any input for its stored samples, picks its bands, and checks the limits on them."""

import os
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vispipe.base import dtypes
from vispipe.base.dtypes import I64, NAMES, Array, DType
from vispipe.base.errors import InputError
from vispipe.base.files import KEPT_FILE_BYTES
from vispipe.base.pixel_format import MAX_BANDS, MAX_SAMPLE_BYTES, SAMPLE_TYPES, PixelFormat
from vispipe.config.model import Input
from vispipe.decode import tiff_pages
from vispipe.decode.image import pictures
from vispipe.decode.image.pillow import pil_images
from vispipe.decode.image.stored import decoding
from vispipe.decode.samples import arrays, by_pillow, netpbm, tiff
from vispipe.decode.samples.stored import File, StoredSamples, bytes_of, span_of, stream_of
from vispipe.inputs import orientation
from vispipe.inputs.arranged import Arranged
from vispipe.inputs.items import PATHS, OneImagePath
from vispipe.inputs.planes import on_host

_SIGNATURE_BYTES = 8
# A PIL image's file is read in its place if Pillow could narrow, scale or turn its samples.
READ_AGAIN = ("PNG", "TIFF", "PPM", "JPEG", "MPO", "JPEG2000")


class Opened(NamedTuple):
    """An input whose header has been read and checked.

    `picks` is i64 [bands]: where each of the config's bands is among those that `samples` gives.
    """

    stored: StoredSamples
    pixels: PixelFormat  # of the picked bands
    picks: Array
    wanted: Sequence[int]

    @property
    def size(self) -> tuple[int, int]:
        """The upright height and width."""
        stored = self.stored
        is_swapped = orientation.TURNS[stored.exif_orientation][0]
        return (stored.width, stored.height) if is_swapped else (stored.height, stored.width)

    @property
    def bands_read(self) -> int:
        return len(self.wanted) if self.stored.reads_bands_apart else self.stored.bands

    @property
    def bytes_read(self) -> int:
        return self.stored.height * self.stored.width * self.bands_read * self.pixels.dtype.itemsize

    def samples(self) -> Array:
        """Return the upright samples [rows, columns, bands that were read]."""
        stored = self.stored
        with decoding(stored.format):
            samples = dtypes.usable(stored.read(self.wanted))
        expected = (stored.height, stored.width, self.bands_read), self.pixels.dtype
        if (samples.shape, samples.dtype) != expected:
            raise InputError(f"the {stored.format} data is not what its header describes")
        return orientation.upright(samples, stored.exif_orientation)

    def picked(self) -> Array:
        """Return a copy of the upright samples of the picked bands [rows, columns, bands]."""
        return self.samples().take(self.picks, axis=2)


def opened(content: Any, policy: Input) -> Opened:
    """Open a file, a PIL image or an array. One on a GPU has been described by a back end."""
    if isinstance(content, Opened):
        return content
    if isinstance(content, InputError):
        raise content.named(None)
    bands = policy.bands
    if isinstance(content, (bytes, *PATHS)):
        stored = _of_file(content, policy)
    elif isinstance(content, Image.Image):
        stored = _of_pil_image(content, policy)
    else:
        arranged = content if isinstance(content, Arranged) else Arranged(content)
        stored = _of_array(arranged)
        bands = None if arranged.is_picked else bands
    pictures.check_size(stored.height, stored.width, policy)
    picking = _picking(stored.dtype, stored.bands, bands, stored.is_bgr, stored.reads_bands_apart)
    image = Opened(stored, *picking)
    size = image.bytes_read
    if size > MAX_SAMPLE_BYTES and stored.format != "array":  # which is in memory already
        raise InputError(f"its samples have {size:,} bytes; the limit is {MAX_SAMPLE_BYTES:,}")
    return image


@lru_cache(maxsize=256)
def _picking(
    stored: DType, count: int, bands: tuple[int, ...] | None, is_bgr: bool, is_apart: bool
) -> tuple[PixelFormat, Array, Sequence[int]]:
    """Return the last three fields of `Opened`, for an image of so many bands."""
    dtype = stored.newbyteorder("=")
    if dtype not in SAMPLE_TYPES:
        kept = ", ".join(NAMES[kind] for kind in SAMPLE_TYPES)
        raise InputError(
            f"its samples are {NAMES.get(dtype, dtype)}, and only {kept} can be kept; "
            "convert them to one of those"
        )
    if not 0 < count <= MAX_BANDS:
        raise InputError(f"it has {count:,} bands; an image has from 1 to {MAX_BANDS:,}")
    numbers = list(range(count))
    if is_bgr and count > 4:
        raise InputError(f'it has {count:,} bands, so [input] order = "bgr" cannot describe it')
    if is_bgr and count >= 3:
        numbers[:3] = 2, 1, 0
    if bands is not None:
        if max(bands) >= count:
            raise InputError(
                f"it has {count:,} band(s), numbered from 0, but [input] bands names {max(bands):,}"
            )
        numbers = [numbers[band] for band in bands]
    wanted = sorted(set(numbers))
    picks = np.searchsorted(wanted, numbers) if is_apart else numbers
    return PixelFormat(dtype, len(numbers)), np.array(picks, I64), wanted


def _of_file(file: File, policy: Input) -> StoredSamples:
    start = bytes(span_of(file, 0, _SIGNATURE_BYTES))
    if start.startswith(tiff_pages.SIGNATURES):
        return tiff.open_samples(_only_image(file) if type(file) is OneImagePath else file, policy)
    if start.startswith(arrays.NPY):
        return arrays.open_npy(file, policy)
    if netpbm.matches(start):
        return netpbm.open_samples(file)
    data = bytes_of(file)
    stored = by_pillow.open_samples(data, policy)
    if data is file or len(data) <= KEPT_FILE_BYTES:
        return stored
    return stored._replace(read=partial(_read_again, file, policy))


def _read_again(file: File, policy: Input, wanted: Sequence[int]) -> Array:
    return by_pillow.open_samples(bytes_of(file), policy).read(wanted)


def _only_image(path: str) -> File:
    """Return a TIFF's path, or the bytes of its only page if a thumbnail comes before that."""
    with stream_of(path) as stream:

        def read(start: int, length: int) -> bytes:
            stream.seek(start)
            return stream.read(length)

        pages = tiff_pages.Tiff(read, stream.seek(0, os.SEEK_END))
        return pages.only_page(keeps_bands=True) or path


def _of_pil_image(image: Image.Image, policy: Input) -> StoredSamples:
    """Open its file if it has only been opened, and else load it, which alone tells its type."""
    with pictures.opening(image, policy) as described:
        turn = described.exif_orientation
        pictures.check_size(described.height, described.width, policy)
        if image.format in READ_AGAIN and (data := pil_images.unloaded_file(image)):
            return _of_file(data, policy)._replace(exif_orientation=turn)
        if image.format == "TIFF" and getattr(image, "tile", None):
            turn = 1  # Pillow turns it as it loads it
        with decoding(image.format or "image"):
            samples = by_pillow.pixels_of(image)
    if image.mode == "I":
        samples = by_pillow.narrowed(samples, image.format)
    samples = np.atleast_3d(samples)
    height, width, bands = samples.shape
    return StoredSamples("image", height, width, bands, samples.dtype, lambda _: samples, turn)


def _of_array(arranged: Arranged) -> StoredSamples:
    (array,) = arranged.parts
    shape = arrays.image_shape(array.shape, arranged.is_chw, arranged.is_picked)

    def read(wanted: Sequence[int]) -> Array:
        return arrays.bands_last(on_host(array), arranged.is_chw)

    return StoredSamples("array", *shape, array.dtype, read, is_bgr=arranged.is_bgr)
