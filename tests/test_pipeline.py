import io
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, assert_same_bits, encode, noise, on_cpu, pixel_config, values

import vispipe
from vispipe.backends.cuda import connection
from vispipe.base.dtypes import TYPES

SMALL = {"stages": [{"op": "resize", "size": [6, 8]}, {"op": "normalize", "divisor": 255}]}


def flat(level, size=10):
    return np.full((size, size, 3), level, np.uint8)


def test_every_kind_of_input_gives_one_answer(build, tmp_path):
    pixels = noise(np.random.default_rng(0), 30, 41)
    data, path = encode(pixels, "PNG"), tmp_path / "a.png"
    path.write_bytes(data)
    lazy = Image.open(io.BytesIO(data))
    items = [path, str(path), data, bytearray(data), memoryview(data), lazy, lazy, pixels]
    pipe = build(pixel_config())
    assert_same_bits(values(pipe([*items, build.resident(pixels)])), np.stack([pixels] * 9))
    for lone in (path, data, lazy, pixels, pixels[None], iter([pixels])):
        assert_same_bits(values(pipe(lone)), pixels[None])


@pytest.mark.parametrize("layout", ["chw", "hwc"])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32", "u8"])
def test_layouts_and_types(build, layout, dtype):
    rng = np.random.default_rng(1)
    pipe = build({"stages": [], "output": {"layout": layout, "name": "x"}}, dtype=dtype)
    for shape in [(16, 32), (7, 13)]:
        images = np.stack([noise(rng, *shape), noise(rng, *shape)])
        expected = images if layout == "hwc" else images.transpose(0, 3, 1, 2)
        assert_same_bits(pipe(images).numpy()["x"], expected.astype(TYPES[dtype]))


def test_one_bad_input_never_costs_the_batch(build, tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    bad = {
        "No such file": tmp_path / "missing.jpg",
        "Is a directory": tmp_path,
        "the file is empty": tmp_path / "pipe.jpg",
        "truncated": SAMPLES[0].read_bytes()[:5000],
        "not an image": b"<html>",
        "not NoneType": None,
        "must be u8, not f32": np.zeros((4, 4, 3), np.float32),
        'for channels first use [input] layout = "chw"': build.resident(
            np.zeros((3, 8, 8), np.uint8)
        ),
        "the image is empty": np.zeros((0, 4, 3), np.uint8),
    }
    pipe, items = build(SMALL), [flat(1), *bad.values(), SAMPLES[0]]
    batch = pipe(items, on_error="skip")
    assert batch.indices == [0, len(items) - 1]
    assert batch.splits == {"pixel_values": [(0, 1), (1, 2)]}
    assert_same_bits(values(batch), on_cpu(SMALL, [flat(1), SAMPLES[0]]))
    for position, cause in enumerate(bad, 1):
        assert cause in batch.errors[position].cause
    assert str(batch.errors[5]).startswith("input 5: ")
    with pytest.raises(vispipe.InputError, match=r"missing\.jpg: No such file"):
        pipe(items)


def test_batches_with_nothing_in_them(build):
    pipe = build(SMALL)
    assert values(pipe([])).shape == values(pipe([b""], on_error="skip")).shape == (0, 3, 6, 8)
    assert list(pipe.map([])) == []


def test_mixed_output_sizes_fail_in_a_call_and_split_in_map(build):
    pipe, items = build(pixel_config()), [flat(1), flat(2), b"", flat(3, 5), flat(4)]
    batch = pipe(items, on_error="skip")
    assert batch.indices == [0, 1, 4]
    assert "u8 [5, 5, 3] here, but the batch's first input is u8 [10, 10, 3]" in str(
        batch.errors[3]
    )
    outcomes_by_batch = [
        (batch.indices, list(batch.errors)) for batch in pipe.map(items, on_error="skip")
    ]
    assert outcomes_by_batch == [([0, 1], [2]), ([3], []), ([4], [])]


def test_map_is_lazy_and_ordered(build):
    taken = []

    def endless():
        while True:
            taken.append(len(taken))
            yield b"" if taken[-1] == 5 else flat(taken[-1])

    pipe = build(pixel_config())
    batches = pipe.map(endless(), batch_size=4, on_error="skip")
    assert taken == []
    first, second = next(batches), next(batches)
    assert len(taken) <= 16
    batches.close()
    assert (second.indices, list(second.errors)) == ([4, 6, 7], [5])
    assert [values(b)[:, 0, 0, 0].tolist() for b in (first, second)] == [[0, 1, 2, 3], [4, 6, 7]]
    with pytest.raises(vispipe.InputError, match="input 1"):
        list(pipe.map([flat(0), b""], 1, "raise"))


def test_results_own_their_memory(build):
    image = flat(1)
    with build(pixel_config()) as pipe:
        first = pipe([image])
        image[...] = 2
        pipe([image])
    assert (values(first) == 1).all()
    with pytest.raises(vispipe.Error, match="closed"):
        pipe([image])


def test_threads_can_share_a_pipeline(build):
    rng, pipe = np.random.default_rng(2), build(SMALL)
    count = build.count(12, 24, 400)
    batches = [
        [encode(noise(rng, *rng.integers(1, 60, 2)), "JPEG"), flat(n % 256)] for n in range(count)
    ]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda items: values(pipe(items)), batches))
    assert_same_bits(np.concatenate(results), on_cpu(SMALL, [x for b in batches for x in b]))


