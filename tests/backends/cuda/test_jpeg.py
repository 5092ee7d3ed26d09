"""The GPU's JPEG decoder against Pillow."""

import gc

import numpy as np
import pytest
from PIL import Image
from support import (
    SAMPLES,
    assert_equal_pillow,
    assert_same_bits,
    bytes_in,
    encode,
    jpeg_maker,
    noise,
    on_cpu,
    outcomes,
    pillow_pixels,
    pixel_config,
    public_files,
    values,
)

import vispipe
from vispipe.backends.cuda import decoders
from vispipe.backends.cuda.decoders import HANDOVER_TIME

ON_GPU = "gpu: JPEG"
SMALL = pixel_config({"op": "resize", "size": 20})


@pytest.mark.parametrize("seed", range(4))
def test_seeded_files_equal_pillow(kernels, seed):
    rng = np.random.default_rng(seed)
    largest = kernels.count(150, 0, 600)
    files = [jpeg_maker.any_file(rng, largest) for _ in range(kernels.count(60, 0, 1000))]
    assert assert_equal_pillow(kernels(pixel_config()), files) == {ON_GPU: len(files)}


@pytest.mark.parametrize("sampling", jpeg_maker.SAMPLINGS, ids=str)
def test_every_sampling_from_one_pixel_up(kernels, sampling):
    rng = np.random.default_rng(np.ravel(sampling))
    files = [jpeg_maker.by_hand(rng, sampling, 20) for _ in range(kernels.count(8, 0, 60))]
    files.append(encode(np.uint8([[[9, 99, 199]]]), "JPEG"))
    assert assert_equal_pillow(kernels(pixel_config()), files) == {ON_GPU: len(files)}


def test_all_orientations(kernels):
    rng = np.random.default_rng(1)
    files = [jpeg_maker.turned(jpeg_maker.any_file(rng), 1 + n % 8) for n in range(24)]
    assert assert_equal_pillow(kernels(pixel_config()), files) == {ON_GPU: 24}
    stored, _ = outcomes(kernels(pixel_config(orientation=False)), files)
    for result, data in zip(stored, files, strict=True):
        assert_same_bits(result, pillow_pixels(data))


def test_decoding_only_what_the_crop_keeps(kernels):
    rng = np.random.default_rng(2)
    for _ in range(kernels.count(5, 0, 40)):
        crop = {"op": "center_crop", "size": rng.integers(1, 40, 2).tolist()}
        resize = {"op": "resize", "shortest": int(rng.integers(5, 60)), "filter": "lanczos"}
        config = pixel_config(*[resize] * rng.integers(2), crop)
        files = [jpeg_maker.turned(jpeg_maker.any_file(rng), n) for n in range(1, 9)]
        batch = kernels(config)(files)
        assert batch.timings["routes"] == {ON_GPU: 8}
        assert_same_bits(values(batch), on_cpu(config, files), config)


def test_streams_that_span_many_groups_or_settle_slowly(kernels):
    photo = np.tile(jpeg_maker.PHOTO, (1, 2, 1))
    on_white = np.pad(photo[:200, :200], [(400, 400), (400, 400), (0, 0)], constant_values=255)
    files = [
        encode(photo, "JPEG", quality=97),
        encode(photo, "JPEG", quality=90, restart_marker_rows=1),
        encode(photo, "JPEG", keep_rgb=True),
        encode(on_white, "JPEG"),
        encode(np.full((1200, 1200, 3), 255, np.uint8), "JPEG", optimize=True),
        encode(noise(np.random.default_rng(3), 150, 200), "JPEG", quality=100, subsampling=0),
    ]
    assert assert_equal_pillow(kernels(pixel_config()), files) == {ON_GPU: len(files)}


