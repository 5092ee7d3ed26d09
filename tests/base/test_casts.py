"""Every pair of types, at every type's edges, against rational arithmetic."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest
from support import assert_same_bits, on_cpu, tensor_config, values

from vispipe.backends.cuda import connection, driver
from vispipe.backends.cuda.results import Outputs
from vispipe.backends.cuda.workspace import Workspaces
from vispipe.backends.limits import Limits
from vispipe.base.dtypes import TYPES

# Fraction bits, least normal exponent, largest value, and the bits of the canonical NaN.
FLOATS = {
    "f8e4m3": (3, -6, 448, 0x7F),
    "f8e5m2": (2, -14, 57344, 0x7E),
    "f16": (10, -14, 65504, 0x7E00),
    "bf16": (7, -126, (2**8 - 1) * 2**120, 0x7FC0),
    "f32": (23, -126, (2**24 - 1) * 2**104, 0x7FC00000),
    "f64": (52, -1022, (2**53 - 1) * 2**971, 0x7FF8 << 48),
}


def exact_cast(number, name):
    if name == "bool":
        return number != 0
    if name not in FLOATS:
        info = np.iinfo(TYPES[name])
        return 0 if number != number else int(min(max(number, info.min), info.max))
    if number != number or number == 0:
        return float(number)
    bits, least, largest, _ = FLOATS[name]
    size = math.inf
    if not math.isinf(number):
        size = abs(Fraction(number))
        exponent = (
            size.numerator.bit_length() - size.denominator.bit_length()
        )  # a power of two below
        quantum = Fraction(2) ** (max(exponent, least) - bits)
        size = round(size / quantum) * quantum  # half to even
    if size > largest:
        size = largest if name.startswith("f8") else math.inf
    return math.copysign(size, number)


def as_array(numbers, name):
    """Of numbers that the type holds exactly."""
    if name not in FLOATS:
        return np.array(numbers, TYPES[name])
    with np.errstate(invalid="ignore"):  # signalling NaNs
        array = np.array(numbers, np.float64).astype(TYPES[name])
    array.view(f"u{array.itemsize}")[np.isnan(numbers)] = FLOATS[name][3]
    return array


@functools.cache
def edges(name):
    """Limits, and ties with their neighbours, which rounding twice would get wrong."""
    dtype = TYPES[name]
    if dtype.itemsize == 1:
        return np.arange(2 if name == "bool" else 256, dtype=np.uint8).view(dtype)
    points = [Fraction(largest) for _, _, largest, _ in FLOATS.values()]
    for exponent in (-150, -149, -134, -133, -126, -25, -24, -17, -14, -10, -9, -6, -1, 0, 1, 127):
        points.append(Fraction(2) ** exponent)
    points += [Fraction(2) ** e for e in (7, 8, 15, 16, 24, 30, 31, 32, 53, 62, 63, 64)]
    ties = [Fraction(odd, 2 ** (bits + 1)) for bits, *_ in FLOATS.values() for odd in (-1, 1, 3)]
    points += [point * (1 + tie) for point in points for tie in ties] + [
        Fraction(464),
        Fraction(65520),
    ]
    numbers = [
        sign * float(min(p, 10**308)) if name in FLOATS else sign * int(min(p, 2**65))
        for p in points
        for sign in (1, -1)
    ]
    numbers += [0.0, -0.0, math.inf, -math.inf, math.nan]
    centres = as_array([exact_cast(number, name) for number in numbers], name)
    bits = centres.view(f"u{dtype.itemsize}")
    return np.unique(np.concatenate([bits - 1, bits, bits + 1])).view(dtype)


@functools.cache
def expected(source, target):
    with np.errstate(all="ignore"):
        numbers = (edges(source).astype(np.float64) if source in FLOATS else edges(source)).tolist()
    return as_array(
        numbers if source == target else [exact_cast(n, target) for n in numbers], target
    )


@pytest.mark.parametrize("source", TYPES)
def test_every_pair(build, source):
    # Compiling 225 kernels with g++ is slow, so the next test covers the shim's matrix.
    names = list(TYPES)
    targets = [names[(names.index(source) * 7 + 3) % 15]] if build.name == "shim" else names
    for target in targets:
        pipe = build(tensor_config([{"op": "cast", "to": target}], ["column"], target))
        (result,) = values(pipe([build.resident(edges(source))]))
        assert_same_bits(result, expected(source, target), target)


def test_every_pair_in_one_kernel(kernels):
    """This also reaches the 8-bit types' own code, which pipelines replace with tables."""
    cases = [(source, target) for source in TYPES for target in TYPES]
    lines = [
        f"case {n}: (({to}*)a.to)[i] = canonical(cast<{to}>((({source}*)a.from)[i])); break;"
        for n, (source, to) in enumerate(cases)
    ]
    source = (
        '#include "common/cast.cuh"\nstruct Args { u64 from, to, count, pair; };\n'
        "KERNEL(32) casts(const Args a) { for (u64 i = threadIdx.x; i < a.count; i += 32)"
        f" switch (a.pair) {{ {' '.join(lines)} }} }}\n"
    )
    device = connection.connect(None)
    with device.active():
        space = Workspaces(device, Limits(), 1).acquire(None)
        for n, pair in enumerate(cases):
            (given,) = space.upload_arrays([edges(pair[0])], None)
            result = Outputs(device).new(given.shape, TYPES[pair[1]], space.stream)
            argument = np.array([given.address, result.address, given.shape[0], n], np.uint64)
            launch = driver.Launch(argument.tobytes(), [driver.Kernel(source, "casts", 32)], [1])
            space.launch([launch], None, "casts")
            result.finish(space.mark())
            assert_same_bits(result.numpy(), expected(*pair), pair)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_half_width_value_survives_f32(build, name):
    x = np.arange(65536, dtype=np.uint16).view(TYPES[name])
    (result,) = values(build(tensor_config([{"op": "cast", "to": "f32"}], ["column"], name))([x]))
    with np.errstate(all="ignore"):
        assert_same_bits(result, as_array(x.astype(np.float64), name))


def test_quantised_inputs(build):
    image = np.uint8([[[0, 128, 255]]])
    stages = [{"op": "mul", "other": 1.5}, {"op": "add", "other": -200.5}]
    assert values(build({"stages": stages}, dtype="i8")([image])).ravel().tolist() == [
        -128,
        -8,
        127,
    ]
    fp8 = values(build({"stages": stages}, dtype="f8e4m3")([image]))
    assert fp8.astype(np.float32).ravel().tolist() == [-208, -8, 176]


def test_values_are_rounded_only_at_a_cast():
    x, add = np.float32([256]), {"op": "add", "other": 1}
    assert on_cpu(tensor_config([add, add], ["column"], "bf16"), [x]) == 258
    rounded = [add, {"op": "cast", "to": "bfloat16"}, add]
    assert on_cpu(tensor_config(rounded, ["column"], "bf16"), [x]) == 256
