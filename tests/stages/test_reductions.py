import numpy as np
import pytest
from support import SAMPLES, assert_same_bits, noise, on_cpu, scattered, tensor_config, values

import vispipe
from vispipe.backends.cuda.program import strides
from vispipe.base.dtypes import canonical

ORACLES = {
    "sum": np.sum,
    "mean": np.mean,
    "min": np.min,
    "max": np.max,
    "norm": lambda x, axis: np.sqrt(np.sum(x * x, axis)),
}


def pairwise(terms):
    """The documented order, written another way: split at the largest power of two."""
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return pairwise(terms[:half]) + pairwise(terms[half:])


@pytest.mark.parametrize("op", ORACLES)
def test_against_f64_over_random_axes_and_strides(build, op):
    rng = np.random.default_rng(len(op) + ord(op[-1]))
    for _ in range(build.count(3, 40, 8)):
        rank = rng.integers(1, 5)
        axes = rng.permutation(["row", "column", "channel", "feature"])[:rank].tolist()
        shape = rng.choice([1, 3, 6], rank)
        shape[rng.integers(rank)] = rng.choice([33, 128, 1100])
        over = rng.permutation(rank)[: rng.integers(1, rank + 1)]
        x = rng.normal(1, 1, (2, *shape)).astype(np.float32)
        config = tensor_config([{"op": op, "over": [axes[i] for i in over]}], axes)
        result = values(build(config)([build.resident(scattered(rng, x[0])), x[1]]))
        expected = ORACLES[op](x.astype(np.float64), axis=tuple(over + 1))
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=2e-6, err_msg=str(config))
        assert_same_bits(result, on_cpu(config, x), config)


@pytest.mark.parametrize("over", [["row"], ["column"], ["column", "row"]])
def test_sums_follow_the_documented_order(build, over):
    rng = np.random.default_rng(1)
    pipe = build(tensor_config([{"op": "sum", "over": over}]))
    small = [(1, 1), (2, 7), (3, 5), (31, 33), (33, 40), (64, 768)]
    for shape in [*small, (1025, 9), (5, 4099), (2, 8192), (2, 17_000), (70_001, 1), (130, 1030)]:
        x = expected = (rng.normal(size=shape) * 10.0 ** rng.integers(-3, 4, shape)).astype("f4")
        if "row" in over:
            expected = pairwise(expected)
        if "column" in over:
            expected = pairwise(expected.T)
        assert_same_bits(values(pipe([x])), np.asarray(expected)[None], shape)


def test_the_order_holds_where_a_thread_combines_many_rows(kernels, monkeypatch):
    monkeypatch.setattr(strides, "_MANY_THREADS", 1)  # as if the matrix were large
    rng = np.random.default_rng(6)
    pipe = kernels(tensor_config([{"op": "sum", "over": "row"}]))
    for shape in [(7, 9), (61, 1030), (200, 33), (1100, 140)]:
        x = (rng.normal(size=shape) * 10.0 ** rng.integers(-3, 4, shape)).astype("f4")
        assert_same_bits(values(pipe([x])), pairwise(x)[None], shape)


def test_small_steps_are_timed_with_their_reduction(kernels):
    batch = kernels(tensor_config([{"op": "mean"}]))([np.float32([[1, 2, 3, 4, 5]] * 3)])
    assert values(batch).tolist() == [3]
    phases = [phase for phase in batch.timings["seconds"] if phase.startswith("kernel")]
    assert phases == ["kernel: mean + output"]


def test_special_values(build):
    x = np.float32([[1, np.nan, 3, 4, 5], [np.inf, 1, 2, 3, -np.inf], [-0.0] * 5])
    for op, expected in [("min", [-np.inf, -0.0]), ("max", [np.inf, -0.0]), ("sum", [np.nan, 0])]:
        result = values(build(tensor_config([{"op": op, "over": "column"}]))([x]))
        assert_same_bits(result, np.float32([[np.nan, *expected]]), op)


def test_extremes_of_64_bit_integers_are_exact(build):
    x = np.int64([[2**62 + 1, 2**62 + 3, -(2**62) - 1, 0, 7]])
    for op, expected in [("min", -(2**62) - 1), ("max", 2**62 + 3)]:
        assert values(build(tensor_config([{"op": op}], dtype="i64"))([x])).tolist() == [expected]


