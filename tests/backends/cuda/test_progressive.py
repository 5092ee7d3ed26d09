"""The GPU's decoder of progressive JPEG against Pillow."""

import re

import numpy as np
import pytest
from PIL import Image
from support import (
    SAMPLES,
    assert_equal_pillow,
    assert_same_bits,
    bytes_in,
    encode,
    indexers,
    jpeg_maker,
    on_cpu,
    outcomes,
    pixel_config,
    progressive_maker,
    values,
)

import vispipe
from vispipe.backends.cuda import decoders
from vispipe.backends.cuda.decoders import HANDOVER_TIME
from vispipe.base import _native

ON_GPU = "gpu: progressive JPEG"
SMALL = pixel_config({"op": "resize", "size": 20})
COLOUR = [(2, 2), (1, 1), (1, 1)]
# What mozjpeg writes when it finds that refinements do not pay.
UNREFINED = [([c], 0, 0, 0, 0) for c in range(3)]
UNREFINED += [([c], *band, 0, 0) for c in range(3) for band in ((1, 8), (9, 63))]


@pytest.fixture(params=indexers.NAMES)
def indexer(request):
    with indexers.only(request.param):
        yield request.param


def assert_each_indexer_equals_pillow(kernels, files):
    pipe = kernels(pixel_config(), threads=4)
    for name in indexers.NAMES:
        with indexers.only(name):
            assert assert_equal_pillow(pipe, files) == {ON_GPU: len(files)}, name


@pytest.mark.parametrize("seed", range(3))
def test_seeded_files_equal_pillow(kernels, seed):
    rng = np.random.default_rng(seed)
    largest = kernels.count(150, 0, 600)
    files = [progressive_maker.any_file(rng, largest) for _ in range(kernels.count(30, 0, 300))]
    files = [jpeg_maker.turned(data, 1 + n % 8) for n, data in enumerate(files)]
    assert_each_indexer_equals_pillow(kernels, files)


def test_every_sampling(kernels):
    rng = np.random.default_rng(3)
    sizes = [(1, 1), (41, 35)]
    files = [
        progressive_maker.by_hand(rng, sampling, s)
        for sampling in jpeg_maker.SAMPLINGS
        for s in sizes
    ]
    assert_each_indexer_equals_pillow(kernels, files)


def test_long_scans_long_runs_and_deep_refinements(kernels):
    rng = np.random.default_rng(4)
    deep = [([0], 0, 0, 0, 0), ([0], 1, 63, 0, 7)]
    deep += [([0], 1, 63, bit + 1, bit) for bit in range(7)[::-1]]
    files = [
        encode(jpeg_maker.PHOTO, "JPEG", quality=99, subsampling=0, progressive=True),
        encode(jpeg_maker.PHOTO, "JPEG", restart_marker_rows=1, progressive=True),
        encode(np.full((1500, 1500), 200, np.uint8), "JPEG", progressive=True),
        progressive_maker.by_hand(rng, [(1, 1)], (170, 170), deep),
        progressive_maker.by_hand(rng, [(1, 1)], (100, 100), deep, density=[1]),
        progressive_maker.by_hand(rng, COLOUR, (300, 300), UNREFINED, density=[0.5]),
    ]
    assert_each_indexer_equals_pillow(kernels, files)


def test_decoding_only_what_the_crop_keeps(kernels, indexer):
    rng = np.random.default_rng(5)
    for _ in range(kernels.count(2, 0, 20)):
        config = pixel_config({"op": "center_crop", "size": rng.integers(1, 30, 2).tolist()})
        files = [jpeg_maker.turned(progressive_maker.any_file(rng), n) for n in range(1, 9)]
        batch = kernels(config)(files)
        assert batch.timings["routes"] == {ON_GPU: 8}
        assert_same_bits(values(batch), on_cpu(config, files), config)


@pytest.mark.parametrize("truncated", ["refuse", "fill"])
def test_scripts_that_are_incomplete_or_out_of_order_go_to_the_cpu(kernels, truncated):
    scripts = {
        "cpu: missing scans": UNREFINED[:-1],
        "cpu: unusual header": UNREFINED[::-1],
        ON_GPU: UNREFINED,
    }
    rng, config = np.random.default_rng(6), pixel_config(truncated=truncated)
    files = [
        progressive_maker.by_hand(rng, COLOUR, (30, 30), script) for script in scripts.values()
    ]
    results, routes = outcomes(kernels(config), files)
    assert routes == dict.fromkeys(scripts, 1)
    np.testing.assert_equal(results, outcomes(vispipe.Pipeline(config, "cpu"), files)[0])


