"""Outputs get their sizes from the batch's images, and every entrance agrees on them."""

import numpy as np
import pytest
from PIL import Image
from support import PIXELS, assert_same_bits, noise, outcomes, values

import vispipe
from vispipe.base.schema import parameters
from vispipe.stages import grids
from vispipe.stages.geometry import RULES


def any_keys(rng, rule):
    """Return keys for a rule. Half of the time, the bounds on the area leave it no room."""
    area = int(rng.integers(60, 900))
    choices = {
        "size": rng.integers(4, 40, 2).tolist(),
        "shortest": int(rng.integers(4, 30)),
        "longest": int(rng.integers(8, 50)),
        "multiple": int(rng.choice([1, 2, 4, 7])),
        "patch": int(rng.choice([1, 2])),
        "thin": str(rng.choice(["raise", "truncate", "round", "round-each"])),
        "min_pixels": area,
        "max_pixels": area * int(rng.integers(1, 3)),
        "max_aspect": float(rng.choice([1.05, 1.3, 9])),
        "frame_multiple": 1,
        "cap_pixels": area + 50,
    }
    known = parameters(RULES[rule])
    return {
        k: choices[k]
        for k, parameter in known.items()
        if parameter.default is parameter.empty or rng.integers(2)
    }


@pytest.mark.parametrize("rule", RULES)
def test_shapes_and_every_back_end_agree(build, rule):
    rng, compared = np.random.default_rng(list(rule.encode())), 0
    for _ in range(build.count(3, 12, 12)):
        stages = [{"op": "resize", "rule": rule, **any_keys(rng, rule)}]
        config = {"stages": stages, "output": PIXELS | {"extra": {"sizes": "resized_size"}}}
        pipe, sides = build(config), rng.integers(1, 60, (14, 1)) + rng.integers(0, 25, (14, 2))
        images = [noise(rng, *image_size) for image_size in [*sides, (30, 30), (32, 40)]]
        cpu = vispipe.Pipeline(config, "cpu")
        for image, actual in zip(images, outcomes(pipe, images)[0], strict=True):
            if isinstance(actual, str):
                with pytest.raises(vispipe.InputError) as refusal:
                    pipe.shapes(image)
                assert actual.endswith(refusal.value.cause)
                continue
            _, height, width, _ = pipe.shapes(image)[0]["shapes"]["pixel_values"]
            expected = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
            assert actual.shape == (height, width, 3), stages
            # Older Pillows take the axes in another order, which the resize's own tests cover.
            assert np.abs(actual - np.asarray(expected, int)).max() <= 2, stages
            assert_same_bits(actual, values(cpu(image))[0], stages)
            compared += 1
    assert compared > 10


@pytest.mark.parametrize("rule", grids.RULES)
def test_shapes_and_every_back_end_agree_on_a_grid(build, rule):
    rng, compared = np.random.default_rng(list(rule.encode())), 0
    choices = {"size": 16, "max_tiles": 7, "min_tiles": 2, "multiple": 4, "longest": 70}
    choices |= {"if_side_above": 30, "if_area_above": 900, "max_across": 3, "f32": True}
    for _ in range(build.count(1, 6, 6)):
        grid = {
            key: choices[key]
            for key, parameter in parameters(grids.RULES[rule]).items()
            if parameter.default is parameter.empty or (key in choices and rng.integers(2))
        }
        stages = [{"op": "tiles", "size": 16, "grid": grid | {"rule": rule}, "overview": "first"}]
        config = {"stages": [*stages, {"op": "resize", "size": 9}], "output": PIXELS}
        pipe, cpu = build(config), vispipe.Pipeline(config, "cpu")
        for image in (noise(rng, *sides) for sides in rng.integers(8, 100, (8, 2))):
            actual = values(pipe([image]))
            assert pipe.shapes([image])[0]["shapes"]["pixel_values"] == actual.shape, grid
            assert_same_bits(actual, values(cpu([image])), grid)
            compared += len(actual) > 2
    assert compared > 2


@pytest.mark.parametrize("rule", ["shortest", "stretch"])
def test_a_rule_gives_many_sizes_what_it_gives_each(rule):
    rng = np.random.default_rng(0)
    for _ in range(100):
        sides = (2 ** rng.uniform(0, rng.choice([7, 24]), (2, 200))).astype(np.int64)
        keys = any_keys(rng, rule)
        actual = np.transpose(RULES[rule](*sides, **keys)).tolist()
        assert actual == [list(RULES[rule](*size, **keys)) for size in sides.T.tolist()], keys


def test_a_size_that_only_seems_fixed(build):
    area = {"min_pixels": 224 * 224, "max_pixels": 224 * 224, "multiple": 28, "max_aspect": 1.3}
    resize = {"op": "resize", "rule": "pixel-range", **area}
    pipe = build({"stages": [resize], "output": PIXELS | {"extra": {"sizes": "original_size"}}})
    image = noise(np.random.default_rng(0), 400, 500)
    expected = Image.fromarray(image)
    if Image.__version__ < "13":
        expected = expected.resize((224, 400), Image.Resampling.BILINEAR)
    assert_same_bits(
        values(pipe(image))[0], np.asarray(expected.resize((224, 196), Image.BILINEAR))
    )
    assert pipe.shapes(image)[0]["shapes"]["pixel_values"] == (1, 196, 224, 3)


def test_a_size_that_the_config_settles_holds_for_every_image():
    rng, settled = np.random.default_rng(1), 0
    for _ in range(300):
        rule = rng.choice(["stretch"] * 6 + list(RULES))
        keys = {"size": rng.integers(4, 40, 2).tolist()}
        stages = [
            {"op": "resize", "rule": rule, **any_keys(rng, rule)},
            {"op": "letterbox", **keys, **[{}, {"multiple": 4}][rng.integers(2)]},
            {"op": "center_crop", **keys},
        ]
        chosen = [stages[index] for index in rng.integers(3, size=rng.integers(1, 4))]
        collation = vispipe.Pipeline({"stages": chosen}, "cpu")._plan.collation
        for size in rng.integers(1, 3000, (40, 2)).tolist() if collation.size else ():
            try:
                assert collation.views(*size)[0].size == collation.size, chosen
                settled += 1
            except vispipe.InputError:
                continue
    assert settled > 4000


def test_a_file_that_changes_between_its_probe_and_its_decoding(build, monkeypatch, tmp_path):
    monkeypatch.setattr("vispipe.decode.probe.KEPT_FILE_BYTES", 10)
    rng, path = np.random.default_rng(2), tmp_path / "a.png"
    Image.fromarray(noise(rng, 8, 8)).save(path)
    config = {"stages": [{"op": "tiles", "size": 8, "overview": "last"}], "output": PIXELS}
    pipe, later = build(config), noise(rng, 8, 24)
    fill = pipe._plan.batches.planner.fill
    monkeypatch.setattr(
        pipe._plan.batches.planner,
        "fill",
        lambda *given: Image.fromarray(later).save(path) or fill(*given),
    )
    assert_same_bits(values(pipe([path])), values(vispipe.Pipeline(config, "cpu")([later])))


def test_one_large_image_gets_a_padded_batch_of_its_own():
    small, large = np.zeros((16, 16), np.uint8), np.broadcast_to(np.uint8(0), (3000, 3000))
    pipe = vispipe.Pipeline({"stages": [{"op": "pad"}], "output": PIXELS}, "cpu")
    batches = pipe.map([small] * 20 + [large] + [small] * 20)
    assert [values(batch).shape[:2] for batch in batches] == [(20, 16), (7, 3000), (14, 16)]
