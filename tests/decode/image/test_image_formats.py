"""Each kind of file that trips up loaders, made here from pixels that are the right answer."""

import contextlib
import io
import itertools
import pickle
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, features
from support import (
    ROOT,
    assert_same_bits,
    encode,
    image_maker,
    jpeg_maker,
    noise,
    on_cpu,
    pillow_pixels,
    pixel_config,
)
from support.image_maker import png_chunk

import vispipe
from vispipe.decode.image.other_formats import gif, heif

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
PIXELS = noise(RNG, 10, 14)
DEEP = RNG.integers(-9000, 75000, (10, 14, 4)).clip(0, 65535).astype(np.uint16)
HIGH = (DEEP >> 8).astype(np.uint8)
BACKGROUND = (255, 7, 100)
GREY, RGB, CMYK, YCBCR = 1, 2, 5, 6
EXTRA_SAMPLES = 338
# An orientation of 6, then a resolution of the wrong type and a text that lies past the end.
DAMAGED_EXIF = b"Exif\0\0II*\0" + struct.pack(
    "<IHHHIIHHI4sHHII", 8, 4, 274, 3, 1, 6, 282, 2, 3, b"72", 305, 2, 20, 9999
)


@pytest.fixture
def read(tmp_path):
    """The pixels of a file, once its path, its bytes and its PIL image have agreed on them."""

    def read(data, **policy):
        path = tmp_path / "wrong extension.jpg"
        path.write_bytes(data)
        items = [path, data]
        # Some have no PIL image.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError, ValueError):
            items.append(Image.open(path))
        with vispipe.Pipeline(pixel_config(**policy), "cpu") as pipe:
            shapes = [entry["shapes"]["pixel_values"][1:] for entry in pipe.shapes(items)]
            first, *others = pipe(items)["pixel_values"]
        for image in items[2:]:
            image.close()
        for other in others:
            assert_same_bits(other, first)
        assert set(shapes) == {first.shape}
        return first

    return read


def cause_of(item, **policy):
    with pytest.raises(vispipe.InputError) as caught:
        on_cpu(pixel_config(**policy), [item])
    return caught.value.cause


def colour(samples):
    """RGB from grey or colour, with or without alpha."""
    return samples[..., :3] if samples.shape[2] > 2 else samples[..., :1].repeat(3, 2)


def pasted(samples):
    result, alpha = Image.new("RGB", samples.shape[1::-1], BACKGROUND), samples[..., -1]
    result.paste(Image.fromarray(colour(samples)), mask=Image.fromarray(alpha))
    return np.asarray(result)


def turned(pixels, turn):
    image = Image.fromarray(pixels)
    image.getexif()[274] = turn
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_and_tiff_give_the_high_byte(read, channels):
    deep, high, has_alpha = DEEP[..., :channels], HIGH[..., :channels], channels in (2, 4)
    files = [image_maker.png(deep, 16)]
    for order, planar, deflate in itertools.product("<>", [False, channels > 2], [False, True]):
        kind, tags = RGB if channels > 2 else GREY, {EXTRA_SAMPLES: [2]} if has_alpha else {}
        files.append(image_maker.tiff(deep, kind, order, planar, deflate, tags))
    for number, data in enumerate(files):
        assert_same_bits(read(data), colour(high), number)
        if has_alpha:
            assert_same_bits(read(data, alpha=BACKGROUND), pasted(high), number)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_white_is_zero(read, order, deflate):
    for stored in (DEEP[..., :1], HIGH[..., :1]):
        data = image_maker.tiff(stored, 0, order, deflate=deflate)
        assert_same_bits(read(data), colour(255 - HIGH[..., :1]))


