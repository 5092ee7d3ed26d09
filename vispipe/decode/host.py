"""One input, of any accepted kind, to pixels or a tensor on the host."""

from pathlib import Path
from typing import Any

from PIL import Image

from vispipe.base import tensor_files
from vispipe.base.dtypes import NAMES, U8, Array, DType
from vispipe.base.errors import InputError, shape_text
from vispipe.base.files import read_file
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode import arrays, pillow
from vispipe.decode.inputs import BUFFERS, PATHS


def pixels(item: Any, policy: Input, timings: Timings | None = None) -> Array:
    """Upright RGB, as rows x columns x 3."""
    timings = timings or Timings()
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


def tensor(item: Any, timings: Timings | None = None) -> Array:
    timings = timings or Timings()
    if isinstance(item, PATHS):
        with timings.span("read"):
            return tensor_files.read(Path(item))
    if not arrays.is_array(item) and not hasattr(item, "__array__"):
        raise InputError(f"expected an array or a tensor file's path, not {type(item).__name__}")
    return arrays.to_host(item)
