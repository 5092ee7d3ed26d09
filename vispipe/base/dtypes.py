"""The element types, and the one rule that converts them. kernels/common/cast.cuh is its twin."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from vispipe.base.errors import InputError, unknown

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

TYPES: dict[str, DType] = {
    "bool": np.dtype(np.bool_),
    "u8": np.dtype(np.uint8),
    "i8": np.dtype(np.int8),
    "u16": np.dtype(np.uint16),
    "i16": np.dtype(np.int16),
    "u32": np.dtype(np.uint32),
    "i32": np.dtype(np.int32),
    "u64": np.dtype(np.uint64),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
NAMES = {dtype: name for name, dtype in TYPES.items()}
# NumPy's names, which are also torch's.
LONG_NAMES = {dtype.name: dtype for dtype in TYPES.values()}
BOOL, U8, I64, U64, F32, F64 = (TYPES[name] for name in ("bool", "u8", "i64", "u64", "f32", "f64"))

SYNONYMS = LONG_NAMES | {
    "half": TYPES["f16"],
    "fp16": TYPES["f16"],
    "float": F32,
    "fp32": F32,
    "double": F64,
    "fp64": F64,
}


def parse(word: str) -> DType:
    spellings = TYPES | SYNONYMS
    if word.lower() not in spellings:
        raise unknown("type", word, TYPES)
    return spellings[word.lower()]


def named(given: Any) -> DType:
    """Return the type that our name, or a NumPy or torch type, stands for."""
    return parse(str(getattr(given, "__name__", given)).removeprefix("torch."))


def usable(array: Array) -> Array:
    """Return the array in the machine's byte order and alignment, if its type is one of ours."""
    if not array.dtype.isnative or not array.flags.aligned:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in NAMES:
        raise InputError(f"type {array.dtype} is not supported")
    return array


def is_float(dtype: DType) -> bool:
    return NAMES[dtype].startswith(("f", "bf"))


def is_narrow(dtype: DType) -> bool:
    """Return whether this is a float type that f32 holds with room to spare."""
    return is_float(dtype) and dtype.itemsize < 4


@cache
def limits(dtype: DType) -> tuple[Any, Any]:
    """Return the lowest and highest finite value, as Python numbers."""
    if is_float(dtype):
        top = float(ml_dtypes.finfo(dtype).max)
        return -top, top
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@cache
def holds(target: DType, source: DType) -> bool:
    """Return whether every value of `source` is a value of `target`."""
    low, high = limits(target)
    least, most = limits(source)
    if least < low or most > high:
        return False
    if not is_float(target):
        return not is_float(source)
    digits = ml_dtypes.finfo(source).nmant + 1 if is_float(source) else most.bit_length()
    return bool(digits <= ml_dtypes.finfo(target).nmant + 1)


def fits(values: Array, target: DType) -> bool:
    """Return whether these particular values survive a cast to `target`."""
    if holds(target, values.dtype):
        return True
    before = values
    after = cast(values, target)
    if is_float(before.dtype):
        before = cast(before, F64)
    if is_float(after.dtype):
        after = cast(after, F64)
    if I64 in (before.dtype, after.dtype) or U64 in (before.dtype, after.dtype):
        before, after = before.astype(object), after.astype(object)  # NumPy would compare in f64
    both_nan = (before != before) & (after != after)
    return bool(np.all((before == after) | both_nan))


def cast(values: Array, target: DType) -> Array:
    """Return the values in another type, with the same shape.

    To a float, round once. To an integer, truncate and saturate. To bool, test for "not zero".
    """
    if values.dtype == target:
        return values
    with np.errstate(all="ignore"):
        if is_narrow(values.dtype):
            values = values.astype(F32)
        if target == BOOL:
            return np.asarray(values != 0)
        if is_narrow(target):
            single = _round_to_odd(values)
            if target.itemsize == 1:
                single = np.clip(single, *limits(target))
            return canonical(np.asarray(single)).astype(target)
        if is_float(target) or holds(target, values.dtype):
            return values.astype(target)
        low, high = limits(target)
        if is_float(values.dtype):
            inside = (values > low) & (values < high + 1)
            whole = np.where(inside, values, 0).astype(target)
            whole = np.where(values <= low, target.type(low), whole)
            return np.where(values >= high + 1, target.type(high), whole)
        least, most = limits(values.dtype)
        return np.asarray(np.clip(values, max(low, least), min(high, most))).astype(target)


def _round_to_odd(values: Array) -> Array:
    """Convert to f32 and mark any loss in the last bit, so that a second rounding is right."""
    if holds(F32, values.dtype):
        return values.astype(F32, copy=False)
    if values.dtype in (I64, U64):
        # Above 2^53, f64 would round as well. So one bit stands for the 11 that it cannot hold.
        sticky = np.where(values & 0x7FF != 0, (values | 0xFFF) ^ 0x7FF, values)
        values = np.where(np.abs(values.astype(F64)) >= 2.0**53, sticky, values)
    wide = values.astype(F64)
    single = wide.astype(F32)
    was_rounded_away = np.abs(single) > np.abs(wide)
    bits = single.view(np.uint32) - was_rounded_away
    return np.asarray(bits | (single != wide)).view(F32)


def canonical(values: Array) -> Array:
    """Return the values with every NaN in the one stored form: positive, quiet, no payload."""
    if not is_float(values.dtype):
        return values
    with np.errstate(all="ignore"):
        nan = np.isnan(values)
    return np.where(nan, np.array(np.nan, values.dtype), values) if nan.any() else values


def differing(expected: Array, actual: Array) -> Array:
    """Return a bool array of where two arrays of one shape and type differ in their bits."""
    bits = f"u{expected.itemsize}"
    return np.asarray(expected.view(bits) != actual.view(bits))