@pytest.mark.parametrize(("magic", "channels"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_deep_netpbm(read, magic, channels):
    def file(samples, top):
        text = ("# a comment\n" + " ".join(map(str, samples.flat)) + "\n").encode()
        body = text if magic < "P5" else samples.astype(">u2").tobytes()
        return f"{magic}\n14 10\n{top}\n".encode() + body

    deep, high = DEEP[..., :channels], colour(HIGH[..., :channels])
    assert_same_bits(read(file(deep, 65535)), high)
    assert_same_bits(read(file(deep >> 6, 1023)), high)
    assert cause_of(file(deep, 65535)[:-40]) == "the PPM data is truncated"


def test_deep_jpeg_2000_is_right_or_refused(read):
    assert_same_bits(read(encode(DEEP[..., 0].copy(), "JPEG2000")), colour(HIGH[..., :1]))
    data = bytearray(encode(PIXELS, "JPEG2000", no_jp2=True))
    assert_same_bits(read(data), PIXELS)
    for depth, cause in [(15, "16-bit JPEG 2000"), (0x87, "signed samples"), (23, "24-bit")]:
        data[42:51:3] = [depth] * 3
        assert cause in cause_of(data)
        assert cause in cause_of(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("no_jp2", [False, True])
@pytest.mark.parametrize(
    "grid",
    [{}, {"tile_size": (8, 4)}, {"tile_size": (8, 8), "tile_offset": (2, 1), "offset": (3, 6)}],
)
def test_a_jpeg_2000_that_lacks_a_tile_is_refused(read, grid, no_jp2):
    data = encode(PIXELS, "JPEG2000", no_jp2=no_jp2, num_resolutions=1, **grid)
    assert_same_bits(read(data), PIXELS)
    last = data.rindex(b"\xff\x90\0\x0a")
    for cut in (data[: last + 2], data[:last] + b"\xff\xd9"):
        for item in (cut, Image.open(io.BytesIO(cut))):
            assert "JPEG" in cause_of(item)


def causes_of(data):
    return {cause_of(item) for item in (data, Image.open(io.BytesIO(data)))}


def tile_parts(states_count, lists_lengths=False, no_jp2=True):
    """The header of a JPEG 2000 of two tiles, and their parts in turn, each with one packet."""
    data = encode(PIXELS, "JPEG2000", no_jp2=no_jp2, num_resolutions=1, tile_size=(7, 10), plt=True)
    head, *tiles = data[:-2].split(b"\xff\x90\0\x0a")
    parts = {}
    for tile, tile_bytes in enumerate(tiles):
        lengths, packets = tile_bytes[13:16], io.BytesIO(tile_bytes[18:])
        assert tile_bytes[16:18] == b"\xff\x93"  # each of the three lengths takes one byte
        for index, length in enumerate(lengths):
            start = struct.pack(">HHHIBB", 0xFF90, 10, tile, 14 + length, index, 3 * states_count)
            parts[index, tile] = start + b"\xff\x93" + packets.read(length)
    if lists_lengths:
        head += b"\xff\x55\0\x16\0\x10"
        head += b"".join(struct.pack(">BH", key[1], len(parts[key])) for key in sorted(parts))
    if not no_jp2:
        box = head.index(b"jp2c")
        head = head[: box - 4] + bytes(4) + head[box:]  # it takes the rest of the file
    return head, [parts[key] for key in sorted(parts)]


@pytest.mark.parametrize("no_jp2", [False, True])
@pytest.mark.parametrize("told_by", [(True, False), (False, True)], ids=["count", "lengths"])
def test_a_jpeg_2000_that_lacks_a_part_of_a_tile_is_refused(read, told_by, no_jp2):
    head, parts = tile_parts(*told_by, no_jp2)
    assert_same_bits(read(b"".join([head, *parts, b"\xff\xd9"])), PIXELS)
    for lost in range(len(parts)):
        for kept in (parts[:lost], parts[:lost] + parts[lost + 1 :]):
            assert all("JPEG" in cause for cause in causes_of(b"".join([head, *kept, b"\xff\xd9"])))
    cut = b"".join([head, *parts[:-1], b"\xff\xd9"])
    assert causes_of(cut) == {"the JPEG 2000 data is truncated"}


@pytest.mark.parametrize("lost", [1, 2, 3, 20])
def test_a_jpeg_2000_that_ends_before_a_parts_length_is_refused(lost):
    head, parts = tile_parts(states_count=False)
    for count in range(1, len(parts) + 1):
        cut = b"".join([head, *parts[:count]])[:-lost] + b"\xff\xd9"
        assert all("JPEG" in cause for cause in causes_of(cut))


def test_a_valid_jpeg_2000_may_state_little_and_hold_anything(read):
    head, parts = tile_parts(states_count=False)
    open_ended = parts[-1][:6] + bytes(4) + parts[-1][10:]
    false_part = struct.pack(">HHHIBB", 0xFF90, 10, 0, 14, 7, 9)
    for pieces in [
        [*parts, b"\xff\xd9"],
        [*parts[:-1], open_ended, b"\xff\xd9"],
        [b"\xff\x64\0\x10\0\0", false_part, *parts, b"\xff\xd9"],  # in a comment
        [b"\xff\x30\xff\x64\0\x05\0\1a", *parts, b"\xff\xd9"],  # a marker with no length
        [*parts, b"\xff\xd9", false_part],
    ]:
        assert_same_bits(read(b"".join([head, *pieces])), PIXELS)


@pytest.mark.parametrize("lead", [b"", struct.pack("<3I", 0x3ADE68B1, 12, 0)], ids=["PCX", "DCX"])
@pytest.mark.parametrize("size", [(40, 30), (301, 290)])
def test_a_pcx_that_is_cut_in_its_palette_is_refused(read, size, lead):
    image = Image.fromarray(noise(RNG, *size)).quantize()
    data = lead + encode(np.asarray(image), "PCX")[:-768] + bytes(image.getpalette())
    assert_same_bits(read(data), np.asarray(image.convert("RGB")))
    # Pillow takes whatever lies 769 bytes before the end for a palette, if that is a 12.
    for lost in (1, 300, 768, len(data) - 769 - data.rindex(12, 0, -769)):
        if lost <= 768:
            assert causes_of(data[:-lost]) == {"the PCX data is truncated"}


def test_a_later_page_of_a_dcx():
    pages = [encode(page, "PCX") for page in (PIXELS, ~PIXELS)]
    data = struct.pack("<4I", 0x3ADE68B1, 16, 16 + len(pages[0]), 0) + b"".join(pages)
    image = Image.open(io.BytesIO(data))
    image.seek(1)
    assert_same_bits(on_cpu(pixel_config(), [data, image]), np.stack([PIXELS, ~PIXELS]))


@pytest.mark.parametrize("shape", [(1, 2), (40, 31)])
def test_a_grey_pcx_needs_no_palette(read, shape):
    grey = np.full(shape, 200, np.uint8)
    grey[-1, -1] = 12
    data = encode(grey, "PCX")
    for variant in (data, data[:-769], data[:-769] + b"\x1a" * 50):
        assert_same_bits(read(variant), colour(grey[..., None]))


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [1, 3])
def test_samples_with_no_range_are_refused(dtype, channels):
    data = image_maker.tiff(np.ones((2, 2, channels), dtype), RGB if channels == 3 else GREY)
    assert "no defined range" in cause_of(data)


def test_fits_is_read_in_8_bits_and_refused_in_its_signed_16(read):
    def file(samples):
        cards = ["SIMPLE  = T", f"BITPIX  = {8 * samples.itemsize}", "NAXIS   = 2"]
        cards += ["NAXIS1  = 14", "NAXIS2  = 10", "END"]
        header = "".join(card.ljust(80) for card in cards).ljust(2880)
        return header.encode() + samples[::-1].tobytes().ljust(2880, b"\0")

    assert_same_bits(read(file(HIGH[..., :1])), colour(HIGH[..., :1]))
    signed = file((DEEP[..., :1] ^ 0x8000).astype(">i2"))
    loaded = Image.open(io.BytesIO(signed))
    loaded.load()
    for item in (signed, Image.open(io.BytesIO(signed)), loaded):
        assert "FITS of more than 8 bits is not" in cause_of(item, range=[0, 9])


@pytest.mark.parametrize(("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 3), (16, 1), (16, 3)])
def test_a_transparent_level_or_colour(read, bits, channels):
    stored = DEEP[..., :channels] >> (16 - bits)
    key = stored[0, 1] = np.array([0x1280, 0x3401, 0x56FF][:channels]) >> max(16 - bits - 3, 0)
    key = stored[0, 1] = key % 2**bits
    data = image_maker.png(stored, bits, png_chunk(b"tRNS", key.astype(">u2").tobytes()))
    expected = colour(stored >> 8 if bits == 16 else stored * (255 // (2**bits - 1))).astype("u1")
    assert_same_bits(read(data), expected)
    expected[(stored == key).all(axis=2)] = BACKGROUND
    assert_same_bits(read(data, alpha=BACKGROUND), expected)


def test_premultiplied_alpha_is_undone(read):
    straight = np.uint8([[[200, 100, 50, 255], [255, 125, 50, 51], [0, 0, 0, 0]]])
    stored = np.uint8([[[200, 100, 50, 255], [51, 25, 10, 51], [0, 0, 0, 0]]])
    data = image_maker.tiff(stored, RGB, tags={EXTRA_SAMPLES: [1]})
    assert_same_bits(read(data), colour(straight))
    assert_same_bits(read(data, alpha=BACKGROUND), pasted(straight))
    for mode, channels in [("RGBa", [0, 1, 2, 3]), ("La", [0, 3])]:
        image = Image.frombytes(mode, (3, 1), stored[..., channels].tobytes())
        assert_same_bits(on_cpu(pixel_config(), [image])[0], colour(straight[..., channels]))


def test_other_colour_spaces(read):
    """White, black and red, as nearly as 8 bits of each space give them."""
    expected = [[[255, 255, 255], [0, 0, 0], [255, 0, 0]]]
    luma = np.uint8([[[255, 128, 128], [0, 128, 128], [76, 85, 255]]])
    inks = np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 255, 255, 0]]])
    lab = np.uint8([[[255, 0, 0], [0, 0, 0], [138, 81, 70]]])
    for number, data in enumerate(
        [
            image_maker.tiff(luma, YCBCR, tags={530: [1, 1]}),
            image_maker.tiff(luma, YCBCR, deflate=True, tags={530: [1, 1]}),
            image_maker.tiff(inks, CMYK),
            image_maker.tiff(inks * np.uint16(257), CMYK, planar=True),
            image_maker.tiff(lab, 8),
            encode(Image.frombytes("CMYK", (3, 1), inks.tobytes()), "JPEG", quality=100),
        ]
    ):
        np.testing.assert_allclose(read(data).astype(int), expected, atol=5, err_msg=number)


def test_subsampled_uncompressed_tiff(read):
    """A block of 2x2 pixels holds four lumas and one pair of chromas."""
    block = np.uint8([[[10, 60, 110], [160, 128, 128]]])
    data = image_maker.tiff(block, YCBCR, tags={257: [2], 278: [2], 530: [2, 2]})
    assert_same_bits(read(data), colour(np.uint8([[[10], [60]], [[110], [160]]])))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "TIFF", "MPO", "AVIF"])
