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
from vispipe.config.model import Input
from vispipe.decode.image import alpha, depth, gif, jpeg2000, libjpeg, pcx, png, tiff, webp
from vispipe.decode.image.pillow import modes, own_pillow
from vispipe.inputs import orientation

# EPS runs Ghostscript; the others are stubs that need a handler, or are not pictures.
NEVER_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_PLAINER = {"not identified by this driver": "it gives no size or no kind of pixel"}
# How files start that are valid, but that no plugin reads.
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


def from_bytes(data: bytes, policy: Input) -> Picture:
    """Open a file. Call this and `samples` within `own_pillow.checking`.

    A decoder may apply the policy for alpha itself. The turn is the one that the file states, from
    the kinds of metadata that the policy reads.
    """
    if not data:
        raise InputError("the file is empty")
    reads_xmp = _reads_xmp(policy)
    if data.startswith(libjpeg.SIGNATURE):
        try:
            head = libjpeg.header(data, reads_xmp)
        except InputError as error:  # the program may have added a plugin, as for JPEG-LS
            return _open(data, policy, error.cause)
        samples = partial(libjpeg.samples, data, head, policy.truncated == "fill")
        return Picture("JPEG", head.height, head.width, head.turn, samples)
    if data.startswith(png.SIGNATURE):
        return Picture("PNG", *png.header(data, reads_xmp), partial(_png_samples, data, policy))
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        return Picture("WEBP", *webp.header(data, reads_xmp), partial(_webp_samples, data, policy))
    return _open(gif.without_comments(data) if data.startswith(gif.SIGNATURES) else data, policy)


def from_image(image: Any, turn: int, policy: Input) -> Picture:
    """Describe an image that Pillow is to load."""
    if hasattr(image, "tag_v2"):  # a pickled TIFF has none
        samples = partial(tiff.samples, image, policy.range)
    else:
        samples = partial(modes.samples, image, depth.Depth(policy.range))
    return Picture(image.format or "image", image.height, image.width, turn, samples)


def _reads_xmp(policy: Input) -> bool:
    return orientation.counted(policy) is not orientation.Metadata.EXIF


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
        raise InputError(f"cannot decode the {format} data: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """Return what a plugin's error says. A failed assertion or look-up says nothing by itself."""
    text = str(error).strip()
    if text and not isinstance(error, KeyError):
        return _PLAINER.get(text, text)
    detail = f"{type(error).__name__} {text}".strip()
    return f"it is damaged or of a kind that the decoder does not know ({detail})"


def _png_samples(data: bytes, policy: Input) -> Array:
    if (pixels := _native.decode_png(data, png.background(policy))) is not None:
        return pixels
    png.check_chunks(data)
    plain = png.without_metadata(data)
    picture = _open(plain, policy)  # this says what is wrong with a header
    if png.is_deep(data):
        return png.deep_samples(data, partial(_open_as, "PNG", plain), policy.range)
    if alpha.whitens_keys(policy):
        image = _open_as("PNG", plain)
        png.whole(data, modes.samples(image))
        return _with_white_key(image, policy)
    return png.whole(data, picture.samples())


def _with_white_key(image: Any, policy: Input) -> Array:
    """Return RGB in which each pixel that has the transparent colour is white."""
    return alpha.as_rgb(modes.samples(image.convert("RGB")), policy, "PIL image")


def _webp_samples(data: bytes, policy: Input) -> Array:
    pixels = webp.plain_samples(data)
    return _open(data, policy).samples() if pixels is None else pixels


def _open_as(format: str, data: bytes) -> Any:
    factory, _ = own_pillow.package().Image.OPEN[format]
    return factory(io.BytesIO(data), "")


def _open(data: bytes, policy: Input, failure: str | None = None) -> Picture:
    """Open a file with the first plugin that takes it. `failure` is the cause if none does."""
    for name, factory, accept in _plugins():
        try:
            # A plugin answers with text when it knows the format but lacks its codec.
            accepted = accept is None or accept(data[:16])
            if isinstance(accepted, str):
                failure = failure or accepted
            elif accepted:
                return _opened(factory(io.BytesIO(data), ""), data, policy)
        except (Error, MemoryError):
            raise
        except Exception as error:  # as in `decoding`
            if accept is not None and len(data) >= 16:
                failure = failure or f"cannot read the {name} header: {_cause(error)}"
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


def _opened(image: Any, data: bytes, policy: Input) -> Picture:
    if image.format == "ICNS":
        image.load()  # only this tells its size and mode
    if image.format == "TIFF":
        return from_image(image, image.turn, policy)
    picture = from_image(image, orientation.from_info(image.info, _reads_xmp(policy)), policy)
    if image.format == "JPEG2000":
        jpeg2000.check_depth(data)
        return picture._replace(samples=partial(jpeg2000.samples, image, data, policy.range))
    if image.format in pcx.FORMATS:
        return picture._replace(samples=partial(pcx.samples, image, data))
    if image.format == "PPM" and (top := _ppm_maximum(image)) > 255:
        return picture._replace(samples=partial(_deep_ppm, image, data, top, policy))
    if image.format == "SGI" and data[3] == 2:  # the bytes of a sample
        return picture._replace(samples=partial(_deep_sgi, image, data, policy))
    if "transparency" in image.info and alpha.whitens_keys(policy):
        return picture._replace(samples=partial(_with_white_key, image, policy))
    if image.format == "GIF" and alpha.shows_gif_background(policy) and all(gif.screen_size(data)):
        return Picture("GIF", *gif.screen_size(data), 1, partial(gif.on_background, image, data))
    return picture


def _ppm_maximum(image: Any) -> int:
    """Return the top level of the kinds that Pillow would scale, rounding them, or else 0."""
    (tile,) = image.tile
    is_scaled = tile.codec_name != "raw" and image.mode in ("I", "RGB")
    return int(tile.args[-1]) if is_scaled else 0


def _deep_ppm(image: Any, data: bytes, top: int, policy: Input) -> Array:
    """Return the 8-bit samples of a file whose header says that `top` is white."""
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
    # Most writers put 65,535 above any 16-bit data, so that states no depth.
    meaning = depth.Depth(policy.range, top if top < depth.FULL_SCALE else None)
    return meaning.levels(stored[:count].clip(0, top).astype(np.uint16).reshape(shape))


def _deep_sgi(image: Any, data: bytes, policy: Input) -> Array:
    """Return the 8-bit samples of a 16-bit SGI file."""
    (tile,) = image.tile

    def low_bytes() -> Array:
        if tile.codec_name == "sgi_rle":
            found = depth.low_bytes(_open_as("SGI", data))
        else:  # this decoder takes no unpacker, so each sample's second byte is made its first
            moved = data[: tile.offset] + data[tile.offset + 1 :] + b"\0"
            found = np.asarray(_open_as("SGI", moved))
        return np.atleast_3d(found)[..., :3]

    high_bytes = np.atleast_3d(np.asarray(image))
    colours = depth.Depth(policy.range).levels_of_bytes(high_bytes[..., :3], low_bytes)
    return np.dstack([colours, high_bytes[..., 3:]])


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
        raise InputError(f"cannot read the HEIF header: {_cause(error)}") from None

    def samples() -> Array:
        pixels, mode = file.data, file.mode  # first, since decoding may correct the size
        return modes.samples(Image.frombytes(mode, file.size, pixels, "raw", mode, file.stride))

    return Picture("HEIF", height, width, 1, samples)
