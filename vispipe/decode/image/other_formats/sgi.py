"""Reads the SGI files of 16 bits, whose low bytes Pillow would drop."""

from functools import partial
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.config.model import Input
from vispipe.decode.image import depth
from vispipe.decode.image.pillow import plugins
from vispipe.decode.image.stored import StoredImage


def describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    opened = plugins.describe(image, data, policy)
    sample_bytes = data[3]
    if sample_bytes != 2:
        return opened
    return opened._replace(samples=partial(_deep_samples, image, data, policy))


def _deep_samples(image: Any, data: bytes, policy: Input) -> Array:
    """Return u8 [rows, columns, 1 to 4] for a 16-bit file."""
    (tile,) = image.tile

    def low_bytes() -> Array:
        if tile.codec_name == "sgi_rle":
            low = depth.low_bytes(plugins.open_as("SGI", data))
        else:  # this decoder takes no unpacker, so each sample's second byte is made its first
            moved = data[: tile.offset] + data[tile.offset + 1 :] + b"\0"
            low = np.asarray(plugins.open_as("SGI", moved))
        return np.atleast_3d(low)[..., :3]

    high_bytes = np.atleast_3d(np.asarray(image))
    colours = depth.Depth(policy.range).levels_of_bytes(high_bytes[..., :3], low_bytes)
    return np.dstack([colours, high_bytes[..., 3:]])
