"""Each pointwise function against f64, on every bf16 value and on seeded f32 ones."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, on_cpu, tensor_config, values

from vispipe.stages import STAGES, StageKind

erfc = np.vectorize(math.erfc)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# For each stage: its keys, and what it then means.
ORACLES = {
    "abs": [({}, np.abs)],
    "neg": [({}, np.negative)],
    "ceil": [({}, np.ceil)],
    "floor": [({}, np.floor)],
    "round": [({}, np.rint)],
    "sqrt": [({}, np.sqrt)],
    "exp": [({}, np.exp)],
    "log": [({}, np.log)],
    "sin": [({}, np.sin)],
    "cos": [({}, np.cos)],
    "tanh": [({}, np.tanh)],
    "sigmoid": [({}, sigmoid)],
    "relu": [({}, lambda x: np.where(x < 0, 0, x))],
    "leaky_relu": [
        ({}, lambda x: np.where(x < 0, 0.01 * x, x)),
        ({"alpha": 0.3}, lambda x: np.where(x < 0, 0.3 * x, x)),
    ],
    "hard_sigmoid": [
        ({}, lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
        ({"alpha": 0.125, "beta": 0.25}, lambda x: np.clip(0.125 * x + 0.25, 0, 1)),
    ],
    "hard_swish": [({}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1))],
    "silu": [({}, lambda x: x * sigmoid(x)), ({"alpha": 2}, lambda x: x * sigmoid(2 * x))],
    "softplus": [({}, lambda x: np.logaddexp(0, x))],
    "gelu": [
        ({}, lambda x: x * (erfc(-x / math.sqrt(2)) / 2)),
        (
            {"approximate": "tanh"},
            lambda x: x * ((1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
        ),
    ],
}
CASES = [
    pytest.param({"op": op, **keys}, oracle, id="-".join([op, *keys]))
    for op, cases in ORACLES.items()
    for keys, oracle in cases
]
# The other stages, by the module that holds their oracles.
ELSEWHERE = {
    "test_turns": ["turn", "flip"],
    "test_grayscale": ["grayscale"],
    "test_warp": ["warp"],
    "test_resize": ["resize", "center_crop"],
    "test_collation": [
        "crop",
        "letterbox",
        "channel_order",
        "tiles",
        "strips",
        "patches",
        "quarters",
        "extend",
        "canvas",
    ],
    "test_interpolation": ["to_float", "reflect"],
    "test_casts": ["cast"],
    "test_operands": ["normalize", "clip", "select", "add", "sub", "mul", "div", "transpose"],
    "test_reductions": ["sum", "mean", "min", "max", "norm", "dot", "matmul", "pad"],
}
EVERY_BF16 = np.arange(65536, dtype=np.uint16).view(ml_dtypes.bfloat16)


def seeded_f32():
    rng = np.random.default_rng(1)
    edges = [0.0, math.inf, math.nan, 1e-45, 1e-39, 2.0**-126, 3.4028235e38, 88.72283, 88.72284]
    return np.concatenate(
        [
            rng.integers(0, 2**32, 40_000, np.uint32).view(np.float32),
            *(rng.uniform(-top, top, 30_000).astype(np.float32) for top in (1, 4, 20, 110, 1e5)),
            (np.arange(1, 5000) * (np.pi / 2)).astype(np.float32),
            np.float32(edges),
            -np.float32(edges),
        ]
    )


def test_every_stage_has_an_oracle(request):
    assert {name for name, stage in STAGES.items() if stage.kind is StageKind.POINTWISE} == set(
        ORACLES
    )
    assert set(STAGES) == set(ORACLES).union(*ELSEWHERE.values())
    for module, names in ELSEWHERE.items():
        text = next(request.path.parents[1].rglob(f"{module}.py")).read_text()
        assert [name for name in names if f'"{name}"' not in text] == []


@pytest.mark.parametrize(("stage", "oracle"), CASES)
@pytest.mark.parametrize("x", [EVERY_BF16, seeded_f32()], ids=["bf16", "f32"])
def test_within_4_ulp_or_1e7_of_f64(stage, oracle, x):
    (result,) = on_cpu(tensor_config([stage], ["column"]), [x])
    with np.errstate(all="ignore"):
        exact = oracle(x.astype(np.float32).astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        ulp = np.spacing(np.minimum(np.abs(rounded[finite]), np.float32(3e38)))
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    assert (result.view(np.uint32)[np.isnan(result)] == 0x7FC00000).all()
    wrong = ~(np.abs(result[finite] - exact[finite]) <= np.maximum(4 * ulp, 1e-7))
    assert not wrong.any(), x[finite][wrong][:5]
    zeros = np.asarray(x.astype(np.float32) == 0) & (rounded == 0)
    assert_same_bits(result[zeros], rounded[zeros], "the sign of zero")


@pytest.mark.parametrize("op", ["exp", "log", "sigmoid", "tanh", "softplus"])
def test_small_results_are_accurate_too(op):
    x = seeded_f32()
    x = x[np.abs(x) < 80]
    x = np.abs(x[x != 0]) if op == "log" else x
    (result,) = on_cpu(tensor_config([{"op": op}], ["column"]), [x])
    exact = ORACLES[op][0][1](x.astype(np.float64))
    assert (np.abs(result - exact) <= 4 * np.spacing(np.abs(exact).astype(np.float32))).all()


@pytest.mark.parametrize(("stage", "oracle"), CASES)
def test_kernels_give_the_cpus_bits(any_kernels, stage, oracle):
    with np.errstate(all="ignore"):
        inputs = [(np.concatenate([EVERY_BF16.astype(np.float32), seeded_f32()]), "f32")]
    inputs += [(EVERY_BF16, "bf16")] * (not any_kernels.is_emulated)
    for x, dtype in inputs:
        config = tensor_config([stage], ["column"], dtype)
        assert_same_bits(values(any_kernels(config)([x])), on_cpu(config, [x]))


@pytest.mark.parametrize("spelling", ["HardSigmoid", "hard_sigmoid", "HARD-SIGMOID"])
def test_onnx_spellings(spelling):
    stages = [{"op": spelling}, {"op": "LeakyRelu"}, {"op": "SiLU"}, {"op": "Gelu"}, {"op": "Ceil"}]
    assert on_cpu(tensor_config(stages, ["column"]), [np.float32([-3, 3])]).tolist() == [[0, 1]]
