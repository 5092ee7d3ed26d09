"""Clip, select and arithmetic with broadcasting, and random chains of them over random strides."""

import dataclasses
import operator

import numpy as np
import pytest
from support import assert_same_bits, noise, on_cpu, scattered, tensor_config, values

import vispipe
from vispipe.base.dtypes import TYPES
from vispipe.config import reader as configs

BF16 = TYPES["bf16"]
MATRIX = {"axes": ["row", "column"]}
COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


def random_bits(rng, shape, name):
    """Of any value but NaN."""
    if name == "bool":
        return rng.random(shape) < 0.5
    dtype = TYPES[name]
    array = rng.integers(0, 256**dtype.itemsize, shape, f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        array[array != array] = 1
    return array


@pytest.mark.parametrize("kind", ["bf16", "f32"])
@pytest.mark.parametrize("axis", ["row", "column"])
def test_clip_a_bf16_matrix(build, kind, axis):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(37, 72)).astype(BF16)
    x[0, :3] = np.nan, np.inf, -np.inf
    low = -rng.random(x.shape[axis == "column"]).astype(TYPES[kind])
    bounds = {"axes": [axis], "values": low}
    pipe = build(tensor_config([{"op": "clip", "min": "low", "max": 0.75}], low=bounds))
    spread = low.astype(np.float32)[:, None] if axis == "row" else low.astype(np.float32)
    assert_same_bits(values(pipe([x]))[0], np.clip(x.astype(np.float32), spread, 0.75))


def test_clip_keeps_64_bit_values(build):
    x = np.int64([-(2**63), 2**53 + 1, 2**62 + 3, 2**63 - 1])
    stage = {"op": "clip", "min": -np.inf, "max": 2**62 + 1}
    result = values(build(tensor_config([stage], ["column"], "i64"))([x]))
    assert result.tolist() == [[-(2**63), 2**53 + 1, 2**62 + 1, 2**62 + 1]]
    stage = {"op": "clip", "min": 0.1}
    result = values(build(tensor_config([stage], ["column"], "f64"))([np.array([0, 1 + 1e-15])]))
    assert result.tolist() == [[0.1, 1 + 1e-15]]


def test_a_bound_that_does_not_fit_the_type_is_not_rounded_to_it():
    x = np.uint8([0, 9])
    assert on_cpu(tensor_config([{"op": "clip", "min": 0.5}], ["column"]), [x]).tolist() == [
        [0.5, 9]
    ]


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"min": 2, "max": 1}, "'min' is above 'max'"),
        ({"min": [0, 3], "max": [1, 2], "axis": "column"}, "'min' is above 'max'"),
        ({"max": [0, np.nan], "axis": "column"}, "key 'max' holds NaN"),
        ({"min": [0, 0, 0], "max": [1, 1], "axis": "column"}, r"shape \[[23]\].*shape \[[23]\]"),
        ({}, "give the key 'min'"),
    ],
)
def test_bad_bounds_are_refused(bounds, message):
    with pytest.raises(vispipe.ConfigError, match=rf"stage 1 \(clip\): .*{message}"):
        vispipe.Pipeline(tensor_config([{"op": "clip", **bounds}]), "cpu")


def test_bad_per_call_bounds_are_refused(build):
    pipe = build(tensor_config([{"op": "clip", "min": "low", "max": 1}], low={"axes": ["column"]}))
    x = np.zeros((2, 5), np.float32)
    for low, message in [([0] * 4 + [2], "above"), ([np.nan] * 5, "NaN"), ([0] * 3, r"\[3\]")]:
        with pytest.raises(vispipe.InputError, match=message):
            pipe([x], {"low": build.resident(np.float32(low))})


def test_shapes_that_do_not_broadcast_are_both_named(build):
    other = {"axes": ["column"], "values": [1, 2, 3, 4, 5]}
    pipe = build(tensor_config([{"op": "add", "other": "bias"}], bias=other))
    batch = pipe([np.zeros((2, 7), "f4"), np.zeros((2, 5), "f4")], on_error="skip")
    assert batch.indices == [1]
    assert "the input has shape [2, 7] (row, column), but tensor 'bias' has shape [5]" in str(
        batch.errors[0]
    )


@pytest.mark.parametrize("name", TYPES)
def test_select_on_every_type_with_three_sets_of_strides(build, name):
    rng = np.random.default_rng(2)
    mask, x, y = (random_bits(rng, (9, 70), kind) for kind in ("bool", name, name))
    stage = {"op": "select", "mask": "m", "then": "x", "else": "y"}
    pipe = build(tensor_config([stage], dtype=name, m=MATRIX, y=MATRIX))
    for arrange in (np.copy, *[lambda a: scattered(rng, a)] * 3):
        m, given, other = (build.resident(arrange(array)) for array in (mask, x, y))
        assert_same_bits(values(pipe([given], {"m": m, "y": other}))[0], np.where(mask, x, y))


