"""TIFFs of any layout give the samples that tifffile was given."""

import io
import itertools
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, values
from support.rasters import TYPES, assert_same_values, decoded, kept, raster

import vispipe
from vispipe.base import _native
from vispipe.decode.samples import probe
from vispipe.decode.samples import tiff as reader

tifffile = pytest.importorskip("tifffile")
pytest.importorskip("imagecodecs")
RNG = np.random.default_rng(0)


def written(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def banded(image, is_planar=False, **options):
    stored = image.transpose(2, 0, 1) if is_planar else image
    planar = "separate" if is_planar else "contig"
    return written(stored, photometric="minisblack", planarconfig=planar, **options)


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "zstd", "packbits", "lzma"])
def test_every_layout(compression, monkeypatch):
    is_native = []
    decode = _native.decode_tiff_segments
    monkeypatch.setattr(
        _native,
        "decode_tiff_segments",
        lambda *given: is_native.append(decode(*given)) or is_native[-1],
    )
    cuts = {"rowsperstrip": 7}, {"tile": (16, 32)}
    for name, is_planar, cut, order in itertools.product(TYPES, (False, True), cuts, "<>"):
        image = raster(RNG, name, *RNG.integers(17, 50, 2), RNG.integers(2, 6))
        predicts = compression not in (None, "packbits") and bool(RNG.integers(3))
        options = {"compression": compression, "predictor": predicts, "byteorder": order, **cut}
        data = banded(image, is_planar, bigtiff=bool(RNG.integers(2)), **options)
        assert_same_bits(decoded(data), image, (name, is_planar, options))
        assert_same_bits(decoded(data, bands=[1, 0, 1]), image[..., [1, 0, 1]])
    assert set(is_native) == {compression in (None, "zlib", "lzw", "zstd")}


def test_files_go_through_a_pipeline(build, tmp_path):
    image = raster(RNG, "u16", 40, 30, 13)
    (tmp_path / "a.tif").write_bytes(banded(image, True, compression="zlib", tile=(16, 16)))
    batch = build(kept(bands=[3, 2, 1]))([tmp_path / "a.tif", banded(image), image])
    assert_same_values(values(batch), [image[..., [3, 2, 1]]] * 3)


@pytest.mark.parametrize(("pause", "opened_here"), [(60, 3), (-60, 1)])
def test_headers_go_to_the_workers_once_one_is_slow_or_no_tiff(monkeypatch, pause, opened_here):
    threads, opened = [], probe.opened

    def spy(content, policy):
        if isinstance(content, bytes):
            threads.append(threading.current_thread())
        return opened(content, policy)

    monkeypatch.setattr(probe, "opened", spy)
    monkeypatch.setattr(probe, "_PAUSE_SECONDS", pause)
    images = [raster(RNG, "u16", 4, 5, 2) for _ in range(4)]
    files = [*map(banded, images[:2]), b"bad", *map(banded, images[2:])]
    batch = vispipe.Pipeline(kept(), "cpu")(files, on_error="skip")
    assert_same_values(values(batch), images)
    assert threads.count(threading.current_thread()) == opened_here


def test_only_the_picked_planes_are_read(tmp_path, monkeypatch):
    image = raster(RNG, "u16", 80, 60, 13)
    (tmp_path / "a.tif").write_bytes(banded(image, True))
    sizes, span_of = [], reader.span_of
    monkeypatch.setattr(
        reader, "span_of", lambda file, a, b: sizes.append(b - a) or span_of(file, a, b)
    )
    assert_same_bits(decoded(tmp_path / "a.tif", bands=[12, 0]), image[..., [12, 0]])
    assert sizes == [80 * 60 * 2] * 2


