"""A function after a choice among per-call operands is worked out for those, with the same bits."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_same_bits, noise, on_cpu, values

from vispipe.config.reader import load
from vispipe.expr.graph import BATCH, nodes
from vispipe.plan.plan import Plan

SIZES = {"row": 5, "column": 37, "channel": 3}
SCALE = {"op": "normalize", "divisor": 64, "mean": [2, 1.5, 1]}
CLIP = {"op": "clip", "min": "low", "max": "high"}
SELECT = {"op": "select", "mask": "keep", "else": "low"}
LATER = [{"op": "gelu"}, {"op": "log"}, {"op": "relu"}, {"op": "mul", "other": [1, -2, 3]}, SELECT]
AXES = [[], ["column"], ["row"], ["channel"], ["column", "channel"], ["row", "column"]]


def config(stages, low, high, dtype="bf16"):
    tensors = {"low": {"axes": low}, "high": {"axes": high}, "keep": {"axes": ["row", "column"]}}
    return {"stages": stages, "tensors": tensors, "output": {"dtype": dtype}}


def test_random_chains_equal_their_stages_run_one_by_one(build):
    rng = np.random.default_rng(0)
    for case in range(build.count(shim=6, cpu=60, cuda=12)):
        low, high = AXES[case % len(AXES)], AXES[rng.integers(len(AXES))]
        later = [LATER[0], *(LATER[n] for n in rng.integers(len(LATER), size=rng.integers(3)))]
        table = config([SCALE, CLIP, *later], low, high, str(rng.choice(["bf16", "f32", "u8"])))
        inputs = {
            "low": np.float32(-rng.random([SIZES[axis] for axis in low])),
            "high": np.float32(rng.random([SIZES[axis] for axis in high])),
            "keep": rng.random((5, 37)) < 0.7,
        }
        images = [noise(rng, 5, 37) for _ in range(2)]
        expected = on_cpu(replace(load(table), fused=False), images, inputs=inputs)
        assert_same_bits(values(build(table)(images, inputs)), expected, table)


@pytest.mark.parametrize("axes", AXES)
def test_a_costly_function_of_short_bounds_is_not_computed_for_each_element(axes):
    stages = [SCALE, CLIP, {"op": "gelu"}, {"op": "tanh"}]
    *earlier, last = Plan(load(config(stages, axes, []))).example.steps
    is_short = axes != ["row", "column"]
    assert any(node.op == "mul" for node in nodes(last.value)) != is_short
    assert [BATCH in step.target.axes for step in earlier] == [False, False] * is_short
