"""How golden sets store arrays, and how they measure a difference."""

import lzma

import msgspec
import numpy as np
import pytest
from support import SAMPLES, assert_same_bits, on_cpu

from vispipe.base import dtypes
from vispipe.golden import packing
from vispipe.golden.compare import Tolerance, compare, distances

FLOATS = [name for name, dtype in dtypes.TYPES.items() if dtypes.is_float(dtype)]


def specs(arrays):
    return [(array.dtype, array.shape) for array in arrays]


@pytest.mark.parametrize("name", dtypes.TYPES)
def test_packing_keeps_every_bit(name):
    dtype, rng, arrays = dtypes.TYPES[name], np.random.default_rng(0), []
    for shape in [(1,), (0, 3), (1, 3, 9, 7), (2, 9, 7, 3), (5, 48), (3, 3, 3), (40, 50)]:
        for distinct in (1, 5, 300, 5000):
            data = rng.integers(0, 2 if name == "bool" else 256, distinct * dtype.itemsize, "u1")
            palette = data.view(dtype)
            arrays.append(palette[rng.integers(0, distinct, shape)])
            arrays.append(palette[np.sort(rng.integers(0, distinct, shape))].T)
    for unpacked, array in zip(
        packing.unpack(packing.pack(arrays), specs(arrays)), arrays, strict=True
    ):
        assert_same_bits(unpacked, np.ascontiguousarray(array))


def test_packing_beats_plain_compression():
    output = on_cpu("clip", SAMPLES[:1])
    for array in (output, np.moveaxis(output, 1, 3), output.astype("f4")):
        data = packing.pack([array])
        assert len(data) < 0.7 * len(lzma.compress(output.tobytes()))
        assert_same_bits(packing.unpack(data, specs([array]))[0], np.ascontiguousarray(array))


def test_damaged_data_is_refused():
    array = np.arange(90, dtype="f4").reshape(3, 30)
    data = packing.pack([array])
    flipped = [data[:n] + bytes([data[n] ^ 4]) + data[n + 1 :] for n in range(len(data))]
    for bad in [*flipped, *(data[:n] for n in range(len(data))), data + b"\n", lzma.compress(b"1")]:
        with pytest.raises(ValueError):
            packing.unpack(bad, specs([array]))


def test_well_formed_nonsense_is_refused():
    array = np.zeros(1000, "f4")
    (fields,) = msgspec.msgpack.decode(lzma.decompress(packing.pack([array])))
    no_channels = msgspec.msgpack.encode([[0, *fields[1:]]])
    nested = msgspec.msgpack.encode([[*fields, None]])[:-1] + b"\x91" * 5000 + b"\0"
    for bad in (no_channels, nested):
        with pytest.raises(ValueError):
            packing.unpack(lzma.compress(bad), specs([array]))


@pytest.mark.parametrize("name", ["f8e4m3", "f8e5m2", "f16", "bf16"])
def test_ulps_count_the_values_in_between(name):
    dtype = dtypes.TYPES[name]
    every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    every = every[np.isfinite(every.astype("f4"))]
    a, b = np.random.default_rng(0).choice(every, (2, 5000))
    ranks = [np.searchsorted(np.unique(every.astype("f8")), x.astype("f8")) for x in (a, b)]
    absolute, ulps = distances(a, b)
    np.testing.assert_array_equal(ulps, abs(ranks[0] - ranks[1]))
    np.testing.assert_array_equal(absolute, abs(a.astype("f8") - b.astype("f8")))


@pytest.mark.parametrize(
    ("dtype", "a", "b", "ulps"),
    [
        ("f4", -1e-45, 1e-45, 2),
        ("f8", 5e-324, -1e-323, 3),
        ("f8", 1.0, 2.0, 2**52),
        ("i1", -128, 127, 255),
        ("i8", -(2**63), 2**63 - 2, 2**64 - 2),
        ("u8", 2**64 - 1, 2**64 - 2, 1),
        ("?", False, True, 1),
    ],
)
def test_ulps_across_zero_and_of_integers(dtype, a, b, ulps):
    pair = np.array([[a], [b]], dtype)
    assert compare("x", *pair, ["column"], Tolerance(ulps=ulps - 1)).fails
    assert not compare("x", *pair, ["column"], Tolerance(ulps=ulps)).fails


@pytest.mark.parametrize("name", FLOATS)
def test_zeros_nan_and_infinity(name):
    dtype, wide = dtypes.TYPES[name], Tolerance(ulps=2**64, atol=1e300)

    def difference(a, b, tolerance):
        return compare("x", *np.array([[a, 1], [b, 1]], dtype), ["column"], tolerance)

    assert difference(0.0, -0.0, Tolerance()).lines[1].endswith("expected 0, got -0")
    assert difference(0.0, -0.0, Tolerance()).fails
    assert not difference(0.0, -0.0, Tolerance(ulps=0)).fails
    assert difference(1, np.nan, wide).fails
    assert difference(dtypes.limits(dtype)[1], np.inf, wide).fails


def test_only_what_is_beyond_the_tolerance_is_described():
    expected = np.ones((1, 4, 5), "f4")
    actual = expected + np.float32(0.125)
    actual[0, 1, 3], actual[0, 2, 1] = 1.5, 2
    axes = ["batch", "row", "column"]
    assert compare("x", expected, actual, axes, Tolerance(ulps=1, atol=0.125)).lines == [
        "x: 2 of 20 values (10%) differ beyond the tolerance, "
        "by up to 1 and up to 8,388,608 ulp(s)",
        "worst at row 2, column 1: expected 1, got 2",
        "all within row 1 to 2, column 1 to 3",
    ]
