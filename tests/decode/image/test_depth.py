"""Samples that are deeper than 8 bits, signed or floating-point, and `[input] range`."""

import contextlib
import io
import itertools
import struct
import zlib
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, image_maker, on_cpu, outcomes, pixel_config
from support.image_maker import png_chunk

import vispipe

RNG = np.random.default_rng(0)
TWELVE = RNG.integers(-300, 4400, (18, 20, 3)).clip(0, 4095).astype(np.uint16)
GREY = TWELVE[..., :1]
BLACK_IS_ZERO, RGB = 1, 2


def rgb(samples):
    return np.broadcast_to(samples, (*samples.shape[:2], 3)).astype(np.uint8)


def nearest_levels(samples, low, high):
    def level(sample):
        exact = (Fraction(sample) - Fraction(low)) * 255 / (Fraction(high) - Fraction(low))
        return min(max(round(exact), 0), 255)

    return rgb(np.reshape([level(sample) for sample in samples.ravel().tolist()], samples.shape))


def tiff(samples, *arguments, **options):
    kind = RGB if samples.shape[2] > 2 else BLACK_IS_ZERO
    return image_maker.tiff(samples, kind, *arguments, **options)


def netpbm(samples, top):
    head = f"P{5 if samples.shape[2] == 1 else 6} {samples.shape[1]} {len(samples)} {top}\n"
    return head.encode() + samples.astype(">u2").tobytes()


def sgi(samples, is_packed):
    height, width, bands = samples.shape
    head = struct.pack(">HBB4H", 474, is_packed, 2, 2 + (bands > 1), width, height, bands)
    rows = samples[::-1].transpose(2, 0, 1).reshape(-1, width).astype(">u2")
    if not is_packed:
        return head.ljust(512, b"\0") + rows.tobytes()
    runs = [struct.pack(">H", 0x80 | width) + row.tobytes() + bytes(2) for row in rows]
    starts = 512 + 8 * len(runs) + len(runs[0]) * np.arange(len(runs))
    tables = struct.pack(f">{2 * len(runs)}I", *starts, *map(len, runs))
    return b"".join([head.ljust(512, b"\0"), tables, *runs])


def unlabelled_files(samples):
    """Each format's file of these u16 samples, with no word on their depth."""
    with_alpha = np.dstack([samples, np.full_like(samples[..., :1], 65535)])
    files = [
        image_maker.png(samples, 16),
        image_maker.png(with_alpha, 16),
        tiff(samples),
        tiff(samples, ">", planar=True, deflate=True),
        tiff(with_alpha, ">", tags={338: [2]}),
        tiff(samples, tags={281: [65535]}),
        netpbm(samples, 65535),
        sgi(samples, False),
        sgi(samples, True),
    ]
    if samples.shape[2] == 1:
        files.append(encode(samples[..., 0].copy(), "JPEG2000"))
    return files


def forms(*files):
    """Each file's bytes, and its opened image if Pillow has one."""
    for data in files:
        yield data
        with contextlib.suppress(OSError):
            yield Image.open(io.BytesIO(data))


def assert_all_give(expected, items, **policy):
    for number, result in enumerate(on_cpu(pixel_config(**policy), list(items))):
        assert_same_bits(result, expected, number)


def causes(items, **policy):
    with vispipe.Pipeline(pixel_config(**policy), "cpu") as pipe:
        batch = pipe(list(items), on_error="skip")
    assert not len(batch.indices)
    return {error.cause for error in batch.errors.values()}


