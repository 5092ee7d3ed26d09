"""Takes a caller's PIL image, which may be loaded, only opened, edited or closed.

A loaded image keeps what Pillow's own loading does differently from a read of its file:

- A truncated JPEG with an end marker is already filled.
- A TIFF is already upright. An uncompressed one may be scrambled, if it is in 16-bit planes or is
  rotated and not RGB.
- 16-bit colour has only 8 bits left. It is rounded in PPM and JPEG 2000, and in JPEG 2000 its
  brightest samples become black.
- The depth that a PNG states is lost, and grey in Netpbm and JPEG 2000 is stretched to 16 bits.
- The transparent level of a 2-bit or 4-bit grey PNG is missed.
"""

from functools import partial
from typing import Any

from PIL import Image, ImageFile

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import formats, libjpeg, png
from vispipe.decode.image.depth import Depth
from vispipe.decode.image.other_formats import tiff
from vispipe.decode.image.pillow import modes, own_pillow, pil_edits, plugins
from vispipe.decode.image.stored import StoredImage, decoding
from vispipe.inputs import orientation

_PLAIN_LOADS = (Image.Image.load, ImageFile.ImageFile.load)
_PLAIN_PLUGINS = {f"PIL.{name}ImagePlugin" for name in ("Jpeg", "Mpo", "Png", "WebP")}


def is_loaded(image: Image.Image) -> bool:
    """Return whether the image plainly holds its pixels, so that loading would change nothing."""
    if getattr(image, "tile", None) or not _has_pixels(image):
        return False
    # A plugin with a `load` of its own may put off a change of frame or size until that is called.
    is_still = image.format in ("WEBP", "AVIF", "TIFF") and not getattr(image, "is_animated", False)
    return type(image).load in _PLAIN_LOADS or is_still


def is_as_shown(image: Image.Image, policy: Input) -> bool:
    """Return whether the image is loaded, and plainly needs no turning."""
    return is_loaded(image) and (policy.orientation is not True or turn_of(image) == 1)


def turn_of(image: Image.Image) -> int:
    """Return the orientation that an image's `getexif()` has now, which it may have inherited."""
    return _held_orientation(image) or orientation.from_info(image.info)


def _held_orientation(image: Image.Image) -> int | None:
    """Return the orientation in what `getexif()` has handed out, which may have been edited.

    To call it would parse all of the EXIF, warn of any damage in it, and load a PNG.
    """
    if (exif := own_pillow.require(image, "_exif")) is None:
        return None
    try:
        tag = exif.get(orientation.TAG)
    except Exception:  # Pillow parses a tag when it is first read, and raises all kinds
        return None
    return orientation.from_tag(tag)


def equal_file(image: Any) -> bytes | None:
    """Return an opened image's file, if that decodes to the pixels which loading would give.

    Only the first frame of a JPEG, PNG or WebP that ends as it should is vouched for.
    """
    if _has_pixels(image) or not _has_file(image) or image.tell():
        return None
    if type(image).__module__ not in _PLAIN_PLUGINS or pil_edits.is_marked(image):
        return None
    data = _file_bytes(image)
    if pil_edits.is_recoloured(image, data):
        return None
    if image.format == "PNG":
        # The pixels of a 16-bit file follow its stated depth, which Pillow ignores.
        is_whole = not image.is_animated and not png.is_deep(data) and png.ends_plainly(data)
    elif image.format == "WEBP":
        is_whole = not image.is_animated  # opening has checked its length
    else:
        is_whole = data.endswith(b"\xff\xd9") or data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda")
    return data if is_whole else None


def unloaded_file(image: Any) -> bytes | None:
    """Return the file of an image that has been opened at its first frame, and nothing more."""
    if _has_pixels(image) or not _has_file(image) or not _is_only_opened(image):
        return None
    return None if pil_edits.is_marked(image) else _file_bytes(image)


def stored_image(image: Any, policy: Input) -> StoredImage:
    """Describe the image, with the orientation to apply. Call this within `own_pillow.checking`.

    Until it is loaded, its file is read where that gives a better result.
    """
    is_unloaded_tiff = image.format == "TIFF" and bool(getattr(image, "tile", None))
    described = _with_files_orientation(image, policy)
    if policy.orientation is not True:
        # Other libraries turn no PIL image, but Pillow turns a TIFF as it loads it for them.
        if policy.orientation and is_unloaded_tiff:
            return described
        return described._replace(exif_orientation=1)
    held = _held_orientation(image)
    inherited = (
        described.exif_orientation if is_unloaded_tiff else orientation.from_info(image.info)
    )
    if held and held != inherited:  # the caller has set or deleted it
        return described._replace(exif_orientation=held)
    if described.exif_orientation > 1 and _has_pixels(image) and not _is_unedited(image):
        return described._replace(exif_orientation=1)
    return described


