"""The native codecs against Pillow, on valid and on damaged files. They also run under sanitizers.

VISPIPE_FUZZ_BATCHES sets the length of the run.
"""

import io
import itertools
import os
import struct
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageOps, features
from support import assert_same_bits, encode, image_maker, jpeg_maker, noise, pick, public_files

from vispipe.base import _native
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.config.model import Input
from vispipe.decode.image import codecs, common, pictures
from vispipe.inputs import orientation

pytestmark = pytest.mark.skipif(
    not all(codecs.LIBWEBP.addresses() + codecs.LIBAVIF.addresses()) or not features.check("avif"),
    reason="other wheels may not export the functions",
)

SEEDS = range(int(os.environ.get("VISPIPE_FUZZ_BATCHES", 2)))
MAX_PIXELS = 1 << 20
POLICIES = [
    Input(orientation=turned, alpha=blended, max_pixels=MAX_PIXELS)
    for turned, blended in [
        (True, "drop"),
        (True, (255, 7, 100)),
        (False, "drop"),
        ("tiff", "refuse"),
        ("torchvision", "torchvision"),
        ("torchcodec", "checkerboard"),
        ("files", "pil"),
    ]
]


def any_pixels(rng, channels, longest=40):
    """Noise, runs or one colour, which give LZW short strings, long ones and overlapping ones."""
    height, width = rng.integers(1, longest, 2)
    levels = rng.choice([1, 3, 256])
    pixels = rng.integers(levels, size=(height, width, channels)) * 85 % 256
    pixels = pixels.repeat(rng.choice([1, 9]), axis=1)[:, :width].astype(np.uint8)
    return pixels[..., 0] if channels == 1 else pixels


def xmp(turn):
    return f'<x tiff:Orientation="{turn}"/>'.encode()


def any_metadata(rng):
    first, second = rng.integers(1, 9, 2).tolist()
    options = {"exif": jpeg_maker.exif(first), "xmp": xmp(second), "icc_profile": b"odd"}
    return {key: value for key, value in options.items() if rng.random() < 0.5}


def any_webp(rng, longest=40):
    pixels = any_pixels(rng, rng.choice([3, 4]), longest)
    return encode(pixels, "WEBP", lossless=rng.random() < 0.5, method=0, **any_metadata(rng))


def any_avif(rng, longest=40):
    options = {
        "subsampling": str(rng.choice(["4:2:0", "4:2:2", "4:4:4"])),
        "range": str(rng.choice(["full", "limited"])),
        "alpha_premultiplied": rng.random() < 0.3,
    }
    pixels = any_pixels(rng, rng.choice([3, 4]), longest)
    return encode(pixels, "AVIF", speed=10, max_threads=1, **options, **any_metadata(rng))


def any_gif(rng, longest=40):
    colours = int(rng.choice([2, 5, 256]))
    image = Image.fromarray((any_pixels(rng, 1, longest).astype(int) % colours).astype(np.uint8))
    image.putpalette(rng.bytes(3 * colours))
    extras = {
        "transparency": 0,
        "background": 1,
        "comment": b"c" * 300,
        "loop": 0,
        "include_color_table": True,
    }
    options = {key: value for key, value in extras.items() if rng.random() < 0.4}
    return encode(image, "GIF", interlace=rng.random() < 0.5, **options)


def any_tiff(rng, longest=40):
    pixels = any_pixels(rng, rng.choice([1, 3, 4]), longest)
    first, second = rng.integers(1, 9, 2).tolist()
    if pixels.shape[2:] == (3,) and pixels.size < 9999 and rng.random() < 0.4:
        return image_maker.tiff(pixels, 2, ">", deflate=rng.random() < 0.5, tags={274: [first]})
    compression = str(rng.choice(["raw", "tiff_lzw", "tiff_lzw", "tiff_adobe_deflate"]))
    extras = {274: first, 700: xmp(second), 278: int(rng.integers(1, 50)), 305: "a program"}
    if compression != "raw":
        extras[317] = 2  # the predictor
    tags = {tag: value for tag, value in extras.items() if rng.random() < 0.5}
    return encode(pixels, "TIFF", compression=compression, tiffinfo=tags, dpi=(72, 72))