@pytest.mark.parametrize("samples", [GREY, TWELVE], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 12, 14])
def test_few_bits_in_16_need_a_range(samples, bits):
    samples = (samples.astype(int) * (2**bits - 1) // 4095).astype(np.uint16)
    images = [Image.fromarray(samples[..., 0].copy())] * (samples.shape[2] == 1)
    files = unlabelled_files(samples)
    (cause,) = causes([*forms(*files), *images])
    assert f"set [input] range, such as [0, {2**bits - 1}]" in cause
    for low, high in (0, 2**bits - 1), (-51, 200.5), (0, 65535):
        expected = nearest_levels(samples, low, high)
        assert_all_give(expected, [*forms(*files), *images], range=[low, high])


@pytest.mark.parametrize("samples", [GREY, TWELVE], ids=["grey", "colour"])
def test_black_and_15_bits_give_the_high_byte(samples):
    bright = samples.copy()
    bright[3, 4, 0] = 1 << 14
    for stored in bright, 0 * samples:
        assert_all_give(rgb(stored >> 8), forms(*unlabelled_files(stored)))


def test_every_back_end_has_the_rule(build):
    files = [image_maker.png(samples, 16) for samples in (GREY, TWELVE)]
    refused, _ = outcomes(build(pixel_config()), files)
    assert all("[input] range" in cause for cause in refused)
    results, _ = outcomes(build(pixel_config(range=[0, 4095])), files)
    for result, samples in zip(results, (GREY, TWELVE), strict=True):
        assert_same_bits(result, nearest_levels(samples, 0, 4095))


def with_sbit(samples, bits):
    return image_maker.png(samples, 16, png_chunk(b"sBIT", bytes([bits] * samples.shape[2])))


@pytest.mark.parametrize("samples", [GREY, TWELVE], ids=["grey", "colour"])
@pytest.mark.parametrize("dimming", [1, 20])
def test_a_stated_depth_is_honoured(samples, dimming):
    samples = samples // dimming
    multiplied = np.rint(samples / 4095 * 65535).astype(np.uint16)
    scaled = [multiplied, samples << 4, samples << 4 | samples >> 8]
    files = [with_sbit(stored, 12) for stored in (samples, *scaled)]
    files += [with_sbit(multiplied, 16), netpbm(samples, 4095), tiff(samples, tags={281: [4095]})]
    assert_all_give(rgb(samples >> 4), forms(*files))


def test_a_range_overrules_a_stated_depth_and_spares_8_bits():
    files = with_sbit(GREY, 12), netpbm(GREY, 4095), tiff(GREY, tags={281: [4095]})
    assert_all_give(nearest_levels(GREY, 100, 900), forms(*files), range=[100, 900])
    shallow = rgb(TWELVE >> 4)
    files = [encode(shallow, kind) for kind in ("PNG", "TIFF", "PPM", "JPEG2000", "SGI")]
    assert_all_give(shallow, [*forms(*files), shallow], range=[100, 900])


def test_a_greatest_value_that_is_exceeded_states_nothing():
    (cause,) = causes(forms(tiff(GREY, tags={281: [255]})))
    assert "[input] range" in cause


@pytest.mark.parametrize("is_signed", [False, True])
def test_jpeg_2000_states_its_precision(is_signed):
    # The codestream holds samples less half their span, so a shallower one differs by an offset.
    data = bytearray(encode(GREY[..., 0] + (32768 - 2048), "JPEG2000", no_jp2=True))
    data[42] = 11 | is_signed << 7
    if is_signed:
        assert "no defined range" in causes(forms(bytes(data))).pop()
    else:
        assert_all_give(rgb(GREY >> 4), forms(bytes(data)))
    stored = GREY.astype(int) - 2048 * is_signed
    assert_all_give(nearest_levels(stored, -500, 1500), forms(bytes(data)), range=[-500, 1500])


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "f2", "f4", "f8"])
def test_a_range_makes_any_type_usable(dtype):
    low, high = {"i": (-100, 90), "u": (2**31, 2**32 - 1), "f": (-0.5, 1.25)}[dtype[0]]
    spread = (TWELVE / 4095 * 1.2 - 0.2) * (high - low) + low
    for samples in spread.astype(dtype), spread.astype(dtype)[..., :1]:
        layouts = itertools.product("<>", [False, True], [False, True])
        files = [tiff(samples, *layout) for layout in layouts]
        assert "[input] range" in causes(forms(*files)).pop()
        assert_all_give(nearest_levels(samples, low, high), forms(*files), range=[low, high])
    if dtype not in ("f2", "f8"):
        (loaded := Image.open(io.BytesIO(files[0]))).load()
        assert_all_give(nearest_levels(samples, low, high), [loaded], range=[low, high])


