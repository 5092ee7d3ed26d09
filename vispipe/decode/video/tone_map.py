"""Maps a frame in PQ or HLG to sRGB, with the reference white of BT.2408 as white."""

from functools import cache

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import F32, Array

# Transfer functions and primaries have their numbers from H.273, as in FFmpeg.
PQ, HLG = 16, 18
_FROM_BT2020 = (
    (1.660491, -0.587641, -0.072850),
    (-0.124550, 1.132900, -0.008349),
    (-0.018151, -0.100579, 1.118730),
)
_FROM_P3 = (
    (1.224940, -0.224940, 0.0),
    (-0.042057, 1.042057, 0.0),
    (-0.019638, -0.078636, 1.098274),
)
_TO_BT709 = {1: np.eye(3), 9: _FROM_BT2020, 11: _FROM_P3, 12: _FROM_P3}
_WHITE_NITS = 203
_HLG_WHITE = 0.75  # the signal that a reference display shows at 203 nits
_KNEE = 0.7  # of white. Light below this is kept, and all above it shares what is left.
_SIGNALS, _LEVELS = 1 << 16, 1 << 13  # as in native/cpu/tone_map.h


def to_srgb(signal: Array, transfer: int, primaries: int) -> Array:
    """Return u8 [rows, columns, 3] for u16 RGB of that shape. Unknown primaries are BT.2020's."""
    matrix = np.array(_TO_BT709.get(primaries, _FROM_BT2020), F32)
    rgb = np.empty(signal.shape, np.uint8)
    _native.map_tones(np.ascontiguousarray(signal), _light(transfer), matrix, _levels(), _KNEE, rgb)
    return rgb


@cache
def _light(transfer: int) -> Array:
    """Return f32 [65,536]: the linear light of each 16-bit signal, as a multiple of white."""
    signal = np.linspace(0, 1, _SIGNALS)
    if transfer == PQ:
        light = _pq_nits(signal) / _WHITE_NITS
    else:
        light = _hlg_scene_light(signal) / _hlg_scene_light(np.array(_HLG_WHITE))
    return light.astype(F32)


def _pq_nits(signal: Array) -> Array:
    """Return nits for signals from 0 to 1, in f64 of any shape: the EOTF of PQ in BT.2100."""
    root = signal ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return np.asarray(10_000 * ratio ** (8192 / 1305))


def _hlg_scene_light(signal: Array) -> Array:
    """Return scene light for signals from 0 to 1, in f64 of any shape.

    This is the inverse OETF of HLG in BT.2100. At an SDR display's brightness its OOTF is near 1.
    """
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


@cache
def _levels() -> Array:
    """Return u8 [8,192]: the sRGB level of even steps of light from 0 to 1."""
    light = np.linspace(0, 1, _LEVELS)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * encoded), np.uint8)
