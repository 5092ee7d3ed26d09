"""Images of any pixel format, and configs that keep their samples."""

import numpy as np

import vispipe
from support import assert_same_bits

TYPES = {"u8": np.uint8, "u16": np.uint16, "i16": np.int16, "f32": np.float32}


def raster(rng, name, *shape):
    """Random samples. A third of the integers are at either extreme, so that filters overshoot."""
    if name == "f32":
        return rng.normal(0, 1000, shape).astype(np.float32)
    low, high = np.iinfo(TYPES[name]).min, np.iinfo(TYPES[name]).max
    margin = (high - low) // 4
    return rng.integers(low - margin, high + margin, shape).clip(low, high).astype(TYPES[name])


def kept(*stages, dtype="f32", extra=None, **policy):
    """f32 holds all the other types, so one output serves them all."""
    output = {"layout": "hwc", "dtype": dtype, "extra": extra or {}}
    return {"stages": list(stages), "input": {"samples": "keep", **policy}, "output": output}


def decoded(item, **policy):
    """An input's samples [rows, columns, bands], or the cause of its failure."""
    with vispipe.Pipeline(kept(**policy), "cpu") as pipe:
        images = pipe.decode([item], "skip")
    if images.errors:
        return images.errors[0].cause
    return np.moveaxis(images[0], 0, -1) if policy.get("layout") == "chw" else images[0]


def assert_same_values(actual, expected, note=""):
    """Compare an f32 output with samples of any type, bit for bit but for the payload of NaN."""
    expected = np.asarray(expected, np.float32)
    assert_same_bits(actual, np.where(np.isnan(expected), np.float32("nan"), expected), note)
