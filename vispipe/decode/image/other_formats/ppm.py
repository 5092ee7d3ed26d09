"""Reads the PPM files of more than 8 bits, whose samples Pillow would scale and round."""

import io
from functools import partial
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import depth
from vispipe.decode.image.pillow import plugins
from vispipe.decode.image.stored import StoredImage


def describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    opened = plugins.describe(image, data, policy)
    white = _scaled_white(image)
    if white <= 255:
        return opened
    return opened._replace(samples=partial(_deep_samples, image, data, white, policy))


def _scaled_white(image: Any) -> int:
    """Return the top level of the kinds that Pillow would scale, rounding them, or else 0."""
    (tile,) = image.tile
    is_scaled = tile.codec_name != "raw" and image.mode in ("I", "RGB")
    return int(tile.args[-1]) if is_scaled else 0


def _deep_samples(image: Any, data: bytes, white: int, policy: Input) -> Array:
    """Return u8 [rows, columns, 1 or 3] for a file whose header gives the level of `white`."""
    (tile,) = image.tile
    shape = image.height, image.width, len(image.getbands())
    count = shape[0] * shape[1] * shape[2]
    if tile.codec_name == "ppm_plain":
        lines = io.BytesIO(data[tile.offset :])
        stored = np.fromstring(b" ".join(line.partition(b"#")[0] for line in lines), int, sep=" ")
    else:
        stored = np.frombuffer(data, ">u2", (len(data) - tile.offset) // 2, tile.offset)
    if len(stored) < count:
        raise InputError("the PPM data is truncated")
    # Most writers put 65,535 above any 16-bit data, so that states no depth.
    meaning = depth.Depth(policy.range, white if white < depth.FULL_SCALE else None)
    return meaning.levels(stored[:count].clip(0, white).astype(np.uint16).reshape(shape))
