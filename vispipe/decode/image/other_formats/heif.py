"""Reads HEIF and HEIC files with pillow-heif, which is optional."""

import io
import re
from functools import cache
from typing import Any

from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image.pillow import modes, plugins
from vispipe.decode.image.stored import StoredImage, cause_of

# A file that lists AVIF among its first compatible brands is left to Pillow.
matches = re.compile(rb"(?s).{4}ftyp(?:hei[cxms]|hev[cx]|mif1|msf1)(?!.{4,16}avif)").match


def open_image(data: bytes, policy: Input) -> StoredImage:
    # AVIF shares the brands mif1 and msf1, so Pillow's plugins are asked first.
    return plugins.open_image(data, policy, otherwise=_by_libheif)


@cache
def heif_library() -> Any:
    """Return pillow-heif, if it is installed. To register it with Pillow would be process-wide."""
    try:
        import pillow_heif
    except ImportError:
        return None
    return pillow_heif


def _by_libheif(data: bytes) -> StoredImage:
    """Open a HEIF file. libheif turns it as its container says, so its EXIF must be ignored."""
    if not (library := heif_library()):
        raise InputError("this is a HEIC image; to read it, pip install pillow-heif")
    try:
        file = library.open_heif(io.BytesIO(data))
        width, height = file.size
    except Exception as error:  # the library raises all kinds
        raise InputError(f"cannot read the HEIF header: {cause_of(error)}") from None

    def samples() -> Array:
        pixels = file.data  # first, since decoding may correct the size
        mode = file.mode
        return modes.samples(Image.frombytes(mode, file.size, pixels, "raw", mode, file.stride))

    return StoredImage("HEIF", height, width, 1, samples)
