"""Measures how far two arrays of one type and shape are apart, and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import F64, U64, Array, DType
from vispipe.base.errors import ConfigError
from vispipe.expr.graph import BATCH
from vispipe.golden.packing import ordered_bits
from vispipe.tools.drawing.values import number

_FARTHEST = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class Tolerance:
    """Two bounds, within either of which a value passes. With none, its bits must not change."""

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


class Mismatch(NamedTuple):
    """How one output differs from the recorded one."""

    lines: list[str]
    fails: bool = True
    severity: tuple[float, float] = (math.inf, 1)  # the largest distance, then the share of values


def distances(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Return how far apart the values are, absolutely and in ulps. NaN is endlessly far."""
    is_float = dtypes.is_float(expected.dtype)
    a, b = (ordered_bits(values) if is_float else values for values in (expected, actual))
    ulps = np.maximum(a, b).astype(U64) - np.minimum(a, b).astype(U64)  # right even if it wraps
    if not is_float:
        return ulps.astype(F64), ulps
    a, b = dtypes.cast(expected, F64), dtypes.cast(actual, F64)
    ulps -= np.signbit(a) != np.signbit(b)  # the two zeros count as one value
    with np.errstate(all="ignore"):
        absolute = np.abs(a - b)
    unbounded, alike = ~(np.isfinite(a) & np.isfinite(b)), (a == b) | (np.isnan(a) & np.isnan(b))
    absolute[unbounded], ulps[unbounded] = np.inf, _FARTHEST
    absolute[alike], ulps[alike] = 0, 0
    return absolute, ulps


def compare(
    name: str, expected: Array, actual: Array, axes: Sequence[str], tolerance: Tolerance
) -> Mismatch:
    """Describe how two unequal arrays differ. If some values fail, only those are described."""
    if axes[0] == BATCH and len(expected) == 1 and len(axes) > 1:
        axes, expected, actual = axes[1:], expected[0], actual[0]
    mask = dtypes.differing(expected, actual)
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
        f"worst at {spans_text(axes, [(n, n) for n in worst])}: expected {was}, got {now}",
    ]
    if count > 1:
        lines.append(f"all within {spans_text(axes, _spans(mask))}")
    return Mismatch(lines, bool(failing.any()), (largest, count / mask.size))


def _amount(absolute: Array, ulps: Array, dtype: DType) -> str:
    if endless := np.count_nonzero(np.isinf(absolute)):
        return f"{endless:,} of them by NaN or infinity"
    if not dtypes.is_float(dtype):
        return f"by up to {int(ulps.max()):,}"
    return f"by up to {number(absolute.max().item())} and up to {int(ulps.max()):,} ulp(s)"


def _told_apart(*values: Array) -> list[str]:
    """Return the values as text, with just enough digits to tell them apart."""
    plain = [value.item() for value in values]
    for digits in range(4, 18):
        if len(set(texts := [number(value, digits) for value in plain])) > 1:
            break
    return texts


def _spans(mask: Array) -> list[tuple[int, int]]:
    axes = range(mask.ndim)
    along = (np.flatnonzero(mask.any(tuple(a for a in axes if a != axis))) for axis in axes)
    return [(places[0], places[-1]) for places in along]


def spans_text(axes: Sequence[str], spans: Sequence[tuple[int, int]]) -> str:
    return ", ".join(
        f"{axis} {first}" + f" to {last}" * int(last > first)
        for axis, (first, last) in zip(axes, spans, strict=False)
    )
