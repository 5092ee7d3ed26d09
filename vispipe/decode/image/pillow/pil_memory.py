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
    """Return a view of an image's samples, if Pillow can lend them through Arrow's interface."""
    # Pillow would describe memory that is not its own, or rows that it has padded, wrongly.
    if image.mode not in _LAYOUTS or image.readonly or _alignment() != 1:
        return None
    (width, height), (size, channels) = image.size, _LAYOUTS[image.mode]
    try:
        memory = _native.arrow_bytes(image.__arrow_c_array__()[1]) if width and height else None
    except ValueError:  # a large image lies in several blocks
        return None
    return None if memory is None else memory.reshape(height, width, size)[..., channels]


def samples(image: Any) -> Array:
    """Return an 8-bit image's samples: in place if possible, and else through one plain copy."""
    if image.mode not in _LAYOUTS:
        return np.asarray(image)
    if (pixels := lent(image)) is not None:
        return pixels
    size, channels = _LAYOUTS[image.mode]
    pixels, mode = np.empty((image.height, image.width, size), U8), "L" if size == 1 else "RGBA"
    target = Image.frombuffer(mode, image.size, pixels, "raw", mode, 0, 1)
    require(target.im, "paste")(image.im, (0, 0, *image.size))
    return pixels[..., channels]
