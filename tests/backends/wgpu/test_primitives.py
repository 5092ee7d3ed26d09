"""Each primitive on random bit patterns, against the CPU's own instructions through NumPy."""

import itertools
from contextlib import closing

import numpy as np
import pytest
from support import assert_same_bits

from vispipe import DeviceError
from vispipe.backends.limits import Limits
from vispipe.backends.wgpu import driver
from vispipe.backends.wgpu.execute import Executor
from vispipe.backends.wgpu.kernels import Kernel, format_name
from vispipe.backends.wgpu.launch import Launch
from vispipe.backends.wgpu.runner import Runner
from vispipe.base import dtypes
from vispipe.base.dtypes import F32, F64, TYPES, U64
from vispipe.base.timings import Timings
from vispipe.expr.evaluate import PRIMITIVES
from vispipe.expr.graph import BATCH, Leaf, apply, load
from vispipe.expr.program import Program

ORACLES = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "abs": lambda a: abs(a),
    "sqrt": lambda a: np.sqrt(a),
    "floor": lambda a: np.floor(a),
    "ceil": lambda a: np.ceil(a),
    "rint": lambda a: np.rint(a),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    # Of two equal values the second is taken, which shows in the sign of a zero.
    "min": lambda a, b: np.where(a == b, b, np.minimum(a, b)),
    "max": lambda a, b: np.where(a == b, b, np.maximum(a, b)),
}
ORDERS = ("lt", "le", "eq", "ne", "min", "max")
CASES = [
    *((op, "f32") for op in ORACLES),
    *((op, "f64") for op in ORACLES if op not in ("div", "sqrt")),
    *itertools.product(ORDERS, ("u8", "i8", "i16", "u32", "i64", "u64")),
]


@pytest.fixture
def runner(portable):
    with closing(Runner(driver.connect(0), Limits())) as runner:
        yield runner


@pytest.fixture
def count(portable):
    return portable.count(1 << 16, 0, 1 << 22)


