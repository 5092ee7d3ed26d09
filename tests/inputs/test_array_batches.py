"""Batches of arrays on a GPU that are described all at once, against each array by itself."""

import numpy as np
import pytest
from support import assert_same_bits, scattered, values
from support.rasters import kept, raster

import vispipe
from vispipe.decode.samples import probe
from vispipe.inputs.array_batches import DescribedArrays, GivenArrays

RESIZE = {"op": "resize", "size": 6}


def arranged(image, layout):
    return image.transpose(2, 0, 1) if layout == "chw" else image


@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize("layout", ["hwc", "chw"])
def test_alike_arrays_are_probed_together(kernels, monkeypatch, layout, order):
    rng = np.random.default_rng(0)
    images = [raster(rng, "i16", *rng.integers(1, 30, 2), 4) for _ in range(9)]
    given = [scattered(rng, arranged(image, layout)) for image in images]
    config = kept(RESIZE, layout=layout, order=order, bands=[3, 0])
    expected = values(vispipe.Pipeline(config, "cpu")(given))
    probed, of_array = [], probe._Describer.of_array
    monkeypatch.setattr(probe._Describer, "of_array", lambda *a: probed.append(1) or of_array(*a))
    assert_same_bits(values(kernels(config)(list(map(kernels.resident, given)))), expected)
    assert len(probed) == 1


@pytest.mark.parametrize("layout", ["hwc", "chw"])
@pytest.mark.parametrize(
    ("shape", "dtype", "fails"),
    [
        ((0, 70, 64), "u2", True),
        ((90, 80, 64), "u2", True),  # too many pixels
        ((70, 70, 65), "u2", True),
        ((70, 70, 64), "i2", True),
        ((3, 70, 64), "u2", "hwc"),  # its axes seem to be the other way round
        ((70, 3, 64), "u2", "chw"),
        ((100, 20, 64), "u2", False),  # the box around the shapes has too many pixels
    ],
)
def test_an_odd_array_fails_alone(kernels, layout, shape, dtype, fails):
    usual = np.ones((70, 70, 64), "u2")
    given = [arranged(image, layout) for image in (usual, np.ones(shape, dtype), usual)]
    config = kept(
        RESIZE, layout=layout, max_pixels=5000, **({} if shape[2] > 64 else {"bands": [1]})
    )
    expected = vispipe.Pipeline(config, "cpu")(given, on_error="skip")
    actual = kernels(config)(list(map(kernels.resident, given)), on_error="skip")
    assert list(actual.errors) == [1] * (fails in (True, layout))
    assert list(map(str, actual.errors.values())) == list(map(str, expected.errors.values()))
    assert_same_bits(values(actual), values(expected))


def test_torchs_tensors_are_described_as_numpy_sees_them():
    torch = pytest.importorskip("torch")
    whole = torch.zeros(5, 6, 7, dtype=torch.int16)
    tensors = [whole, whole[1:, ::2, 3:], whole.permute(2, 0, 1), whole[:1].expand(4, 6, 7)]
    described = DescribedArrays.of_torch(GivenArrays(tensors, False, True), whole.get_device())
    for item, tensor in zip(described, tensors, strict=True):
        (array,), view = item.parts, tensor.numpy()
        assert (array.address, array.dtype) == (view.ctypes.data, view.dtype)
        assert (array.shape, array.strides) == (view.shape, view.strides)
        assert item.is_chw and array.owner is tensor
    for others, device in [([whole], 0), ([whole, whole.float()], -1), ([whole.cfloat()], -1)]:
        assert DescribedArrays.of_torch(GivenArrays(others, False, False), device) is None