def test_reductions_of_nothing(build):
    x = np.zeros((2, 0), np.float32)
    for op, expected in [("sum", 0), ("mean", np.nan), ("min", np.inf), ("max", -np.inf)]:
        result = values(build(tensor_config([{"op": op, "over": "column"}]))([x]))
        assert_same_bits(result, np.float32([[expected] * 2]), op)
    assert values(build(tensor_config([{"op": "sum", "over": "row"}]))([x])).shape == (1, 0)


def test_norm_1_and_dot(build):
    x = np.float32([[1, -2, 3, -4, 5], [0, 1, 0, 1, 0]])
    norm = {"op": "norm", "over": "column", "p": 1}
    assert values(build(tensor_config([norm]))([x])).tolist() == [[15, 2]]
    dot = {"op": "dot", "other": [2, 10], "axis": "row"}
    assert values(build(tensor_config([dot]))([x])).tolist() == [[2, 6, 6, 2, 10]]


@pytest.mark.parametrize("passed", [False, True])
def test_matmul_adds_rounded_products_in_order(build, passed):
    rng = np.random.default_rng(2)
    for m, k, n in [
        (1, 1, 1),
        (5, 3, 3),
        (9, 2, 40),
        (7, 4, 2),
        (130, 37, 129),
        (3, 64, 260),
        (200, 50, 132),
        (2, 0, 5),
    ]:
        x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((m, k), (k, n)))
        expected = np.zeros((m, n), np.float32)
        for i in range(k):
            expected += x[:, i, None] * w[i]
        matrix = {"axes": ["feature", "column"]} | ({} if passed else {"values": w.T})
        config = tensor_config([{"op": "matmul", "other": "w", "axis": "column"}], w=matrix)
        result = values(build(config)([scattered(rng, x), x], {"w": w.T} if passed else None))
        assert_same_bits(result, np.stack([expected] * 2), (m, k, n))
        np.testing.assert_allclose(result[0], x.astype(float) @ w, atol=1e-5)


def test_matmul_reads_a_callers_memory_and_writes_canonical_nans(build):
    rng = np.random.default_rng(4)
    w = rng.normal(size=(20, 8)).astype(np.float32)
    pipe = build(tensor_config([{"op": "matmul", "other": w, "axis": "column"}]))
    memory = rng.normal(size=2 * 9 * 21).astype(np.float32)
    memory[[3, 4, 50]] = np.inf, -np.inf, -np.nan
    unaligned = memory[1:361].reshape(2, 9, 20)
    for x in (unaligned, unaligned[::-1], memory.reshape(2, 9, 21)[..., :20]):
        with np.errstate(invalid="ignore"):
            expected = sum(x[..., i, None] * w[i] for i in range(20))
        assert np.isnan(expected).any()
        assert_same_bits(values(pipe(build.resident(x))), canonical(expected))


def test_matmul_into_its_own_input(kernels):
    rng = np.random.default_rng(5)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((1, 3, 132), (132, 132)))
    config = tensor_config([{"op": "matmul", "other": w, "axis": "column"}])
    expected, both = on_cpu(config, x), kernels.resident(x)
    assert_same_bits(values(kernels(config)(both, out=both)), expected)


def test_matmul_replaces_its_axis_in_place_and_checks_its_length(build):
    w = np.arange(30, dtype=np.float32).reshape(5, 6)
    pipe = build(tensor_config([{"op": "matmul", "other": w, "axis": "row"}]))
    x = np.arange(35, dtype=np.float32).reshape(5, 7)
    assert_same_bits(values(pipe([x]))[0], w.T @ x)
    for rows in (1, 4):
        with pytest.raises(vispipe.InputError, match=rf"\[{rows}, 7\].*\[5, 6\]"):
            pipe([x[:rows]])


