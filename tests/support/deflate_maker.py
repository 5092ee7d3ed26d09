"""Deflate streams that zlib would never write."""

import re
import struct
import zlib

import numpy as np

_END = 256
_HEADER_ORDER = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15]


def _number(value, bits):
    return f"{value:0{bits}b}"[::-1]


def _canonical(lengths):
    """Each symbol's code, as text."""
    codes, code = {}, 0
    for length in range(1, 16):
        for symbol in np.flatnonzero(np.equal(lengths, length)).tolist():
            codes[symbol], code = f"{code:0{length}b}", code + 1
        code *= 2
    return codes


# The lengths of a code that is short for the bytes near zero, as a filtered photograph has them.
_LENGTHS = np.empty(_END + 1, int)
_NEAREST_FIRST = sorted(range(_END), key=lambda byte: min(byte, 256 - byte))
_LENGTHS[[*_NEAREST_FIRST, _END]] = [4] * 8 + [6] * 16 + [9] * 23 + [10] * 210
FLAT = [8] * 255 + [9, 9]  # like the codes that zlib-ng gives noise


def literals_of(bits):
    """The bytes that `literal_block` writes as these bits, but for a part of a code at the end."""
    symbols = {code: symbol for symbol, code in _canonical(_LENGTHS).items()}
    return bytes(symbols[code] for code in re.findall("|".join(symbols), bits))


def literal_block(data, is_final=True, lengths=_LENGTHS):
    """The bits of one block of any length, with a code of its own and no matches."""
    header = [_number(is_final, 1), _number(2, 2), _number(0, 5), _number(0, 5), _number(15, 4)]
    header += [_number(4 * (symbol < 16), 3) for symbol in _HEADER_ORDER]
    header += [f"{length:04b}" for length in [*lengths, 1]]  # the last is that of one distance
    return "".join([*header, *map(_canonical(lengths).get, [*data, _END])])


def fixed_block(*tokens, is_final=True):
    """The bits of a block in the fixed code.

    A token is a symbol, or that with a distance's symbol and the text of its extra bits.
    """
    codes = _canonical([8] * 144 + [9] * 112 + [7] * 24 + [8] * 8)
    parts = [_number(is_final, 1), _number(1, 2)]
    for token in (*tokens, _END):
        symbol, *distance = token if isinstance(token, tuple) else [token]
        parts.append(codes[symbol])
        if distance:
            parts.append(f"{distance[0]:05b}{distance[1][::-1]}")
    return "".join(parts)


def stream_of(bits, rows):
    """The zlib stream of some blocks' bits, with the checksum of `rows`."""
    body = int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")
    return b"\x78\x01" + body + struct.pack(">I", zlib.adler32(rows))
