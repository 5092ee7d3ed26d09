"""The GPU's decoder of lossy WebP against Pillow."""

import numpy as np
from PIL import Image
from support import (
    SAMPLES,
    assert_equal_pillow,
    encode,
    noise,
    outcomes,
    pixel_config,
    public_files,
    webp_maker,
)

import vispipe
from vispipe.backends.cuda import decoders
from vispipe.backends.cuda.decoders import HANDOVER_TIME

ON_GPU = "gpu: WebP"
PLAIN = pixel_config()
SMALL = pixel_config({"op": "resize", "shortest": 16}, {"op": "center_crop", "size": 9})


def routes_beside_the_cpu(kernels, files, config=PLAIN):
    """Compare pixels and errors with the CPU back end's, and return the routes."""
    results, routes = outcomes(kernels(config), files, 256)
    with vispipe.Pipeline(config, "cpu") as reference:
        np.testing.assert_equal(results, outcomes(reference, files)[0])
    return routes


def test_pillows_files_at_every_quality(kernels):
    rng = np.random.default_rng(0)
    photo = Image.open(SAMPLES[0]).convert("RGB").resize((90, 60))
    files = [encode(photo, "WEBP", quality=quality) for quality in (0, 50, 80, 100)]
    files += [webp_maker.encoded(rng) for _ in range(kernels.count(10, 0, 500))]
    assert assert_equal_pillow(kernels(PLAIN), files) == {ON_GPU: len(files)}


def test_partitions_segments_skips_and_both_filters(kernels):
    rng = np.random.default_rng(1)
    files = [webp_maker.made(rng) for _ in range(kernels.count(40, 0, 500))]
    assert assert_equal_pillow(kernels(PLAIN), files)[ON_GPU] >= 0.9 * len(files)


def test_sizes_at_the_edges_of_macroblocks_and_wavefronts(kernels):
    rng = np.random.default_rng(2)
    sizes = [(1, 1), (2, 15), (15, 2), (16, 16), (16, 17), (17, 16), (33, 18), (18, 35)]
    # The last has more macroblocks at a step than a block has warps.
    sizes += [(1, 400), (400, 1), (9 * 16, 18 * 16)]
    files = [webp_maker.made(rng, size, quantiser=20) for size in sizes]
    assert assert_equal_pillow(kernels(PLAIN), files) == {ON_GPU: len(files)}


def test_the_longest_sides(gpu):
    rng = np.random.default_rng(3)
    sizes = [(16383, 20), (20, 16383), (2000, 3000)]
    files = [webp_maker.made(rng, size, quantiser=20) for size in sizes]
    assert assert_equal_pillow(gpu(PLAIN), files) == {ON_GPU: len(files)}


def test_orientations(kernels):
    data = webp_maker.encoded(np.random.default_rng(4), (21, 34))
    files = [webp_maker.turned(data, turn) for turn in range(1, 9)]
    assert assert_equal_pillow(kernels(PLAIN), files) == {ON_GPU: 8}
    assert routes_beside_the_cpu(kernels, files, SMALL) == {ON_GPU: 8}


def test_each_stream_cut_near_its_end(kernels):
    """libwebp refuses a stream once it needs a byte that is missing, and not before."""
    rng = np.random.default_rng(5)
    files = [data for _ in range(3) for data in webp_maker.cut_near_the_ends(rng)]
    routes = routes_beside_the_cpu(kernels, files)
    assert routes[ON_GPU] > 0
    assert routes["cpu: damaged"] > 10


def test_large_coefficients_and_those_that_could_overflow_in_libwebp(kernels):
    rng = np.random.default_rng(6)
    quantisers = [0, 10, 20, 30, 40, 60, 80, 100, 127, 127] * kernels.count(1, 0, 30)
    files = [webp_maker.made(rng, (16, 32), q, webp_maker.LARGE_LEVELS) for q in quantisers]
    routes = assert_equal_pillow(kernels(PLAIN), files)
    assert min(routes[ON_GPU], routes["cpu: damaged"]) >= len(files) / 5


def test_other_kinds_of_webp_stay_on_the_cpu(kernels):
    pixels = noise(np.random.default_rng(7), 20, 20)
    frames = [Image.fromarray(pixels), Image.fromarray(~pixels)]
    files = [
        encode(pixels, "WEBP", lossless=True),
        encode(np.dstack([pixels, pixels[..., 0]]), "WEBP"),
        encode(frames[0], "WEBP", save_all=True, append_images=frames[1:]),
    ]
    assert assert_equal_pillow(kernels(PLAIN), files) == {"cpu: another format": 3}


def test_a_lone_file_and_the_largest_of_a_batch_are_quicker_on_the_cpu(kernels, monkeypatch):
    monkeypatch.setattr(decoders, "HANDOVER_TIME", HANDOVER_TIME)
    rng = np.random.default_rng(8)
    large, small = (encode(noise(rng, side, side), "WEBP") for side in (300, 16))
    pipe = kernels(SMALL)
    assert pipe([large]).timings["routes"] == {"cpu: WebP": 1}
    assert pipe([large, *[small] * 20]).timings["routes"] == {"cpu: WebP": 1, ON_GPU: 20}


def test_other_writers_files(gpu):
    files = [path.read_bytes() for path in public_files("[ic]*/**/*.webp")]
    assert routes_beside_the_cpu(gpu, files)[ON_GPU] > 0