def test_the_shipped_configs(build):
    resized = {"stages": [{"op": "resize", "size": 224}], "output": {"dtype": "f64"}}
    files = SAMPLES[:2]
    x, whole = on_cpu(resized, files), {"axis": (1, 2, 3), "keepdims": True}
    r, g, b = x.swapaxes(0, 1)
    luma = 0.299 * r + 0.587 * g + 0.114 * b
    expected = {
        "min-max": (x - x.min(**whole)) / np.ptp(x, **whole),
        "standardize": (x - x.mean(**whole)) / x.std(**whole),
        "luma": luma / 255,
        "ycbcr": np.stack([luma, 128 + (b - luma) / 1.772, 128 + (r - luma) / 1.402], 1),
    }
    for name, oracle in expected.items():
        result = values(build(name, dtype="f32")(files))
        np.testing.assert_allclose(
            result, oracle, rtol=2e-6, atol=1e-4 if name == "ycbcr" else 1e-6
        )
    signal = np.cos(np.pi * (np.arange(64) + 0.5) * 3 / 64)[None]
    features = build("projection", dtype="f32")([signal]).numpy()["features"]
    np.testing.assert_allclose(features[0, 0], np.sqrt(32) * (np.arange(16) == 3), atol=1e-5)


@pytest.mark.parametrize("position", [0, 2, 7])
def test_on_a_padded_batch_reductions_see_only_the_image(build, position):
    rng = np.random.default_rng(3)
    images = [noise(rng, *shape).clip(10, 240) for shape in [(40, 9), (7, 70), (1, 1), (33, 33)]]
    stages = [
        {"op": "cast", "to": "f32", "save": "image"},
        {"op": "div", "other": 7, "save": "image"},
        {"op": "min", "from": "image", "over": ["row", "column"], "save": "least"},
        {"op": "mean", "from": "image", "over": ["column"]},
        {"op": "mean", "over": ["row"]},
        {"op": "add", "other": "least", "save": "offset"},
        {"op": "sub", "from": "image", "other": "offset"},
    ]
    padded = [*stages[:position], {"op": "pad", "value": -1, "save": "image"}, *stages[position:]]
    results = values(build({"stages": padded}, dtype="f32")(images))
    assert results.shape == (4, 3, 40, 70)
    for image, result in zip(images, results, strict=True):
        (alone,) = on_cpu({"stages": stages, "output": {"dtype": "f32"}}, [image])
        assert_same_bits(result[:, : len(image), : image.shape[1]], alone)
    if position == 7:
        assert (results[2].reshape(3, -1)[:, 1:] == -1).all()


def test_padding_to_the_batch_is_limited(build):
    pipe = build({"stages": [{"op": "pad"}], "input": {"max_pixels": 1000}})
    images = [np.zeros(size, np.uint8) for size in [(1, 50), (40, 1), (20, 3)]]
    with pytest.raises(vispipe.InputError, match="input 1: padding gives 50x40 pixels"):
        pipe(images)
    batch = pipe(images, on_error="skip")
    assert (batch.indices, values(batch).shape) == ([0, 2], (2, 3, 20, 50))
    assert [values(batch).shape for batch in pipe.map(images)] == [(1, 3, 1, 50), (2, 3, 40, 3)]


@pytest.mark.parametrize(
    ("stage", "oracle"),
    [
        ({"op": "clip", "max": "r"}, np.minimum),
        ({"op": "clip", "min": "r"}, np.maximum),
        ({"op": "add", "other": "r"}, np.add),
        ({"op": "select", "mask": "r", "else": "r"}, lambda x, r: np.where(r, x, r)),
        (
            {"op": "select", "mask": {"of": "r", "gt": 4}, "else": 0},
            lambda x, r: np.where(r > 4, x, 0),
        ),
    ],
)
def test_the_batch_stays_first_when_an_operand_brings_an_axis_back(build, stage, oracle):
    ramp, x = np.arange(9, dtype=np.float32), np.float32([3, 6]).repeat(18).reshape(2, 2, 9)
    stages = [{"op": "max", "over": ["row", "column"]}, stage]
    config = tensor_config(stages, r={"axes": ["column"], "values": ramp})
    assert_same_bits(values(build(config)(x)), oracle(np.float32([[3], [6]]), ramp))


def test_padding_with_a_pixel_value_to_a_fixed_size(build):
    stages = [{"op": "pad", "size": [2, 3], "value": [2, 4, 6]}, {"op": "div", "other": 2}]
    pipe = build({"stages": stages}, dtype="u8")
    batch = pipe([np.zeros((3, 1), np.uint8), np.full((1, 2), 18, np.uint8)], on_error="skip")
    assert values(batch)[0, 2].tolist() == [[9, 9, 3], [3, 3, 3]]
    assert "it is [3, 1], larger than pad's [2, 3]" in str(batch.errors[0])
