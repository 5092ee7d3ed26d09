"""Stores arrays compactly and exactly.

An output made from 8-bit pixels has few distinct values in each channel. Their ranks are an 8-bit
image again, whose differences from its neighbours compress well. A file is an xz stream of a
MessagePack list with a `_Packed` for each array.
"""

import lzma
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType

_SAMPLE = 1 << 18
# What data that is well formed, but not ours, leads to.
_MALFORMED_ERRORS = (ArithmeticError, LookupError, RecursionError, TypeError)


class _Packed(msgspec.Struct, array_like=True):
    channels: int
    run: int  # how many values of one channel lie together
    palettes: list[bytes]  # for each channel; with none, the symbols are the keys themselves
    symbol_bytes: int
    lags: list[int]  # one for each pass, which subtracted from every symbol the one `lag` before it
    planes: bytes  # the first byte of all symbols, then the second, and so on


def pack(arrays: Sequence[Array]) -> bytes:
    """Return a file of arrays of any type and shape. The index records those, and not the file."""
    packed = msgspec.msgpack.encode([_pack(array) for array in arrays])
    # Neighbours are subtracted already, so neither context nor alignment helps.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 4, "lc": 2, "pb": 0}]
    return lzma.compress(packed, filters=filters)


def unpack(data: bytes, specs: Sequence[tuple[DType, tuple[int, ...]]]) -> list[Array]:
    """Return the arrays of these types and shapes, or raise ValueError if the data lacks them."""
    most = sum(2 * dtype.itemsize * math.prod(shape) + 1024 for dtype, shape in specs)
    try:
        stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
        packed = msgspec.msgpack.decode(stream.decompress(data, most), type=list[_Packed])
        if not stream.eof or stream.unused_data:
            raise ValueError("its length is wrong")
        return [_unpack(array, *spec) for array, spec in zip(packed, specs, strict=True)]
    except (lzma.LZMAError, msgspec.DecodeError, *_MALFORMED_ERRORS) as error:
        raise ValueError(str(error) or repr(error)) from None


def _pack(array: Array) -> _Packed:
    keys = ordered_bits(np.ascontiguousarray(array).reshape(-1))
    channels, run = _channels(keys, array.shape) if keys.size else (1, 1)
    symbols, palettes = _ranked(keys.reshape(-1, channels, run).swapaxes(0, 1))
    lags: list[int] = []
    before_last, last = (1, 1, *array.shape)[-2:]
    width = before_last if last == channels else last
    for lag in (symbols.size // channels, width, 1):  # the next channel, row and column
        if 0 < lag < symbols.size and symbols.size % lag == 0:
            differences = np.concatenate([symbols[:lag], symbols[lag:] - symbols[:-lag]])
            if _entropy(differences) < _entropy(symbols):
                symbols = differences
                lags.append(lag)
    planes = symbols.view(np.uint8).reshape(-1, symbols.itemsize).T.tobytes()
    return _Packed(channels, run, [p.tobytes() for p in palettes], symbols.itemsize, lags, planes)


def _unpack(packed: _Packed, dtype: DType, shape: tuple[int, ...]) -> Array:
    planes = np.frombuffer(packed.planes, np.uint8).reshape(packed.symbol_bytes, math.prod(shape))
    symbols = planes.T.copy().view(f"u{packed.symbol_bytes}")
    for lag in packed.lags:
        symbols = symbols.reshape(-1, lag).cumsum(axis=0, dtype=symbols.dtype)
    keys = symbols.reshape(
        packed.channels, symbols.size // packed.channels // packed.run, packed.run
    )
    if packed.palettes:
        palettes = [np.frombuffer(data, f"u{dtype.itemsize}") for data in packed.palettes]
        keys = np.stack([palette[ranks] for palette, ranks in zip(palettes, keys, strict=True)])
    return _values(keys.swapaxes(0, 1), dtype).reshape(shape)


def ordered_bits(values: Array) -> Array:
    """Return the values' bits, as unsigned integers of the same shape and width.

    These are the *keys*. Those of floats sort in the order of the values.
    """
    bits = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << (8 * bits.itemsize - 1))
    return np.where(bits & sign, ~bits, bits | sign) if dtypes.is_float(values.dtype) else bits


def _values(keys: Array, dtype: DType) -> Array:
    """Undo `ordered_bits`."""
    sign = keys.dtype.type(1 << (8 * keys.itemsize - 1))
    bits = np.where(keys & sign, keys ^ sign, ~keys) if dtypes.is_float(dtype) else keys
    return np.ascontiguousarray(bits).view(dtype)


def _channels(keys: Array, shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the channels and run of the split that leaves the fewest values in each channel.

    `keys` is the flattened array of this shape, and is read as [-1, channels, run].
    """
    runs = [math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape) if length == 3]
    if shape and not runs and shape[-1] % 3 == 0:
        runs = [shape[-1] // 3, 1]  # the two layouts of a patch

    def distinct(run: int) -> int:
        channels = keys.reshape(-1, 3, run).swapaxes(0, 1)
        return sum(len(np.unique(_sample(channel.ravel()))) for channel in channels)

    return (3, min(runs, key=distinct)) if runs else (1, 1)


def _ranked(channels: Array) -> tuple[Array, list[Array]]:
    """Return (unsigned symbols [size], each channel's sorted keys) for keys [channels, -1, run].

    The symbols are ranks in those palettes if ranks are narrower. Else they are the keys, and there
    are no palettes.
    """
    palettes = [np.unique(channel) for channel in channels]
    narrow = np.min_scalar_type(max(map(len, palettes)) - 1)
    if channels.size == 0 or narrow.itemsize >= min(channels.itemsize, 4):
        return channels.ravel(), []
    ranks = [np.searchsorted(*pair).astype(narrow) for pair in zip(palettes, channels, strict=True)]
    return np.stack(ranks).ravel(), palettes


def _sample(flat: Array) -> Array:
    """Return about _SAMPLE of the values [n], at an odd stride."""
    return flat[:: flat.size // _SAMPLE | 1]


def _entropy(symbols: Array) -> float:
    """Return a score of unsigned symbols [n], which is lower if their bytes compress better."""
    planes = _sample(symbols).copy().view(np.uint8).reshape(-1, symbols.itemsize).T
    counts = np.concatenate([np.bincount(plane) for plane in planes])
    counts = counts[counts > 0]
    return float(-(counts * np.log2(counts)).sum())
