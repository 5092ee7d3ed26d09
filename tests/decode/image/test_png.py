"""The native and the GPU's decoding of PNG against Pillow."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image
from support import (
    assert_equal_pillow,
    assert_same_bits,
    bytes_in,
    jpeg_maker,
    on_cpu,
    outcomes,
    pixel_config,
    png_maker,
    public_files,
    values,
)

import vispipe
from vispipe.backends.cuda import decoders
from vispipe.backends.cuda.decoders import HANDOVER_TIME
from vispipe.base import _native
from vispipe.decode.image import codecs

ON_GPU = "gpu: PNG"
SMALL = pixel_config({"op": "resize", "size": 20})
pytestmark = pytest.mark.filterwarnings("ignore:Palette images with Transparency")


def assert_native(build, files, routes):
    assert routes == {"cpu" if build.name == "cpu" else ON_GPU: len(files)}
    assert all(_native.decode_png(data, -1) is not None for data in files)


def by_pillow(monkeypatch, config, files):
    """What each file gives through Pillow alone."""
    with monkeypatch.context() as patch:
        patch.setattr(_native, "decode_png", lambda *arguments: None)
        return outcomes(vispipe.Pipeline(config, "cpu"), files)[0]


@pytest.mark.parametrize("kind", png_maker.KINDS, ids=str)
def test_every_kind_filter_and_orientation(build, kind):
    rng = np.random.default_rng(kind)
    files = [png_maker.made(rng, kind) for _ in range(build.count(8, 40, 100))]
    files = [png_maker.turned(data, 1 + n % 8) for n, data in enumerate(files)]
    assert_native(build, files, assert_equal_pillow(build(pixel_config()), files))


@pytest.mark.parametrize("size", [(1, 1), (32, 3), (33, 70), (600, 9), (3, 5000), (100, 1100)])
def test_rows_in_several_bands_and_steps(build, size):
    rng = np.random.default_rng(size)
    files = [png_maker.made(rng, kind, size) for kind in [(2, 8), (6, 8), (3, 2)]]
    assert_native(build, files, assert_equal_pillow(build(pixel_config()), files))


def test_alpha_on_a_background_equals_pillows_paste(build):
    rng, colour = np.random.default_rng(0), (200, 31, 90)
    # Pillow itself misses the transparent level of grey below 8 bits.
    kinds = [kind for kind in png_maker.KINDS if kind[0] or kind[1] == 8]
    files = [png_maker.made(rng, kind) for kind in kinds for _ in range(4)]
    results, routes = outcomes(build(pixel_config(alpha=list(colour))), files)
    assert_native(build, files, routes)
    for data, result in zip(files, results, strict=True):
        image = Image.open(io.BytesIO(data)).convert("RGBA")
        (expected := Image.new("RGB", image.size, colour)).paste(image, mask=image)
        assert_same_bits(result, np.asarray(expected))


def test_rare_kinds_take_the_cpu_route_alone(kernels):
    rng, xmp = np.random.default_rng(1), b'<a tiff:Orientation="6"/>'
    plain = b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp
    packed = b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp)
    late = b"eXIf", jpeg_maker.exif(3)[6:]
    files = [png_maker.made(rng, kind, is_interlaced=True) for kind in png_maker.KINDS]
    files += [png_maker.made(rng, (2, 16)), png_maker.made(rng, (2, 8), before=[packed])]
    files += [png_maker.made(rng, before=[plain]), png_maker.made(rng, (2, 8), after=[late])]
    routes = assert_equal_pillow(kernels(pixel_config()), files)
    assert routes == {"cpu: another format": len(files) - 2, ON_GPU: 2}


@pytest.mark.parametrize("alpha", ["drop", [9, 99, 199]], ids=str)
def test_damaged_files_have_the_outcome_that_pillow_gives(monkeypatch, alpha):
    rng, config = np.random.default_rng(2), pixel_config(alpha=alpha, max_pixels=10**6)
    valid = [png_maker.turned(png_maker.made(rng), 1 + n % 8) for n in range(60)]
    files = valid + [png_maker.mutated(rng, data) for data in valid for _ in range(25)]
    assert 200 < sum(_native.decode_png(data, -1) is not None for data in files) < 1000
    results = outcomes(vispipe.Pipeline(config, "cpu"), files)[0]
    np.testing.assert_equal(results, by_pillow(monkeypatch, config, files))


@pytest.mark.parametrize("alpha", ["drop", [9, 99, 199]], ids=str)
def test_public_files(build, monkeypatch, alpha):
    config = pixel_config(alpha=alpha, max_pixels=10**6)
    files = [path.read_bytes() for path in public_files("[ic]*/**/*.png")]
    results, routes = outcomes(build(config), files)
    np.testing.assert_equal(results, by_pillow(monkeypatch, config, files))
    assert build.name == "cpu" or routes[ON_GPU] > 90


def test_only_the_cpu_needs_libdeflate(build):
    rng = np.random.default_rng(5)
    files = [png_maker.made(rng, kind) for kind in png_maker.KINDS]
    pipe = build(pixel_config())
    _native.use_libdeflate([0, 0, 0])
    try:
        assert all(_native.decode_png(data, -1) is None for data in files)
        routes = assert_equal_pillow(pipe, files)
    finally:
        _native.use_libdeflate(codecs.LIBDEFLATE.addresses())
    assert routes == {"cpu" if build.name == "cpu" else ON_GPU: len(files)}


def test_a_thin_image_is_quicker_on_the_cpu(kernels, monkeypatch):
    monkeypatch.setattr(decoders, "HANDOVER_TIME", HANDOVER_TIME)
    rng = np.random.default_rng(3)
    files = [png_maker.made(rng, (2, 8), size) for size in [(20_000, 1), *[(100, 100)] * 9]]
    assert kernels(SMALL)(files).timings["routes"] == {"cpu: PNG": 1, ON_GPU: 9}


def test_a_batch_over_the_limits_is_split(kernels, launches):
    rng = np.random.default_rng(4)
    files = [png_maker.made(rng, (6, 8), (60, 60)) for _ in range(30)]
    files += [png_maker.made(rng, (6, 8), (200, 200)), files[0][:-40] + bytes(28) + files[0][-12:]]
    pipe = kernels(SMALL, max_scratch_bytes=300_000, max_pinned_bytes=1 << 20)
    batch = pipe(files, on_error="skip")
    assert batch.timings["routes"] == {ON_GPU: 30, "cpu: too large": 1, "cpu: damaged": 1}
    assert 1 < [kernel.name for kernel in launches].count("png_unfilter") < 30
    assert bytes_in(pipe._engine.backend.scratch) <= 300_000
    assert_same_bits(values(batch), on_cpu(SMALL, files, on_error="skip"))