def patterns(dtype, count, operands):
    """Return operands of which a quarter are any bits, and the rest where rounding is hard."""
    rng, width, bits = np.random.default_rng(0), 8 * dtype.itemsize, f"u{dtype.itemsize}"
    if dtype == TYPES["bool"]:
        return rng.random((operands, count)) < 0.5
    samples = rng.integers(0, 1 << width, (4, operands, count // 4), bits)
    _, short, near, small = samples
    shifts = rng.integers(0, width, short.shape, bits)
    short &= ~samples.dtype.type(0) << shifts  # few digits make ties
    near[1:] = near[0] ^ (near[1:] >> shifts[1:]) ^ (near[1:] << (width - 1))  # these cancel
    small[:] = (small >> shifts) | (small << (width - 1))
    samples = np.hstack(samples).view(dtype)
    low, high = dtypes.limits(dtype)
    with np.errstate(all="ignore"):
        edges = [
            0,
            1,
            low,
            high,
            *[-0.0, -1, 0.5, np.inf, -np.inf, np.nan] * dtypes.is_float(dtype),
        ]
        edges = np.array([*itertools.product(edges, repeat=operands)], dtype).T
    samples[:, : edges.shape[1]] = edges
    return samples


def computed(runner, function, *arrays):
    leaves = [Leaf(str(n), (BATCH,), array.dtype) for n, array in enumerate(arrays)]
    value, bound = function(*map(load, leaves)), dict(zip(leaves, arrays, strict=True))
    program = Program(leaves[0], Leaf("result", (BATCH,), value.dtype, recipe=value), {}, [])
    shapes = program.shapes(*((leaf, array.shape) for leaf, array in bound.items()))
    return runner.fetch(Executor(runner).run(program, shapes, bound, Timings()), Timings())


def by_hand(runner, text, dtype, *arrays, **numbers):
    """Run some lines of WGSL, in which `x0` and so on are elements of the arrays."""
    names = [f"x{n}" for n in range(len(arrays))]
    loads = "".join(
        f"let {x} = load_{8 * array.itemsize}(args.{x} + {array.itemsize} * index);"
        for x, array in zip(names, arrays, strict=True)
    )
    source = f"fn element(index: u32) -> Bits {{ {loads} {text} }}"

    def describe(box):
        launch = Launch(Kernel((), (*names, *numbers), dtype, source), arrays[0][box].shape, 1)
        launch.set(**{x: launch.put(a[box]) for x, a in zip(names, arrays, strict=True)}, **numbers)
        return launch

    return runner.fetch(runner.make(arrays[0].shape, describe, Timings(), ""), Timings())


def check(actual, oracle, *arrays):
    with np.errstate(all="ignore"):
        assert_same_bits(actual, dtypes.canonical(oracle(*arrays)))


def test_every_primitive_has_an_oracle():
    assert {*ORACLES, "where", "pow2", "exponent", "mantissa"} == set(PRIMITIVES)


@pytest.mark.parametrize(("op", "name"), CASES)
def test_a_primitive(runner, count, op, name):
    arrays = patterns(TYPES[name], count, ORACLES[op].__code__.co_argcount)
    check(computed(runner, lambda *x: apply(op, *x), *arrays), ORACLES[op], *arrays)


@pytest.mark.parametrize("name", ["bf16", "f32", "u64"])
def test_a_choice(runner, count, name):
    arrays = *patterns(TYPES["bool"], count, 1), *patterns(TYPES[name], count, 2)
    check(computed(runner, lambda *x: apply("where", *x), *arrays), np.where, *arrays)


def test_the_fields_of_a_float(runner, count):
    powers = np.arange(-126, 128, dtype=F32)
    check(
        computed(runner, lambda k: apply("pow2", k), powers),
        lambda: np.exp2(powers, dtype=F64).astype(F32),
    )
    x = np.random.default_rng(0).integers(1 << 23, 255 << 23, count, np.uint32).view(F32)
    half, exponent = np.frexp(x)
    assert_same_bits(computed(runner, lambda x: apply("mantissa", x), x), 2 * half)
    assert_same_bits(
        computed(runner, lambda x: apply("exponent", x), x), (exponent - 1).astype(F32)
    )


def test_a_product_and_a_sum_are_rounded_twice(runner, count):
    arrays = np.random.default_rng(0).standard_normal((3, count), F32)
    check(computed(runner, lambda x, y, z: x * y + z, *arrays), lambda x, y, z: x * y + z, *arrays)


@pytest.mark.parametrize("source", TYPES)
def test_casts(runner, portable, count, source):
    """The CPU's casts are the oracle, which the tests of `base` hold to rational arithmetic."""
    (x,) = patterns(TYPES[source], count // 2, 1)
    for number, target in enumerate(TYPES.values()):
        if target == x.dtype:
            continue  # an expression has no such cast
        # Software takes too long to compile 225 kernels, so there the types are arguments.
        if portable.is_emulated:
            actual = cast_by_number(runner, x, number).view(U64).astype(f"u{target.itemsize}")
        else:
            actual = computed(runner, lambda x, target=target: x.to(target), x)
        check(actual.view(target), dtypes.cast, x, target)


def cast_by_number(runner, x, target):
    text = f"""
        var formats = array({", ".join(map(format_name, TYPES.values()))});
        let given = formats[args.given];
        let made = formats[args.made];
        var n = from_integer(x0, given);
        if given.fraction > 0 {{ n = from_float(x0, given); }}
        if args.made == 0 {{ return to_bool(n); }}
        return select(to_integer(n, made), to_float(n, made), made.fraction > 0);"""
    bits, given = x.view(f"u{x.itemsize}").astype(U64), list(TYPES.values()).index(x.dtype)
    return by_hand(runner, text, U64, bits, given=given, made=target)


def test_what_it_cannot_do_is_named(runner):
    with pytest.raises(DeviceError, match="has no 'div' for f64"):
        computed(runner, lambda x: x / x, np.ones(3))
