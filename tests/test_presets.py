"""Each preset against its reference, and against its recorded output on the sample images.

To record again after an intended change, run this file with --vispipe-update.
"""

import math

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import ROOT, SAMPLES, assert_same_bits, noise, on_cpu, values

import vispipe
from vispipe.base import resources
from vispipe.config import reader as config

GOLDENS = ROOT / "tests" / "goldens" / "presets"


def scene(path):
    """Thirteen bands of u16, which are shifted copies of a picture's colours. Black is no data."""
    pixels = np.asarray(Image.open(path).convert("RGB"), np.uint16) // 16
    return np.dstack([np.roll(pixels[..., n % 3], n, 0) * (100 + 20 * n) for n in range(13)])


@pytest.mark.parametrize("preset", resources.presets())
def test_goldens(build, vispipe_golden, preset):
    inputs = ROOT / "sample_images"
    if config.load(preset).input.kind == "tensor":
        inputs = {
            p.name: np.asarray(Image.open(p).convert("RGB"))[:200, 64:128, 1] for p in SAMPLES
        }
    elif preset == "sentinel-2":
        inputs = {path.name: scene(path) for path in SAMPLES}
    # With `only`, a set is checked even during an update, so the CPU alone records.
    only = None if build.name == "cpu" else [path.name for path in SAMPLES]
    dtypes = ["bf16", "f32"]
    if build.is_emulated and preset not in ("clip", "demo"):  # it is slow on large outputs
        only, dtypes = ["coffee.jpg"], ["f32"]
    for dtype in dtypes:
        folder = GOLDENS / f"{preset}-{dtype}"
        vispipe_golden(build(preset, dtype=dtype), inputs, folder, digests_only=True, only=only)


def test_clip_equals_hugging_face(build):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    images = [Image.open(path) for path in SAMPLES]
    images += [Image.fromarray(noise(rng, *s)) for s in [(1, 1), (9, 700), (225, 224), (999, 333)]]
    expected = transformers.CLIPImageProcessor()(images, return_tensors="pt")["pixel_values"]
    for dtype in (torch.float32, torch.bfloat16):
        result = build("clip", dtype=dtype)([*SAMPLES, *images[len(SAMPLES) :]]).torch()
        assert torch.equal(result["pixel_values"].cpu(), expected.to(dtype))


def test_demo_is_the_chain_that_it_describes():
    resized = on_cpu(
        {"stages": [{"op": "resize", "size": 224}], "output": {"dtype": "f64"}}, SAMPLES
    )
    tensors = load_file(resources.CONFIGS / "demo.safetensors")
    mean, std = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    x = np.clip((resized / 255 - mean) / std, tensors["low"], 2.5) * tensors["keep"]
    expected = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    result = values(vispipe.Pipeline("demo", "cpu", "f32")(SAMPLES))
    np.testing.assert_allclose(result, expected, atol=1e-6)
    assert_same_bits(on_cpu("demo", SAMPLES), result.astype("bfloat16"))


def test_the_scientific_presets_are_the_chains_that_they_describe():
    image = scene(SAMPLES[0])[:224, :224]
    keys = config.load("sentinel-2").calls[1].arguments
    expected = np.where(image == 0, 0, (image - np.float32(keys["mean"])) / np.float32(keys["std"]))
    assert 0 < np.count_nonzero(image) < image.size
    result = values(vispipe.Pipeline("sentinel-2", "cpu", "f32")(image))
    assert_same_bits(result[0], expected.transpose(2, 0, 1))
    units = np.tile(np.int16([-1000, -160, 40, 240, 3000, 140, -60]), (224, 32))
    result = values(vispipe.Pipeline("ct-window", "cpu", "f32")([units]))
    assert result[0, 0, 0, :7].tolist() == [0, 0, 0.5, 1, 1, 0.75, 0.25]
