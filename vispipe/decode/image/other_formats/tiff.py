"""Reads TIFFs as they are stored, since Pillow turns them by itself and misreads some layouts."""

import io
import math
from collections.abc import Callable
from functools import cache, partial
from typing import IO, Any

import numpy as np
from PIL import Image

from vispipe import decode
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import codecs, depth
from vispipe.decode.image.other_formats import tiff_samples
from vispipe.decode.image.other_formats.tiff_samples import (
    BANDS,
    BITS,
    BLACK_IS_ZERO,
    COMPRESSION,
    FLOAT,
    HEIGHT,
    PHOTOMETRIC,
    PLANAR,
    RGB,
    SAMPLE_FORMAT,
    SEPARATE_PLANES,
    SIGNED,
    STRIP_HEIGHT,
    STRIP_OFFSETS,
    TILE_HEIGHT,
    TILE_OFFSETS,
    TILE_WIDTH,
    UNCOMPRESSED,
    UNSIGNED,
    WHITE_IS_ZERO,
    WIDTH,
)
from vispipe.decode.image.pillow import modes, own_pillow
from vispipe.decode.image.stored import StoredImage
from vispipe.inputs import orientation

_MAX_SAMPLE_VALUE, _EXTRA_SAMPLES, _XMP = 281, 338, 700
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_LZW, _OLD_JPEG = 5, 6  # compressions
YCBCR, CAMERA_RAW = 6, (32803, 34892)  # photometric types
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
    set_handler = codecs.LIBTIFF.function("TIFFSetErrorHandler")
    if set_handler and decode.owns_process:  # libtiff's handler prints, and is process-wide
        set_handler(None)
    plugin = own_pillow.package().TiffImagePlugin
    for overridden in ("_setup", "load_end"):
        own_pillow.require(plugin.TiffImageFile, overridden)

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
            self.exif_orientation = stated_orientation(tags.get)
            tags.pop(orientation.TAG, None)  # Pillow would act on it
            if (compression := tags.get(COMPRESSION, 1)) not in plugin.COMPRESSION_INFO:
                raise modes.unsupported(_with_compression(compression))
            self.dtype = tiff_samples.dtype_of(tags)
            if compression == UNCOMPRESSED and self.dtype is None and _needs_libtiff(tags):
                tags[COMPRESSION] = _LZW  # libtiff itself still reads the file's own tag
            try:
                super()._setup()
            except SyntaxError as error:
                if str(error) != "unknown pixel mode":
                    raise
                if self.dtype is None:
                    raise modes.unsupported(_with_layout(tags)) from None
                self._mode = "F"  # any will do, since Pillow is not to load it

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
    data = file.getvalue()
    metered = _MeteredFile(data)
    metered.allowance = 8 * len(data)
    image = _stored_class()(metered, None)
    metered.allowance = math.inf
    return image


def describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    """Describe a page that `open_file` has opened."""
    decode = partial(samples, image, policy.range)
    return StoredImage("TIFF", image.height, image.width, image.exif_orientation, decode)


def reopened(image: Any) -> Any:
    """Open the current page of a caller's image again, to give its pixels as they are stored."""
    image.fp.seek(0)
    return _stored_class()(image.fp, image.tag_v2.offset if image.tell() else None)


def stated_orientation(value_of: Callable[[int], Any]) -> int:
    """Return a page's orientation, given a function from a tag's number to its value or None."""
    if (tag := value_of(orientation.TAG)) is not None:
        return orientation.from_tag(tag)
    xmp = value_of(_XMP)
    return orientation.from_info({"xmp": xmp[0] if isinstance(xmp, tuple) else xmp})


def samples(image: Any, range: tuple[float, float] | None) -> Array:
    """Load a TIFF as its tags define it: u8 [rows, columns] or [rows, columns, 1 to 4]."""
    tags = image.tag_v2
    _check_samples(tags)
    meaning = depth.Depth(range, _stated_white(tags))
    try:
        if getattr(image, "dtype", None) is None:
            return _by_pillow(image, meaning)
        stored = stored_samples(image)
    except OSError:
        if tags.get(COMPRESSION) in _OTHER_COMPRESSIONS:  # Pillow knows more than its libtiff does
            raise modes.unsupported(_with_compression(tags[COMPRESSION])) from None
        raise
    return _levels(stored, tags, meaning)


def stored_samples(image: Any) -> Array:
    """Load a page that was opened here, as the numbers that it holds: [rows, columns, bands]."""
    tags = image.tag_v2
    if image.dtype is not None:
        return tiff_samples.read(image.fp, tags, lambda file: _stored_class()(file, None))
    if image.mode not in ("1", "L"):
        return np.atleast_3d(np.asarray(image))
    if tags.get(PHOTOMETRIC, WHITE_IS_ZERO) == WHITE_IS_ZERO:
        raise InputError(
            "the TIFF says that zero is white, so Pillow inverts its samples and tifffile does "
            "not; pass the array that you mean, or save it as PNG"
        )
    stretched = np.atleast_3d(image.convert("L"))  # to 8 bits
    return np.asarray(stretched >> (8 - tags.get(BITS, (1,))[0]))


