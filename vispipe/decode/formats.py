"""Opens a file by its content, and reads the formats that need more care than Pillow takes."""

import io
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError
from vispipe.decode import modes, orientation, own_pillow, png, tiff

# EPS runs Ghostscript; the others are stubs that need a handler, or are not pictures.
NEVER_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_CODESTREAM = b"\xff\x4f\xff\x51"
_PLAINER = {
    "not identified by this driver": "it gives no size or no kind of pixel",
    "unknown pixel mode": "Pillow does not support its combination of channels and bits",
}


class Picture(NamedTuple):
    """An image as it is stored. `samples` decodes it to 8-bit grey or RGB, with any alpha."""

    format: str
    height: int
    width: int
    turn: int
    samples: Callable[[], Array]


def from_bytes(data: bytes) -> Picture:
    """Must be called, as must its `samples`, within `own_pillow.checking`."""
    if not data:
        raise InputError("the file is empty")
    if data.startswith(png.SIGNATURE):
        return Picture(
            "PNG", *png.header(data), lambda: _open(png.without_metadata(data)).samples()
        )
    return _open(data)


def _open(data: bytes) -> Picture:
    """Open a file with the first of Pillow's plugins that takes it."""
    failure = None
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
        except Exception as error:  # Pillow's plugins raise all kinds on damaged files
            if accept is not None and len(data) >= 16:
                cause = _PLAINER.get(str(error), error)
                failure = failure or f"cannot read the {name} header: {cause}"
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[16:32]:
        return _heif(data)
    raise InputError(failure or f"not an image in a known format (it starts with {data[:12]!r})")


def from_image(image: Any) -> Picture:
    if hasattr(image, "tag_v2"):  # a TIFF, unless it has been pickled
        # A caller's own has no turn, since Pillow turns it as it loads.
        turn, samples = getattr(image, "turn", 1), partial(tiff.samples, image)
    else:
        turn, samples = orientation.from_info(image.info), partial(modes.samples, image)
    return Picture(image.format or "image", image.height, image.width, turn, samples)


def _plugins() -> Iterator[tuple[str, Any, Any]]:
    """Pillow's own, then any that the program has added."""
    own = own_pillow.package().Image.OPEN
    added = {name: plugin for name, plugin in Image.OPEN.copy().items() if name not in own}
    for name, (factory, accept) in (own | added).items():
        if name not in NEVER_OPENED and name != "HEIF":
            yield name, tiff.open_file if name == "TIFF" else factory, accept


def _opened(image: Any, data: bytes) -> Picture:
    if image.format == "ICNS":
        image.load()  # only this tells its size and mode
    if image.format == "JPEG2000":
        _check_jpeg2000(data)
    picture = from_image(image)
    if image.format == "PPM" and (top := _ppm_maximum(image)) > 255:
        return picture._replace(samples=partial(_deep_ppm, image, data, top))
    return picture


def _check_jpeg2000(data: bytes) -> None:
    if (start := data.find(_CODESTREAM)) < 0:
        raise InputError("the JPEG 2000 data is truncated")
    count, depth = struct.unpack_from(">HB", data, start + 40)
    if depth & 0x80:
        raise modes.no_range("signed")
    if depth >= 16:
        raise modes.no_range(f"{depth + 1}-bit")
    if count > 1 and depth >= 8:
        raise InputError(
            f"Pillow turns the brightest samples of {depth + 1}-bit JPEG 2000 black, unless it is "
            "plain grey; convert it to PNG or TIFF"
        )


def _ppm_maximum(image: Any) -> int:
    """For the kinds that Pillow would scale by itself, rounding them, and in Python."""
    (tile,) = image.tile
    is_scaled = tile.codec_name != "raw" and image.mode in ("I", "RGB")
    return int(tile.args[-1]) if is_scaled else 0


def _deep_ppm(image: Any, data: bytes, top: int) -> Array:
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
    """pillow-heif, if it is installed. It is not registered with Pillow, which is process-wide."""
    try:
        import pillow_heif
    except ImportError:
        return None
    return pillow_heif


def _heif(data: bytes) -> Picture:
    """libheif turns the image as its container says, and then the EXIF must be ignored."""
    if not (library := heif_library()):
        raise InputError("this is a HEIC image; to read it, pip install pillow-heif")
    try:
        file = library.open_heif(io.BytesIO(data))
        width, height = file.size
    except Exception as error:  # as in _open
        raise InputError(f"cannot read the HEIF header: {error}".strip()) from None

    def samples() -> Array:
        pixels, mode = file.data, file.mode  # first, since decoding may correct the size
        return modes.samples(Image.frombytes(mode, file.size, pixels, "raw", mode, file.stride))

    return Picture("HEIF", height, width, 1, samples)
