"""Refuses a PCX file that is cut inside its palette, which Pillow would read as grey."""

import io
from functools import partial
from typing import Any

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image.pillow import modes, plugins
from vispipe.decode.image.stored import StoredImage

_PALETTE_MARK = b"\x0c"
_PALETTE_BYTES = 769


def describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    opened = plugins.describe(image, data, policy)
    return opened._replace(samples=partial(samples, image, data))


def samples(image: Any, data: bytes) -> Array:
    """Return `modes.samples`, unless a palette begins after the pixels and has no room to end.

    Only decoding tells where the pixels end, so the decoder gets the last bytes one at a time.
    """
    (tile,) = image.tile
    if tile.args[0] not in ("L", "P"):  # the other kinds have no palette at their end
        return modes.samples(image)
    file = io.BytesIO(data)
    last_start = len(data) - _PALETTE_BYTES  # of a whole palette
    image.load_seek = file.seek
    image.load_read = lambda count: file.read(max(min(count, last_start - file.tell()), 1))
    pixels = modes.samples(image)
    if file.tell() > last_start and file.read(1) == _PALETTE_MARK:
        raise InputError("the PCX data is truncated")
    return pixels