def test_the_first_frame(read, kind):
    first, second = (Image.new("RGB", (16, 16), fill) for fill in [(250, 9, 9), (9, 9, 250)])
    data = encode(first, kind, save_all=True, append_images=[second], lossless=True)
    np.testing.assert_allclose(read(data).astype(int), first, atol=3 * (kind in ("MPO", "AVIF")))
    image = Image.open(io.BytesIO(data))
    image.seek(1)  # a caller's own choice stands
    np.testing.assert_allclose(on_cpu(pixel_config(), [image])[0].astype(int), second, atol=3)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "TIFF", "BMP"])
def test_palettes(read, kind):
    image, colours = Image.fromarray(HIGH[..., 0].copy()), noise(RNG, 1, 256)[0]
    image.putpalette(colours.tobytes())
    assert_same_bits(read(encode(image, kind)), colours[HIGH[..., 0]])


@pytest.mark.parametrize("shape", [(1, 1), (8, 20000), (20000, 8)])
def test_extreme_shapes(read, shape):
    pixels = np.broadcast_to(noise(RNG, 1, shape[1]), (*shape, 3)).copy()
    assert_same_bits(read(encode(pixels, "PNG")), pixels)
    assert_same_bits(read(data := encode(pixels, "JPEG")), pillow_pixels(data))


