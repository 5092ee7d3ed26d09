"""The GPU's inflating, on the streams of many encoders and on streams that are written by hand."""

import struct
import zlib

import deflate
import numpy as np
import pytest
from support import assert_same_bits, outcomes, pixel_config, png_maker
from support.image_maker import png_chunk

import vispipe

STRATEGIES = [
    zlib.Z_DEFAULT_STRATEGY,
    zlib.Z_FILTERED,
    zlib.Z_HUFFMAN_ONLY,
    zlib.Z_RLE,
    zlib.Z_FIXED,
]


def png_of(stream, height, width, chunk_bytes=1 << 16):
    head = png_chunk(b"IHDR", struct.pack(">IIB4x", width, height, 8))
    parts = [stream[at : at + chunk_bytes] for at in range(0, len(stream), chunk_bytes)]
    data = b"".join(png_chunk(b"IDAT", part) for part in parts)
    return png_maker.SIGNATURE + head + data + png_chunk(b"IEND", b"")


def rows_of(grey):
    return np.pad(grey, [(0, 0), (1, 0)]).tobytes()


def content(rng, size):
    """Stretches of noise, of rare and common levels, of short periods, and copies of the past."""
    data = bytearray()
    while len(data) < size:
        length = int(2 ** rng.uniform(1, 15))
        match rng.integers(4):
            case 0:
                data += rng.bytes(length)
            case 1:
                data += rng.geometric(rng.uniform(0.03, 0.6), length).astype(np.uint8).tobytes()
            case 2:
                data += (rng.bytes(rng.integers(1, 9)) * length)[:length]
            case _:
                start = max(len(data) - int(2 ** rng.uniform(8, 15)), 0)
                data += data[start : start + length]
    return np.frombuffer(data[:size], np.uint8)


def compressed(rng, data):
    if rng.random() < 0.25:
        return bytes(deflate.zlib_compress(data, int(rng.integers(1, 13))))
    level, memory = int(rng.integers(10)), int(rng.integers(8, 10))
    packer = zlib.compressobj(level, zlib.DEFLATED, 15, memory, rng.choice(STRATEGIES))
    cut, flush = rng.integers(len(data)), rng.choice([zlib.Z_NO_FLUSH, zlib.Z_SYNC_FLUSH])
    return (
        packer.compress(data[:cut])
        + packer.flush(flush)
        + packer.compress(data[cut:])
        + packer.flush()
    )


def test_streams_of_every_kind_give_their_bytes(kernels):
    rng, count = np.random.default_rng(0), kernels.count(shim=40, cpu=0, cuda=1000)
    sizes = (2 ** rng.uniform([2, 5], [8.5, 10], (count, 2))).astype(int).tolist()
    greys = [content(rng, height * width).reshape(height, width) for height, width in sizes]
    greys += [np.zeros((700, 900), np.uint8)]
    files = [
        png_of(compressed(rng, rows_of(grey)), *grey.shape, rng.choice([997, 8192, 1 << 20]))
        for grey in greys
    ]
    results, routes = outcomes(kernels(pixel_config()), files)
    for number, (result, grey) in enumerate(zip(results, greys, strict=True)):
        assert_same_bits(result[..., 0], grey, number)
    assert routes.keys() <= {"gpu: PNG", "cpu: PNG"}
    assert routes["gpu: PNG"] > 0.9 * count


def test_tiny_blocks_go_to_the_cpu(kernels):
    grey, packer = content(np.random.default_rng(1), 3000).reshape(100, 30), zlib.compressobj()
    parts = [packer.compress(rows_of(row[None])) + packer.flush(zlib.Z_SYNC_FLUSH) for row in grey]
    data = png_of(b"".join(parts) + packer.flush(), *grey.shape)
    (result,), routes = outcomes(kernels(pixel_config()), [data])
    assert routes == {"cpu: PNG": 1}
    assert_same_bits(result[..., 0], grey)


def fixed_block(*tokens, rows):
    """A stream in the fixed code. A token is a symbol, or that with a distance's and its extra."""
    bits = "110"
    for token in (*tokens, 256):
        symbol, *distance = token if isinstance(token, tuple) else [token]
        if symbol < 256:
            bits += f"{0x30 + symbol:08b}" if symbol < 144 else f"{symbol + 256:09b}"
        else:
            bits += f"{symbol - 256:07b}" if symbol < 280 else f"{symbol - 88:08b}"
        if distance:
            bits += f"{distance[0]:05b}{distance[1][::-1]}"
    body = int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")
    return b"\x78\x01" + body + struct.pack(">I", zlib.adler32(rows))


def test_the_furthest_distance(kernels):
    """zlib's encoder never reaches it."""
    past = b"\0" + np.random.default_rng(2).bytes(32767)
    stream = fixed_block(*past, (285, 29, "1" * 13), rows=(rows := past + past[:258]))
    assert zlib.decompress(stream) == rows
    (result,), routes = outcomes(kernels(pixel_config()), [png_of(stream, 1, len(rows) - 1)])
    assert routes == {"gpu: PNG": 1}
    assert result[..., 0].tobytes() == rows[1:]


ROW = b"\0\7\7\7\7"
VALID = fixed_block(0, 7, (257, 0, ""), rows=ROW)
FAULTS = {
    "a distance before the start": fixed_block(0, 7, (257, 2, ""), rows=ROW),
    "a distance with no meaning": fixed_block(0, 7, (257, 30, ""), rows=ROW),
    "a length with no meaning": fixed_block(0, 7, (286, 0, ""), rows=ROW),
    "too few bytes": fixed_block(0, 7, 7, 7, rows=ROW[:4]),
    "too many bytes": fixed_block(0, 7, (285, 0, ""), rows=b"\0" + b"\7" * 259),
    "another checksum": fixed_block(0, 8, (257, 0, ""), rows=ROW),
    "a cut checksum": VALID[:-1],
    "no such filter": fixed_block(5, 7, (257, 0, ""), rows=b"\5" + ROW[1:]),
    "a dictionary": b"\x78\x20" + VALID[2:],
    "a wrong header": b"\x78\x02" + VALID[2:],
    "no such kind of block": VALID[:2] + bytes([VALID[2] | 4]) + VALID[3:],
    "no last block": VALID[:2] + bytes([VALID[2] & 254]) + VALID[3:],
    "a stored length that disagrees": zlib.compress(ROW, 0).replace(b"\xfa\xff", b"\xfb\xff"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_cpu_judges_what_is_out_of_order(kernels, fault):
    files = [png_of(stream, 1, 4) for stream in (VALID, FAULTS[fault], VALID)]
    results, routes = outcomes(kernels(pixel_config()), files)
    assert routes == {"gpu: PNG": 2, "cpu: damaged": 1}
    np.testing.assert_equal(results, outcomes(vispipe.Pipeline(pixel_config(), "cpu"), files)[0])