def test_floats_that_are_not_finite():
    image = Image.fromarray(np.float32([[np.nan, -np.inf, np.inf, 0.2]]))
    expected = rgb(np.uint8([[[0], [0], [255], [51]]]))
    assert_all_give(expected, [image, *forms(encode(image, "PPM"))], range=[0, 1])


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize(("dtype", "predictor"), [("u2", 2), ("i4", 2), ("f4", 2), ("f4", 3)])
def test_strips_with_a_predictor_as_libtiff_writes_them(dtype, predictor, compression):
    tags = {278: 5} | ({} if compression == "packbits" else {317: predictor})
    data = encode(GREY[..., 0].astype(dtype), "TIFF", compression=compression, tiffinfo=tags)
    assert_all_give(nearest_levels(GREY, 0, 4095), forms(data), range=[0, 4095])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("is_packed", [False, True])
def test_tiles_of_deep_colour(order, is_packed):
    padded = np.pad(TWELVE, [(0, 14), (0, 12), (0, 0)])
    tiles = [padded[top:, left:][:16, :16] for top in (0, 16) for left in (0, 16)]
    if is_packed:
        tiles = [np.diff(tile, axis=1, prepend=np.uint16(0)) for tile in tiles]
    pieces = [tile.astype(f"{order}u2").tobytes() for tile in tiles]
    pieces = list(map(zlib.compress, pieces)) if is_packed else pieces
    sizes = list(map(len, pieces))
    tags = {256: [20], 257: [18], 258: [16] * 3, 259: [8 if is_packed else 1], 277: [3]}
    tags |= {317: [2], 322: [16], 323: [16], 324: np.cumsum([8, *sizes[:-1]]).tolist(), 325: sizes}
    tags |= dict.fromkeys([273, 278, 279])
    body = np.frombuffer(b"".join(pieces), np.uint8).reshape(1, -1, 1)
    data = image_maker.tiff(body, RGB, order, tags=tags)
    assert_all_give(nearest_levels(TWELVE, 0, 4095), forms(data), range=[0, 4095])


@pytest.mark.parametrize("is_big", [False, True])
def test_a_later_page_of_a_stack(is_big):
    first, second = (Image.fromarray(TWELVE[..., band].copy()) for band in (1, 0))
    data = encode(first, "TIFF", save_all=True, append_images=[second], big_tiff=is_big)
    image = Image.open(io.BytesIO(data))
    image.seek(1)
    assert_all_give(nearest_levels(GREY, 0, 4095), [image], range=[0, 4095])


def test_missing_deep_samples_are_not_given_a_level():
    whole, half = (image_maker.png(samples, 16) for samples in (GREY, GREY[:9]))
    beyond_the_end = tiff(GREY, tags={273: [400]})
    for cause in causes(forms(whole[:33] + half[33:], beyond_the_end), range=[-100, 4095]):
        assert cause.endswith("data is truncated")


def test_a_transparent_colour_is_matched_in_all_its_bits():
    samples = np.uint16([[[1, 2, 3], [1, 2, 4], [255, 255, 255]]])
    data = image_maker.png(samples, 16, png_chunk(b"tRNS", struct.pack(">3H", 1, 2, 3)))
    expected = np.uint8([[[9, 9, 9], [1, 2, 4], [255, 255, 255]]])
    assert_all_give(expected, forms(data), range=[0, 255], alpha=[9, 9, 9])


@pytest.mark.parametrize(
    "given", [[5, 5], [9, 1], [0], 4095, [0, "4095"], [0, np.inf], [np.nan, 1], [False, True]]
)
def test_a_range_that_means_nothing_is_refused(given):
    with pytest.raises(vispipe.ConfigError, match=r"\[input\]: key 'range'"):
        vispipe.Pipeline(pixel_config(range=given), "cpu")
