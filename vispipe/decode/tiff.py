"""Reads TIFFs as they are stored, since Pillow turns them by itself and misreads some layouts."""

import io
import math
import sys
from functools import cache
from typing import IO, Any

import numpy as np

from vispipe import decode
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.decode import codecs, modes, orientation, own_pillow

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_STRIP_OFFSETS, _BANDS, _STRIP_HEIGHT, _PLANAR = 273, 277, 278, 284
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS = 322, 323, 324
_EXTRA_SAMPLES, _SAMPLE_FORMAT, _XMP = 338, 339, 700
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _YCBCR = 0, 1, 6
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SEPARATE_PLANES, _STRAIGHT_ALPHA, _LZW, _OLD_JPEG = 2, 2, 5, 6
_CAMERA_RAW = (32803, 34892)
_OTHER_COMPRESSIONS = {
    **dict.fromkeys((33003, 33005, 34712), "JPEG 2000"),
    **dict.fromkeys((50002, 52546), "JPEG XL"),
    34661: "JBIG",
    34887: "LERC",
    50001: "WebP",
}
_SPARE_TILE_PIXELS = 1 << 24


@cache
def _stored_class() -> Any:
    """Return a subclass of Pillow's TIFF reader that turns nothing, and knows more layouts."""
    set_handler = codecs.function("PIL._imaging", "TIFFSetErrorHandler")
    if set_handler and decode.owns_process:  # libtiff's handler prints, and is process-wide
        set_handler(None)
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
            _check_samples(tags)
            _check_tiles(tags)
            self.turn = _pop_turn(tags)
            if (compression := tags.get(_COMPRESSION, 1)) not in plugin.COMPRESSION_INFO:
                raise modes.unsupported(_with_compression(compression))
            if compression == 1 and _needs_libtiff(tags):
                tags[_COMPRESSION] = _LZW  # libtiff itself still reads the file's own tag
            try:
                super()._setup()
            except SyntaxError as error:
                if str(error) == "unknown pixel mode":
                    raise modes.unsupported(_with_layout(tags)) from None
                raise

        def load_end(self) -> None:
            """Do nothing, where Pillow would parse the EXIF and turn the image."""

    return StoredTiff


class _MeteredFile(io.BytesIO):
    """A file that may be read only a few times over, since all its tags may point at one value."""

    allowance = math.inf

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise InputError("cannot read the TIFF header: its tags hold more than the file does")
        return data


def open_file(file: io.BytesIO, name: str = "") -> Any:
    """Open a file's first page, to give its pixels as they are stored."""
    metered = _MeteredFile(data := file.getvalue())
    metered.allowance = 8 * len(data)
    image = _stored_class()(metered, None)
    metered.allowance = math.inf
    return image


def reopened(image: Any) -> Any:
    """Open the current page of a caller's image again, to give its pixels as they are stored."""
    image.fp.seek(0)
    return _stored_class()(image.fp, image.tag_v2.offset if image.tell() else None)


def _pop_turn(tags: Any) -> int:
    """Return the orientation, and hide it from Pillow."""
    if (tag := tags.pop(orientation.TAG, None)) is not None:
        return orientation.from_tag(tag)
    xmp = tags.get(_XMP)
    return orientation.from_info({"xmp": xmp[0] if isinstance(xmp, tuple) else xmp})


def samples(image: Any) -> Array:
    """Load a TIFF, and return its 8-bit samples as its tags define them."""
    tags = image.tag_v2
    _check_samples(tags)
    bits = tags.get(_BITS, (1,))[0]
    if image.mode == "RGBA" and tags.get(_PHOTOMETRIC) == _BLACK_IS_ZERO:
        return _grey_with_alpha(image)
    try:
        pixels = modes.samples(image, bits)
    except OSError:
        if tags.get(_COMPRESSION) in _OTHER_COMPRESSIONS:  # Pillow knows more than its libtiff does
            raise modes.unsupported(_with_compression(tags[_COMPRESSION])) from None
        raise
    # Pillow inverts only samples of 8 bits or fewer.
    return ~pixels if bits > 8 and tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else pixels


