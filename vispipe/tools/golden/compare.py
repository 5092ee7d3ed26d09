"""How far two arrays of one type and shape are apart, and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import F64, Array, DType
from vispipe.base.errors import ConfigError
from vispipe.expr.graph import BATCH
from vispipe.tools.drawing.values import number

_ZERO = np.uint64(1 << 63)
_FARTHEST = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class Tolerance:
    """A value passes if it is within either bound. With neither, its bits must be the same."""

    ulps: int | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if bound is not None and not 0 <= bound < math.inf:
                raise ConfigError(f"{name} must be zero or more, and finite, not {bound}")

    @property
    def is_exact(self) -> bool:
        return self.ulps is None and self.atol is None

    def allows(self, absolute: Array, ulps: Array) -> Array:
        allowed = np.zeros(absolute.shape, bool)
        if self.ulps is not None:
            allowed |= (ulps <= self.ulps) & (ulps != _FARTHEST)
        if self.atol is not None:
            allowed |= absolute <= self.atol
        return allowed

    def __str__(self) -> str:
        bounds = [f"{name} = {bound}" for name, bound in vars(self).items() if bound is not None]
        return " or ".join(bounds) or "exact"


class Difference(NamedTuple):
    """`largest` and `share` put the worst first."""

    lines: list[str]
    fails: bool = True
    largest: float = math.inf
    share: float = 1.0


def differing(expected: Array, actual: Array) -> Array:
    bits = f"u{expected.itemsize}"
    return np.asarray(expected.view(bits) != actual.view(bits))


def distances(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Absolute, and in steps of the type. NaN and infinities are endlessly far from all else."""
    a, b = _steps(expected), _steps(actual)
    ulps = np.maximum(a, b) - np.minimum(a, b)
    if not dtypes.is_float(expected.dtype):
        return ulps.astype(F64), ulps
    a, b = dtypes.cast(expected, F64), dtypes.cast(actual, F64)
    with np.errstate(all="ignore"):
        absolute = np.abs(a - b)
    unbounded, alike = ~(np.isfinite(a) & np.isfinite(b)), (a == b) | (np.isnan(a) & np.isnan(b))
    absolute[unbounded], ulps[unbounded] = np.inf, _FARTHEST
    absolute[alike], ulps[alike] = 0, 0
    return absolute, ulps


def _steps(values: Array) -> Array:
    """Each value's place among all those of its type. The two zeros share one."""
    if not dtypes.is_float(values.dtype):
        is_signed = values.dtype.kind == "i"
        return values.astype(np.int64).view(np.uint64) ^ _ZERO if is_signed else values.astype("u8")
    bits = values.view(f"u{values.itemsize}").astype(np.uint64)
    sign = np.uint64(1 << (8 * values.itemsize - 1))
    return np.where(bits & sign, _ZERO - (bits & ~sign), _ZERO + bits)


def compare(
    name: str, expected: Array, actual: Array, axes: Sequence[str], tolerance: Tolerance
) -> Difference:
    """For arrays that differ. If some values fail, it describes only those."""
    mask = differing(expected, actual)
    absolute, ulps = distances(expected[mask], actual[mask])
    failing, verb = ~tolerance.allows(absolute, ulps), "differ"
    if not tolerance.is_exact:
        verb += f" {'beyond' if failing.any() else 'within'} the tolerance"
        if failing.any():
            mask[mask.copy()] = failing
            absolute, ulps = absolute[failing], ulps[failing]
    count, largest = len(absolute), float(absolute.max())
    part = f"{count:,} of {mask.size:,} values ({100 * count / mask.size:.3g}%)"
    worst = np.unravel_index(np.flatnonzero(mask)[absolute.argmax()], mask.shape)
    was, now = _told_apart(expected[worst], actual[worst])
    lines = [
        f"{name}: {part} {verb}, {_amount(absolute, ulps, expected.dtype)}",
        f"worst at {_place(axes, mask, [(n, n) for n in worst])}: expected {was}, got {now}",
    ]
    if count > 1:
        lines.append(f"all within {_place(axes, mask, _spans(mask))}")
    return Difference(lines, bool(failing.any()), largest, count / mask.size)


def _amount(absolute: Array, ulps: Array, dtype: DType) -> str:
    if endless := np.count_nonzero(np.isinf(absolute)):
        return f"{endless:,} of them by NaN or infinity"
    if not dtypes.is_float(dtype):
        return f"by up to {int(ulps.max()):,}"
    return f"by up to {number(absolute.max().item())} and up to {int(ulps.max()):,} ulp(s)"


def _told_apart(*values: Array) -> list[str]:
    """With no more digits than it takes."""
    plain = [value.item() for value in values]
    for digits in range(4, 18):
        if len(set(texts := [number(value, digits) for value in plain])) > 1:
            break
    return texts


def _spans(mask: Array) -> list[tuple[int, int]]:
    axes = range(mask.ndim)
    along = (np.flatnonzero(mask.any(tuple(a for a in axes if a != axis))) for axis in axes)
    return [(places[0], places[-1]) for places in along]


def _place(axes: Sequence[str], mask: Array, spans: Sequence[tuple[int, int]]) -> str:
    if axes[0] == BATCH and len(mask) == 1 and len(axes) > 1:
        axes, spans = axes[1:], spans[1:]
    return spans_text(axes, spans)


def spans_text(axes: Sequence[str], spans: Sequence[tuple[int, int]]) -> str:
    return ", ".join(
        f"{axis} {first}" + f" to {last}" * int(last > first)
        for axis, (first, last) in zip(axes, spans, strict=False)
    )
