"""Seeded JPEG files of every kind that the GPU decodes, and damaged copies of them."""

import re
import struct

import numpy as np
from PIL import Image

from support import SAMPLES, encode, noise, pick

SAMPLINGS = [
    [(1, 1)],
    [(2, 2)],
    *(
        [luma, (1, 1), (1, 1)]
        for luma in [(1, 1), (2, 1), (2, 2), (1, 2), (4, 1), (1, 4), (4, 2), (3, 1)]
    ),
    [(2, 2), (2, 1), (1, 2)],
    [(2, 1), (2, 1), (2, 1)],
    [(1, 1), (2, 2), (1, 1)],
    [(4, 1), (2, 1), (1, 1)],
]
PHOTO = np.asarray(Image.open(SAMPLES[0]))


def exif(orientation, order="<"):
    entry = struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 274, 3, 1, orientation, 0, 0)
    return b"Exif\0\0" + (b"II" if order == "<" else b"MM") + entry


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + bytes(body)


def size(rng, largest):
    return [int(rng.integers(1, rng.choice([6, 40, largest, largest]))) for _ in range(2)]


def by_pillow(rng, largest=150, progressive=False):
    """A photograph, noise or a blank page, under random settings."""
    height, width = size(rng, largest)
    photo = np.tile(PHOTO, (1 + largest // 512, 1 + largest // 512, 1))[-height:, -width:]
    pixels = [photo, photo, noise(rng, height, width), np.full_like(photo, 255)][rng.integers(4)]
    options = {"quality": int(rng.integers(1, 101)), "subsampling": int(rng.integers(3))}
    if rng.random() < 0.4:
        options["restart_marker_blocks"] = int(rng.choice([1, 2, 7, 50]))
    # Pillow's buffer for optimised tables is too small for noise.
    options["optimize"] = bool(rng.random() < 0.5 and pixels.std() < 85)
    if progressive:
        options["progressive"] = True
        if pixels.std() >= 85:
            options["quality"] = min(options["quality"], 50)
    if rng.random() < 0.1:
        options |= {"keep_rgb": True, "subsampling": 0, "optimize": False}
    elif rng.random() < 0.15:
        pixels = pixels[..., 0]
    return encode(np.ascontiguousarray(pixels), "JPEG", **options)


def table(rng, symbols):
    """A random canonical code, often with 16-bit codes. Gives its bytes and each symbol's bits."""
    lengths, capacity = [], 2**16 - 1
    for left in range(len(symbols), 0, -1):
        length = max(lengths[-1] if lengths else 2, 1) + int(rng.random() < pick(rng, [0.02, 0.3]))
        while length < 16 and (capacity - 2 ** (16 - length)) < (left - 1) * 2 ** max(
            12 - length, 0
        ):
            length += 1
        lengths.append(min(length, 16))
        capacity -= 2 ** (16 - lengths[-1])
    codes, position = {}, 0
    for symbol, length in zip(symbols, lengths, strict=True):
        codes[symbol] = f"{position:016b}"[:length]
        position += 2 ** (16 - length)
    return bytes([lengths.count(n) for n in range(1, 17)] + list(symbols)), codes


def coded(codes, run, value):
    bits = abs(value).bit_length()
    return codes[run << 4 | bits] + (
        f"{value + (value < 0) * (2**bits - 1):0{bits}b}" if bits else ""
    )


def _block(rng, dc_codes, ac_codes, difference):
    text, last = coded(dc_codes, 0, difference), 0
    for k in np.flatnonzero(rng.random(64) < pick(rng, [0, 0.05, 0.3, 1]))[1:].tolist():
        text += ac_codes[0xF0] * ((k - last - 1) // 16)
        text += coded(ac_codes, (k - last - 1) % 16, int(rng.integers(-12, 12)) or 31)
        last = k
    return text + (ac_codes[0] if last < 63 else "")


def by_hand(rng, sampling=None, largest=70, gain=1):
    """Random coefficients, with the samplings and tables that Pillow cannot write."""
    sampling = sampling or SAMPLINGS[rng.integers(len(SAMPLINGS))]
    height, width = size(rng, largest)
    interval, sets = int(rng.choice([0, 0, 1, 3, 1000])), int(rng.integers(1, 4))
    ac_symbols = [0, *range(1, 6), 0xF0, *(r << 4 | s for r in range(1, 16) for s in range(1, 6))]
    tables = [
        (table(rng, rng.permutation(12).tolist()), table(rng, ac_symbols)) for _ in range(sets)
    ]
    wide = int(rng.random() < 0.3 or gain > 50)
    factors = rng.integers(1, 5, (3, 64)) * gain
    quantisers = [
        bytes([wide << 4 | c]) + factors[c].astype(f">u{1 + wide}").tobytes() for c in range(3)
    ]
    frame = struct.pack(">BHHB", 8, height, width, len(sampling))
    frame += bytes(x for c, (h, v) in enumerate(sampling) for x in (c + 1, h << 4 | v, c))
    chosen = [min(c, sets - 1) for c in range(len(sampling))]
    scan = [len(sampling), *(x for c, n in enumerate(chosen) for x in (c + 1, n * 17)), 0, 63, 0]
    data = b"\xff\xd8" + segment(0xDB, b"".join(quantisers)) + segment(0xC1, frame)
    for n, (dc, ac) in enumerate(tables):
        data += segment(0xC4, bytes([n]) + dc[0] + bytes([16 + n]) + ac[0])
    data += segment(0xDD, struct.pack(">H", interval)) + segment(0xDA, scan)

    units = sampling if len(sampling) > 1 else [(1, 1)]
    across, down = np.max(units, axis=0) * 8
    mcus = -(-width // across) * -(-height // down)
    for number, start in enumerate(range(0, mcus, interval or mcus)):
        bits, previous = "", [0, 0, 0]
        for _ in range(min(interval or mcus, mcus - start)):
            for c in (c for c, (h, v) in enumerate(units) for _ in range(h * v)):
                level = int(rng.integers(-250, 250))
                bits += _block(
                    rng, tables[chosen[c]][0][1], tables[chosen[c]][1][1], level - previous[c]
                )
                previous[c] = level
        data += stuffed(bits, number)
    return data + b"\xff\xd9"


def stuffed(bits, number):
    """A restart interval's bytes, after the marker that comes before it."""
    bits += "1" * (-len(bits) % 8)
    marker = bytes([0xFF, 0xD0 + (number - 1) % 8]) * (number > 0)
    return marker + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")


def any_file(rng, largest=150):
    return by_hand(rng) if rng.random() < 0.4 else by_pillow(rng, largest)


def turned(data, orientation):
    return data[:2] + segment(0xE1, exif(orientation, "<>"[orientation % 2])) + data[2:]


def mutated(rng, data):
    data, scan = bytearray(data), data.index(b"\xff\xda")
    markers = [match.start() for match in re.finditer(rb"\xff[\xc0-\xcf\xd8\xda-\xfe]", data)]
    in_header = rng.random() < 0.4
    for _ in range(pick(rng, [1, 1, 1, 2, 5])):
        near_marker = pick(rng, markers) + rng.integers(24)
        anywhere = (
            rng.integers(scan + 14) if in_header else rng.integers(scan, max(len(data), scan + 1))
        )
        at = near_marker if in_header and rng.random() < 0.5 else anywhere
        at = min(at, len(data) - 1)
        match rng.integers(8):
            case 0 | 1 | 2:
                data[at] ^= 1 << rng.integers(8)
            case 3:
                data[at] = rng.choice([0, 1, 0x11, 0x44, 0x7F, 0xFF])
            case 4:
                data[at:at] = bytes([0xFF, rng.choice([0, 0xFF, 0xD9, 0xC4, *range(0xD0, 0xD8)])])
            case 5:
                data[at:at] = rng.bytes(rng.integers(1, 40))
            case 6:
                del data[at + 1 : at + rng.integers(2, 40)]
            case 7:
                data[at + 1 :] = b"\xff\xd9" * rng.integers(2)
    return bytes(data)


def with_damaged_scan(rng, data):
    """One bit is flipped in some scan's data, which is a small part of a small file."""
    header = rb"\xff\xda\x00(?:\x08.{6}|\x0a.{8}|\x0c.{10})"
    scans = list(re.finditer(header + rb"((?:[^\xff]|\xff[\x00\xd0-\xd7])+)", data, re.DOTALL))
    damaged = bytearray(data)
    damaged[rng.integers(*scans[rng.integers(len(scans))].span(1))] ^= 1 << rng.integers(8)
    return bytes(damaged)
