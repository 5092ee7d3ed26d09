"""The native parsers, on valid and on damaged bytes. They also run under the sanitizers.

VISPIPE_FUZZ_BATCHES sets the length of the run.
"""

import ctypes
import io
import os
import struct

import numpy as np
import pytest
from PIL import Image
from support import (
    encode,
    image_maker,
    jpeg_maker,
    noise,
    on_cpu,
    pixel_config,
    png_maker,
    progressive_maker,
    webp_maker,
)

import vispipe
from vispipe.backends.cuda.decoders import DECODERS
from vispipe.base import _native
from vispipe.base._native import Kind
from vispipe.base.table import Table
from vispipe.config.model import Input
from vispipe.config.reader import load
from vispipe.decode.image import pictures
from vispipe.inputs import orientation
from vispipe.plan.plan import Plan

SEEDS = range(int(os.environ.get("VISPIPE_FUZZ_BATCHES", 4)))
CLIP = Plan(load("clip"))


def damaged(rng, data, reach):
    """Return bytes that are cut, or changed within the first `reach`."""
    if rng.random() < 0.3:
        return data[: rng.integers(min(reach, len(data)))]
    changed = np.frombuffer(data, np.uint8).copy()
    offsets = rng.integers(min(reach, len(changed)), size=rng.integers(1, 4))
    changed[offsets] = rng.choice(
        [0, 1, 2, 0x11, 0xC0, 0xDA, 0xE1, 0xFF, rng.integers(256)], len(offsets)
    )
    return changed.tobytes()


def any_jpeg(rng):
    return jpeg_maker.turned(jpeg_maker.any_file(rng, 40), int(rng.integers(1, 9)))


