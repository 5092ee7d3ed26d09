"""The CPU's own decoder of lossy WebP against Pillow. These also run under sanitizers.

VISPIPE_FUZZ_BATCHES sets the length of the run.
"""

import io
import os
import sys

import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, assert_same_bits, encode, public_files, webp_maker

from vispipe.base import _native
from vispipe.decode.image import codecs
from vispipe.inputs.orientation import Metadata

SEEDS = range(int(os.environ.get("VISPIPE_FUZZ_BATCHES", 2)))


@pytest.fixture(autouse=True)
def without_libwebp():
    """A file that the decoder declines then has no pixels."""
    if sys.platform == "win32" or not _native.use_vectors(True):
        pytest.skip("needs AVX2")
    libwebp, libavif = codecs.LIBWEBP.addresses(), codecs.LIBAVIF.addresses()
    _native.use_codecs([0] * len(libwebp), libavif)
    yield
    _native.use_codecs(libwebp, libavif)


def is_decoded(data, threads=1):
    """Return whether the decoder takes a file, having checked that Pillow gives the same."""
    decoded = _native.decode_common(data, Metadata.NONE, 1 << 22, threads)
    if decoded:
        assert_same_bits(decoded[0], np.asarray(Image.open(io.BytesIO(data))))
    return bool(decoded)


@pytest.mark.parametrize("quality", [0, 50, 80, 100])
def test_photographs(quality):
    for path in SAMPLES:
        photo = Image.open(path).convert("RGB").resize((301, 203))
        assert is_decoded(encode(photo, "WEBP", quality=quality))


@pytest.mark.parametrize("seed", SEEDS)
def test_pillows_files_with_any_settings(seed):
    rng = np.random.default_rng(seed)
    assert all(is_decoded(webp_maker.encoded(rng)) for _ in range(50))


@pytest.mark.parametrize("seed", SEEDS)
def test_partitions_segments_skips_and_both_filters(seed):
    rng = np.random.default_rng(seed)
    assert sum(is_decoded(webp_maker.made(rng)) for _ in range(100)) >= 80


def test_sizes_at_the_edges_of_macroblocks_and_vectors():
    rng = np.random.default_rng(0)
    sides = 1, 2, 8, 9, 15, 16, 17, 25, 31, 32, 33, 128
    sizes = [(height, width) for height in sides for width in sides] + [(16383, 3), (3, 16383)]
    assert all(is_decoded(webp_maker.made(rng, size, quantiser=20)) for size in sizes)


@pytest.mark.parametrize("size", [(700, 1000), (50, 16383), (16383, 40)])
def test_a_large_file_is_the_same_with_threads_and_fails_if_it_is_cut(size):
    data = webp_maker.made(np.random.default_rng(1), size, quantiser=20)
    assert all(is_decoded(data, threads) for threads in (1, 2, 3, 8))
    frame = webp_maker.frame_of(webp_maker.encoded(np.random.default_rng(0), size))
    assert not is_decoded(webp_maker.with_frame(frame[:-20]), 3)


def test_each_stream_cut_near_its_end():
    rng = np.random.default_rng(0)
    files = [data for _ in range(20) for data in webp_maker.cut_near_the_ends(rng)]
    assert 0 < sum(map(is_decoded, files)) < len(files) / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_large_coefficients_and_those_that_could_overflow_in_libwebp(seed):
    rng = np.random.default_rng(seed)
    quantisers = [0, 10, 20, 30, 40, 60, 80, 100, 127, 127] * 5
    files = [webp_maker.made(rng, (16, 32), q, webp_maker.LARGE_LEVELS) for q in quantisers]
    assert len(files) / 10 < sum(map(is_decoded, files)) < len(files) * 0.8


@pytest.mark.parametrize("seed", SEEDS)
def test_mutations(seed):
    rng = np.random.default_rng(seed)
    originals = [webp_maker.any_file(rng) for _ in range(20)]
    files = [webp_maker.mutated(rng, data) for data in originals for _ in range(40)]
    assert 100 < sum(map(is_decoded, files)) < len(files) - 100


def test_without_avx2_it_declines(request):
    data = webp_maker.encoded(np.random.default_rng(0))
    request.addfinalizer(lambda: _native.use_vectors(True))
    _native.use_vectors(False)
    assert not is_decoded(data)


def test_other_writers_files():
    assert sum(is_decoded(path.read_bytes()) for path in public_files("[ic]*/**/*.webp"))
