"""Opens a file by its content, and reads the formats that need more care than Pillow takes."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError
from vispipe.decode import (
    gif,
    jpeg2000,
    libjpeg,
    modes,
    orientation,
    own_pillow,
    pcx,
    png,
    tiff,
    webp,
)

# EPS runs Ghostscript; the others are stubs that need a handler, or are not pictures.
NEVER_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_PLAINER = {"not identified by this driver": "it gives no size or no kind of pixel"}
# How files start that are sound, but that no plugin reads.
_UNSUPPORTED = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG XR": rb"II\xbc",
    "JPEG XS": rb"\xff\x10\xff\x50|\0\0\0\x0cJXS ",
    "SVG": rb"(?!.*<html)(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "PDF": rb"%PDF-",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "DICOM": rb".{128}DICM",
    "camera raw": rb"FUJIFILMCCD-RAW|IIR[OS]|IIU\0|.{4}ftypcrx ",
    "video": rb".{4}ftyp(iso|mp4|qt  |M4V|3gp)|\x1aE\xdf\xa3|RIFF.{4}AVI ",
}


class Picture(NamedTuple):
    """An image as it is stored. `samples` decodes it to 8-bit grey or RGB, with any alpha."""

    format: str
    height: int
    width: int
    turn: int
    samples: Callable[[], Array]


def from_bytes(data: bytes, fill: bool, background: int = -1) -> Picture:
    """Open a file. Call this and `samples` within `own_pillow.checking`.

    With `fill`, a JPEG that lacks some of its data is decoded all the same. A decoder may lay
    alpha on the `background` or drop it itself, as `png.background` says.
    """
    if not data:
        raise InputError("the file is empty")
    if data.startswith(libjpeg.SIGNATURE):
        try:
            head = libjpeg.header(data)
        except InputError as error:  # the program may have added a plugin, as for JPEG-LS
            return _open(data, error.cause)
        samples = partial(libjpeg.samples, data, head, fill)
        return Picture("JPEG", head.height, head.width, head.turn, samples)
    if data.startswith(png.SIGNATURE):
        return Picture("PNG", *png.header(data), partial(_png_samples, data, background))
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        return Picture("WEBP", *webp.header(data), partial(_webp_samples, data))
    return _open(gif.without_comments(data) if data.startswith(gif.SIGNATURES) else data)


def from_image(image: Any, turn: int) -> Picture:
    """Describe an image that Pillow is to load."""
    read = tiff.samples if hasattr(image, "tag_v2") else modes.samples  # a pickled TIFF has none
    return Picture(image.format or "image", image.height, image.width, turn, partial(read, image))


@contextlib.contextmanager
def decoding(format: str) -> Iterator[None]:
    """Turn what Pillow raises on a damaged file into an `InputError`."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise all kinds
        # Pillow's count of bytes would make every truncated file a cause of its own.
        if "truncated" in str(error).lower():
            raise InputError(f"the {format} data is truncated") from None
        raise InputError(f"cannot decode the {format} data: {error}".strip()) from None


def _png_samples(data: bytes, background: int) -> Array:
    if (pixels := _native.decode_png(data, background)) is not None:
        return pixels
    return png.whole(data, _open(png.without_metadata(data)).samples())


def _webp_samples(data: bytes) -> Array:
    return _open(data).samples() if (pixels := webp.plain_samples(data)) is None else pixels


def _open(data: bytes, failure: str | None = None) -> Picture:
    """Open a file with the first plugin that takes it. `failure` is the cause if none does."""
    for name, factory, accept in _plugins():
        try:
            # A plugin answers with text when it knows the format but lacks its codec.
            verdict = accept is None or accept(data[:16])
            if isinstance(verdict, str):
                failure = failure or verdict
            elif verdict:
                return _opened(factory(io.BytesIO(data), ""), data)
        except (Error, MemoryError):
            raise
        except Exception as error:  # as in `decoding`
            if accept is not None and len(data) >= 16:
                cause = _PLAINER.get(str(error), error)
                failure = failure or f"cannot read the {name} header: {cause}"
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[16:32]:
        return _heif(data)
    for kind, start in _UNSUPPORTED.items():
        if re.match(start, data[:1024], re.DOTALL):
            if kind == "video":
                raise InputError('video is not supported as an image; use [input] kind = "video"')
            raise modes.unsupported(kind)
    raise InputError(failure or f"not an image in a known format (it starts with {data[:12]!r})")


def _plugins() -> Iterator[tuple[str, Any, Any]]:
    """Yield Pillow's own plugins, and then any that the program has added."""
    own = own_pillow.package().Image.OPEN
    added = {name: plugin for name, plugin in Image.OPEN.copy().items() if name not in own}
    for name, (factory, accept) in (own | added).items():
        if name not in NEVER_OPENED and name not in ("HEIF", "JPEG"):
            yield name, tiff.open_file if name == "TIFF" else factory, accept


def _opened(image: Any, data: bytes) -> Picture:
    if image.format == "ICNS":
        image.load()  # only this tells its size and mode
    turn = image.turn if image.format == "TIFF" else orientation.from_info(image.info)
    picture = from_image(image, turn)
    if image.format == "JPEG2000":
        jpeg2000.check_depth(data)
        return picture._replace(samples=partial(jpeg2000.samples, image, data))
    if image.format in pcx.FORMATS:
        return picture._replace(samples=partial(pcx.samples, image, data))
    if image.format == "PPM" and (top := _ppm_maximum(image)) > 255:
        return picture._replace(samples=partial(_deep_ppm, image, data, top))
    return picture


def _ppm_maximum(image: Any) -> int:
    """Return the top level of the kinds that Pillow would scale, rounding them, or else 0."""
    (tile,) = image.tile
    is_scaled = tile.codec_name != "raw" and image.mode in ("I", "RGB")
    return int(tile.args[-1]) if is_scaled else 0


def _deep_ppm(image: Any, data: bytes, top: int) -> Array:
    """Return the high bytes of a file's samples, once `top` has been stretched to 65,535."""
    (tile,) = image.tile
    shape = image.height, image.width, len(image.getbands())
    count = shape[0] * shape[1] * shape[2]
    if tile.codec_name == "ppm_plain":
        lines = io.BytesIO(data[tile.offset :])
        stored = np.fromstring(b" ".join(line.partition(b"#")[0] for line in lines), int, sep=" ")
    else:
        stored = np.frombuffer(data, ">u2", (len(data) - tile.offset) // 2, tile.offset)
    if len(stored) < count:
        raise InputError("the PPM data is truncated")
    high_bytes = (np.rint(np.arange(top + 1) / top * 65535) // 256).astype(np.uint8)
    return np.asarray(high_bytes[stored[:count].clip(0, top)].reshape(shape))


@cache
def heif_library() -> Any:
    """Return pillow-heif, if it is installed. To register it with Pillow would be process-wide."""
    try:
        import pillow_heif
    except ImportError:
        return None
    return pillow_heif


def _heif(data: bytes) -> Picture:
    """Open a HEIF file. libheif turns it as its container says, so its EXIF must be ignored."""
    if not (library := heif_library()):
        raise InputError("this is a HEIC image; to read it, pip install pillow-heif")
    try:
        file = library.open_heif(io.BytesIO(data))
        width, height = file.size
    except Exception as error:  # as in `decoding`
        raise InputError(f"cannot read the HEIF header: {error}".strip()) from None

    def samples() -> Array:
        pixels, mode = file.data, file.mode  # first, since decoding may correct the size
        return modes.samples(Image.frombytes(mode, file.size, pixels, "raw", mode, file.stride))

    return Picture("HEIF", height, width, 1, samples)
