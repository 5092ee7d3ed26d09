"""The wgpu back end beside the CPU's. Both start and end in the host's memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import vispipe
from benchmarks.inputs import workloads
from benchmarks.library.images import new_sizes
from benchmarks.library.tensors import CHAIN, CHAIN_TENSORS
from benchmarks.measure import Row, median, once, require
from vispipe.backends.wgpu.driver import connect
from vispipe.base.threads import cores

SIDE = 4096
_LONG = 5  # seconds


def wgpu(folder: Path) -> Iterator[Row]:
    try:
        print(f"\nwgpu:0 is {connect(0).adapter}")
    except vispipe.DeviceError as error:
        print(f"\nwgpu is left out: {error}")
        return
    for name in ("12mp", "web"):
        files = workloads.build(folder, name)
        with new_sizes():
            yield _compared(f"clip on {len(files)} {name} files", "clip", files)

    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (64, 1024, 1024, 3), np.uint8)
    passed = {"low": np.linspace(-2, -1, 1024, dtype="f4"), "keep": rng.random((1024, 1024)) < 0.8}
    chain = {"stages": CHAIN, "tensors": CHAIN_TENSORS, "output": {"layout": "hwc"}}
    yield _compared("chain, bounds and mask passed with each call", chain, images, passed)

    left, right = rng.standard_normal((2, SIDE, SIDE), np.float32)
    product = {
        "stages": [{"op": "matmul", "other": "w", "axis": "column"}],
        "input": {"kind": "tensor", "axes": ["row", "column"]},
        "tensors": {"w": {"axes": ["column", "feature"]}},
        "output": {"dtype": "f32"},
    }
    yield _compared(f"matmul {SIDE}x{SIDE}x{SIDE}", product, [left], {"w": right})


def _compared(name: str, config: Any, *arguments: Any) -> Row:
    ours, actual = _timed(config, "wgpu", arguments)
    theirs, expected = _timed(config, "cpu", arguments)
    require(np.array_equal(actual, expected), name)
    return Row(name, "ms", 1000 * ours, f"the CPU back end on {cores()} cores", 1000 * theirs)


def _timed(config: Any, device: str, arguments: tuple[Any, ...]) -> tuple[float, np.ndarray]:
    """Return the seconds that a call takes, and its output's bytes."""
    with vispipe.Pipeline(config, device) as pipe:
        call, batches = partial(pipe, *arguments), list[vispipe.Batch]()
        first = once(lambda: batches.append(call()))
        # The CPU compiles nothing, so a long first call is as good as any.
        seconds = first if device == "cpu" and first > _LONG else median(call)
    return seconds, batches[0]["pixel_values"].view("u1")
