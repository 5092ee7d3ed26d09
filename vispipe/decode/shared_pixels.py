"""Takes the pixels of a loaded PIL image as they lie in Pillow's memory."""

from PIL import Image

from vispipe.base import _native
from vispipe.base.dtypes import Array

# The bytes of a pixel in Pillow's memory, and those of them that count.
_LAYOUTS = {"RGB": (4, slice(3)), "RGBA": (4, slice(4)), "L": (1, slice(1))}


def shared_pixels(image: Image.Image) -> Array | None:
    """Return a view of an image's samples, if Pillow can lend them through Arrow's interface."""
    # Pillow would describe memory that is not its own, or rows that it has padded, wrongly.
    if image.mode not in _LAYOUTS or image.readonly or Image.core.get_alignment() != 1:
        return None
    (width, height), (size, channels) = image.size, _LAYOUTS[image.mode]
    try:
        memory = _native.arrow_bytes(image.__arrow_c_array__()[1]) if width and height else None
    except ValueError:  # a large image lies in several blocks
        return None
    return None if memory is None else memory.reshape(height, width, size)[..., channels]
