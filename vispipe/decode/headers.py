"""An image's upright size, without decoding it."""

from typing import Any

from PIL import Image

from vispipe.base.errors import InputError
from vispipe.base.files import read_file
from vispipe.config.model import Input
from vispipe.decode import arrays, host, pillow
from vispipe.decode.inputs import BUFFERS, PATHS


def upright_size(item: Any, policy: Input) -> tuple[int, int]:
    if isinstance(item, PATHS):
        item = read_file(item)
    if isinstance(item, BUFFERS):
        item = bytes(item)
    if isinstance(item, bytes | Image.Image):
        height, width, turn = pillow.stored_size(item, policy)
        pillow.check_size(height, width, policy)
        return (width, height) if turn > 4 else (height, width)
    if not arrays.is_array(item) or not hasattr(item, "shape"):
        raise InputError(
            f"expected a path, bytes, a PIL image or an array, not {type(item).__name__}"
        )
    host.check_pixel_shape(tuple(item.shape), policy)
    return item.shape[0], item.shape[1]
