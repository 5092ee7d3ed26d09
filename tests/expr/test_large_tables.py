"""A table of a function of 16 bits gives the bits that computing it does."""

import numpy as np
import pytest
from support import assert_same_bits, on_cpu, scattered, tensor_config, values

from vispipe.backends.cpu import execute as cpu
from vispipe.backends.cuda.program import execute as cuda
from vispipe.backends.wgpu import execute as wgpu
from vispipe.base.dtypes import TYPES
from vispipe.config.reader import load
from vispipe.expr import large_tables
from vispipe.expr.graph import nodes
from vispipe.plan.plan import Plan
from vispipe.stages import STAGES, StageKind

PATTERNS = np.arange(1 << 16, dtype=np.uint16)
GELU, TANH, NARROW = {"op": "gelu"}, {"op": "tanh"}, {"op": "cast", "to": "bf16"}
ADD = {"op": "add", "other": "y"}
Y = {"axes": ["column"], "values": np.linspace(-2, 2, 331)}


@pytest.fixture
def filled(monkeypatch):
    """The type of each table that has been filled."""
    types, table = [], large_tables._table
    monkeypatch.setattr(
        large_tables, "_table", lambda node, *rest: types.append(node.dtype) or table(node, *rest)
    )
    return types


def count_as_large(monkeypatch):
    for backend in (cpu, cuda, wgpu):
        monkeypatch.setattr(backend, "LARGE", 1)


@pytest.mark.parametrize("given", ["bf16", "f16", "i16"])
def test_every_function_of_every_value(build, monkeypatch, filled, given):
    names = [name for name, stage in STAGES.items() if stage.kind is StageKind.POINTWISE]
    if build.name != "cpu":  # the kernel is the same for all
        names = ["gelu", "log"]
    x = PATTERNS.view(TYPES[given]).reshape(256, 256)
    configs = [tensor_config([{"op": name}], dtype="bf16") for name in names]
    computed = [on_cpu(config, [x]) for config in configs]
    assert not filled
    count_as_large(monkeypatch)
    for config, expected in zip(configs, computed, strict=True):
        assert_same_bits(values(build(config)([x])), expected, config)
    assert len(filled) == len(names)


@pytest.mark.parametrize(
    ("stages", "dtype"),
    [
        ([ADD, NARROW, GELU], "f16"),
        ([GELU, NARROW, ADD], "f32"),
        ([GELU, NARROW, ADD, NARROW, TANH, {"op": "mul", "other": 100}], "i8"),
        ([GELU, {"op": "transpose", "axes": ["column", "row"]}], "bf16"),
    ],
)
def test_tables_within_an_expression(build, monkeypatch, filled, stages, dtype):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.resize(PATTERNS, 2 * 101 * 331)).view(TYPES["bf16"]).reshape(2, 101, 331)
    config = tensor_config(stages, dtype=dtype, y=Y)
    expected = on_cpu(config, x)
    count_as_large(monkeypatch)
    pipe = build(config)
    for rows in (build.resident(x), [build.resident(scattered(rng, x[0])), x[1]]):
        assert_same_bits(values(pipe(rows)), expected)
    assert len(filled) == stages.count(GELU) + stages.count(TANH)


def test_a_small_tensor_fills_no_table(build, filled):
    build(tensor_config([GELU], dtype="bf16"))([np.ones((64, 1024), TYPES["bf16"])])
    assert not filled


@pytest.mark.parametrize(
    ("stages", "dtype", "shared_bytes", "lookups"),
    [
        ([GELU], "bf16", 128 << 10, 1),
        ([GELU], "bf16", 99 << 10, 0),
        ([GELU], "f8e4m3", 99 << 10, 1),
        ([GELU], "f32", 227 << 10, 0),
        ([{"op": "relu"}], "bf16", 227 << 10, 0),
        ([GELU, ADD], "bf16", 227 << 10, 0),
    ],
)
def test_a_gpu_has_tables_only_for_costly_parts_that_fit(stages, dtype, shared_bytes, lookups):
    program = Plan(load(tensor_config(stages, dtype=dtype, y=Y))).program(TYPES["bf16"])
    (step,) = program.steps
    large, _ = cuda._variant(step, {"row": cuda.LARGE}, shared_bytes)
    assert [node.op for node in nodes(large.value)].count("lookup") == lookups
    shapes = program.shapes((program.source, (None, None, None)))
    names = [kernel.name for _, kernel in cuda.kernels_of(program, shapes, shared_bytes)]
    assert names == ["map", *["map_large_tables"] * lookups]
