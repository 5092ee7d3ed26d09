"""Runs the same work on a GPU and on the CPU, whose bits must be equal."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base.dtypes import Array, differing
from vispipe.decode.image.synthetic import synthetic_jpeg
from vispipe.pipeline import Pipeline
from vispipe.tools.doctor.findings import Finding

_PIXELS = {"layout": "hwc", "dtype": "u8"}
_VALUES = [
    {"op": "normalize", "divisor": 255, "mean": [0.5, 0.4, 0.3], "std": 0.25, "save": "scaled"},
    {"op": "mean", "over": ["row", "column"], "save": "means"},
    {"op": "sub", "from": "scaled", "other": "means"},
    {"op": "gelu"},
]


def on_cpu() -> Finding:
    """Compare the CPU back end with Pillow."""
    data = _jpegs()[0]
    expected = np.asarray(Image.open(io.BytesIO(data)).resize((40, 30), Image.Resampling.BICUBIC))
    resize = {"op": "resize", "size": [30, 40], "filter": "bicubic", "match": "pillow-13"}
    with Pipeline({"stages": [resize], "output": _PIXELS}, "cpu") as pipe:
        difference = _difference(pipe([data])["pixel_values"][0], expected)
    if difference:
        return Finding("self-test", "problem", f"the CPU against Pillow: {difference}")
    return Finding("self-test", "ok", "JPEG decoding and resize on the CPU equal Pillow's")


def on_gpu(device: str) -> Finding:
    return _compared(device, list(_parts()), "JPEG decoding, resize and values")


def on_adapter(device: str) -> Finding:
    """Compare a wgpu adapter with the CPU, apart from decoding and resizing, which they share."""
    return _compared(device, list(_parts())[2:], "values")


def _compared(device: str, parts: list[tuple[str, dict[str, Any], Any]], names: str) -> Finding:
    faults = []
    for part, config, items in parts:
        with Pipeline(config, device) as gpu, Pipeline(config, "cpu") as cpu:
            batch = gpu(items)
            fault = _difference(batch.numpy()["pixel_values"], cpu(items)["pixel_values"])
            routes = batch.timings["routes"]
        # A decoder that gives up hands its files to the CPU, whose pixels would then be equal.
        if isinstance(items[0], bytes) and set(routes) != {"gpu: JPEG"}:
            fault = f"it took the routes {', '.join(routes)}"
        if fault:
            faults.append(f"{part}: {fault}")
    if faults:
        return Finding("self-test", "problem", f"{device} against the CPU: {'; '.join(faults)}")
    return Finding("self-test", "ok", f"{names} on {device} equal the CPU's")


def _parts() -> Iterator[tuple[str, dict[str, Any], Any]]:
    """Yield the parts of the test. Each skips the others' kernels where it can, to name a fault."""
    noise = np.random.default_rng(0).integers(0, 256, (2, 75, 101, 3), np.uint8)
    resize = {"op": "resize", "size": [37, 128], "filter": "bicubic", "match": "torchvision"}
    yield "JPEG decoding", {"stages": [], "output": _PIXELS}, _jpegs()
    yield "resize", {"stages": [resize], "output": _PIXELS}, noise
    yield "values", {"stages": _VALUES, "output": {"dtype": "f32"}}, noise


def _jpegs() -> list[bytes]:
    image = Image.open(io.BytesIO(synthetic_jpeg())).crop((0, 0, 161, 117))
    files = []
    for options in ({"subsampling": "4:2:0"}, {"subsampling": "4:4:4", "restart_marker_rows": 1}):
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=90, **options)
        files.append(buffer.getvalue())
    return files


def _difference(actual: Array, expected: Array) -> str | None:
    """Say how many values differ between two arrays of one shape and type, if any do."""
    count = np.count_nonzero(differing(expected, actual))
    return f"{count:,} of {expected.size:,} values differ" if count else None
