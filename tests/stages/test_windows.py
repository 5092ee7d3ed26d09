"""Sliding windows: `tiles` with an `overlap`."""

import json
import runpy
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, assert_same_bits, needs_hub, noise, on_cpu, pixel_config, values

import vispipe


def corners(length, size, overlap):
    """Step along until a window reaches the end, and push that one back inside."""
    starts = [0]
    while starts[-1] + size < length:
        starts.append(starts[-1] + size - int(overlap * size))
    return [min(start, max(length - size, 0)) for start in starts]


def windows(image, size, overlap):
    tops, lefts = (corners(image.shape[axis], size[axis], overlap) for axis in (0, 1))
    return [image[top : top + size[0], left : left + size[1]] for top in tops for left in lefts]


def test_the_windows_of_a_full_hd_image():
    batch = vispipe.Pipeline(pixel_config({"op": "tiles", "size": 640, "overlap": 0.2}), "cpu")(
        np.zeros((1080, 1920, 3), np.uint8)
    )
    assert batch.to_source(np.zeros((8, 2))).tolist() == [
        [left, top] for top in (0, 440) for left in (0, 512, 1024, 1280)
    ]


def test_windows_are_the_image_s_own_pixels(build):
    rng = np.random.default_rng(0)
    for _ in range(build.count(shim=3, cpu=30, cuda=30)):
        size = rng.integers(1, 14, 2).tolist()
        overlap = float(rng.choice([0, 0.1, 0.25, 0.5, 0.8]))
        images = [noise(rng, *rng.integers(1, 30, 2)) for _ in range(4)]
        pipe = build(pixel_config({"op": "tiles", "size": size, "overlap": overlap}))
        batch = pipe(images)
        for image, span in zip(images, batch.splits["pixel_values"], strict=True):
            border = [(0, max(side - image.shape[axis], 0)) for axis, side in enumerate(size)]
            expected = np.stack(windows(np.pad(image, [*border, (0, 0)]), size, overlap))
            assert_same_bits(values(batch)[slice(*span)], expected, (size, overlap))
            assert pipe.shapes([image])[0]["tokens"] == len(expected)


@pytest.mark.parametrize("shape", [(25, 31), (7, 31)])
def test_later_stages_see_each_window_and_the_overview(shape):
    image = noise(np.random.default_rng(1), *shape)
    cut = {"op": "tiles", "size": 12, "overlap": 0.3, "ragged": True, "overview": "last"}
    overview = np.asarray(Image.fromarray(image).resize((12, 12), Image.BILINEAR))
    pictures = [*windows(image, (12, 12), 0.3), overview]
    expected = [Image.fromarray(picture).resize((5, 5), Image.BILINEAR) for picture in pictures]
    actual = on_cpu(pixel_config(cut, {"op": "resize", "size": 5}), [image])
    assert_same_bits(actual, np.stack(expected))


@pytest.mark.parametrize(
    "keys", [{"overlap": 1}, {"overlap": -0.1}, {"overlap": 64}, {"overlap": 0.2, "max_tiles": 4}]
)
def test_an_overlap_is_a_fraction_and_takes_no_other_rule(keys):
    with pytest.raises(vispipe.ConfigError, match="overlap"):
        vispipe.Pipeline(pixel_config({"op": "tiles", "size": 8, **keys}), "cpu")


def test_too_many_windows_fail_their_image_alone():
    pipe = vispipe.Pipeline(pixel_config({"op": "tiles", "size": 100, "overlap": 0.99}), "cpu")
    images = [np.zeros((side, side, 3), np.uint8) for side in (1000, 101)]
    batch = pipe(images, on_error="skip")
    assert "811,801 windows would have" in str(batch.errors[0])
    assert len(values(batch)) == 4


def test_the_example_finds_a_thing_in_a_later_window(tmp_path, monkeypatch, capsys):
    needs_hub("facebook/detr-resnet-50")
    scene = Image.new("RGB", (1100, 640), "white")
    scene.paste(Image.open(ROOT / "sample_images" / "chelsea.jpg").reduce(2), (800, 300))
    scene.save(path := tmp_path / "scene.png")
    monkeypatch.setattr(sys, "argv", ["small_objects.py", __file__, str(path)])
    runpy.run_path(str(ROOT / "examples" / "small_objects.py"), run_name="__main__")
    out, err = capsys.readouterr()
    assert "not an image" in err
    ((file, box, label),) = (line.split("\t") for line in out.splitlines())
    assert (file, label) == (str(path), "cat")
    assert json.loads(box) == pytest.approx([800, 300, 1026, 450], abs=25)
