"""The self-test, which compares an adapter with the CPU before use. Its result is remembered.

The kernels compute in integers, which no GPU may round. So what can fail here is its compiler.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from vispipe.backends.limits import Limits
from vispipe.backends.wgpu.driver import Driver, library
from vispipe.backends.wgpu.execute import Executor, kernels_of
from vispipe.backends.wgpu.runner import Runner
from vispipe.base import dtypes
from vispipe.base.dtypes import F32, F64, I64, TYPES, Array
from vispipe.base.resources import cache_folder
from vispipe.base.timings import Timings
from vispipe.expr.evaluate import evaluate
from vispipe.expr.graph import BATCH, Expr, Leaf, apply, load, where
from vispipe.expr.program import Program

_log = logging.getLogger("vispipe")
_COUNT = 4096
_LEAVES = [Leaf(name, (BATCH,), F32) for name in "xyz"]


def _cases() -> Iterator[tuple[str, Expr, Program]]:
    x, y, z = map(load, _LEAVES)
    hazards = {
        "a product and a sum": x * y + z,
        "a quotient": x / y,
        "a square root": apply("sqrt", abs(x)),
        "a subnormal product": x * 2.0**-130,
        "f64 arithmetic": x.to(F64) * y.to(F64) + z.to(F64),
        "a cast to f16": where(x < y, x, y).to(TYPES["f16"]),
        "a cast to i64": apply("rint", x * 2.0**20).to(I64),
    }
    for name, value in hazards.items():
        output = Leaf(name, (BATCH,), value.dtype, recipe=value)
        yield name, value, Program(_LEAVES[0], output, {}, [])


def _operands() -> dict[Leaf, Array]:
    """Return values of like sizes, whose results need rounding, and then any bits at all."""
    rng = np.random.default_rng(0)
    half = len(_LEAVES), _COUNT // 2
    any_bits = rng.integers(0, 1 << 32, half, np.uint32).view(F32)
    return dict(zip(_LEAVES, np.hstack([rng.standard_normal(half, F32), any_bits]), strict=True))


def _fault(driver: Driver) -> str:
    """Return how an adapter's results differ from the CPU's, or an empty text."""
    operands = _operands()
    faults = []
    timings = Timings()

    def read(leaf: Leaf) -> Array:
        return operands[leaf] if leaf.value is None else leaf.value

    with closing(Runner(driver, Limits())) as runner:
        for name, value, program in _cases():
            shapes = program.shapes(*((leaf, (_COUNT,)) for leaf in _LEAVES))
            actual = runner.fetch(Executor(runner).run(program, shapes, operands, timings), timings)
            expected = dtypes.canonical(evaluate(value, [BATCH], read))
            bits = f"u{actual.itemsize}"
            if wrong := np.count_nonzero(actual.view(bits) != expected.view(bits)):
                faults.append(f"{name} differs from the CPU's for {wrong:,} of {_COUNT:,} values")
    return "; ".join(faults)


def result(driver: Driver) -> str:
    """Return what is wrong with an adapter, or an empty text if it passes."""
    if driver.self_test_result is None:
        with suppress(OSError, ValueError, LookupError, TypeError):  # it is missing or damaged
            driver.self_test_result = str(json.loads(_path(driver).read_bytes())["fault"])
    return renewed_result(driver) if driver.self_test_result is None else driver.self_test_result


def renewed_result(driver: Driver) -> str:
    """Run the self-test whatever is remembered, and remember its result."""
    driver.self_test_result = _fault(driver)
    path = _path(driver)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            json.dumps({"adapter": str(driver.adapter), "fault": driver.self_test_result})
        )
    except OSError as error:
        _log.info("the adapter's self-test result is not remembered: %s", error)
    return driver.self_test_result


def _path(driver: Driver) -> Path:
    """Return a result's file. Another driver, wgpu or kernel has another."""
    sources = []
    for _, _, program in _cases():
        sources += [kernel.source() for _, kernel in kernels_of(program)]
    identity = repr((str(driver.adapter), library().__version__, sources))
    return cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()}.verdict"