def _by_pillow(image: Any, meaning: depth.Depth) -> Array:
    """Return `samples` for a type that Pillow reads well, or for a caller's loaded image."""
    tags = image.tag_v2
    # Pillow has no mode for either of these types, and keeps their bits in another.
    if image.mode == "L" and _sample_format(tags) == SIGNED:
        return meaning.levels(np.asarray(image).view(np.int8))
    if image.mode == "I" and _sample_format(tags) == UNSIGNED:
        return meaning.levels(np.asarray(image).view(np.uint32))
    pixels = modes.samples(image, meaning)
    # Pillow inverts only samples of 8 bits or fewer.
    is_inverted = tags.get(BITS, (1,))[0] > 8 and tags.get(PHOTOMETRIC) == WHITE_IS_ZERO
    return ~pixels if is_inverted else pixels


def _levels(stored: Array, tags: Any, meaning: depth.Depth) -> Array:
    """Return u8 [rows, columns, 1 to 4] for samples [rows, columns, bands] of another type."""
    photometric = tags.get(PHOTOMETRIC)
    count = 3 if photometric == RGB else 1
    colours = meaning.levels(stored[..., :count])
    if photometric == WHITE_IS_ZERO:
        colours = ~colours
    extra, *_ = tags.get(_EXTRA_SAMPLES) or (_STRAIGHT_ALPHA,)
    if stored.shape[2] == count or extra not in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA):
        return colours
    pixels = np.dstack([colours, depth.of_alpha(stored[..., count])])
    if extra == _STRAIGHT_ALPHA:
        return pixels
    mode = "RGBa" if count == 3 else "La"
    return modes.samples(Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()))


def _sample_format(tags: Any) -> int:
    return int(tags.get(SAMPLE_FORMAT, (UNSIGNED,))[0])


def _stated_white(tags: Any) -> int | None:
    """Return the greatest sample of the depth that the tags state.

    Sixteen bits are only the samples' storage, and the greatest value may be a mere statistic.
    So neither counts unless it leaves the high bit free.
    """
    bits = tags.get(BITS, (1,))[0]
    greatest = tags.get(_MAX_SAMPLE_VALUE, ())
    if isinstance(greatest, tuple):
        greatest = max(greatest, default=0)
    if bits == 16 and isinstance(greatest, int) and 0 < greatest < 1 << 15:
        return greatest
    return (1 << bits) - 1 if bits < 16 else None


def _check_samples(tags: Any) -> None:
    """Refuse samples that have no one meaning as grey or colour."""
    kind = tags.get(PHOTOMETRIC, WHITE_IS_ZERO)
    bands = tags.get(BANDS, 1)
    if kind in CAMERA_RAW:
        raise modes.unsupported("camera raw")
    is_grey = kind in (WHITE_IS_ZERO, BLACK_IS_ZERO) and tags.get(COMPRESSION) != _OLD_JPEG
    has_alpha = any(tags.get(_EXTRA_SAMPLES, ()))
    grey_bands = 2 if has_alpha else 1
    if is_grey and bands > grey_bands:
        raise InputError(f"the TIFF has {bands} bands that are not colours; save one, or RGB")


def _check_tiles(tags: Any) -> None:
    """Refuse tiles that reach far beyond the image, since each is decoded whole."""
    width, height = tags.get(WIDTH, 0), tags.get(HEIGHT, 0)
    covered = max(tags.get(TILE_WIDTH, 0), width) * max(tags.get(TILE_HEIGHT, 0), height)
    if covered > 4 * width * height + _SPARE_TILE_PIXELS:
        raise InputError("the TIFF's tiles are far larger than its image")


def _with_compression(number: int) -> str:
    return f"TIFF with {_OTHER_COMPRESSIONS.get(number, f'type {number}')} compression"


def _with_layout(tags: Any) -> str:
    bits = max(tags.get(BITS, (1,)))
    bands = tags.get(BANDS, 1)
    kind = tags.get(PHOTOMETRIC)
    form = {SIGNED: " signed", FLOAT: " floating-point"}.get(_sample_format(tags), "")
    return f"{bits}-bit{form} TIFF with {bands} samples a pixel and photometric type {kind}"


def _needs_libtiff(tags: Any) -> bool:
    """Return whether Pillow's own reader of uncompressed data would go wrong.

    It knows neither deep planes nor subsampled colour.
    """
    bits = tags.get(BITS, (1,))
    in_deep_planes = tags.get(PLANAR) == SEPARATE_PLANES and bits[0] > 8
    is_luma_and_chroma = tags.get(PHOTOMETRIC) == YCBCR and len(bits) == 3
    return in_deep_planes or is_luma_and_chroma or _has_odd_pieces(tags)


def _has_odd_pieces(tags: Any) -> bool:
    """Return whether the strips or tiles overlap, or are too many or too few.

    Pillow would read the first kind a few bytes at a time, and paint or skip rows for the others.
    """
    width, height = tags.get(WIDTH, 0), tags.get(HEIGHT, 0)
    across = tags.get(TILE_WIDTH) or width or 1
    down = tags.get(TILE_HEIGHT) or tags.get(STRIP_HEIGHT) or height or 1
    planes = tags.get(BANDS, 1) if tags.get(PLANAR) == SEPARATE_PLANES else 1
    offsets = sorted(tags.get(STRIP_OFFSETS) or tags.get(TILE_OFFSETS, ()))
    row_bytes = across * tags.get(BITS, (1,))[0] // 8
    count = math.ceil(width / across) * math.ceil(height / down) * planes
    return len(offsets) != count or bool((np.diff(offsets) < row_bytes).any())