MAKERS = [any_webp, any_avif, any_gif, any_tiff]


def damaged(rng, data):
    """Cut the file, or change a few of its bytes. A TIFF may have its header at its end."""
    if rng.random() < 0.1:
        return data[: rng.integers(len(data))]
    changed = bytearray(data)
    for _ in range(pick(rng, [1, 1, 2, 4])):
        at = int(rng.integers(min(len(data), pick(rng, [50, 300, len(data)]))))
        at = ~at if rng.random() < 0.3 else at
        changed[at] = pick(rng, [changed[at] ^ 1 << rng.integers(8), rng.integers(6), 255])
    return bytes(changed)


def by_pillow(data, policy):
    """The pixels or the error that the file has without the native codecs."""
    with mock.patch.object(common, "decode", return_value=None):
        return attempt(pictures.decode, data, policy)


def is_decoded_rightly(data, policy):
    """Return whether native code decodes the file, having checked what it and the probe say."""
    table = Table([data])
    left, _ = _native.probe(table.cells, [data], orientation.counted(policy), -1, MAX_PIXELS, 1)
    pixels = common.decode(data, policy)
    if pixels is None and left:
        return False
    expected = by_pillow(data, policy)
    if isinstance(expected, InputError):
        assert pixels is None, (expected, data)
        return False
    assert tuple(table.size[0]) == expected.shape[:2], data
    if pixels is not None:
        assert np.array_equal(pixels, expected), data
    return pixels is not None


