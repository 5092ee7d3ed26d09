"""Turns and flips among the other geometry, against NumPy's."""

import numpy as np
import pytest
from support import assert_same_bits, encode, on_cpu, outcomes, pillow_pixels, pixel_config, values
from support.layouts import any_layout

import vispipe
from vispipe.plan.plan import Plan

TURNS = [
    *(({"op": "turn", "degrees": 90 * k}, lambda x, k=k: np.rot90(x, k)) for k in (1, 2, 3, -1)),
    ({"op": "flip"}, np.fliplr),
    ({"op": "flip", "direction": "vertical"}, np.flipud),
]
OTHERS = [
    {"op": "resize", "size": [21, 34], "filter": "lanczos"},
    {"op": "resize", "shortest": 19, "match": "opencv"},
    {"op": "center_crop", "size": [17, 26], "fill": 5},
    {"op": "crop", "top": 3, "left": 1, "size": [9, 12]},
    {"op": "extend", "multiple": 8},
]


def chains(rng, count):
    for _ in range(count):
        steps = [TURNS[k] for k in rng.integers(0, len(TURNS), rng.integers(1, 4))]
        for k in sorted(rng.choice(len(OTHERS), rng.integers(0, 3), replace=False)):
            step = OTHERS[k], lambda x, k=k: on_cpu(pixel_config(OTHERS[k]), [x])[0]
            steps.append(step)
        order = rng.permutation(len(steps))
        yield [steps[k] for k in order]


def test_any_chain_equals_its_steps(build):
    rng = np.random.default_rng(0)
    for steps in chains(rng, build.count(12, 40, 60)):
        # With eight sizes or more, they are planned together.
        images = [any_layout(rng, *rng.integers(16, 60, 2)) for _ in range(rng.choice([2, 9]))]
        jpeg = encode(np.ascontiguousarray(images[0]), "JPEG")
        stages = [stage for stage, _ in steps]
        results, _ = outcomes(build(pixel_config(*stages)), [jpeg, *images])
        for expected, result in zip([pillow_pixels(jpeg), *images], results, strict=True):
            try:
                for _, step in steps:
                    expected = step(expected)
            except vispipe.InputError as error:
                assert error.cause in result
            else:
                assert_same_bits(result, expected, stages)


def test_a_border_is_found_again_after_any_turn():
    for stage, _ in TURNS:
        stages = [{"op": "extend", "size": [5, 9]}, stage]
        image = on_cpu(pixel_config(*stages), [np.ones((2, 3), np.uint8)])[0, ..., 0]
        plan = Plan(vispipe.config.reader.load(pixel_config(*stages)))
        spans = tuple((indices.min(), indices.max() + 1) for indices in np.nonzero(image))
        assert plan.collation.views(2, 3)[0].content() == spans


def test_with_a_resize_in_floats(build):
    image = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
    floats = [{"op": "to_float"}, {"op": "resize", "size": 5, "match": "torch"}]
    turn = {"op": "turn", "degrees": 90}
    result = values(build({"stages": [turn, *floats]})([image]))
    assert_same_bits(result, on_cpu({"stages": floats}, [np.rot90(image)]))
    with pytest.raises(vispipe.ConfigError, match="only a crop or a black border can follow"):
        build({"stages": [*floats, turn]})
