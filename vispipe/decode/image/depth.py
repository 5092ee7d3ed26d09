"""Brings samples that are deeper than 8 bits, signed or floating-point to the levels 0 to 255."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError

FULL_SCALE = 65535
# Cameras and scanners put up to so many bits into 16. Their high bytes would be nearly black.
_SENSOR_BITS = 14


class Depth(NamedTuple):
    """What is known of the meaning of an image's samples.

    `range` is the config's: the samples that become 0 and 255. It overrules the file.
    `white` is the greatest sample of the depth that the file states, if it states one.
    `may_be_scaled` says that the samples may have been stretched to 16 bits all the same.
    """

    range: tuple[float, float] | None = None
    white: int | None = None
    may_be_scaled: bool = False

    def levels(self, stored: Array) -> Array:
        """Return u8 levels in the samples' shape, or raise InputError if white is unknown."""
        if self.range is not None:
            return _in_range(stored, *self.range)
        if stored.dtype.kind != "u" or stored.itemsize > 2:
            raise no_range(stored.dtype)
        brightest = int(stored.max(initial=0))
        if self.white is not None and brightest <= self.white:
            if not (self.may_be_scaled and _are_scaled(stored, self.white)):
                high_bytes = (_stretched(self.white) >> 8).astype(np.uint8)
                return np.asarray(high_bytes[stored])
        elif not self.may_be_scaled and 0 < brightest < 1 << _SENSOR_BITS:
            raise _too_dark(brightest)
        return (stored >> 8).astype(np.uint8)

    def levels_of_bytes(self, high_bytes: Array, low_bytes: Callable[[], Array]) -> Array:
        """Return u8 levels for 16-bit samples that Pillow gives as two u8 arrays of one shape.

        `low_bytes` decodes the image again, so it is called only where they matter.
        """
        # A high byte above this shows that the samples use all 16 bits.
        threshold = max(self.white or 0, (1 << _SENSOR_BITS) - 1) >> 8
        if self.range is None and (self.white == FULL_SCALE or high_bytes.max() > threshold):
            return high_bytes
        return self.levels(joined(high_bytes, low_bytes()))


def of_alpha(stored: Array) -> Array:
    """Return u8 levels in the shape of the alpha, which spans its type, or 0 to 1 in floats."""
    if stored.dtype.kind == "u":
        return (stored >> (8 * stored.itemsize - 8)).astype(np.uint8)
    opaque = 1 if stored.dtype.kind == "f" else np.iinfo(stored.dtype).max
    return _in_range(stored, 0, opaque)


def joined(high_bytes: Array, low_bytes: Array) -> Array:
    """Return u16 samples, given their bytes as two u8 arrays of the same shape."""
    return np.asarray(high_bytes.astype(np.uint16) << 8 | low_bytes)


def low_bytes(image: Any) -> Array:
    """Load an opened image of big-endian 16-bit samples, and return the bytes that Pillow drops.

    They are u8 [rows, columns] or [rows, columns, bands].
    """
    (tile,) = image.tile
    unpacker, *others = [tile.args] if isinstance(tile.args, str) else tile.args
    swapped = "L;16" if unpacker == "L;16B" else unpacker.replace(";16B", ";16L")
    image.tile = [tile._replace(args=(swapped, *others))]
    return np.asarray(image)


def no_range(dtype: np.dtype[Any]) -> InputError:
    """Return the error for samples whose type does not tell which of them are black and white."""
    kind = "floating-point" if dtype.kind == "f" else "signed or 32-bit"
    return InputError(
        f"its {kind} samples have no defined range; give the two that are black and white as "
        "[input] range"
    )


def _too_dark(brightest: int) -> InputError:
    # The cause names the next usual depth, so that the files of one camera share it.
    bits = max(brightest.bit_length() + brightest.bit_length() % 2, 8)
    return InputError(
        f"its 16-bit samples use only {bits} bits and it states no depth, so it would turn dark; "
        f"set [input] range, such as [0, {2**bits - 1}], or [0, {FULL_SCALE}] if it is that dark"
    )


def _in_range(stored: Array, low: float, high: float) -> Array:
    """Return the nearest u8 levels, in the same shape. Outliers are clipped, and NaN is black."""
    with np.errstate(invalid="ignore"):  # a file may hold a signalling NaN
        levels = stored.astype(np.float64)
        np.fmax(levels, low, out=levels)
    np.fmin(levels, high, out=levels)
    levels -= low
    levels *= 255
    levels /= high - low
    return np.asarray(np.rint(levels, out=levels).astype(np.uint8))


def _stretched(white: int) -> Array:
    """Return u16 [white + 1]: each sample up to `white`, scaled to 16 bits."""
    return np.asarray(np.rint(np.arange(white + 1) / white * FULL_SCALE).astype(np.uint16))


def _are_scaled(stored: Array, white: int) -> bool:
    """Return whether samples up to `white` are a dark image that was stretched to 16 bits.

    PNG's standard has writers multiply, repeat the high bits, or fill with zeros. Each leaves gaps
    between the values, which the samples of a camera that does none of these do not respect.
    """
    bits = white.bit_length()
    shifted = np.arange(white + 1) << (16 - bits)
    repeated = sum(shifted >> start for start in range(0, 16, bits))
    is_possible = np.zeros(FULL_SCALE + 1, bool)
    for values in (_stretched(white), repeated, shifted):
        is_possible[values] = True
    return bool(is_possible[stored].all())
