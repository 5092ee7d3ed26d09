"""The extension's table look-up, and the programs that are nothing else."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, noise, on_cpu, scattered
from support.layouts import any_layout

from vispipe.backends.cpu.execute import look_up_of
from vispipe.base import _native
from vispipe.config.reader import load
from vispipe.plan.plan import Plan

MEAN = np.float32([1, 20, 300])
NORMALIZE = {"op": "normalize", "mean": MEAN.tolist(), "std": 7, "divisor": 1}


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.float32, np.int64])
def test_equals_indexing_on_any_strides(dtype):
    rng = np.random.default_rng(1)
    tables = rng.integers(0, 256, (3, 256 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    for _ in range(100):
        height, width = rng.integers(1, rng.choice([3, 40, 300], 2))
        pixels = any_layout(rng, height, width)
        planes = np.zeros((3, height, width), dtype).transpose(1, 2, 0)
        for target in (planes, planes.copy(), scattered(rng, planes)):
            _native.look_up(pixels, tables, target)
            assert target.tobytes() == tables[[0, 1, 2], pixels].tobytes(), pixels.strides


@pytest.mark.parametrize("shape", [(2, 3, 4, 5, 3), (0, 4, 5, 3), (2, 0, 5, 3)])
def test_axes_before_the_rows(shape):
    rng = np.random.default_rng(2)
    tables, pixels = rng.random((3, 256)), scattered(rng, rng.integers(0, 256, shape, np.uint8))
    target = scattered(rng, np.zeros(shape))
    _native.look_up(pixels, tables, target)
    assert_same_bits(target, tables[[0, 1, 2], pixels])


@pytest.mark.parametrize(
    "change",
    [
        {"pixels": np.zeros((2, 2, 3), np.uint16)},
        {"pixels": np.zeros((2, 3, 3), np.uint8)},
        {"tables": np.zeros((2, 256))},
        {"target": np.zeros((2, 2, 3), np.float32)},
        {"target": np.broadcast_to(0.0, (2, 2, 3))},
    ],
)
def test_unsuitable_arrays_are_refused(change):
    good = {"pixels": np.zeros((2, 2, 3), np.uint8), "tables": np.zeros((3, 256))}
    with pytest.raises(ValueError, match=r"must|read-only"):
        _native.look_up(**good | {"target": np.zeros((2, 2, 3))} | change)


@pytest.mark.parametrize("layout", ["chw", "hwc"])
def test_a_lone_look_up_writes_an_image_to_its_row(layout):
    config = {"stages": [NORMALIZE], "output": {"dtype": "f32", "layout": layout}}
    pixels = noise(np.random.default_rng(3), 500, 300)  # several blocks
    expected = (pixels - MEAN) / np.float32(7)
    expected = expected.transpose(2, 0, 1) if layout == "chw" else expected
    row = np.empty(expected.shape, np.float32)
    tables, order = look_up_of(Plan(load(config)).example)
    _native.look_up(pixels[None], tables, row[None].transpose(order))
    assert_same_bits(row, expected)
    assert_same_bits(on_cpu(config, [pixels])[0], expected)


@pytest.mark.parametrize("preset", ["demo", "detr", "luma", "min-max", "qwen2-vl"])
def test_other_programs_are_no_look_up(preset):
    assert look_up_of(Plan(load(preset)).example) is None