def _check_samples(tags: Any) -> None:
    """Refuse samples that have no one meaning as grey or colour."""
    formats = tags.get(_SAMPLE_FORMAT, ())
    if _FLOAT in formats:
        raise modes.no_range("floating-point")
    if _SIGNED in formats or max(tags.get(_BITS, (1,))) > 16:
        raise modes.no_range("signed or 32-bit")
    kind, bands = tags.get(_PHOTOMETRIC, _WHITE_IS_ZERO), tags.get(_BANDS, 1)
    if kind in _CAMERA_RAW:
        raise modes.unsupported("camera raw")
    is_grey = kind in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) and tags.get(_COMPRESSION) != _OLD_JPEG
    has_alpha = any(tags.get(_EXTRA_SAMPLES, ()))
    if is_grey and bands > 1 + has_alpha:
        raise InputError(f"the TIFF has {bands} bands that are not colours; save one, or RGB")


def _check_tiles(tags: Any) -> None:
    """Refuse tiles that reach far beyond the image, since each is decoded whole."""
    width, height = tags.get(_WIDTH, 0), tags.get(_HEIGHT, 0)
    covered = max(tags.get(_TILE_WIDTH, 0), width) * max(tags.get(_TILE_HEIGHT, 0), height)
    if covered > 4 * width * height + _SPARE_TILE_PIXELS:
        raise InputError("the TIFF's tiles are far larger than its image")


def _with_compression(number: int) -> str:
    return f"TIFF with {_OTHER_COMPRESSIONS.get(number, f'type {number}')} compression"


def _with_layout(tags: Any) -> str:
    bits, bands, kind = max(tags.get(_BITS, (1,))), tags.get(_BANDS, 1), tags.get(_PHOTOMETRIC)
    return f"{bits}-bit TIFF with {bands} samples a pixel and photometric type {kind}"


def _needs_libtiff(tags: Any) -> bool:
    """Return whether Pillow's own reader of uncompressed data would go wrong.

    It knows neither deep planes nor subsampled colour.
    """
    bits = tags.get(_BITS, (1,))
    in_deep_planes = tags.get(_PLANAR) == _SEPARATE_PLANES and bits[0] > 8
    is_luma_and_chroma = tags.get(_PHOTOMETRIC) == _YCBCR and len(bits) == 3
    return in_deep_planes or is_luma_and_chroma or _has_odd_pieces(tags)


def _has_odd_pieces(tags: Any) -> bool:
    """Return whether the strips or tiles overlap, or are too many or too few.

    Pillow would read the first kind a few bytes at a time, and paint or skip rows for the others.
    """
    width, height = tags.get(_WIDTH, 0), tags.get(_HEIGHT, 0)
    across = tags.get(_TILE_WIDTH) or width or 1
    down = tags.get(_TILE_HEIGHT) or tags.get(_STRIP_HEIGHT) or height or 1
    planes = tags.get(_BANDS, 1) if tags.get(_PLANAR) == _SEPARATE_PLANES else 1
    offsets = sorted(tags.get(_STRIP_OFFSETS) or tags.get(_TILE_OFFSETS, ()))
    row_bytes = across * tags.get(_BITS, (1,))[0] // 8
    count = math.ceil(width / across) * math.ceil(height / down) * planes
    return len(offsets) != count or bool((np.diff(offsets) < row_bytes).any())


def _grey_with_alpha(image: Any) -> Array:
    if image.tag_v2.get(_PLANAR) == _SEPARATE_PLANES:
        raise InputError("16-bit grey with alpha in separate planes is not supported")
    is_native = own_pillow.require(image, "use_load_libtiff")
    is_little = sys.byteorder == "little" if is_native else image.tag_v2.prefix == b"II"
    return np.asarray(image)[..., int(is_little) :: 2]
