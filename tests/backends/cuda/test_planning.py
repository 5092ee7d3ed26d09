"""A batch is planned at once, gathered in shares and assembled early. None of that may show."""

import os
import sys

import numpy as np
import pytest
from support import (
    SAMPLES,
    assert_same_bits,
    encode,
    jpeg_maker,
    noise,
    on_cpu,
    outcomes,
    pixel_config,
    values,
)

import vispipe
from vispipe.backends.cuda import resample
from vispipe.decode import probe
from vispipe.geometry import records
from vispipe.inputs import arrays
from vispipe.plan import planner

SMALL = pixel_config({"op": "resize", "size": 12})


def any_stage(rng):
    size = rng.integers(4, 40, 2).tolist()
    match, filter = [
        ("pillow-13", "lanczos"),
        ("pillow-11", "nearest"),
        ("torchvision", "bicubic"),
        ("torchvision", "nearest-exact"),
        ("opencv", "bilinear"),
    ][rng.integers(5)]
    how = {"match": match, "filter": filter}
    return [
        {"op": "resize", "size": size, **how},
        {"op": "resize", "shortest": int(rng.choice([16, 30])), **how},
        {"op": "resize", "rule": "shrink", "size": size, **how},
        {"op": "center_crop", "size": size, "fill": int(rng.integers(2)), "round": "even"},
        {"op": "crop", "top": 1, "left": 3, "size": [7, 9]},
        {"op": "letterbox", "size": size, "multiple": 8, **how},
    ][rng.integers(6)]


def test_many_new_sizes_give_what_each_gives_on_the_cpu(kernels, monkeypatch):
    together, pack = [], records.pack
    monkeypatch.setattr(records, "pack", lambda *a: together.append(a[1]) or pack(*a))
    rng = np.random.default_rng(0)
    for _ in range(kernels.count(12, 0, 100)):
        config = pixel_config(*[any_stage(rng) for _ in range(rng.integers(1, 4))], max_pixels=9000)
        images = [noise(rng, *rng.choice([16, *rng.integers(2, 50, 3)], 2)) for _ in range(12)]
        files = [jpeg_maker.turned(jpeg_maker.any_file(rng), n % 8 + 1) for n in range(10)]
        # Batches of four are planned one size at a time.
        expected, _ = outcomes(vispipe.Pipeline(config, "cpu"), images + files, 4)
        actual, _ = outcomes(kernels(config), [*map(kernels.resident, images), *files])
        np.testing.assert_equal(actual, expected, err_msg=str(config))
    assert (min(together), max(together) > 12) == (1, True)


def test_the_kept_plans_are_bounded(kernels, monkeypatch):
    monkeypatch.setattr(planner, "_KEPT_SIZES", 5)
    rng, pipe = np.random.default_rng(1), kernels(SMALL)
    for side in range(1, 20):
        images = [noise(rng, side, 3), noise(rng, 1, 3)]
        assert_same_bits(values(pipe(images)), on_cpu(SMALL, images))
    assert len(pipe._plan.batches.planner._known.cells) <= 7


@pytest.mark.parametrize("limit", [1 << 30, 400_000])
def test_files_gathered_by_threads_in_shares(kernels, limit):
    config = SMALL | {"input": {"truncated": "fill"}}
    rng, pipe = np.random.default_rng(2), kernels(config, max_scratch_bytes=limit, threads=4)
    files = [jpeg_maker.any_file(rng) for _ in range(30)] + [SAMPLES[0].read_bytes()]
    files.append(encode(jpeg_maker.PHOTO[:60, :80], "JPEG")[:-300] + b"\xff\xd9")
    files.append(files[0] + bytes(3 << 20))  # this takes several threads, and several copies
    expected = on_cpu(config, files)
    for _ in range(kernels.count(1, 0, 20)):
        order = [*rng.choice(len(files) - 1, kernels.count(60, 0, 600)), -1, 0]
        assert_same_bits(values(pipe([files[k] for k in order])), expected[order])


@pytest.mark.parametrize(("threads", "kept"), [(1, 1 << 20), (4, 1 << 20), (4, 100)])
def test_files_read_alone_or_by_threads(kernels, monkeypatch, tmp_path, threads, kept):
    monkeypatch.setattr(probe, "KEPT_FILE_BYTES", kept)
    rng, items = np.random.default_rng(5), [tmp_path / f"{n}.jpg" for n in range(21)]
    for path in items[1:]:
        path.write_bytes(jpeg_maker.any_file(rng))
    items[4], items[9] = bytearray(items[4].read_bytes()), tmp_path
    items[5].write_bytes(encode(noise(rng, 20, 30), "PNG"))
    actual, _ = outcomes(kernels(SMALL, threads=threads), items)
    np.testing.assert_equal(actual, outcomes(vispipe.Pipeline(SMALL, "cpu"), items)[0])
    assert_same_bits(np.stack(actual[5:9]), on_cpu(SMALL, [x.read_bytes() for x in items[5:9]]))
    assert ("No such file" in actual[0], "Is a directory" in actual[9]) == (True, True)


def test_a_file_that_the_gpu_gives_up_counts_as_on_the_cpu(build):
    small, large = (encode(jpeg_maker.PHOTO[:n, :n], "JPEG") for n in (40, 64))
    pipe, items = build(pixel_config()), [large[:-400], small, "missing.jpg", small]
    batch = pipe(items, on_error="skip")
    assert (batch.indices, values(batch).shape) == ([1, 3], (2, 40, 40, 3))
    with pytest.raises(vispipe.InputError, match="input 0: the JPEG data is truncated"):
        pipe(items)
    buffer = build.resident(np.full((2, 40, 40, 3), 7, np.uint8))
    pipe([small, small[:-200]], on_error="skip", out=buffer)
    assert (arrays.to_host(buffer)[1] == 7).all()


@pytest.mark.parametrize("arch", [700, 750])
def test_older_gpus_matrix_products(gpu, monkeypatch, arch):
    older = [k._replace(source=f"#define MMA_ARCH {arch}\n{k.source}") for k in resample.KERNELS]
    monkeypatch.setattr(resample, "KERNELS", older)
    rng = np.random.default_rng(3)
    images = [noise(rng, *rng.integers(1, 400, 2)) for _ in range(50)]
    config = pixel_config({"op": "resize", "size": [70, 45], "filter": "lanczos"})
    assert_same_bits(values(gpu(config)(images)), on_cpu(config, images))


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
def test_one_image_makes_few_python_calls(kernels):
    """They are a good part of its latency, and each layer of the runtime would add some."""
    pipe, data, calls = kernels("clip"), SAMPLES[2].read_bytes(), []
    package = os.path.dirname(vispipe.__file__)
    for _ in range(3):
        assert pipe([data]).timings["routes"] == {"gpu: JPEG": 1}
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        pipe([data])
    finally:
        sys.setprofile(None)
    assert sum(code.co_filename.startswith(package) for code in calls) <= 203
