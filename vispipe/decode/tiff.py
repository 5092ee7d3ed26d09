"""TIFF, where Pillow turns images by itself and misreads some layouts."""

import contextlib
import ctypes
import sys
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import _imaging

from vispipe import decode
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.decode import modes, orientation, own_pillow

_BITS, _COMPRESSION, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 259, 262, 284, 339
_XMP = 700
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _YCBCR = 0, 1, 6
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SEPARATE_PLANES, _STRAIGHT_ALPHA, _LZW = 2, 2, 5


@cache
def _stored_class() -> Any:
    if decode.owns_process:  # libtiff prints its errors on stderr, through a process-wide handler
        _silence_libtiff()
    plugin = own_pillow.package().TiffImagePlugin
    layouts = own_pillow.require(plugin, "OPEN_INFO")
    for overridden in ("_setup", "load_end"):
        own_pillow.require(plugin.TiffImageFile, overridden)
    # The keys are byte order, photometric, sample format, fill order, bits and extra samples.
    layouts[b"MM", _WHITE_IS_ZERO, (_UNSIGNED,), 1, (16,), ()] = "I;16B", "I;16B"
    for order in (b"II", b"MM"):
        key = order, _BLACK_IS_ZERO, (_UNSIGNED,), 1, (16, 16), (_STRAIGHT_ALPHA,)
        layouts[key] = "RGBA", "RGBA"  # each pixel's four bytes, as they come

    class StoredTiff(plugin.TiffImageFile):  # type: ignore[name-defined,misc]
        def __init__(self, file: IO[bytes], page_offset: int | None) -> None:
            self.page_offset = page_offset
            super().__init__(file)

        def _setup(self) -> None:
            """Adjust the tags, which no public call can do before Pillow acts on them."""
            tags = self.tag_v2
            if self.page_offset:  # `seek` would parse every page before this one
                self.fp.seek(self.page_offset)
                tags.load(self.fp)
            _check_range(tags)
            self.turn = _pop_turn(tags)
            if tags.get(_COMPRESSION, 1) == 1 and _needs_libtiff(tags):
                tags[_COMPRESSION] = _LZW  # libtiff itself still reads the file's own tag
            super()._setup()

        def load_end(self) -> None:
            """Do nothing, where Pillow would parse the EXIF and turn the image."""

    return StoredTiff


def open_file(file: IO[bytes], name: str = "") -> Any:
    """Open a file's first page, to give its pixels as they are stored."""
    return _stored_class()(file, None)


def reopened(image: Any) -> Any:
    """Open the current page of a caller's image again, to give its pixels as they are stored."""
    image.fp.seek(0)
    return _stored_class()(image.fp, image.tag_v2.offset if image.tell() else None)


def _pop_turn(tags: Any) -> int:
    """Return the orientation, and hide it from Pillow."""
    if (tag := tags.pop(orientation.TAG, None)) is not None:
        return int(tag) if tag in orientation.TURNS else 1
    xmp = tags.get(_XMP)
    return orientation.from_info({"xmp": xmp[0] if isinstance(xmp, tuple) else xmp})


def samples(image: Any) -> Array:
    tags = image.tag_v2
    _check_range(tags)
    bits = tags.get(_BITS, (1,))[0]
    if image.mode == "RGBA" and tags.get(_PHOTOMETRIC) == _BLACK_IS_ZERO:
        return _grey_with_alpha(image)
    pixels = modes.samples(image, bits)
    # Pillow inverts only samples of 8 bits or fewer.
    return ~pixels if bits > 8 and tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else pixels


def _check_range(tags: Any) -> None:
    formats = tags.get(_SAMPLE_FORMAT, ())
    if _FLOAT in formats:
        raise modes.no_range("floating-point")
    if _SIGNED in formats or max(tags.get(_BITS, (1,))) > 16:
        raise modes.no_range("signed or 32-bit")


def _needs_libtiff(tags: Any) -> bool:
    """Pillow's reader of uncompressed data knows neither deep planes nor subsampled colour."""
    bits = tags.get(_BITS, (1,))
    in_deep_planes = tags.get(_PLANAR) == _SEPARATE_PLANES and bits[0] > 8
    return in_deep_planes or (tags.get(_PHOTOMETRIC) == _YCBCR and len(bits) == 3)


def _grey_with_alpha(image: Any) -> Array:
    if image.tag_v2.get(_PLANAR) == _SEPARATE_PLANES:
        raise InputError("16-bit grey with alpha in separate planes is not supported")
    is_native = own_pillow.require(image, "use_load_libtiff")
    is_little = sys.byteorder == "little" if is_native else image.tag_v2.prefix == b"II"
    return np.asarray(image)[..., int(is_little) :: 2]


def _silence_libtiff() -> None:
    with contextlib.suppress(OSError, AttributeError):  # not exported where it is linked statically
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)