def _is_unedited(image: Any) -> bool:
    # After `seek`, an image holds the pixels of another frame until it is loaded again.
    return not is_loaded(image) or pil_edits.is_unedited(image)


def _with_files_orientation(image: Any, policy: Input) -> StoredImage:
    """Describe the image. Its orientation is its metadata's, unless it is plainly edited."""
    exif_orientation = 1 if pil_edits.is_marked(image) else orientation.from_info(image.info)
    described = plugins.from_image(image, exif_orientation, policy)
    if is_loaded(image):
        return described
    if image.format in plugins.NEVER_OPENED and getattr(image, "tile", None):
        raise InputError(f"{image.format} is not read; load the image before passing it")
    if not _has_file(image):
        return described._replace(samples=partial(_without_file, image, policy))
    with decoding(image.format):
        return _from_file(image, described, policy)


def _from_file(image: Any, described: StoredImage, policy: Input) -> StoredImage:
    """Return a better description of an unloaded image than this one, if its file gives one."""
    if image.format == "TIFF" and image.tile:
        if pil_edits.is_recoloured(image):
            return described._replace(exif_orientation=1)  # Pillow turns it as it loads it
        stored = tiff.reopened(image)
        return plugins.from_image(stored, stored.exif_orientation, policy)
    if image.format in formats.READ_AGAIN:
        if _is_only_opened(image):
            data = _file_bytes(image)
            if not pil_edits.is_recoloured(image, data):
                return formats.from_bytes(data, policy)
        image.load()  # only this tells the size that the caller has asked for
        return plugins.from_image(image, described.exif_orientation, policy)
    if image.format == "PNG" and image.tile:
        return _from_png(image, described, policy)
    if image.format in ("JPEG", "MPO") and image.tile:
        return described._replace(samples=partial(_jpeg_samples, image, policy.truncated == "fill"))
    return described


def _from_png(image: Any, described: StoredImage, policy: Input) -> StoredImage:
    data = _file_bytes(image)
    late = png.metadata(data, image.tile[0].offset)  # loading would add what follows the pixels
    exif_orientation = orientation.from_info(image.info | late)
    if image.tell():
        return described._replace(exif_orientation=exif_orientation)
    png.check_chunks(data)
    if pil_edits.is_recoloured(image, data):
        exif_orientation = 1
    elif png.is_deep(data):  # loading would lose the low bytes of colour, and the stated depth
        return formats.from_bytes(data, policy)._replace(exif_orientation=exif_orientation)
    return described._replace(
        exif_orientation=exif_orientation, samples=lambda: png.whole(data, described.samples())
    )


def _jpeg_samples(image: Any, fill: bool) -> Array:
    """Return u8 [rows, columns, 1 to 4] for an unloaded JPEG, unless its file is truncated."""
    data = _file_bytes(image)[image.tile[0].offset :]
    is_edited = pil_edits.is_marked(image)  # only Pillow decodes a draft, or applies a palette
    if is_edited and fill:
        return modes.samples(image)
    whole = libjpeg.samples(data, libjpeg.header(data), fill)
    return modes.samples(image) if is_edited else whole


def _without_file(image: Image.Image, policy: Input) -> Array:
    """Return `modes.samples`, if the plugin has kept the file's bytes, as for WebP and AVIF."""
    try:
        image.load()
    except (AssertionError, AttributeError, ValueError):
        raise InputError(
            "the PIL image is closed, or its file was closed before it was loaded"
        ) from None
    return modes.samples(image, Depth(policy.range))


def _is_only_opened(image: Any) -> bool:
    """Return whether it is neither loaded nor told to load another size or frame."""
    if image.format == "ICNS":
        return not _has_pixels(image) and image.best_size == image.icns.bestsize()
    is_reduced = not callable(image.reduce)  # a JPEG 2000's may be set to a number
    return bool(image.tile) and not (is_reduced or image.tell())


def _has_pixels(image: Image.Image) -> bool:
    try:
        return image.im is not None
    except (AssertionError, ValueError):  # it is not loaded, or it is closed
        return False


def _has_file(image: Image.Image) -> bool:
    file = getattr(image, "fp", None)
    return file is not None and not getattr(file, "closed", False)


def _file_bytes(image: Any) -> bytes:
    """Return the image's file, and leave its position as Pillow expects it."""
    position = image.fp.tell()
    image.fp.seek(0)
    data: bytes = image.fp.read()
    image.fp.seek(position)
    return data