@pytest.mark.parametrize("turn", range(1, 9))
def test_orientation_in_tiff_and_avif(read, turn):
    grey, xmp = HIGH[..., :1], f'<x tiff:Orientation="{turn}"/>'.encode()
    avif = pillow_pixels(encode(PIXELS, "AVIF"))
    for data, stored in [
        (image_maker.tiff(grey, GREY, tags={274: [turn]}), colour(grey)),
        (image_maker.tiff(DEEP[..., :1], GREY, deflate=True, tags={274: [turn]}), colour(grey)),
        (encode(PIXELS, "TIFF", tiffinfo={700: xmp}), PIXELS),
        (encode(PIXELS, "AVIF", exif=jpeg_maker.exif(turn)), avif),
    ]:
        assert_same_bits(read(data), turned(stored, turn))
        assert_same_bits(read(data, orientation=False), stored)


@pytest.mark.parametrize("turn", [1, 8])
def test_an_avifs_container_overrules_its_exif(read, turn):
    exif = Image.Exif()
    exif.update({274: turn, 305: "x" * len(DAMAGED_EXIF)})
    data = encode(PIXELS, "AVIF", exif=exif)  # the writer moves the orientation into the container
    start = max(data.find(b"MM\0*"), data.find(b"II*\0"))
    data = data[:start] + DAMAGED_EXIF[6:] + data[start + len(DAMAGED_EXIF) - 6 :]
    assert_same_bits(read(data), turned(pillow_pixels(encode(PIXELS, "AVIF")), turn))


