"""Tells whether a caller's PIL image still stands for its file. Pillow keeps no record of edits."""

import io
import os
from typing import Any

from PIL import Image, ImageFile

from vispipe.base.errors import InputError
from vispipe.base.files import read_file
from vispipe.decode.image.other_formats import tiff
from vispipe.decode.image.pillow import own_pillow
from vispipe.inputs import orientation

# The plugins whose images may still be on their side once they are loaded. JPEG's opens MPO too.
_PLUGINS = ("JPEG", "PNG", "WEBP", "AVIF")


def is_recoloured(image: Any, data: bytes = b"") -> bool:
    """Return whether an unloaded image was given another palette or transparent colour.

    `data` is its file, except for a TIFF, which may be large and is read in place.
    """
    had_key = image.format == "PNG" and data.find(b"tRNS", 0, image.tile[0].offset) >= 0
    if image.palette is None and "transparency" not in image.info and not had_key:
        return False
    is_tiff = image.format == "TIFF"
    original = tiff.reopened(image) if is_tiff else type(image)(io.BytesIO(data))
    return _colours(image) != _colours(original)


def is_unedited(image: Image.Image) -> bool:
    """Return whether a loaded image is one that `Image.open` returned, with the file's pixels.

    Call this within `own_pillow.checking`. It decodes the file again if that can still be reached.
    If not, only the edits that leave a mark on the image are noticed.
    """
    if not isinstance(image, ImageFile.ImageFile) or is_marked(image):
        return False
    try:
        original = own_pillow.package().Image.open(io.BytesIO(_file_of(image)), formats=_PLUGINS)
        original.seek(image.tell())
        original.load()
    except MemoryError:
        raise
    except Exception:  # the file is gone, or it has been replaced by anything at all
        return True
    if orientation.from_info(original.info) != orientation.from_info(image.info):
        return True  # another file has taken its name, or the caller has edited the metadata
    if original.size != image.size or _colours(original) != _colours(image):
        return False
    return bool(original.tobytes() == image.tobytes())


def is_marked(image: Any) -> bool:
    """Return whether an opened image shows an edit by itself, with no look at its file."""
    if image.format in ("JPEG", "MPO"):
        is_reduced = bool(getattr(image, "decoderconfig", ()))  # by `draft` or `thumbnail`
        if is_reduced or image.mode not in ("L", "RGB", "CMYK"):
            return True
    if image.format in ("JPEG", "MPO", "WEBP", "AVIF"):
        return image.palette is not None or "transparency" in image.info
    return False


def _colours(image: Any) -> tuple[Any, ...]:
    """Return what gives an image's samples their colours. This does not load it."""
    palette = image.palette and bytes(image.palette.getdata()[1])
    return image.mode, palette, image.info.get("transparency")


def _file_of(image: Any) -> bytes:
    """Return a loaded image's file. Only formats that may have more frames keep their stream."""
    name = getattr(image, "filename", None)
    if name and os.path.isfile(name):
        return read_file(name)
    stream = getattr(image, "_fp", None)
    if isinstance(stream, io.BytesIO):
        return stream.getvalue()
    raise InputError("its file cannot be reached")
