"""`Pipeline.decode`: Pillow's upright pixels, on the device."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import SAMPLES, assert_same_bits, encode, noise, on_cpu, values
from support.layouts import any_layout

import vispipe


def upright(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def test_it_equals_pillow_whatever_the_stages(build):
    rng, files = np.random.default_rng(0), []
    kinds = [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {})]
    for number in range(build.count(16, 64, 64)):
        (kind, options), exif = kinds[number % 4], Image.Exif()
        exif[274] = int(rng.integers(1, 9))
        pixels = noise(rng, *rng.choice([1, 2, 3, 17, 40, 61], 2))
        files.append(
            encode(pixels[..., 0] if number % 5 == 0 else pixels, kind, exif=exif, **options)
        )
    arrays = [any_layout(rng, 5, 7) for _ in range(8)]
    stages = [{"op": "resize", "size": 3}, {"op": "channel_order", "order": "bgr"}]
    images = build({"stages": stages}).decode(
        [*files, *arrays[:4], *map(build.resident, arrays[4:])]
    )
    assert isinstance(images, list)
    assert all(image.flags.c_contiguous and image.dtype == np.uint8 for image in images)
    for image, expected in zip(images.numpy(), [*map(upright, files), *arrays], strict=True):
        assert_same_bits(image, expected)
        assert not np.shares_memory(image, expected)


def test_errors_are_those_of_a_call(build):
    jpeg = encode(noise(np.random.default_rng(0), 40, 40), "JPEG")
    pipe = build({"stages": [], "input": {"max_pixels": 2000, "alpha": [1, 2, 3]}})
    inputs = [jpeg[:-300], np.zeros((1, 1, 4), np.uint8), SAMPLES[0], jpeg, 7]
    images = pipe.decode(inputs, "skip")
    assert (images.indices, len(images)) == ([1, 3], 2)
    assert images.numpy()[0].tolist() == [[[1, 2, 3]]]
    called = pipe([inputs[0], jpeg, *inputs[2:]], on_error="skip")
    assert {k: str(e) for k, e in images.errors.items()} == {
        k: str(e) for k, e in called.errors.items()
    }
    with pytest.raises(vispipe.InputError, match=r"^input 0: "):
        pipe.decode(inputs)
    assert pipe.decode([]) == pipe.decode([b""], "skip") == []
    with pytest.raises(vispipe.ConfigError, match="decode works on images"):
        build({"stages": [], "input": {"kind": "tensor", "axes": ["row"]}}).decode([])


def test_another_pipeline_reads_them_in_place_after_the_first_has_closed(build):
    with build("vit") as first:
        images = first.decode(SAMPLES[:2])
        first.decode(SAMPLES[2:3])
    batch = build("clip")(list(map(build.resident, images)) if build.name == "shim" else images)
    assert_same_bits(values(batch), on_cpu("clip", SAMPLES[:2]))
    if build.name in ("shim", "cuda"):
        assert batch.timings["routes"] == {"gpu: array": 2}
        assert "upload" not in batch.timings["seconds"]


def test_torch_shares_their_memory(build):
    pytest.importorskip("torch")
    images = build("clip").decode(SAMPLES[0])
    images.torch()[0][0, 0, 0] = 77
    assert int(images[0][0, 0, 0]) == 77