def any_progressive(rng):
    return jpeg_maker.turned(progressive_maker.any_file(rng, 40), int(rng.integers(1, 9)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("make", "mutated", "kind"),
    [
        (any_jpeg, jpeg_maker.mutated, Kind.SEQUENTIAL_JPEG),
        (any_progressive, jpeg_maker.mutated, Kind.PROGRESSIVE_JPEG),
        (png_maker.made, png_maker.mutated, Kind.PNG),
        (webp_maker.any_file, webp_maker.mutated, Kind.LOSSY_WEBP),
    ],
)
def test_headers_agree_with_the_cpus_decoder_and_give_records(seed, make, mutated, kind):
    rng = np.random.default_rng(seed)
    valid = [make(rng) for _ in range(8)]
    files = valid + [damaged(rng, data, 300) for data in valid for _ in range(200)]
    files += [mutated(rng, data) for data in valid for _ in range(40)]
    table = Table(files)
    policy = Input(orientation=[True, "torchvision", "torchcodec"][seed % 3])
    left, _details = _native.probe(
        table.cells, files, orientation.counted(policy), 0xABCDEF, 1 << 20, 3
    )
    sized = sorted(set(range(len(files))) - set(left))
    assert (sized[:8], len(left) > 300) == (list(range(8)), True)
    for row in sized:
        height, width, turn = pictures.stored_size(files[row], policy)
        assert table.size[row].tolist() == [height, width][:: -1 if turn > 4 else 1]

    table.size[left] = 0
    CLIP.batches.planner.fill(table)
    rows = [row for row in sized if row not in table.errors and table.kind[row] == kind.value]
    decoder, memory = DECODERS[kind.value].native, []

    def reserve(size):
        memory.append(np.empty(size, np.uint8))
        return memory[-1].ctypes.data, 0

    places, resized = np.empty((len(rows), 4), np.int64), np.empty((len(files), 1, 4), np.int64)
    _, _, used, _ = decoder.pack(table.cells, rows, [0] * (len(rows) + 1), 0, places, reserve)
    assert used <= sum(decoder.scratch_bytes(table.cells, rows))
    assert _native.pack_resizes(table.cells, rows, places, False, used, resized, reserve, int)
    if kind is Kind.PNG:
        whole = [_native.decode_png(files[row], 0xABCDEF) is not None for row in rows]
        assert all(whole[:8]) and not all(whole)


def indexes_of(files, threads):
    """The host's index of each progressive JPEG among the files, with zeros for the gaps."""
    table = Table(files)
    _left, _details = _native.probe(table.cells, files, orientation.counted(Input()), 0, 1 << 20, 1)
    rows = np.flatnonzero(table.kind == Kind.PROGRESSIVE_JPEG.value).tolist()
    costs = np.empty((len(rows), 4), np.int64)
    _native.jpeg_index_costs(table.cells, rows, costs)
    target = np.zeros(costs[:, -1].sum(), np.uint8)
    _native.index_jpegs(table.cells, rows, target, threads)
    return [part.tobytes() for part in np.split(target, costs[:-1, -1].cumsum())]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_progressive_file_gets_one_index_however_its_scans_are_shared(seed):
    rng = np.random.default_rng(seed)
    large = encode(jpeg_maker.PHOTO, "JPEG", quality=98, progressive=True)
    files = [large, *(jpeg_maker.with_damaged_scan(rng, large) for _ in range(12))]
    for data in (any_progressive(rng) for _ in range(4)):
        files += [data, *(jpeg_maker.with_damaged_scan(rng, data) for _ in range(60))]
    in_turn = indexes_of(files, 1)
    assert len(set(in_turn)) > 50
    assert indexes_of(files, 64) == in_turn  # each scan of a large file has a thread


@pytest.mark.parametrize("seed", SEEDS)
def test_orientations_equal_pillows_and_damage_gives_one(seed):
    rng = np.random.default_rng(seed)
    for turn in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[rng.integers(2)]
        exif.update({271: "a maker", 274: turn, 305: "x" * rng.integers(40)})
        data, xmp = exif.tobytes(), f'<a tiff:Orientation tiff:Orientation="{turn}"/>'.encode()
        assert orientation.read(data, None) == orientation.read(None, xmp) == turn
        orientations = {
            orientation.read(damaged(rng, data, 99), damaged(rng, xmp, 99)) for _ in range(300)
        }
        assert {turn} <= orientations <= set(range(1, 9))


@pytest.mark.parametrize("seed", SEEDS)
def test_gathering_equals_joining(seed):
    rng, copies = np.random.default_rng(seed), []
    parts = [rng.bytes(size) for size in rng.choice([0, 1, 17, 4096, 700_001], 40)]
    spans = np.array([(_native.address_of(part), len(part)) for part in parts]).tobytes()
    *offsets, total = _native.lay_out(spans, 0)
    start, size = sorted(rng.integers(1, total // 2, 2).tolist())
    staged = np.zeros(size, np.uint8)
    copy = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 4)(
        lambda target, source, count, stream: (
            copies.append((target, ctypes.string_at(source, count))) or 0
        )
    )
    address = ctypes.cast(copy, ctypes.c_void_p).value
    assert _native.upload(spans, start, size, staged.ctypes.data, start, address, 0, 4) == 0
    joined = b"".join(part + bytes(-len(part) % 16) for part in parts)
    assert b"".join(data for _, data in copies) == joined[start : start + size]
    assert all(data == joined[target : target + len(data)] for target, data in copies)
    assert offsets[1] == len(parts[0]) + -len(parts[0]) % 16


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "LA"])
def test_a_png_whose_stream_ends_early_is_truncated(mode):
    pixels = noise(np.random.default_rng(0), 20, 9)
    pixels[-3:] = 0  # a valid file that ends in black looks just the same
    data = encode(Image.fromarray(pixels).convert(mode), "PNG")
    assert on_cpu(pixel_config(), [data]).shape == (1, 20, 9, 3)
    header = image_maker.png_chunk(b"IHDR", struct.pack(">II", 9, 21) + data[24:29])
    taller = data[:8] + header + data[33:]
    for item in (taller, Image.open(io.BytesIO(taller))):
        with pytest.raises(vispipe.InputError, match="the PNG data is truncated"):
            on_cpu(pixel_config(), [item])