def test_a_stream_that_never_synchronises_goes_to_the_cpu(kernels):
    """Each block is two zero bits, whatever its component, but the first is longer."""
    only_zero, two_codes = [1, *[0] * 15, 0], [1, 1, *[0] * 14, 0, 1]
    tables = [0, *two_codes, 16, *only_zero, 1, *only_zero, 17, *only_zero]
    frame = [8, 16, 0, 16, 0, 3, 1, 0x22, 0, 2, 0x11, 0, 3, 0x11, 0]  # 4096 x 4096
    scan = [3, 1, 0x00, 2, 0x11, 3, 0x11, 0, 63, 0]
    parts = [(0xDB, [0] + [99] * 64), (0xC0, frame), (0xC4, tables), (0xDA, scan)]
    data = b"\xff\xd8" + b"".join(jpeg_maker.segment(*part) for part in parts)
    data += b"\xa0" + bytes(256 * 256 * 12 // 8 - 1) + b"\x3f\xff\xd9"
    batch = kernels(pixel_config({"op": "center_crop", "size": 8}))([data])
    assert batch.timings["routes"] == {"cpu: does not synchronise": 1}
    assert_same_bits(values(batch)[0], pillow_pixels(data)[2044:2052, 2044:2052])


def test_other_files_take_the_cpu_route_alone(kernels):
    rng = np.random.default_rng(4)
    photo = jpeg_maker.PHOTO[:60, :80]
    plain = encode(photo, "JPEG")
    frame_end = plain.index(b"\xff\xc0") + 19
    late_exif = plain[:frame_end] + jpeg_maker.segment(0xE1, jpeg_maker.exif(6)) + plain[frame_end:]
    cases = {
        "gpu: progressive JPEG": encode(photo, "JPEG", progressive=True),
        "cpu: CMYK": encode(Image.fromarray(photo).convert("CMYK"), "JPEG"),
        "cpu: another format": encode(photo, "BMP"),
        "cpu: damaged": plain[:-300] + b"\xff\xd9",
        "cpu: out-of-range coefficients": jpeg_maker.by_hand(rng, [(1, 1)], gain=200),
        "cpu: unusual header": plain[:frame_end] + b"stray" + plain[frame_end:],
        ON_GPU: late_exif + b"trailing bytes \xff\xd8\xff",
    }
    routes = assert_equal_pillow(kernels(pixel_config(truncated="fill")), list(cases.values()))
    assert routes == dict.fromkeys(cases, 1)


def test_restart_markers_beyond_the_last_interval(kernels):
    plain = encode(jpeg_maker.PHOTO[:40, :40], "JPEG")
    inside, at_end = (plain[:cut] + b"\xff\xd0" + plain[cut:] for cut in (-60, -2))
    routes = assert_equal_pillow(kernels(pixel_config(truncated="fill")), [inside, at_end])
    assert routes == {"cpu: damaged": 1, ON_GPU: 1}


def test_a_tiny_batch_is_decoded_on_the_cpu(kernels, monkeypatch):
    monkeypatch.setattr(decoders, "HANDOVER_TIME", HANDOVER_TIME)
    icon, pipe = encode(jpeg_maker.PHOTO[:16, :16], "JPEG"), kernels(SMALL)
    one, many = pipe([icon]), pipe([icon] * 40)
    assert (one.timings["routes"], many.timings["routes"]) == ({"cpu: tiny batch": 1}, {ON_GPU: 40})
    assert_same_bits(values(one)[0], values(many)[39])


def test_a_mixed_batch_takes_the_launches_of_an_upright_and_a_turned_file(kernels, launches):
    rng, pipe, exif = np.random.default_rng(5), kernels(SMALL), Image.Exif()
    exif[274] = 6
    pipe([SAMPLES[0], encode(jpeg_maker.PHOTO, "JPEG", exif=exif)])
    first = list(launches)
    pipe([jpeg_maker.any_file(rng) for _ in range(30)])
    assert launches == first * 2


def test_batches_of_new_lengths_leave_the_collector_nothing(kernels):
    """A full collection stops every client, for a third of a second once torch is loaded."""
    icon, pipe = encode(jpeg_maker.PHOTO[:16, :16], "JPEG"), kernels(SMALL)
    pipe([icon] * 9)
    gc.collect()
    gc.disable()
    try:
        for count in range(2, 9):
            assert pipe([icon] * count).timings["routes"] == {ON_GPU: count}
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_a_batch_over_the_scratch_limit_is_split(kernels, launches):
    rng, limit = np.random.default_rng(6), 300_000
    files = [jpeg_maker.any_file(rng) for _ in range(20)] + [SAMPLES[0], noise(rng, 50, 50)]
    pipe = kernels(SMALL, max_scratch_bytes=limit)
    batch = pipe(files)
    assert batch.timings["routes"] == {ON_GPU: 20, "cpu: too large": 1, "cpu: not a file": 1}
    assert 1 < [kernel.name for kernel in launches].count("jpeg_idct") < 20
    assert bytes_in(pipe._engine.backend.scratch) <= limit
    assert_same_bits(values(batch), on_cpu(SMALL, files))


def test_public_files_equal_pillow(kernels):
    paths = [
        p for p in public_files("[ic]*/**/*") if p.is_file() and p.read_bytes()[:2] == b"\xff\xd8"
    ]
    files = [p.read_bytes() for p in paths if p.stat().st_size < kernels.count(70_000, 0, 10**9)]
    results, routes = outcomes(kernels(pixel_config(orientation=False)), files)
    for data, result in zip(files, results, strict=True):
        try:
            expected = pillow_pixels(data)
        except (OSError, Image.DecompressionBombError):
            assert isinstance(result, str)
        else:
            assert_same_bits(result, expected)
    print(routes)
    assert routes[ON_GPU] >= kernels.count(45, 0, 80)
    assert "cpu: does not synchronise" not in routes
    config = pixel_config({"op": "resize", "size": 64})
    on_host, _ = outcomes(vispipe.Pipeline(config, "cpu"), files)
    np.testing.assert_equal(outcomes(kernels(config), files)[0], on_host)
