"""Loading a config costs in proportion to its stages, and long chains keep their bits."""

import cProfile
from dataclasses import replace

import numpy as np
import pytest
from support import assert_same_bits, noise, on_cpu

import vispipe
from vispipe.config.reader import MAX_STAGES, load

RAMP = {"axis": "column"}
STRIPES = {"op": "select", "mask": [0, 1] * 4, **RAMP}
SPREAD = {"op": "add", "other": list(range(8)), **RAMP}  # no table can hold what follows this
TANH = {"op": "tanh"}
# Each chain is its first stages and those that then repeat.
CHAINS = {
    "tables": ([], [TANH]),
    "functions": ([SPREAD], [TANH]),
    "channel operands": ([SPREAD], [{"op": "mul", "other": [1, 0.5, 2]}, TANH]),
    "relu": ([SPREAD], [{"op": "relu"}]),
    "clips": ([], [{"op": "clip", "min": list(range(8)), "max": 200, **RAMP}, TANH]),
    "functions of a choice": ([STRIPES | {"else": 1}], [TANH]),
    "more and more choices": ([], [STRIPES | {"else": 1}, TANH]),
    "doubling choices": (
        [STRIPES | {"else": 1, "save": "a"}],
        [TANH, STRIPES | {"else": "a", "save": "a"}],
    ),
    "one value on both sides": ([TANH], [STRIPES]),
    "saved tables": (
        [TANH | {"save": "a"}, SPREAD | {"save": "total"}],
        [
            TANH | {"from": "a", "save": "a"},
            {"op": "neg"},
            {"op": "add", "other": "total", "save": "total"},
        ],
    ),
    "saved bounds": ([SPREAD], [TANH | {"save": "a"}, {"op": "neg"}, {"op": "clip", "min": "a"}]),
    "constant bounds": ([STRIPES | {"then": 1, "else": 2}], [TANH, {"op": "clip", "min": "x"}]),
    "reductions": (
        [SPREAD],
        [
            TANH | {"save": "a"},
            {"op": "mean", "save": "m"},
            {"op": "sub", "from": "a", "other": "m"},
        ],
    ),
    "products": ([], [{"op": "matmul", "other": np.eye(8)[::-1].tolist(), **RAMP}]),
}


def chain(name, count):
    first, repeated = CHAINS[name]
    stages = first + repeated * ((count - len(first)) // len(repeated))
    return {"stages": stages, "output": {"dtype": "f32"}}


def calls_to_load(config):
    """Return how many Python functions are entered while the config loads."""
    with cProfile.Profile(subcalls=False, builtins=False) as profile:
        vispipe.Pipeline(config, "cpu").close()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", CHAINS)
def test_twice_the_stages_are_at_most_about_twice_the_work(name):
    calls_to_load(chain(name, 8))  # fills the caches
    half, whole = (calls_to_load(chain(name, count)) for count in (MAX_STAGES // 2, MAX_STAGES))
    assert whole < 2.4 * half


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_equals_its_stages_run_one_by_one(name):
    config, image = load(chain(name, 48)), noise(np.random.default_rng(0), 3, 8)
    assert_same_bits(on_cpu(config, [image]), on_cpu(replace(config, fused=False), [image]))


def test_the_longest_chain_of_reductions():
    """Each `max` is six steps, and waits for the one before it."""
    axes = list("abcdef")
    pair = [{"op": "max"}, {"op": "add", "other": "ones"}]
    config = {
        "stages": pair * (MAX_STAGES // 2),
        "input": {"kind": "tensor", "axes": axes},
        "tensors": {"ones": {"axes": axes, "values": np.ones([1] * 6)}},
    }
    assert on_cpu(config, [np.ones([2] * 6)]).item() == 1 + MAX_STAGES // 2
