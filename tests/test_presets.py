"""Each preset against its reference, and against its recorded output on the sample images.

To record again after an intended change, run this file with VISPIPE_RECORD_GOLDENS=1.
"""

import hashlib
import json
import math
import os

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import ROOT, SAMPLES, assert_same_bits, noise, on_cpu, values

import vispipe
from vispipe import config, resources

GOLDENS = ROOT / "tests" / "goldens"


@pytest.mark.parametrize("preset", resources.presets())
def test_goldens(build, preset):
    items = {path.name: path for path in SAMPLES}
    if config.load(preset).input.kind == "tensor":
        items = {
            n: np.asarray(Image.open(p).convert("RGB"))[:200, 64:128, 1] for n, p in items.items()
        }
    dtypes = ["bf16", "f32"]
    if build.name == "shim" and preset not in ("clip", "demo"):  # it is slow on large outputs
        items, dtypes = dict(list(items.items())[2:3]), ["f32"]
    digests = {}
    for dtype in dtypes:
        for name, batch in zip(
            items, build(preset, dtype=dtype).map(items.values(), 1, "raise"), strict=True
        ):
            content = b"".join(repr(a.shape).encode() + a.tobytes() for a in batch.numpy().values())
            digests[f"{name} {dtype}"] = hashlib.sha256(content).hexdigest()[:32]
    golden = GOLDENS / f"{preset}.json"
    if os.environ.get("VISPIPE_RECORD_GOLDENS") and build.name == "cpu":
        golden.write_text(json.dumps(digests, indent=2) + "\n")
    recorded = json.loads(golden.read_text())
    assert digests == {key: recorded[key] for key in digests}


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
