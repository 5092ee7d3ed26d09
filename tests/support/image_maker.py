"""Writes the kinds of PNG and TIFF that Pillow cannot."""

import struct
import zlib

import numpy as np


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(samples, bits, *chunks):
    """From rows x columns x channels."""
    height, width, channels = samples.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    digits = samples.reshape(height, -1, 1) >> np.arange(bits)[::-1] & 1
    rows = np.insert(np.packbits(digits.reshape(height, -1), axis=1), 0, 0, axis=1)
    header = png_chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, bits, colour_type))
    pixels = png_chunk(b"IDAT", zlib.compress(rows.tobytes()))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, png_chunk(b"IEND", b"")])


def tiff(samples, photometric, order="<", planar=False, deflate=False, tags=()):
    """From rows x columns x channels. `tags` maps more numbers to their 16-bit values, or None."""
    height, width, channels = samples.shape
    stored = samples.astype(samples.dtype.newbyteorder(order))
    strips = [plane.tobytes() for plane in (np.moveaxis(stored, 2, 0) if planar else [stored])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    fields = {
        256: [width],
        257: [height],
        258: [8 * samples.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [photometric],
        273: np.cumsum([8, *sizes[:-1]]).tolist(),
        277: [channels],
        278: [height],
        279: sizes,
        284: [2 if planar else 1],
        339: [{"u": 1, "i": 2, "f": 3}[samples.dtype.kind]] * channels,
    } | dict(tags)
    fields = {tag: numbers for tag, numbers in fields.items() if numbers is not None}
    body, entries = b"".join(strips), []
    for tag, numbers in sorted(fields.items()):
        value = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(value) > 4:
            body, value = body + value, struct.pack(f"{order}I", 8 + len(body))
        entries.append(struct.pack(f"{order}HHI4s", tag, 3, len(numbers), value))
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return b"".join([header, body, struct.pack(f"{order}H", len(entries)), *entries, bytes(4)])