def test_damaged_metadata_neither_fails_nor_warns(read, capfd):
    inks = Image.fromarray(PIXELS).convert("CMYK")  # such a JPEG goes through Pillow's own parser
    wrong_sum = png_chunk(b"eXIf", DAMAGED_EXIF[6:])[:-4] + bytes(4)
    two_units, lost_exif = {274: [6], 296: [2, 2]}, {274: [6], 34665: [60000]}
    for data, stored in [
        (encode(inks, "JPEG", exif=DAMAGED_EXIF), pillow_pixels(encode(inks, "JPEG"))),
        (encode(PIXELS, "JPEG", exif=DAMAGED_EXIF), pillow_pixels(encode(PIXELS, "JPEG"))),
        (encode(PIXELS, "WEBP", exif=DAMAGED_EXIF, lossless=True), PIXELS),
        (image_maker.png(PIXELS, 8, wrong_sum, png_chunk(b"acTL", bytes(8))), PIXELS),
        (image_maker.tiff(PIXELS, RGB, tags=two_units), PIXELS),
        (image_maker.tiff(PIXELS, RGB, tags=lost_exif), PIXELS),
    ]:
        assert_same_bits(read(data), turned(stored, 6))
    assert capfd.readouterr() == ("", "")


def test_oversized_and_late_metadata(read):
    filler = zlib.compress(b'<x tiff:Orientation="6"/>' + b" " * 2**22)
    for chunk, turn in [
        (png_chunk(b"iCCP", b"profile\0\0" + filler), 1),
        (png_chunk(b"zTXt", b"Comment\0\0" + filler), 1),
        (png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + filler), 6),
    ]:
        assert_same_bits(read(image_maker.png(PIXELS, 8, chunk)), turned(PIXELS, turn))
    plain, exif = image_maker.png(PIXELS, 8), png_chunk(b"eXIf", jpeg_maker.exif(8)[6:])
    assert_same_bits(read(plain[:-12] + exif + plain[-12:]), turned(PIXELS, 8))


KINDS = [
    "JPEG",
    "PNG",
    "GIF",
    "WEBP",
    "AVIF",
    "TIFF",
    "BMP",
    "PPM",
    "JPEG2000",
    "TGA",
    "QOI",
    "ICO",
]


