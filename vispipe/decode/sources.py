"""One input, of any accepted kind, to pixels or a tensor on the host."""

import os
from pathlib import Path
from typing import Any

from PIL import Image

from vispipe import tensor_files
from vispipe.config import Input
from vispipe.decode import arrays, pillow
from vispipe.dtypes import NAMES, U8, Array, DType
from vispipe.errors import InputError, shape_text
from vispipe.timings import Timings

# A 200-megapixel TIFF with four 16-bit samples is 1.6 GB.
MAX_FILE_BYTES = 1 << 32
_READ_WITHOUT_WAITING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
PATHS = (str, os.PathLike)
BUFFERS = (bytes, bytearray, memoryview)


def name_of(item: Any, position: int) -> str:
    if isinstance(item, PATHS):
        return os.fsdecode(item)
    return os.fsdecode(getattr(item, "filename", None) or f"input {position}")


def read_file(path: str | os.PathLike[str]) -> bytes:
    """In four system calls, where `open` makes eight."""
    try:
        descriptor = os.open(path, _READ_WITHOUT_WAITING)
        try:
            left = os.fstat(descriptor).st_size  # pipes and devices have none, and no end
            if left > MAX_FILE_BYTES:
                raise InputError(f"the file has {left:,} bytes; the limit is {MAX_FILE_BYTES:,}")
            pieces = []
            while left and (piece := os.read(descriptor, left)):
                pieces.append(piece)
                left -= len(piece)
            return b"".join(pieces)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise InputError(getattr(error, "strerror", None) or str(error)) from None


def pixels(item: Any, policy: Input, timings: Timings) -> Array:
    """Upright RGB, as rows x columns x 3."""
    if isinstance(item, PATHS):
        with timings.span("read"):
            item = read_file(item)
    if isinstance(item, BUFFERS):
        with timings.span("decode"):
            return pillow.decode_bytes(bytes(item), policy)
    if isinstance(item, Image.Image):
        with timings.span("decode"):
            return pillow.decode_image(item, policy)
    if not arrays.is_array(item):
        raise InputError(
            f"expected a path, bytes, a PIL image or an array, not {type(item).__name__}"
        )
    array = arrays.to_host(item)
    check_pixels(array.shape, array.dtype, policy)
    return pillow.as_rgb(array, policy)


def check_pixels(shape: tuple[int, ...], dtype: DType, policy: Input) -> None:
    if dtype != U8:
        raise InputError(
            f"an image array must be u8, not {NAMES[dtype]}; "
            'for other types use [input] kind = "tensor"'
        )
    check_pixel_shape(shape, policy)


def check_pixel_shape(shape: tuple[int, ...], policy: Input) -> None:
    if len(shape) != 2 and (len(shape) != 3 or shape[2] not in (1, 2, 3, 4)):
        raise InputError(
            f"an image array is rows x columns x 1 to 4 channels, not {shape_text(shape)}; "
            "move a leading channel axis last"
        )
    pillow.check_size(shape[0], shape[1], policy)


def tensor(item: Any, timings: Timings) -> Array:
    if isinstance(item, PATHS):
        with timings.span("read"):
            return tensor_files.read(Path(item))
    if not arrays.is_array(item) and not hasattr(item, "__array__"):
        raise InputError(f"expected an array or a tensor file's path, not {type(item).__name__}")
    return arrays.to_host(item)