def upright_rgb(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", MAKERS)
def test_common_files_have_pillows_pixels_under_every_policy(make, seed):
    rng = np.random.default_rng(seed)
    for longest in [40] * 14 + [300] * 2:
        data = make(rng, longest)
        assert_same_bits(common.decode(data, Input()), upright_rgb(data))
        assert sum(is_decoded_rightly(data, policy) for policy in POLICIES) >= len(POLICIES) - 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", MAKERS)
def test_a_damaged_file_has_pillows_pixels_or_is_left_to_it(make, seed):
    rng = np.random.default_rng(seed)
    files = [damaged(rng, data) for data in (make(rng) for _ in range(10)) for _ in range(60)]
    decoded = sum(map(is_decoded_rightly, files, itertools.cycle(POLICIES)))
    assert 30 < decoded < len(files) - 30


def test_other_writers_files():
    paths = [public_files(f"images/**/*.{suffix}") for suffix in ("gif", "tiff", "webp", "avif")]
    files = [path.read_bytes() for path in itertools.chain(*paths)]
    assert sum(is_decoded_rightly(data, policy) for data in files for policy in POLICIES[:2])


def gif_of(codes, literal_bits, width, height, palette):
    """A GIF of these (code, width in bits), with a palette of 2 ** literal_bits colours."""
    digits = [code >> bit & 1 for code, bits in codes for bit in range(bits)]
    stream = np.packbits(digits, bitorder="little").tobytes()
    blocks = [stream[at : at + 255] for at in range(0, len(stream), 255)]
    screen = struct.pack("<HHBxx", width, height, 0x80 | literal_bits - 1)
    frame = struct.pack("<4xHHxB", width, height, literal_bits)
    body = b"".join(bytes([len(block)]) + block for block in blocks)
    return b"GIF89a" + screen + palette + b"," + frame + body + b"\0;"


@pytest.mark.parametrize("literal_bits", range(2, 9))
@pytest.mark.parametrize("starts_clear", [False, True])
def test_a_gif_with_narrow_codes_that_goes_on_with_a_full_table(literal_bits, starts_clear):
    """Pillow writes neither. Any literal or entry of the table is a valid code."""
    rng, clear = np.random.default_rng(literal_bits), 1 << literal_bits
    codes = [(clear, literal_bits + 1)] if starts_clear else []
    lengths, total = {}, 0
    for count in range(4500):
        newest = min(clear + 1 + count, 4095)
        choices = [rng.integers(clear), rng.integers(clear + 1, newest + 1), newest]
        code = int(pick(rng, choices))
        code = 0 if code == clear + 1 else code
        codes.append((code, newest.bit_length()))
        total += lengths.get(code, 1)
        lengths.setdefault(newest + 1, lengths.get(code, 1) + 1)
    data = gif_of(codes, literal_bits, 50, total // 50, rng.bytes(3 * clear))
    assert_same_bits(common.decode(data, Input()), upright_rgb(data))


@pytest.mark.parametrize("turn", range(1, 9))
def test_an_avifs_rotation_and_mirroring(turn):
    data = encode(noise(np.random.default_rng(0), 6, 10), "AVIF", exif=jpeg_maker.exif(turn))
    variants = [data]
    if (at := data.find(b"imir")) > 0:  # the writer uses only some of the pairs
        variants.append(data[: at + 4] + bytes([data[at + 4] ^ 1]) + data[at + 5 :])
    for variant in variants:
        assert_same_bits(common.decode(variant, Input()), upright_rgb(variant))


@pytest.mark.parametrize(
    ("kind", "options"), [("AVIF", {"speed": 10}), ("TIFF", {"compression": "tiff_lzw"})]
)
def test_threads_change_no_pixel(kind, options):
    data = encode(noise(np.random.default_rng(0), 400, 500), kind, **options)
    for threads in (1, 4):
        pixels, _ = _native.decode_common(data, orientation.Metadata.NONE, MAX_PIXELS, threads)
        assert_same_bits(pixels, upright_rgb(data))


@pytest.mark.parametrize("channels", [3, 4])
def test_a_large_webp_is_the_same_with_a_second_thread(channels):
    small = np.random.default_rng(0).integers(256, size=(128, 128, channels), dtype=np.uint8)
    data = encode(small.repeat(8, axis=0).repeat(8, axis=1), "WEBP", method=0)
    pixels, _ = _native.decode_common(data, orientation.Metadata.NONE, MAX_PIXELS, 2)
    assert_same_bits(pixels, np.asarray(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "GIF", "TIFF"])
def test_a_file_beyond_the_limit_is_not_decoded(kind):
    data = encode(noise(np.random.default_rng(0), 10, 20), kind)
    assert common.decode(data, Input(max_pixels=200)) is not None
    assert common.decode(data, Input(max_pixels=199)) is None


@pytest.mark.parametrize("kind", ["WEBP", "AVIF"])
def test_without_the_libraries_pillow_gives_the_same(kind):
    data = encode(noise(np.random.default_rng(0), 10, 20), kind, lossless=True)
    addresses = codecs.LIBWEBP.addresses(), codecs.LIBAVIF.addresses()
    _native.use_codecs(*([0] * len(library) for library in addresses))
    try:
        assert common.decode(data, Input()) is None
        assert_same_bits(pictures.decode(data, Input()), upright_rgb(data))
    finally:
        _native.use_codecs(*addresses)


def test_a_webp_animation_is_left_to_pillow():
    first, second = (Image.new("RGB", (9, 9), colour) for colour in ("red", "blue"))
    data = encode(first, "WEBP", save_all=True, append_images=[second])
    assert common.decode(data, Input()) is None


def test_strips_that_share_their_bytes_are_left_to_pillow():
    """Each would be read again, so the work would not be bounded by the file's size."""
    row = noise(np.random.default_rng(0), 1, 300)
    strips = {257: [50], 273: [8] * 50, 278: [1], 279: [row.size] * 50}
    assert common.decode(image_maker.tiff(row, 2), Input()) is not None
    assert common.decode(image_maker.tiff(row, 2, tags=strips), Input()) is None
