"""Takes a loaded PIL image's pixels as they lie in Pillow's memory.

`np.asarray` would convert and join them under the GIL.
"""

from typing import Any

import numpy as np
from PIL import Image

from vispipe.base import _native
from vispipe.base.dtypes import U8, Array
from vispipe.decode.image.pillow.own_pillow import require

# The bytes of a pixel in Pillow's memory, and those of them that count.
_LAYOUTS = {"RGB": (4, slice(3)), "RGBA": (4, slice(4)), "L": (1, slice(1))}
_alignment = require(require(Image, "core"), "get_alignment")


def lent(image: Any) -> Array | None:
    """Return a view, u8 [rows, columns, 1, 3 or 4], if Pillow lends one through Arrow."""
    # Pillow would describe memory that is not its own, or rows that it has padded, wrongly.
    if image.mode not in _LAYOUTS or image.readonly or _alignment() != 1:
        return None
    width, height = image.size
    if not width or not height:
        return None
    pixel_bytes, channels = _LAYOUTS[image.mode]
    try:
        memory = _native.arrow_bytes(image.__arrow_c_array__()[1])
    except ValueError:  # a large image lies in several blocks
        return None
    return None if memory is None else memory.reshape(height, width, pixel_bytes)[..., channels]


def samples(image: Any) -> Array:
    """Return u8 [rows, columns, bands]: in place if possible, and else through one copy."""
    if image.mode not in _LAYOUTS:
        return np.asarray(image)
    if (pixels := lent(image)) is not None:
        return pixels
    pixel_bytes, channels = _LAYOUTS[image.mode]
    pixels = np.empty((image.height, image.width, pixel_bytes), U8)
    mode = "L" if pixel_bytes == 1 else "RGBA"
    target = Image.frombuffer(mode, image.size, pixels, "raw", mode, 0, 1)
    require(target.im, "paste")(image.im, (0, 0, *image.size))
    return pixels[..., channels]
