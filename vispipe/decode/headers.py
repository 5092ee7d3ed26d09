"""An image's upright size, without decoding it."""

from typing import Any

from PIL import Image

from vispipe.config import Input
from vispipe.decode import arrays, jpeg, pillow, sources
from vispipe.errors import InputError


def upright_size(item: Any, policy: Input) -> tuple[int, int]:
    if isinstance(item, sources.PATHS):
        item = sources.read_file(item)
    if isinstance(item, sources.BUFFERS):
        if found := jpeg.frame_and_turn(data := bytes(item), policy.orientation):
            frame, turn = found
            return _checked(frame.height, frame.width, turn, policy)
        item = pillow.open_image(data)
    if isinstance(item, Image.Image):
        return _checked(item.height, item.width, pillow.turn_to_apply(item, policy), policy)
    if not arrays.is_array(item) or not hasattr(item, "shape"):
        raise InputError(
            f"expected a path, bytes, a PIL image or an array, not {type(item).__name__}"
        )
    sources.check_pixel_shape(tuple(item.shape), policy)
    return item.shape[0], item.shape[1]


def _checked(height: int, width: int, turn: int, policy: Input) -> tuple[int, int]:
    pillow.check_size(height, width, policy)
    return (width, height) if turn > 4 else (height, width)