def test_a_cut_in_any_scan_is_seen_though_the_crop_ends_before_it(kernels, indexer):
    data = encode(jpeg_maker.PHOTO[:96, :96], "JPEG", quality=95, progressive=True)
    scans = re.finditer(rb"\xff\xda.*?(?=\xff[\xc4\xd9\xda])", data, re.DOTALL)
    files = [data[: scan.end() - 4] + data[scan.end() :] for scan in scans]
    assert len(files) == 10
    results, routes = outcomes(kernels(pixel_config({"op": "center_crop", "size": 4})), files)
    assert routes == {"cpu: damaged": len(files)}
    assert all("truncated" in result for result in results)


def test_a_flipped_bit_in_any_scan_gives_the_cpus_outcome(kernels):
    rng, config = np.random.default_rng(9), pixel_config()
    valid = [progressive_maker.by_hand(rng, size=(17, 24)) for _ in range(kernels.count(4, 0, 60))]
    files = [jpeg_maker.with_damaged_scan(rng, data) for data in valid for _ in range(8)]
    expected = outcomes(vispipe.Pipeline(config, "cpu"), files)[0]
    for name in indexers.NAMES:
        with indexers.only(name):
            results, routes = outcomes(kernels(config), files)
        np.testing.assert_equal(results, expected, err_msg=name)
        assert {ON_GPU, "cpu: damaged"} <= routes.keys()


def test_the_host_takes_the_long_files_and_the_gpu_many_short_ones(kernels, monkeypatch):
    short = encode(jpeg_maker.PHOTO[:16, :16], "JPEG", progressive=True)
    long = encode(jpeg_maker.PHOTO[:160, :160], "JPEG", quality=98, progressive=True)
    files, indexed = [*[short] * 15, long, *[short] * 15, long], []
    index_jpegs = _native.index_jpegs
    monkeypatch.setattr(
        _native, "index_jpegs", lambda *given: indexed.append(given[1]) or index_jpegs(*given)
    )
    assert assert_equal_pillow(kernels(pixel_config(), threads=4), files) == {ON_GPU: 32}
    assert indexed == [[15, 31]]


def test_the_predicted_time_chooses_the_route(kernels, monkeypatch):
    monkeypatch.setattr(decoders, "HANDOVER_TIME", HANDOVER_TIME)
    small = encode(jpeg_maker.PHOTO[:64, :64], "JPEG", progressive=True)
    pipe = kernels(SMALL, threads=2)
    one, many = pipe([small]), pipe([small] * 40)
    assert one.timings["routes"] == {"cpu: progressive": 1}
    assert many.timings["routes"] == {ON_GPU: 40}
    assert_same_bits(values(one)[0], values(many)[39])


def test_any_batch_takes_the_launches_of_an_upright_and_a_turned_file(kernels, launches, indexer):
    rng, pipe, exif = np.random.default_rng(7), kernels(SMALL), Image.Exif()
    exif[274], photo = 6, jpeg_maker.PHOTO[:64, :64]
    pipe([encode(photo, "JPEG", progressive=True, exif=tags) for tags in (b"", exif)])
    first = list(launches)
    assert ("jpeg_skip" in [kernel.name for kernel in first]) == (indexer == "gpu")
    pipe([progressive_maker.any_file(rng) for _ in range(12)])
    assert launches == first * 2


def test_a_batch_over_the_scratch_limit_is_split(kernels, launches, indexer):
    rng, limit = np.random.default_rng(8), 1_000_000
    files = [jpeg_maker.by_pillow(rng, 100, True) for _ in range(8)]
    files += [encode(jpeg_maker.PHOTO, "JPEG", progressive=True), SAMPLES[0]]
    pipe = kernels(SMALL, max_scratch_bytes=limit)
    batch = pipe(files)
    assert batch.timings["routes"][ON_GPU] == 8
    assert 1 < [kernel.name for kernel in launches].count("jpeg_prepare") < 8
    assert bytes_in(pipe._engine.backend.scratch) <= limit
    assert_same_bits(values(batch), on_cpu(SMALL, files))