def test_rarer_samples():
    twelve = RNG.integers(4096, size=(9, 10, 1)).astype("u2")
    assert_same_bits(decoded(written(twelve[..., 0], bitspersample=12)), twelve)
    assert_same_bits(decoded(written(twelve[..., 0] > 999)), (twelve > 999).astype("u1"))
    indices = (twelve % 256).astype("u1")
    colours = RNG.integers(1 << 16, size=(3, 256)).astype("u2")
    assert_same_bits(decoded(written(indices[..., 0], colormap=colours)), indices)
    lossy = written(raster(RNG, "u8", 40, 50, 3), compression="jpeg", tile=(32, 32))
    assert_same_bits(decoded(lossy), tifffile.imread(io.BytesIO(lossy)))
    for dtype, name in [("f8", "f64"), ("i4", "i32"), ("f2", "f16")]:
        assert f"its samples are {name}" in decoded(written(twelve[..., 0].astype(dtype)))


def test_a_tile_that_is_left_out_has_no_data():
    tile = raster(RNG, "i16", 16, 16)
    options = {"shape": (16, 32), "dtype": "i2", "tile": (16, 16), "compression": "zlib"}
    data = written(iter([tile, None]), extratags=[(42113, "s", 0, "-9999")], **options)
    assert_same_bits(decoded(data)[..., 0], np.hstack([tile, np.full_like(tile, -9999)]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_equals_pillows(orientation):
    image = raster(RNG, "u16", 5, 7)
    data = written(image, compression="zlib", extratags=[(274, "H", 1, orientation)])
    expected = np.asarray(Image.open(io.BytesIO(data)))[..., None]
    for given in (data, Image.open(io.BytesIO(data))):
        assert_same_bits(decoded(given), expected)
    assert_same_bits(decoded(data, orientation=False)[..., 0], image)


def test_pages():
    image = raster(RNG, "u16", 20, 30, 5)
    planes = image.transpose(2, 0, 1)
    named = {"metadata": {"axes": "CYX"}}
    for options in ({}, named, {"imagej": True, **named}, {"ome": True, **named}):
        assert_same_bits(decoded(written(planes, **options), bands=[4, 1]), image[..., [4, 1]])
    assert_same_bits(decoded(written(image)), image)  # this has a page for each row
    for unclear in (
        written(planes, metadata=None),
        written(planes, imagej=True, metadata={"axes": "ZYX"}),
    ):
        assert "5 pages of one size" in decoded(unclear)
        assert_same_bits(decoded(unclear, layout="chw"), image)
    assert "does not say" in decoded(written(image[:6, :6]))
    assert "a stack of 5 x 2 planes" in decoded(written(np.stack([planes] * 2), imagej=True))
    assert "a stack of 5 planes" in decoded(written(planes, truncate=True), layout="chw")
    assert "a volume" in decoded(written(planes, volumetric=True, tile=(1, 16, 16)))

    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(planes[0])
        writer.write(planes[0, ::2, ::2], subfiletype=1)
    assert_same_bits(decoded(file.getvalue()), image[..., :1])
    assert_same_bits(decoded(written(image[..., :1])), image[..., :1])


def test_limits_and_the_missing_extra(monkeypatch):
    file = io.BytesIO(banded(raster(RNG, "f32", 4, 4, 200), compression="zlib"))
    with tifffile.TiffFile(file) as opened:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            opened.pages.first.tags[tag].overwrite(9000)
    assert "64,800,000,000 bytes; the limit is" in decoded(file.getvalue())
    assert "truncated" in decoded(banded(raster(RNG, "u16", 40, 40, 2), compression="zlib")[:-9])
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert "install the extra [tiff]" in decoded(file.getvalue())


def test_damaged_files_fail_alone():
    image = raster(RNG, "u16", 20, 20, 3)
    outcomes = set()
    for data in [
        banded(image, True, compression="lzw", tile=(16, 16)),
        written(image[..., :2].T),
    ] * 150:
        damaged = bytearray(data)
        damaged[RNG.integers(4, 300)] = RNG.choice([0, 1, 2, 3, 16, 128, 255])
        outcomes.add(type(decoded(bytes(damaged), max_pixels=1 << 20)))
    assert outcomes == {str, np.ndarray}