@pytest.mark.parametrize("kind", KINDS)
def test_pillows_settings_are_neither_obeyed_nor_changed(kind, monkeypatch):
    data = encode(noise(RNG, 32, 32), kind, disposal=2)
    expected = pillow_pixels(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_same_bits(on_cpu(pixel_config(), [data])[0], expected)
    assert kind in cause_of(data[: len(data) * 3 // 4]).replace(" ", "")
    assert "32x32 pixels exceed" in cause_of(data, max_pixels=1023)
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (10, True)


def test_sizes_that_the_header_hides_are_checked_before_allocating():
    """None of these holds its pixels, so decoding it would fail in other words."""
    small = encode(PIXELS, "PNG")
    header = png_chunk(b"IHDR", struct.pack(">II", 50000, 60000) + small[24:29])
    huge = small[:8] + header + small[33:]
    gif = encode(Image.new("P", (2, 2)), "GIF", disposal=2)
    for data in [
        struct.pack("<HHHBBxxHHII", 0, 1, 1, 16, 16, 1, 32, len(huge), 22) + huge,
        struct.pack(">4sI4sI", b"icns", 16 + len(huge), b"ic07", 8 + len(huge)) + huge,
        gif.replace(b",\0\0\0\0\2\0\2\0", b"," + struct.pack("<4xHH", 50000, 60000)),
    ]:
        assert cause_of(data).startswith("50000x60000 pixels exceed")


def test_an_icon_has_the_size_of_its_content(read):
    inner = encode(noise(RNG, 64, 64), "PNG")
    icns = struct.pack(">4sI4sI", b"icns", 16 + len(inner), b"ic07", 8 + len(inner)) + inner
    ico = struct.pack("<HHHBBxxHHII", 0, 1, 1, 16, 16, 1, 32, len(inner), 22) + inner
    for data in (icns, ico):
        assert_same_bits(read(data), pillow_pixels(inner))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM", "WEBP"])
def test_images_that_have_been_pickled_or_relabelled(kind):
    data = encode(PIXELS, kind, exif=jpeg_maker.exif(6), lossless=True)
    pickled = pickle.loads(pickle.dumps(Image.open(io.BytesIO(data))))
    relabelled = Image.open(io.BytesIO(data)).convert("RGBA")
    relabelled.format = kind
    assert_same_bits(*on_cpu(pixel_config(), [data, pickled]))
    assert_same_bits(on_cpu(pixel_config(), [relabelled])[0], np.asarray(relabelled)[..., :3])


def test_postscript_starts_no_program(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", pytest.fail)
    assert "EPS is not read" in cause_of(Image.open(io.BytesIO(encode(PIXELS, "EPS"))))


def test_a_plugin_that_the_program_registers_is_used(monkeypatch):
    plugin = lambda file, name: Image.fromarray(PIXELS), lambda start: start == b"my format"
    monkeypatch.setitem(Image.OPEN, "MINE", plugin)
    assert_same_bits(on_cpu(pixel_config(), [b"my format"])[0], PIXELS)


def heic(samples, mode, **options):
    library, buffer = pytest.importorskip("pillow_heif"), io.BytesIO()
    file = library.from_bytes(mode, samples.shape[1::-1], samples.tobytes())
    file.save(buffer, quality=-1, chroma=444, matrix_coefficients=0, **options)  # lossless
    return buffer.getvalue()


@pytest.mark.parametrize("turn", range(1, 9))
def test_heic_is_turned_once(read, turn):
    data = heic(PIXELS, "RGB", exif=jpeg_maker.exif(turn))
    assert_same_bits(read(data), turned(PIXELS, turn))
    image = sys.modules["pillow_heif"].HeifImageFile(io.BytesIO(data))
    assert_same_bits(on_cpu(pixel_config(), [image])[0], turned(PIXELS, turn))


def test_heic_with_10_bits_or_alpha(read):
    for mode, channels in [("I;16", 1), ("RGB;16", 3), ("RGBA;16", 4)]:
        assert_same_bits(read(heic(DEEP[..., :channels], mode)), colour(HIGH[..., :channels]), mode)
    data = heic(HIGH, "RGBA")
    assert_same_bits(read(data, alpha=BACKGROUND), pasted(HIGH))
    assert "14x10 pixels exceed" in cause_of(data, max_pixels=139)
    assert "HEIF" in cause_of(data[:-100])
    assert "HEIF" in cause_of(data[:40])


def test_heic_without_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(heif, "heif_library", heif.heif_library.__wrapped__)
    for brands in (b"heic\0\0\0\0mif1heic", b"mif1\0\0\0\0mif1heic"):
        assert "pip install pillow-heif" in cause_of(b"\0\0\0\x18ftyp" + brands + bytes(100))


QUIET = """
import sys, warnings, vispipe
from PIL import Image
from vispipe import decode
pipe = vispipe.Pipeline("clip", "cpu")
Image.init()
before = dict(Image.OPEN), dict(vars(Image)), list(warnings.filters)
decode.owns_process = True
assert len(pipe(sys.argv[1:], on_error="skip").errors) == 2
assert before == (Image.OPEN, vars(Image), warnings.filters)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or not features.check("libtiff"), reason="needs libtiff"
)
def test_a_fresh_process_is_left_as_it_was_and_libtiff_can_be_silenced(tmp_path):
    damaged = bytearray(encode(PIXELS, "TIFF", compression="tiff_lzw"))
    damaged[20:60] = b"\xff" * 40
    (tmp_path / "a").write_bytes(damaged)
    (tmp_path / "b").write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    command = [sys.executable, "-W", "error", "-c", QUIET, tmp_path / "a", tmp_path / "b"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("kind", [b"pHYs", b"gAMA", b"tIME", b"sRGB", b"acTL", b"fcTL", b"prVt"])
def test_a_bad_checksum_or_length_on_png_metadata(read, kind):
    for body in (b"", bytes(range(1, 27))):
        chunk = png_chunk(kind, body)[:-4] + b"oops"
        assert_same_bits(read(image_maker.png(PIXELS, 8, chunk)), PIXELS)


def test_a_bad_checksum_on_png_transparency_is_refused():
    chunk = png_chunk(b"tRNS", bytes(6))[:-4] + b"oops"
    assert "checksum" in cause_of(image_maker.png(PIXELS, 8, chunk))


def test_orientation_in_png_texts(read):
    exif = jpeg_maker.exif(6)
    profile = f"\nexif\n{len(exif):8}\n{exif[:9].hex()}\n{exif[9:].hex()}\n".encode()
    for chunk in [
        png_chunk(b"tEXt", b"Raw profile type exif\0" + profile),
        png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)),
        png_chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0en\0key\0<x tiff:Orientation="6"/>'),
        png_chunk(b"tEXt", b"exif\0" + exif),
        png_chunk(b"eXIf", b"Exif\0\0" * 1000 + exif),
    ]:
        assert_same_bits(read(image_maker.png(PIXELS, 8, chunk)), turned(PIXELS, 6))


def test_many_compressed_texts_cost_no_more_than_one(monkeypatch):
    chunk = png_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2**20)))
    inflated, start = [], zlib.decompressobj
    monkeypatch.setattr(zlib, "decompressobj", lambda: inflated.append(1) or start())
    for count in (1, 200):
        on_cpu(pixel_config(), [image_maker.png(PIXELS, 8, *[chunk] * count)])
        inflated.append(0)
    assert inflated[0] == 1 and inflated == inflated[: inflated.index(0) + 1] * 2


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("planar", [False, True])
def test_a_tiff_of_several_bands_is_refused(count, planar):
    bands = np.ones((4, 6, count), np.uint8)
    data = image_maker.tiff(bands, GREY, "<", planar, True, {EXTRA_SAMPLES: [0] * (count - 1)})
    assert f"has {count} bands" in cause_of(data)
    with contextlib.suppress(OSError):  # Pillow opens only some
        assert f"has {count} bands" in cause_of(Image.open(io.BytesIO(data)))


def test_unsupported_kinds_are_named():
    plain, frame = encode(PIXELS, "JPEG"), b"\xff\xc0\0\x11\x08"
    black = "ffd8 fff7 000b 08 0004 0004 01 011100 ffda 0008 01 0100 000000 ff40 ffd9"
    for data, kind in [
        (bytes.fromhex(black), "JPEG-LS"),
        (plain.replace(frame, b"\xff\xc1\0\x11\x0c"), "12-bit JPEG"),
        (plain.replace(frame, b"\xff\xc5\0\x11\x08"), "hierarchical JPEG"),
        (plain.replace(frame, b"\xff\xcb\0\x11\x08"), "lossless JPEG with arithmetic"),
        (plain.replace(frame + b"\0\x0a", frame + b"\0\0"), "JPEG that gives its height after"),
        (b"\xff\x0a" + bytes(30), "JPEG XL"),
        (b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(30), "JPEG XL"),
        (b'<?xml version="1.0"?>\n<!-- a logo -->\n<svg width="1"/>', "SVG"),
        (encode(PIXELS, "PDF"), "PDF"),
        (b"\0\0\0\x18ftypmp42" + bytes(30), "video"),
        (b"\x89PNG\r\n\x1a\n" + png_chunk(b"CgBI", bytes(4)), "Apple's CgBI"),
        (image_maker.tiff(PIXELS, RGB, tags={259: [34887]}), "TIFF with LERC compression"),
        (image_maker.tiff(PIXELS, RGB, tags={259: [50001]}), "TIFF with WebP compression"),
        (image_maker.tiff(PIXELS, RGB, tags={259: [777]}), "TIFF with type 777 compression"),
        (image_maker.tiff(DEEP[..., :3], RGB, tags={258: [12] * 3}), "12-bit TIFF with 3 samples"),
        (image_maker.tiff(DEEP[..., :1], 32803), "camera raw"),
    ]:
        cause = cause_of(data)
        assert cause.startswith(kind) and "is not supported" in cause
    assert "not an image" in cause_of(b"<!DOCTYPE html><html><svg/></html>")


def test_a_gifs_comments_never_reach_pillow(read):
    plain, commented = (encode(PIXELS, "GIF", loop=0, comment=text) for text in ("", "!," * 500))
    assert gif.without_comments(commented) == plain
    assert_same_bits(read(commented), pillow_pixels(plain))


def test_costs_that_outrun_the_file_are_refused():
    entries = b"".join(struct.pack("<HHII", 40000 + n, 1, 20000, 8) for n in range(2000))
    huge_tiles = {322: [32768], 323: [32768]}
    assert "more than 1,048,576 chunks" in cause_of(
        image_maker.png(PIXELS, 8, png_chunk(b"prVt", b"") * 2**20)
    )
    assert "tiles are far larger" in cause_of(image_maker.tiff(PIXELS, RGB, tags=huge_tiles))
    # Later releases of Pillow skip such tags, and then miss the size.
    cause = cause_of(b"II*\0" + struct.pack("<IH", 8, 2000) + entries + bytes(4))
    assert ("tags hold more" if Image.__version__ < "12" else "cannot read the TIFF") in cause
    for size in [(2**20 + 1, 1), (1, 2**20 + 1)]:
        for item in (Image.new("L", size), encode(Image.new("1", size), "PNG")):
            assert "the limit of 1,048,576 a side" in cause_of(item)
    assert on_cpu(pixel_config(), [encode(Image.new("L", (2**20, 1)), "PNG")]).shape[2] == 2**20


def test_a_tiffs_spare_strips_are_ignored_and_missing_ones_refused(read):
    spare = {273: [8, 11], 279: [420, 420]}
    assert_same_bits(read(image_maker.tiff(PIXELS, RGB, tags=spare)), PIXELS)
    assert "TIFF" in cause_of(image_maker.tiff(PIXELS, RGB, tags={278: [5], 279: [210]}))


def frame_control(width, height):
    return png_chunk(b"fcTL", struct.pack(">5I2H2B", 0, width, height, 0, 0, 1, 1, 0, 0))


@pytest.mark.parametrize("samples", [PIXELS, DEEP[..., :3]], ids=["8 bits", "16 bits"])
def test_a_png_whose_first_frame_is_in_doubt_is_refused(read, samples):
    bits = 8 * samples.itemsize
    whole = read(image_maker.png(samples, bits, frame_control(14, 10)))
    assert_same_bits(whole, (samples >> bits - 8).astype(np.uint8))
    (cause,) = causes_of(image_maker.png(samples, bits, frame_control(14, 5)))
    assert cause.endswith("14x10 pixels, but the fcTL chunk of its first frame 14x5")
    early = png_chunk(b"fdAT", struct.pack(">I", 1) + zlib.compress(bytes(850)))
    (cause,) = causes_of(image_maker.png(samples, bits, frame_control(14, 10), early))
    assert "later frame (fdAT) before its first" in cause


def test_a_png_whose_palette_is_late_or_missing_is_refused():
    data = encode(Image.fromarray(PIXELS).convert("P"), "PNG")
    start, end = data.index(b"PLTE") - 4, data.index(b"IDAT") - 4
    for late in data[start:end], b"":
        moved = data[:start] + data[end:-12] + late + data[-12:]
        assert causes_of(moved) == {"the PNG has no palette before its pixels"}


@pytest.mark.parametrize("error", [AssertionError(), EOFError(" "), KeyError(7)])
def test_an_error_with_no_words_still_gives_a_cause(monkeypatch, error):
    def fail(*arguments):
        raise error

    unloadable = Image.fromarray(PIXELS).convert("P")
    unloadable.load = fail
    monkeypatch.setitem(Image.OPEN, "MINE", (fail, lambda start: start.startswith(b"my format")))
    for item in unloadable, b"my format" + bytes(20):
        assert f"the decoder does not know ({type(error).__name__}" in cause_of(item)


def lossless_jpeg(samples, lead):
    """From rows x columns x components, each predicted from the sample on its left."""
    height, width, count = samples.shape
    predicted = np.roll(samples.astype(int), 1, axis=1)
    predicted[0, 0], predicted[1:, 0] = 128, samples[:-1, 0]
    bits = ""
    for difference in (samples - predicted).ravel().tolist():
        size = abs(difference).bit_length()
        bits += f"{size:04b}" + f"{(difference - (difference < 0)) % 2**size:0{size}b}"[:size]
    bits += "1" * (-len(bits) % 8)
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    names = range(1, count + 1)
    frame = struct.pack(">BHHB", 8, height, width, count)
    frame += b"".join(bytes([name, 0x11, 0]) for name in names)
    codes = bytes([0, 0, 0, 0, 9, *[0] * 12, *range(9)])  # four bits for each size
    members = bytes([count, *(byte for name in names for byte in (name, 0)), 1, 0, 0])
    segments = map(jpeg_maker.segment, (0xC3, 0xC4, 0xDA), (frame, codes, members))
    return b"".join([b"\xff\xd8", lead, *segments, scan, b"\xff\xd9"])


def test_lossless_jpeg(read):
    def adobe(transform):
        return jpeg_maker.segment(0xEE, b"Adobe\0\x64\0\0\0\0" + bytes([transform]))

    assert_same_bits(read(lossless_jpeg(PIXELS, adobe(0))), PIXELS)
    matrix = [[1, 1, 1], [0, -0.34414, 1.772], [1.402, -0.71414, 0]]
    expected = ((PIXELS - [0, 128, 128]) @ matrix).clip(0, 255)
    for lead in adobe(1), jpeg_maker.segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0"):
        data = lossless_jpeg(PIXELS, lead)
        np.testing.assert_allclose(read(data), expected, atol=0.51)
        for cut in data[:-99], data[:-99] + data[-2:]:
            assert cause_of(cut) == "the JPEG data is truncated"
    assert "lossless JPEG in YCCK is not" in cause_of(lossless_jpeg(HIGH, adobe(2)))


def test_a_sampling_that_libjpeg_lacks_is_named():
    data = encode(PIXELS, "JPEG").replace(b"\1\x22\0\2\x11", b"\1\x31\0\2\x21")
    assert "samplings do not divide each other" in cause_of(data)