def test_uploads_in_waves_and_shares(kernels):
    rng = np.random.default_rng(3)
    items = [encode(noise(rng, *rng.integers(1, 12, 2)), "JPEG") for _ in range(60)]
    items += [SAMPLES[0], noise(rng, 150, 150), noise(rng, 99, 99)[::7, ::-1]]
    batch = kernels(SMALL, max_pinned_bytes=160_000)(items)
    assert batch.timings["routes"]["gpu: JPEG"] == 61
    assert_same_bits(values(batch), on_cpu(SMALL, items))


def test_timings_name_each_kernel_by_its_stages(build):
    seconds = build("clip")([SAMPLES[0]]).timings["seconds"]
    phases = (
        {"decode", "resize"} if build.name == "cpu" else {"upload", "kernel: resize + center_crop"}
    )
    assert {"read", "kernel: normalize + output", *phases} <= set(seconds)


def test_torch_on_the_cpu_shares_memory_both_ways():
    torch = pytest.importorskip("torch")
    config = {"stages": [{"op": "neg"}], "input": {"kind": "tensor", "axes": ["row", "column"]}}
    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    batch = vispipe.Pipeline(config, "cpu", torch.bfloat16)([x])
    assert torch.equal(batch.torch()["pixel_values"][0], -x)
    assert batch.torch()["pixel_values"].data_ptr() == batch["pixel_values"].ctypes.data


@pytest.mark.parametrize(("version", "level"), [(None, logging.INFO), (11, logging.WARNING)])
def test_auto_says_why_it_chose_the_cpu_and_cuda_never_does(monkeypatch, caplog, version, level):
    monkeypatch.setattr(connection, "installed_cuda", lambda: version)
    with caplog.at_level(logging.INFO, "vispipe"):
        assert vispipe.Pipeline("clip").device == "cpu"
    assert [(r.levelno, "driver" in r.message) for r in caplog.records] == [(level, True)]
    with pytest.raises(vispipe.DeviceError, match="driver"):
        vispipe.Pipeline("clip", "cuda")


def test_wrong_arguments():
    for options, message in [({"device": "gpu"}, "unknown device"), ({"dtype": "bf61"}, "'bf16'")]:
        with pytest.raises(vispipe.ConfigError, match=message):
            vispipe.Pipeline("clip", **options)
    pipe = vispipe.Pipeline("clip", "cpu")
    with pytest.raises(vispipe.ConfigError, match="on_error"):
        pipe([], on_error="ignore")
    with pytest.raises(vispipe.ConfigError, match="batch_size"):
        pipe.map([], 0)
