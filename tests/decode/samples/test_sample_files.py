"""Files and PIL images give the samples that they store. Each file is written from known values."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, features
from support import assert_same_bits, encode, png_maker
from support.image_maker import png_chunk
from support.rasters import TYPES, decoded, raster

from vispipe.inputs.orientation import upright

RNG = np.random.default_rng(0)


def png(samples, colour_type, bits, is_interlaced=False):
    parts = [samples[y::down, x::across] for x, y, across, down in png_maker.ADAM7]
    parts = [part.astype(int) for part in (parts if is_interlaced else [samples]) if part.size]
    stream = zlib.compress(b"".join(png_maker.filtered(RNG, part, bits) for part in parts))
    head = struct.pack(">IIBBxxB", *samples.shape[1::-1], bits, colour_type, is_interlaced)
    palette = [(b"PLTE", RNG.bytes(3 << bits)), (b"tRNS", b"\0")] if colour_type == 3 else []
    chunks = (b"IHDR", head), *palette, (b"IDAT", stream), (b"IEND", b"")
    return png_maker.SIGNATURE + b"".join(png_chunk(*chunk) for chunk in chunks)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("is_interlaced", [False, True])
@pytest.mark.parametrize(
    ("colour_type", "bits"), [*png_maker.KINDS, *((t, 16) for t in (0, 2, 4, 6))]
)
def test_png(colour_type, bits, is_interlaced):
    shape = 11, 13, png_maker.CHANNELS[colour_type]
    samples = RNG.integers(2**bits, size=shape).astype("u2" if bits == 16 else "u1")
    data = png(samples, colour_type, bits, is_interlaced)
    for given in (data, Image.open(io.BytesIO(data))):
        assert_same_bits(decoded(given), samples)
    assert_same_bits(decoded(png_maker.turned(data, 6)), np.rot90(samples, -1))
    assert_same_bits(decoded(png_maker.turned(data, 6), orientation=False), samples)
    assert "truncated" in decoded(data[: data.index(b"IDAT") + 12])


def test_netpbm():
    deep = RNG.integers(1000, size=(3, 4, 3)).astype("u2")
    shallow = (deep % 100).astype("u1")
    floats = raster(RNG, "f32", 3, 4, 3)
    text = " ".join(map(str, deep.ravel())).encode()
    pam = b"P7\nWIDTH 2\n# a note\nHEIGHT 3\nDEPTH 6\nMAXVAL 999\nTUPLTYPE BANDS\nENDHDR\n"
    files = {
        b"P6\n# a note\n4 3\n999\n" + deep.astype(">u2").tobytes(): deep,
        b"P6 4 3 99 " + shallow.tobytes() + b"\n": shallow,
        b"P6\r\n4 3\r\n99\r\n" + shallow.tobytes(): shallow,
        b"P5 12 3 65535\n" + deep.astype(">u2").tobytes(): deep.reshape(3, 12, 1),
        b"P3 4 3 999 # a note\r\n" + text + b"\n": deep,
        b"P2 12 3 999\n" + text: deep.reshape(3, 12, 1),
        pam + deep.astype(">u2").tobytes(): deep.reshape(3, 2, 6),
        b"PF\n4 3\n-1.0\n" + floats[::-1].astype("<f4").tobytes(): floats,
        b"Pf\n12 3\n2.5\n" + floats[::-1].astype(">f4").tobytes(): floats.reshape(3, 12, 1),
    }
    for data, expected in files.items():
        assert_same_bits(decoded(data), expected, data[:12])
        assert "truncated" in decoded(data[:-9]), data[:12]
    for data in (b"P5 4", b"P5 4 3 0 ", b"P5 4 3 70000 ", b"P5 4 x 9 ", b"P7\nWIDTH 2\nENDHDR\n"):
        assert "Netpbm header" in decoded(data)
    assert "whole numbers" in decoded(b"P2 1 1 9 1.5")
    assert "above its stated maximum" in decoded(b"P2 1 1 9 300")
    assert "is empty" in decoded(b"P5 -1 -1 9 \0")


@pytest.mark.parametrize("name", TYPES)
def test_npy(name, tmp_path):
    image = raster(RNG, name, 5, 6, 7)
    planes = image.transpose(2, 0, 1).copy()
    for form in (np.asarray, np.asfortranarray, lambda x: x.astype(x.dtype.newbyteorder(">"))):
        assert_same_bits(decoded(npy(form(image))), image)
        path = tmp_path / "planes.npy"
        path.write_bytes(npy(form(planes)))
        assert_same_bits(decoded(path, layout="chw"), image)
        assert_same_bits(decoded(path, layout="chw", bands=[5, 1, 5]), image[..., [5, 1, 5]])
    assert_same_bits(decoded(npy(image[..., 0])), image[..., :1])
    assert "truncated" in decoded(npy(image)[:-1])
    assert "header is damaged" in decoded(npy(image)[:20])


def test_other_types_and_vast_headers_are_refused_with_a_cause():
    for dtype, name in [("f8", "f64"), ("f2", "f16"), ("i1", "i8"), ("c8", "complex64")]:
        assert f"its samples are {name}" in decoded(npy(np.zeros((2, 2), dtype)))
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (4000, 4000, 200)}
    np.lib.format.write_array_header_1_0(header, fields)
    assert "12,800,000,000 bytes; the limit is" in decoded(header.getvalue())
    assert "max_pixels" in decoded(b"P5 99999 99999 255 ")
    assert "cannot be read as they are stored" in decoded(encode(np.zeros((4, 4), "u1"), "SGI"))
    assert "the file is empty" in decoded(b"")
    assert "No such file" in decoded("absent.tif")


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "BMP", "GIF", "TGA", "AVIF", "JPEG2000"])
def test_8_bit_files_equal_pillows_arrays(kind):
    if kind in ("AVIF", "JPEG2000") and not features.check({"AVIF": "avif"}.get(kind, "jpg_2000")):
        pytest.skip("needs Pillow 13")
    image = Image.fromarray(raster(RNG, "u8", 20, 30, 4))
    for mode in ("L", "RGB") if kind == "JPEG" else ("L", "RGB", "RGBA"):
        data = encode(image.convert(mode), kind)
        assert_same_bits(decoded(data), np.atleast_3d(Image.open(io.BytesIO(data))), mode)


def test_deep_grey_jpeg_2000():
    samples = raster(RNG, "u16", 20, 30)
    assert_same_bits(decoded(encode(samples, "JPEG2000")), samples[..., None])


def test_pil_images():
    for name in TYPES:
        samples = raster(RNG, name, 5, 6)
        image = Image.fromarray(samples.astype("i4") if name == "i16" else samples)
        assert_same_bits(decoded(image), samples[..., None], image.mode)
    unsigned = raster(RNG, "u16", 5, 6, 1)
    assert_same_bits(
        decoded(Image.frombytes("I;16B", (6, 5), unsigned.astype(">u2").tobytes())), unsigned
    )
    assert_same_bits(decoded(Image.fromarray(unsigned[..., 0].astype("i4"))), unsigned)
    assert "no 16-bit type holds" in decoded(Image.fromarray(np.array([[-1, 40000]], "i4")))
    assert_same_bits(decoded(Image.new("1", (2, 1), 1)), np.ones((1, 2, 1), "u1"))
    turned = Image.open(io.BytesIO(png_maker.turned(png(unsigned, 0, 16), 8)))
    turned.load()
    assert_same_bits(decoded(turned), upright(unsigned, 8))
    turned.close()
    assert "closed" in decoded(turned)


def test_damaged_files_fail_alone():
    deep = raster(RNG, "u16", 6, 7, 3)
    files = [
        png(deep, 2, 16),
        png(deep[..., :2], 4, 16),
        npy(deep),
        b"P6 7 6 999\n" + deep.tobytes(),
    ]
    outcomes = {type(decoded(png_maker._changed(RNG, data))) for data in files * 60}
    assert outcomes == {str, np.ndarray}
