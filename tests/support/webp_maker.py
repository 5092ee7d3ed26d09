"""Lossy WebP files with the features that Pillow's encoder never uses.

Any bytes are a valid stream of VP8. So only the header is written, and the rest is random.
"""

import re
import struct

import numpy as np

from support import encode, jpeg_maker, noise
from vispipe.base.resources import KERNELS

_TABLE = re.search(r"KEEP_PROBABILITIES.*?{(.*?)}", (KERNELS / "webp/tables.cuh").read_text(), re.S)
_KEEP = list(map(int, re.findall(r"\d+", _TABLE[1])))
# The probabilities of some nodes of the token tree. Small levels give the loop filter much to do.
SMALL_LEVELS = {0: 160, 2: 245, 3: 245, 8: 255}
LARGE_LEVELS = {0: 40, 2: 100, 3: 100, 6: 100, 8: 100, 10: 100}


class _Writer:
    """An arithmetic coder that keeps its whole output in one number."""

    def __init__(self, rng):
        self.rng, self.low, self.range, self.bits = rng, 0, 255, 8

    def flag(self, bit, probability=128):
        split = 1 + ((self.range - 1) * probability >> 8)
        self.low, self.range = (self.low + split, self.range - split) if bit else (self.low, split)
        shift = 8 - self.range.bit_length()
        self.low, self.range, self.bits = self.low << shift, self.range << shift, self.bits + shift
        return bit

    def maybe(self, chance):
        return self.flag(self.rng.random() < chance)

    def number(self, length, value=None):
        value = int(self.rng.integers(1 << length) if value is None else value)
        for place in reversed(range(length)):
            self.flag(value >> place & 1)

    def optional(self, count, length):
        for _ in range(count):
            if self.maybe(0.6):
                self.number(length)

    def and_then_noise(self, count):
        spare = 8 * count + -self.bits % 8
        rest = int.from_bytes(self.rng.bytes(count + 9)) % (self.range << spare)
        return ((self.low << spare) + rest).to_bytes((self.bits + spare) // 8)


def _header(rng, partition_bits, quantiser, levels):
    writer = _Writer(rng)
    writer.number(2)
    if writer.maybe(0.6 * (quantiser is None)):  # segments
        has_map = writer.maybe(0.8)
        if writer.maybe(0.8):
            writer.number(1)
            writer.optional(4, 7 + 1)
            writer.optional(4, 6 + 1)
        writer.optional(3 * has_map, 8)
    writer.maybe(0.3)  # the simple filter
    writer.number(6, rng.choice([None, None, None, 0, 14, 15, 39, 40]))
    writer.number(3)
    if writer.maybe(0.6) and writer.maybe(0.8):
        writer.optional(8, 6 + 1)
    writer.number(2, partition_bits)
    writer.number(7, quantiser)
    writer.optional(5, 4 + 1)
    writer.number(1)
    is_changed = (rng.random(len(_KEEP)) < 0.03).tolist()
    anything = rng.integers(-50, 300, len(_KEEP)).clip(0, 255).tolist()
    for index, keep in enumerate(_KEEP):
        if writer.flag(index % 11 in levels or is_changed[index], keep):
            writer.number(8, levels.get(index % 11, anything[index]))
    writer.optional(1, 8)  # skipped macroblocks
    return writer


def chunk(name, body):
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def riff(*chunks):
    return chunk(b"RIFF", b"WEBP" + b"".join(chunks))


def frame_of(data):
    """The body of the VP8 chunk."""
    at = data.index(b"VP8 ") + 8
    return data[at : at + struct.unpack_from("<I", data, at - 4)[0]]


def with_frame(frame):
    return riff(chunk(b"VP8 ", frame))


def frame_from(size, first, partitions):
    """A frame of (height, width), with a first partition and some of tokens."""
    tag = (len(first) << 5 | 0x10).to_bytes(3, "little")
    sizes = [len(partition).to_bytes(3, "little") for partition in partitions[:-1]]
    return b"".join(
        [tag, b"\x9d\x01\x2a", struct.pack("<HH", *size[::-1]), first, *sizes, *partitions]
    )


def made(rng, size=None, quantiser=None, levels=SMALL_LEVELS):
    """A file of (height, width) with any features."""
    size = rng.integers(1, 70, 2).tolist() if size is None else size
    rows, columns = (-(-side // 16) for side in size)
    partition_bits = int(rng.integers(4))
    first = _header(rng, partition_bits, quantiser, levels).and_then_noise(20 * rows * columns + 9)
    length = (60 if levels is SMALL_LEVELS else 700) * columns * -(-rows >> partition_bits) + 30
    partitions = [_Writer(rng).and_then_noise(length) for _ in range(1 << partition_bits)]
    return with_frame(frame_from(size, first, partitions))


def encoded(rng, size=None):
    """What Pillow writes of blurred noise."""
    height, width = rng.integers(1, 70, 2).tolist() if size is None else size
    blur = int(rng.choice([1, 5, 20]))
    pixels = noise(rng, height, width).repeat(blur, 0).repeat(blur, 1)[:height, :width]
    return encode(pixels, "WEBP", quality=int(rng.integers(101)), method=int(rng.integers(7)))


def any_file(rng):
    return (made if rng.random() < 0.5 else encoded)(rng, rng.integers(1, 40, 2).tolist())


def cut_near_the_ends(rng):
    """Ten files, of which each lacks a few bytes of its modes or of its tokens."""
    frame = frame_of(encoded(rng, (20, 20)))
    end = 10 + (int.from_bytes(frame[:3], "little") >> 5)
    modes, tokens = frame[10:end], frame[end:]
    for cut in range(1, 6):
        yield with_frame(frame_from((20, 20), modes[:-cut], [tokens]))
        yield with_frame(frame_from((20, 20), modes, [tokens[:-cut]]))


def turned(data, orientation):
    frame = frame_of(data)
    sides = [(side - 1).to_bytes(3, "little") for side in struct.unpack_from("<HH", frame, 6)]
    canvas = chunk(b"VP8X", b"\x08\0\0\0" + b"".join(sides))
    return riff(canvas, chunk(b"VP8 ", frame), chunk(b"EXIF", jpeg_maker.exif(orientation)[6:]))


def _changed(rng, data, reach):
    changed = np.frombuffer(data, np.uint8).copy()
    at = rng.integers(min(reach, len(data)))
    value = rng.choice([0, 255, rng.integers(256), changed[at] ^ 1 << rng.integers(8)])
    changed[at : at + rng.choice([1, 1, 1, 30])] = value
    return changed.tobytes()


def mutated(rng, data):
    """Most have whole chunks, so that the damage gets as far as it can."""
    frame = frame_of(data)
    match rng.integers(8):
        case 0 | 1:
            return _changed(rng, data, 40)
        case 2:
            return data[: rng.integers(len(data))]
        case 3:
            return with_frame(frame[: rng.integers(len(frame))])
        case _:
            return with_frame(_changed(rng, frame, rng.choice([10, 30, len(frame), len(frame)])))
