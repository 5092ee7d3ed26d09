"""The GPU's inflating, on the streams of many encoders and on streams that are written by hand."""

import struct
import zlib

import deflate
import numpy as np
import pytest
from support import assert_same_bits, deflate_maker, outcomes, pixel_config, png_maker
from support.image_maker import png_chunk

import vispipe

SEGMENT_BITS = 248 * 17 * 32  # as in kernels/png/records.cuh
STRIDE = 512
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


def assert_decoded(kernels, cases):
    """The GPU itself inflates each stream. A case has that and its rows, of STRIDE bytes each."""
    files = [png_of(stream, len(rows) // STRIDE, STRIDE - 1) for stream, rows in cases]
    results, routes = outcomes(kernels(pixel_config()), files)
    assert routes == {"gpu: PNG": len(files)}
    for result, (stream, rows) in zip(results, cases, strict=True):
        assert zlib.decompress(stream) == rows == rows_of(result[..., 0])


def residuals(rng, height):
    """Rows whose bytes are near zero."""
    return rows_of(rng.laplace(0, 5, (height, STRIDE - 1)).astype(int).astype(np.uint8))


def noise(rng, height):
    return rows_of(rng.integers(256, size=(height, STRIDE - 1), dtype=np.uint8))


def padded(rows):
    return rows + bytes(-len(rows) % STRIDE)


def literal_stream(rows):
    return deflate_maker.stream_of(deflate_maker.literal_block(rows), rows)


def fixed_stream(*tokens, rows):
    return deflate_maker.stream_of(deflate_maker.fixed_block(*tokens), rows)


def test_segments_find_their_own_codes(kernels):
    """One after the other, so many blocks would be too slow for the GPU."""
    rows, packer = residuals(np.random.default_rng(3), 240), zlib.compressobj()
    parts = [
        packer.compress(rows[at : at + 2000]) + packer.flush(zlib.Z_SYNC_FLUSH)
        for at in range(0, len(rows), 2000)
    ]
    assert_decoded(kernels, [(b"".join(parts) + packer.flush(), rows)])


def test_one_block_may_fill_many_segments(kernels):
    rows = noise(np.random.default_rng(4), 80)
    assert_decoded(kernels, [(literal_stream(rows), rows), (fixed_stream(*rows, rows=rows), rows)])


def test_noise_in_a_code_that_never_falls_into_step(kernels):
    """Without their top bit the bytes never look like one of the longer codes, from any bit."""
    rows = noise(np.random.default_rng(8), kernels.count(shim=400, cpu=0, cuda=2000))
    rows = bytes(byte & 127 for byte in rows)
    blocks = [
        deflate_maker.literal_block(
            rows[at:][:30_000], at + 30_000 >= len(rows), deflate_maker.FLAT
        )
        for at in range(0, len(rows), 30_000)
    ]
    assert_decoded(kernels, [(deflate_maker.stream_of("".join(blocks), rows), rows)])


def test_blocks_may_meet_anywhere_near_the_end_of_a_segment(kernels):
    """The offsets put a block's end, the next header or its last bits before, on and after that."""
    rng = np.random.default_rng(5)
    start, rest = residuals(rng, 44), residuals(rng, 3)
    taken = 16 + len(deflate_maker.literal_block(start))
    header = len(deflate_maker.literal_block(b"")) - 10
    offsets = [-4400, -header - 4, -header + 4, -4, 0, 4, 12]
    cases = []
    for offset in offsets if kernels.is_emulated else range(-4800, 600, 12):
        first = start + bytes((SEGMENT_BITS + offset - taken) // 4)  # a zero takes four bits
        second = bytes(-len(first) % STRIDE) + rest
        bits, rows = deflate_maker.literal_block(first, is_final=False), first + second
        for following in deflate_maker.literal_block(second), deflate_maker.fixed_block(*second):
            cases.append((deflate_maker.stream_of(bits + following, rows), rows))
    assert_decoded(kernels, cases)


def test_data_that_looks_like_a_header_changes_nothing(kernels):
    rng = np.random.default_rng(6)
    decoy = zlib.compress(residuals(rng, 20))[2:100]
    stored = padded(b"\0" + decoy) + residuals(rng, 80)
    decoy_bits = "".join(f"{byte:08b}"[::-1] for byte in decoy)
    coded = padded(b"\0" + deflate_maker.literals_of(decoy_bits)) + residuals(rng, 120)
    assert decoy_bits[:-10] in deflate_maker.literal_block(coded)
    assert_decoded(kernels, [(zlib.compress(stored, 0), stored), (literal_stream(coded), coded)])


@pytest.mark.parametrize("height", [1, 62])
def test_copies_of_copies_reach_back_through_every_span(kernels, height):
    rows = residuals(np.random.default_rng(7), height) * (900 // height)
    assert_decoded(kernels, [(zlib.compress(rows), rows)])


def test_the_furthest_distance(kernels):
    """zlib's encoder never reaches it. A match runs across the start of the second span."""
    past = noise(np.random.default_rng(2), 64)
    rows = past * 4 + past[:STRIDE]
    matches, literals = divmod(len(rows) - len(past), 258)
    tokens = [*past, *[(285, 29, "1" * 13)] * matches, *rows[len(rows) - literals :]]
    assert_decoded(kernels, [(fixed_stream(*tokens, rows=rows), rows)])


def test_damage_in_any_segment_fails_alone(kernels):
    rng = np.random.default_rng(9)
    rows = residuals(rng, 70) + bytes(200 * STRIDE) + residuals(rng, 40)
    streams = [stream := zlib.compress(rows), stream[:20_000], stream[:17_000] + stream[18_000:]]
    for at in rng.integers(len(stream), size=kernels.count(shim=3, cpu=0, cuda=200)):
        streams.append(stream[:at] + bytes([stream[at] ^ 16]) + stream[at + 1 :])
    files = [png_of(stream, len(rows) // STRIDE, STRIDE - 1) for stream in streams]
    results, routes = outcomes(kernels(pixel_config()), files)
    assert routes["gpu: PNG"] == 1
    np.testing.assert_equal(results, outcomes(vispipe.Pipeline(pixel_config(), "cpu"), files)[0])


ROW = b"\0\7\7\7\7"
VALID = fixed_stream(0, 7, (257, 0, ""), rows=ROW)
FAULTS = {
    "a distance before the start": fixed_stream(0, 7, (257, 2, ""), rows=ROW),
    "a distance with no meaning": fixed_stream(0, 7, (257, 30, ""), rows=ROW),
    "a length with no meaning": fixed_stream(0, 7, (286, 0, ""), rows=ROW),
    "too few bytes": fixed_stream(0, 7, 7, 7, rows=ROW[:4]),
    "too many bytes": fixed_stream(0, 7, (285, 0, ""), rows=b"\0" + b"\7" * 259),
    "another checksum": fixed_stream(0, 8, (257, 0, ""), rows=ROW),
    "a cut checksum": VALID[:-1],
    "no such filter": fixed_stream(5, 7, (257, 0, ""), rows=b"\5" + ROW[1:]),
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
