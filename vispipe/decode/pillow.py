"""Decodes on the CPU with Pillow, to upright 8-bit RGB under the config's [input] policy."""

import io
import struct
import threading
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from vispipe.config import Input
from vispipe.decode import jpeg, orientation
from vispipe.dtypes import Array
from vispipe.errors import InputError

# EPS runs Ghostscript; the others are stubs that need a handler, or are not pictures.
_NEVER_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"}
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")
_PNG = b"\x89PNG\r\n\x1a\n"
_TIFF_BITS, _TIFF_ORIENTATION = 258, 274
_TURNING_TEXTS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0")
# A caller's PIL image loads lazily, and may appear twice in a batch.
_LOADING = [threading.Lock() for _ in range(61)]


def check_size(height: int, width: int, policy: Input) -> None:
    if height * width > policy.max_pixels:
        raise InputError(
            f"{width}x{height} pixels exceed [input] max_pixels = {policy.max_pixels:,}"
        )
    if height * width == 0:
        raise InputError(f"the image is empty ({width}x{height} pixels)")


def decode_bytes(data: bytes, policy: Input) -> Array:
    if found := jpeg.frame_and_turn(data, policy.orientation):
        frame, turn = found
        return orientation.upright(_decode_jpeg(data, frame, policy), turn)
    return _decode(open_image(data), policy)


def _decode_jpeg(data: bytes, frame: jpeg.Frame, policy: Input) -> Array:
    """Straight to libjpeg, so that metadata which the GPU route skips cannot fail this one.

    Pillow writes into our array, which spares a copy made under the interpreter's lock.
    """
    check_size(frame.height, frame.width, policy)
    mode = "L" if len(frame.sampling) == 1 else "RGBX"
    pixels = np.zeros((frame.height, frame.width, len(mode)), np.uint8)
    image = Image.frombuffer(mode, (frame.width, frame.height), pixels, "raw", mode, 0, 1)
    try:
        image.frombytes(data, "jpeg", mode[:3], "")
    except ValueError as error:
        state = "truncated" if "not enough" in str(error) else "damaged"
        raise InputError(f"the JPEG data is {state}") from None
    if not image.readonly:  # Pillow has moved to memory of its own
        pixels = np.asarray(image).reshape(pixels.shape)
    return as_rgb(pixels[..., :3], policy)


def decode_image(image: Image.Image, policy: Input) -> Array:
    with _LOADING[id(image) % len(_LOADING)]:
        return _decode(image, policy)


def _decode(image: Image.Image, policy: Input) -> Array:
    check_size(image.height, image.width, policy)
    try:
        turn = turn_to_apply(image, policy)
        image.load()
        pixels = as_rgb(_samples(image, policy), policy)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise all kinds on damaged files
        raise InputError(f"cannot decode the {image.format or 'image'} data: {error}") from None
    # Loading a caller's PNG may have found more metadata, after its pixels.
    return orientation.upright(
        pixels, turn if image.format == "TIFF" else turn_to_apply(image, policy)
    )


def turn_to_apply(image: Image.Image, policy: Input) -> int:
    if image.format != "TIFF":
        return _orientation(image.info) if policy.orientation else 1
    # Pillow turns a TIFF as it loads it, and then forgets the tag.
    applied = getattr(image, "tag_v2", {}).get(_TIFF_ORIENTATION, 1)
    return (
        orientation.inverse(applied)
        if applied in orientation.TURNS and not policy.orientation
        else 1
    )


def as_rgb(pixels: Array, policy: Input) -> Array:
    """From grey or colour, each with or without alpha last."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
        if not isinstance(policy.alpha, str):
            # The arithmetic of Pillow's paste, which vLLM uses.
            cover, colour = alpha.astype(np.uint16), np.array(policy.alpha, np.uint16)
            mixed = pixels * cover + colour * (255 - cover) + 128
            pixels = ((mixed + (mixed >> 8)) >> 8).astype(np.uint8)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def _samples(image: Image.Image, policy: Input) -> Array:
    if image.mode.startswith(("I", "F")):
        return _high_byte(image)
    if image.has_transparency_data and (image.mode != "RGB" or not isinstance(policy.alpha, str)):
        wanted = "LA" if image.mode in ("LA", "La") else "RGBA"
    else:
        wanted = "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == wanted else image.convert(wanted))


def _high_byte(image: Image.Image) -> Array:
    """Pillow's own conversion clips deep grey to white."""
    tags = getattr(image, "tag_v2", {})
    # Pillow gives a 16-bit PGM the mode of 32-bit integers.
    if not (image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit"
        raise InputError(f"its {kind} samples have no defined range; convert it to 8 or 16 bits")
    samples = np.asarray(image)
    grey = (samples >> (tags.get(_TIFF_BITS, (16,))[0] - 8)).astype(np.uint8)
    if "transparency" in image.info:
        return np.dstack([grey, (samples != image.info["transparency"]) * np.uint8(255)])
    return np.asarray(grey)


def _orientation(info: dict[Any, Any]) -> int:
    exif, xmp = info.get("exif"), info.get("xmp") or info.get("XML:com.adobe.xmp")
    if exif is None and (profile := info.get("Raw profile type exif")):  # ImageMagick's PNGs
        try:
            exif = bytes.fromhex("".join(profile.split("\n")[3:]))
        except ValueError:
            exif = None
    exif, xmp = (text.encode() if isinstance(text, str) else text for text in (exif, xmp))
    return orientation.read(exif, xmp)


@cache
def _formats() -> list[str]:
    Image.init()
    try:
        import pillow_heif
    except ImportError:
        pass
    else:
        pillow_heif.register_heif_opener()
    return [name for name in Image.ID if name not in _NEVER_OPENED]


def open_image(data: bytes) -> Image.Image:
    """Like Image.open, but under our pixel limit: Pillow's is a process-wide setting."""
    if not data:
        raise InputError("the file is empty")
    if data.startswith(_PNG):
        data = _without_large_metadata(data)
    failure = None
    for name in _formats():
        factory, accept = Image.OPEN[name]
        try:
            # A plugin answers with text when it knows the format but lacks its codec.
            verdict = accept is None or accept(data[:16])
            if isinstance(verdict, str):
                failure = failure or verdict
            elif verdict:
                return factory(io.BytesIO(data), "")
        except Exception as error:  # as in _decode
            if accept is not None and len(data) >= 16:
                failure = failure or f"cannot read the {name} header: {error}"
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and "HEIF" not in _formats():
        raise InputError("this is a HEIC image; to read it, pip install pillow-heif")
    raise InputError(failure or f"not an image in a known format (it starts with {data[:12]!r})")


def _without_large_metadata(png: bytes) -> bytes:
    """Pillow refuses a PNG whose text or colour profile unpacks to over 1 MB. We use neither.

    What may hold an orientation moves to the front, where opening the file is enough to see it.
    """
    start = at = len(_PNG) + 25  # after the header chunk
    front, rest = [png[:start]], []
    while at + 12 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        end = at + 12 + length
        if kind == b"IEND" or end > len(png):
            break
        if kind in (b"iCCP", b"zTXt", b"iTXt", b"tEXt", b"eXIf"):
            if kind == b"eXIf" or png.startswith(_TURNING_TEXTS, at + 8):
                front.append(png[at:end])
            rest.append(png[start:at])
            start = end
        at = end
    return b"".join([*front, *rest, png[start:]])