def test_select_between_scalars_keeps_the_shape_and_64_bits(build):
    stage = {"op": "select", "mask": [1, 0], "axis": "row", "then": 2**64 - 1, "else": 2**53 + 1}
    result = values(build(tensor_config([stage], dtype="u64"))([np.zeros((2, 5), np.uint64)]))
    assert result.tolist() == [[[2**64 - 1] * 5, [2**53 + 1] * 5]]


@pytest.mark.parametrize("test", COMPARISONS)
def test_masks_from_comparisons(build, test):
    x = np.float32([-1, -0.0, 0.5, 0.75, np.nan, np.inf])
    stages = [
        {"op": "cast", "to": "bf16", "save": "before"},
        {"op": "neg"},
        {"op": "select", "mask": {"of": "before", test: 0.5}, "then": 7},
        {"op": "select", "mask": {test: "before"}, "else": 9},
    ]
    first = np.where(COMPARISONS[test](x, 0.5), 7, -x)
    expected = np.where(COMPARISONS[test](first, x), first, 9)
    np.testing.assert_array_equal(
        values(build(tensor_config(stages, ["column"]))([x]))[0], expected
    )


def test_comparisons_of_wide_integers_are_exact(build):
    stage = {"op": "select", "mask": {"gt": 2**53, "le": 2**53 + 1}, "else": 0}
    x = np.int64([2**53, 2**53 + 1, 2**53 + 2])
    assert values(build(tensor_config([stage], ["a"], "i64"))([x])).tolist() == [[0, 2**53 + 1, 0]]


def test_masks_follow_their_inputs_past_a_failure(build):
    stage = {"op": "select", "mask": "keep", "else": 0}
    keep = {"axes": ["batch", "row", "column"], "dtype": "bool"}
    pipe = build({"stages": [stage], "tensors": {"keep": keep}}, dtype="u8")
    masks = np.eye(3, dtype=bool)[:, None]
    images = [np.full((1, 3, 3), 5, np.uint8), b"broken", np.full((1, 3, 3), 7, np.uint8)]
    for mask in (masks, build.resident(masks)):
        batch = pipe(images, {"keep": mask}, on_error="skip")
        assert values(batch)[:, 0, 0].tolist() == [[5, 0, 0], [0, 0, 7]]
        *_, last = pipe.map(images, 2, "skip", inputs={"keep": mask})
        assert values(last)[:, 0, 0].tolist() == [[0, 0, 7]]
    for inputs, message in [
        ({}, "tensor 'keep': .* pass it in `inputs`"),
        ({"kep": masks}, "did you mean 'keep'"),
        ({"keep": masks[:2]}, "2 rows along 'batch', for 3 inputs"),
        ({"keep": masks[0]}, "does not suit axes"),
        ({"keep": masks * 0.5}, "it is f64, but declared bool"),
    ]:
        with pytest.raises(vispipe.InputError, match=message):
            pipe(images, inputs, on_error="skip")


def random_chain(rng, axes, x):
    """Stages, their tensors, the per-call ones' values, and the result in plain f32 NumPy."""
    stages, tensors, inputs, axes = [], {}, {}, list(axes)
    x = x.astype(np.float32)

    def operand(low=0.5, high=2.0):
        its_axes = [str(axis) for axis in rng.permutation(axes) if rng.random() < 0.4]
        value = rng.uniform(low, high, [x.shape[axes.index(a)] for a in its_axes]).astype(
            np.float32
        )
        name = f"t{len(tensors)}"
        tensors[name] = {"axes": its_axes}
        if rng.random() < 0.5:
            tensors[name]["values"] = value
        else:
            inputs[name] = scattered(rng, value)
        value = value.transpose([its_axes.index(a) for a in axes if a in its_axes])
        return name, value[*(slice(None) if a in its_axes else None for a in axes), ...]

    ops = [*ARITHMETIC, "normalize", "clip", "select", "relu", "floor", "cast", "transpose"]
    for op in rng.choice(ops, rng.integers(1, 7)):
        keys = {}
        if op in ARITHMETIC:
            keys["other"], other = operand()
            x = ARITHMETIC[op](x, other)
        elif op == "normalize":
            (keys["mean"], mean), (keys["std"], std), keys["divisor"] = operand(), operand(), 3
            x = (x / np.float32(3) - mean) / std
        elif op == "clip":
            (keys["min"], low), (keys["max"], high) = operand(-9, 2), operand(2, 90)
            x = np.clip(x, low, high)
        elif op == "select":
            (name, level), (keys["else"], other) = operand(0, 1), operand()
            keys["mask"] = {"of": name, "gt": 0.3}
            x = np.where(level > 0.3, x, other)
        elif op == "cast":
            keys["to"] = str(rng.choice(["bf16", "f16"]))
            x = x.astype(TYPES[keys["to"]]).astype(np.float32)
        elif op == "transpose":
            order = rng.permutation(len(axes))
            x, axes = x.transpose(order), [axes[i] for i in order]
            keys["axes"] = axes
        else:
            x = np.floor(x) if op == "floor" else np.where(x < 0, np.float32(0), x)
        stages.append({"op": str(op), **keys})
    return stages, tensors, inputs, np.asarray(x)


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_over_random_strides(build, seed):
    rng = np.random.default_rng(seed)
    for _ in range(build.count(8, 60, 15)):
        rank = rng.integers(0, 7)
        axes = rng.permutation(["a", "b", "row", "column", "channel", "feature"])[:rank].tolist()
        shape = rng.choice([1, 2, 3, 5], rank)
        if rank:
            shape[rng.choice([-1, rng.integers(rank)])] = rng.choice([7, 32, 64, 100])
        x = rng.uniform(0, 100, shape).astype(
            TYPES[rng.choice(["u8", "i16", "bf16", "f32", "f64"])]
        )
        stages, tensors, inputs, expected = random_chain(rng, axes, x)
        config = configs.load(tensor_config(stages, axes, **tensors))
        # A clip or a select that comes first keeps f64, unlike the oracle.
        x = np.asarray(x.astype(np.float32).astype(x.dtype))
        items = [build.resident(x), build.resident(scattered(rng, x)), scattered(rng, x)]
        inputs = {name: build.resident(value) for name, value in inputs.items()}
        for fused in (True, False)[: 1 + (build.name == "cpu" or rng.random() < 0.2)]:
            result = values(build(dataclasses.replace(config, fused=fused))(items, inputs))
            assert_same_bits(result, np.stack([expected] * 3), (shape, axes, stages, fused))


