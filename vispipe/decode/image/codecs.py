"""C functions that are borrowed from other wheels. Through Python their output would be copied.

A wheel need not export them, and a DLL exports none. Its Python code then does the work, with
the same pixels, and `vispipe doctor` says so.
"""

import ctypes
import importlib
from typing import Any, NamedTuple


class Borrowed(NamedTuple):
    """Some functions of a C library that another wheel's extension holds or links."""

    library: str
    package: str  # the wheel's name
    module: str  # its extension
    functions: tuple[str, ...]
    if_missing: str  # what is worse without them
    extra: str | None = None  # that installs the wheel, if it is optional

    def function(self, name: str) -> Any:
        """Return one of the functions, or None if it is not exported."""
        try:
            extension = ctypes.CDLL(importlib.import_module(self.module).__file__)
        except (ImportError, OSError):  # Pillow can be built without a codec
            return None
        return getattr(extension, name, None)

    def addresses(self) -> list[int]:
        """Return the address of each function, or 0 for one that is not exported."""
        pointers = [ctypes.cast(self.function(name), ctypes.c_void_p) for name in self.functions]
        return [pointer.value or 0 for pointer in pointers]


LIBDEFLATE = Borrowed(
    "libdeflate",
    "deflate",
    "deflate._deflate",
    # These are in the order of `Libdeflate` in native/formats/png.h.
    ("libdeflate_alloc_decompressor", "libdeflate_zlib_decompress", "libdeflate_free_decompressor"),
    "PNG is slower on the CPU, where Pillow decodes it",
)
LIBWEBP = Borrowed(
    "libwebp",
    "pillow",
    "PIL._webp",
    # These are in the order of `Libwebp` in native/codecs/libraries.h.
    ("WebPInitDecoderConfigInternal", "WebPDecode"),
    "WebP that is lossless or has alpha is slower, since Pillow copies the pixels several times",
)
LIBAVIF = Borrowed(
    "libavif",
    "pillow",
    "PIL._avif",
    # These are in the order of `Libavif` there.
    (
        "avifVersion",
        "avifDecoderCreate",
        "avifDecoderDestroy",
        "avifDecoderSetIOMemory",
        "avifDecoderParse",
        "avifDecoderNthImage",
        "avifRGBImageSetDefaults",
        "avifImageYUVToRGB",
    ),
    "AVIF is much slower, since Pillow decodes one file at a time",
)
LIBTIFF = Borrowed(
    "libtiff",
    "pillow",
    "PIL._imaging",
    ("TIFFSetErrorHandler",),
    "nothing is slower, but commands let libtiff print its errors about damaged files",
)
LIBZSTD = Borrowed(
    "libzstd",
    "imagecodecs",
    "imagecodecs._zstd",
    ("ZSTD_decompress",),
    "TIFF with Zstandard is slower, since each strip or tile takes Python calls",
    extra="tiff",
)
BORROWED = (LIBDEFLATE, LIBWEBP, LIBAVIF, LIBTIFF, LIBZSTD)
