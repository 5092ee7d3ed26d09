"""Large tensors that are dense along another axis than the output go through shared memory."""

import numpy as np
import pytest
from support import assert_same_bits, on_cpu, tensor_config, values

from vispipe.backends.cuda.program import execute
from vispipe.base.dtypes import TYPES, canonical

SWAP = {"op": "transpose", "axes": ["column", "row"]}


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are laid out, with every tensor counting as large."""
    names, lay_out = [], execute.lay_out
    monkeypatch.setattr(execute, "LARGE", 1)

    def spy(compiled, *rest):
        names.append(compiled.kernel.name)
        return lay_out(compiled, *rest)

    monkeypatch.setattr(execute, "lay_out", spy)
    return names


@pytest.mark.parametrize("dtype", ["u8", "bf16", "f32", "i64"])
def test_any_bits_at_any_size(kernels, launched, dtype):
    rng = np.random.default_rng(0)
    pipe = kernels(tensor_config([SWAP], dtype=dtype))
    for rows, columns in [(32, 32), (64, 128), (128, 256), (33, 259), (200, 72), (131, 37)]:
        size = columns * TYPES[dtype].itemsize
        x = rng.integers(0, 256, (2, rows, size), np.uint8).view(TYPES[dtype])
        assert_same_bits(values(pipe(kernels.resident(x))), canonical(x.swapaxes(1, 2)), x.shape)
    assert set(launched) == {"transpose"}


def test_the_strides_choose_the_kernel(kernels, launched):
    x = np.random.default_rng(1).normal(size=(70, 90)).astype(np.float32)
    for stages, given, expected, name in [
        ([], x.T, x.T, "transpose"),
        ([], x[::-1, ::-2].T, x[::-1, ::-2].T, "transpose"),
        ([SWAP], x.T, x, "map"),
        ([SWAP], x[:9], x[:9].T, "map"),
    ]:
        result = values(kernels(tensor_config(stages))([kernels.resident(given)]))
        assert_same_bits(result[0], expected)
        assert launched.pop() == name


@pytest.mark.parametrize("order", ["cab", "bca", "cba"])
def test_with_other_axes_and_operands(kernels, launched, order):
    rng = np.random.default_rng(2)
    sizes = {"a": 35, "b": 33, "c": 41}
    tensors = {a: {"axes": [a], "values": rng.normal(size=size)} for a, size in sizes.items()}
    stages = [{"op": "tanh"}, *({"op": "add", "other": axis} for axis in sizes)]
    stages.append({"op": "transpose", "axes": list(order)})
    config = tensor_config(stages, sizes, "f16", **tensors)
    items = [rng.integers(-3, 4, [*sizes.values()], np.int8) for _ in range(3)]
    result = values(kernels(config)(list(map(kernels.resident, items))))
    assert_same_bits(result, on_cpu(config, items))
    assert launched == ["transpose"]