def test_moving_an_activation_into_tables_changes_no_bit(build):
    image = noise(np.random.default_rng(3), 30, 50)
    fused = configs.load("demo")
    unfused = on_cpu(
        dataclasses.replace(fused, fused=False, output=configs.Output(dtype="f32")), [image]
    )
    assert_same_bits(values(build(fused, dtype="f32")([image])), unfused)


@pytest.mark.parametrize("channels", [1, 2, 4, 5, 16, 17])
@pytest.mark.parametrize("axes", [("column", "channel"), ("channel", "column")])
def test_tables_for_any_number_of_channels(build, channels, axes):
    rng = np.random.default_rng(channels)
    x, scale = rng.integers(-128, 128, (41, channels), np.int8), rng.random(channels, np.float32)
    turn = np.transpose if axes[0] == "channel" else np.asarray
    result = values(build(tensor_config([{"op": "mul", "other": scale}], axes))([turn(x).copy()]))
    assert_same_bits(result[0], turn(x * scale))


def test_broadcast_views_and_axes_of_size_one(build):
    x = np.broadcast_to(np.arange(40, dtype=np.float32), (9, 40))
    y = np.arange(9, dtype=np.float32)[:, None]
    pipe = build(tensor_config([{"op": "sub", "other": "y"}], y=MATRIX))
    assert_same_bits(values(pipe([build.resident(x), x], {"y": y})), np.stack([x - y] * 2))
    assert_same_bits(values(pipe([y], {"y": x}))[0], y - x)


def test_a_transposition_of_a_large_matrix(build):
    x = np.random.default_rng(4).normal(size=(136, 200)).astype(BF16)
    pipe = build(tensor_config([{"op": "transpose", "axes": ["column", "row"]}], dtype="bf16"))
    assert_same_bits(values(pipe([x]))[0], x.T)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_empty_tensors_give_empty_results(build, shape):
    pipe = build(tensor_config([{"op": "exp"}]))
    x = np.zeros(shape, np.float32)
    assert values(pipe([x, build.resident(x)])).shape == (2, *shape)


def test_a_stack_gives_what_its_rows_give(build):
    rng = np.random.default_rng(5)
    x, y = (scattered(rng, rng.random((300, 5, 9), np.float32)) for _ in range(2))
    pipe = build(
        tensor_config([{"op": "sub", "other": "y"}], y={"axes": ["batch", "row", "column"]})
    )
    whole, rows = pipe(build.resident(x), {"y": y}), pipe(list(x), {"y": y})
    assert (whole.indices, whole.splits) == (rows.indices, rows.splits)
    for batch in (whole, rows):
        assert_same_bits(values(batch), x - y)
    assert_same_bits(values(pipe(x, {"y": y[:1]})), x - y[:1])
    assert list(pipe(x[:2], {"y": y[:2, :3]}, on_error="skip").errors) == [0, 1]


def test_items_with_their_own_batch_axis_are_concatenated(build):
    pipe = build(tensor_config([{"op": "sum", "over": "column"}], ["batch", "column"]))
    batch = pipe([np.ones((2, 6), "f4"), np.ones((0, 6), "f4"), np.full((3, 6), 2, "f4")])
    assert values(batch).tolist() == [6, 6, 12, 12, 12]
    assert batch.splits == {"pixel_values": [(0, 2), (2, 2), (2, 5)]}
