"""Turns any of Pillow's modes into 8-bit grey or RGB, with alpha last if there is any."""

from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.decode.image.depth import Depth
from vispipe.decode.image.pillow import pil_memory

# Pillow widens these PNG samples to 8 bits, but not the level that stands for transparency.
_LEVEL_STEPS = {"L;2": 85, "L;4": 17}
_UNKNOWN = Depth()


def unsupported(kind: str) -> InputError:
    return InputError(f"{kind} is not supported; convert it to PNG")


def samples(image: Any, depth: Depth = _UNKNOWN) -> Array:
    """Load an image, and return u8 [rows, columns] or [rows, columns, 1 to 4].

    `depth` gives the meaning of grey that has more than 8 bits.
    """
    tiles = getattr(image, "tile", None)
    raw_mode = tiles[0].args if tiles and image.format == "PNG" else None
    image.load()
    key = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):
        deep = _deep_grey(image)
        return keyed(depth.levels(deep), deep, key)
    if image.mode in ("1", "L", "RGB"):
        pixels = pil_memory.samples(image.convert("L") if image.mode == "1" else image)
        return keyed(pixels, pixels, _in_8_bits(key, image.mode, raw_mode))
    if image.has_transparency_data:
        wanted = "LA" if image.mode in ("LA", "La") else "RGBA"
    else:
        wanted = "RGB"
    return pil_memory.samples(image if image.mode == wanted else image.convert(wanted))


def _deep_grey(image: Any) -> Array:
    """Return grey [rows, columns] of more than 8 bits, which Pillow's conversion would clip."""
    if image.format == "FITS":  # Pillow ignores their sign, their offset and their scale
        raise unsupported("FITS of more than 8 bits")
    # Pillow gives a 16-bit PGM the mode of 32-bit integers.
    is_pgm = image.mode == "I" and image.format == "PPM"
    return np.asarray(image).clip(0, 65535).astype(np.uint16) if is_pgm else np.asarray(image)


def _in_8_bits(key: Any, mode: str, raw_mode: Any) -> Any:
    """Return the level or colour that stands for transparency, as 8-bit pixels hold it."""
    if mode == "1" and isinstance(key, int):
        return 255 if key else 0
    if mode == "L" and isinstance(key, int):
        return key * _LEVEL_STEPS.get(raw_mode, 1)
    if mode == "RGB" and isinstance(key, tuple):
        is_deep = raw_mode == "RGB;16B" or max(key) > 255
        return np.array(key[:3]) >> (8 if is_deep else 0)
    return None


def keyed(pixels: Array, stored: Array, key: Any) -> Array:
    """Return u8 `pixels` with one more channel, alpha, if a level or colour is transparent.

    `key` is compared with `stored`. Both arrays are [rows, columns] or [rows, columns, bands].
    """
    if key is None:
        return pixels
    opaque = (np.atleast_3d(stored) != key).any(axis=2)
    return np.dstack([pixels, opaque * np.uint8(255)])
