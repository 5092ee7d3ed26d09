"""The config of every class, on each back end and through each entrance. No reference is needed."""

import json
import random

import numpy as np
import pytest
from support import assert_same_bits, encode, noise
from support.processor_cases import config_of, random_pixels, small

import vispipe
from vispipe.config.text import to_toml
from vispipe.importers.huggingface.processors import PROCESSORS

# Between them these have every new collation and kind of output. The shim compiles slowly.
KINDS = ["Aria", "DINOv3ViT", "Idefics2", "Inkling", "MiniCPMOcr", "Mllama", "Molmo2"]
KINDS += ["Phi4Multimodal", "RfDetr", "Step3p7"]
SIZES = [(90, 131), (200, 77), (30, 30), (70, 64)]
IMAGES = [noise(np.random.default_rng(0), *size) for size in SIZES]


def assert_same_outputs(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert_same_bits(actual[name], array, name)


@pytest.mark.parametrize(
    ("kernels", "name"),
    [*(("shim", name) for name in KINDS), *(("cuda", name) for name in PROCESSORS)],
    indirect=["kernels"],
)
def test_the_kernels_equal_the_cpu(kernels, tmp_path, name):
    rng, compared = random.Random(name), 0
    defaults = {key: value for key, value in small(name).items() if value is False}
    for settings, longest in [(small(name), 200), (defaults, 1500)][: kernels.count(1, 0, 2)]:
        config = config_of(tmp_path, name, settings)
        images = random_pixels(rng, kernels.count(3, 0, 8), longest // 8, longest)
        files = [encode(pixels, "JPEG") if k % 2 else pixels for k, pixels in enumerate(images)]
        with vispipe.Pipeline(config, "cpu", "f32") as cpu:
            ours = kernels(config, dtype="f32")
            pairs = zip(
                ours.map(files, on_error="skip"), cpu.map(files, on_error="skip"), strict=True
            )
            for actual, expected in pairs:
                assert (actual.indices, actual.splits) == (expected.indices, expected.splits)
                assert_same_outputs(actual.numpy(), expected.numpy())
                compared += len(expected.indices)
    assert compared >= 3


@pytest.mark.parametrize("name", PROCESSORS)
def test_shapes_and_requests_agree_with_a_call(tmp_path, name):
    with vispipe.Pipeline(config_of(tmp_path, name, small(name)), "cpu") as pipe:
        requests = [pipe.submit(image) for image in IMAGES]
        for image, request, entry in zip(IMAGES, requests, pipe.shapes(IMAGES), strict=True):
            expected = pipe([image]).numpy()
            assert_same_outputs(request.result().numpy(), expected)
            assert entry["shapes"] == {key: array.shape for key, array in expected.items()}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "images").mkdir()
    for number, image in enumerate(IMAGES):
        (tmp_path / f"images/{number}.png").write_bytes(encode(image, "PNG"))
    return "images"


@pytest.mark.parametrize("name", KINDS)
def test_jobs_goldens_and_previews(cli, tmp_path, files, name):
    config = config_of(tmp_path, name, small(name))
    (tmp_path / "a.toml").write_text(to_toml(config))
    assert cli("run", "a.toml", files, "-o", "out", "--batch-size", 1, "--device", "cpu")[0] == 0
    stored, pipe = list(vispipe.read_output("out")), vispipe.Pipeline(config, "cpu")
    for (_, tensors), image in zip(stored, IMAGES, strict=True):
        expected = {key: np.atleast_1d(array) for key, array in pipe([image]).numpy().items()}
        assert_same_outputs(
            {key: tensors[key] for key in sorted(tensors)}, dict(sorted(expected.items()))
        )
    assert cli("preview", "a.toml", f"{files}/0.png", "-o", "a.png", "--device", "cpu")[0] == 0
    assert cli("golden", "record", "a.toml", files, "-o", "set", "--device", "cpu")[0] == 0
    assert cli("golden", "check", "set", "--device", "cpu")[0] == 0


@pytest.mark.parametrize(
    ("name", "mean"), [("DINOv3ViT", 0.5), ("Idefics2", 127.5), ("MiniCPMOcr", 127.5)]
)
def test_the_statistics_see_floats_and_tiles_of_any_size(cli, tmp_path, files, name, mean):
    (tmp_path / "a.toml").write_text(to_toml(config_of(tmp_path, name, small(name))))
    code, out, _ = cli("stats", "a.toml", files, "--json", "--device", "cpu")
    assert code == 0 and json.loads(out)["mean"] == pytest.approx([mean] * 3, rel=0.03)


@pytest.mark.parametrize("name", ["Eomt", "Idefics", "Mllama", "OneFormer", "Step3p7"])
def test_verify_takes_every_form_of_result(cli, tmp_path, files, name):
    pytest.importorskip("transformers")
    from support.processor_classes import class_of

    class_of(name, "torchvision")
    (tmp_path / "a.toml").write_text(to_toml(config_of(tmp_path, name, small(name))))
    code, out, _ = cli("verify", "a.toml", files, "--against", ".", "--device", "cpu")
    assert (code, out) == (0, "4 of 4 images equal the reference in every output\n")
