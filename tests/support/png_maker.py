"""Seeded PNG files with every filter, depth and type of colour, and damaged copies of them."""

import struct
import zlib

import numpy as np

from support import jpeg_maker
from support.image_maker import png_chunk

SIGNATURE = b"\x89PNG\r\n\x1a\n"
KINDS = [(t, bits) for t in (0, 3) for bits in (1, 2, 4, 8)] + [(2, 8), (4, 8), (6, 8)]
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
ADAM7 = [tuple(map(int, text)) for text in ["0088", "4088", "0448", "2044", "0224", "1022", "0112"]]


def filtered(rng, samples, bits):
    """The rows of samples, each under a random filter, as the standard words them."""
    digits = samples.reshape(len(samples), -1, 1) >> np.arange(bits)[::-1] & 1
    rows = np.packbits(digits.reshape(len(samples), -1), axis=1).astype(int)
    step = max(samples.shape[2] * bits // 8, 1)
    padded = np.pad(rows, [(1, 0), (step, 0)])
    near = np.stack([padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]])
    left, up, corner = near
    paeth = np.choose(abs(near - (left + up - corner)).argmin(axis=0), near)
    filters = rng.choice(rng.integers(5, size=4), (len(rows), 1))
    stored = rows - np.choose(filters, [0, left, up, (left + up) // 2, paeth])
    return np.hstack([filters, stored]).astype(np.uint8).tobytes()


def made(rng, kind=None, size=None, is_interlaced=False, before=(), after=()):
    colour_type, bits = kind or KINDS[rng.integers(len(KINDS))]
    height, width = size or jpeg_maker.size(rng, 90)
    samples = rng.integers(2**bits, size=(height, width, CHANNELS[colour_type]))
    samples //= rng.choice([1, 1, 64]) if bits == 8 else 1  # near levels make Paeth's ties
    parts = [samples[y::down, x::across] for x, y, across, down in ADAM7]
    rows = [filtered(rng, p, bits) for p in (parts if is_interlaced else [samples]) if p.size]
    stream = zlib.compress(b"".join(rows), int(rng.choice([0, 1, 6])))
    head = struct.pack(">IIBBxxB", width, height, bits, colour_type, is_interlaced)
    chunks, entries = [(b"IHDR", head), *before], int(rng.integers(1, 2**bits + 1))
    if colour_type == 3:
        chunks.append((b"PLTE", rng.bytes(3 * entries)))
    if colour_type in (0, 3) and rng.random() < 0.5:
        alphas = rng.bytes(rng.integers(1, entries + 1))
        chunks.append((b"tRNS", alphas if colour_type else struct.pack(">H", samples[0, 0, 0])))
    cuts = sorted(rng.integers(len(stream) + 1, size=rng.choice([0, 0, 3])).tolist())
    chunks += [(b"IDAT", stream[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    return SIGNATURE + b"".join(png_chunk(*chunk) for chunk in (*chunks, *after, (b"IEND", b"")))


def any_file(rng):
    """Now and then one that the GPU cuts into several segments and spans."""
    return made(rng, (6, 8), (170, 200)) if rng.random() < 0.1 else made(rng)


def turned(data, orientation):
    return data[:33] + png_chunk(b"eXIf", jpeg_maker.exif(orientation)[6:]) + data[33:]


def _changed(rng, data):
    data, at = bytearray(data), rng.integers(len(data) + 1)
    data[at : at + rng.choice([1, 1, 1, 0, 9])] = [rng.choice([0, 1, 2, 3, 4, 6, 8, 255])]
    return bytes(data)


def mutated(rng, data):
    """Most have valid checksums, so that the damage gets as far as it can."""
    chunks, at = [], len(SIGNATURE)
    while at < len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        chunks.append((name, data[at + 8 : at + 8 + length]))
        at += 12 + length
    n, other = rng.integers(len(chunks), size=2)
    match rng.integers(8):
        case 0:
            return _changed(rng, data)
        case 1:
            return data[: rng.integers(len(data))]
        case 2:
            chunks.insert(other, chunks.pop(n) if rng.random() < 0.5 else chunks[n])
        case 3:
            del chunks[n]
        case 4 | 5:
            chunks[n] = chunks[n][0], _changed(rng, chunks[n][1])
        case _:
            rows = zlib.decompress(b"".join(body for name, body in chunks if name == b"IDAT"))
            kept = [chunk for chunk in chunks if chunk[0] != b"IDAT"]
            chunks = [*kept[:-1], (b"IDAT", zlib.compress(_changed(rng, rows))), kept[-1]]
    return SIGNATURE + b"".join(png_chunk(*chunk) for chunk in chunks)
