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
        """Return which values pass, bool [n], given their `distances`, f64 [n] and u64 [n]."""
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
    """Return (absolute distance f64 [n], distance in ulps u64 [n]) of two arrays [n] of one type.

    A NaN or an infinity is infinitely far from any other value.
    """
    is_float = dtypes.is_float(expected.dtype)
    a, b = (ordered_bits(values) if is_float else values for values in (expected, actual))
    ulps = np.maximum(a, b).astype(U64) - np.minimum(a, b).astype(U64)  # right even if it wraps
    if not is_float:
        return ulps.astype(F64), ulps
    a, b = dtypes.cast(expected, F64), dtypes.cast(actual, F64)
    ulps -= np.signbit(a) != np.signbit(b)  # the two zeros count as one value
    with np.errstate(all="ignore"):
        absolute = np.abs(a - b)
    unbounded = ~(np.isfinite(a) & np.isfinite(b))
    absolute[unbounded] = np.inf
    ulps[unbounded] = _FARTHEST
    alike = (a == b) | (np.isnan(a) & np.isnan(b))
    absolute[alike] = 0
    ulps[alike] = 0
    return absolute, ulps


def compare(
    name: str, expected: Array, actual: Array, axes: Sequence[str], tolerance: Tolerance
) -> Mismatch:
    """Describe how two unequal arrays of one type and shape differ. `axes` names their axes.

    If some values fail, only those are described.
    """
    if axes[0] == BATCH and len(expected) == 1 and len(axes) > 1:
        axes = axes[1:]
        expected, actual = expected[0], actual[0]
    mask = dtypes.differing(expected, actual)
    absolute, ulps = distances(expected[mask], actual[mask])
    failing = ~tolerance.allows(absolute, ulps)
    verb = "differ"
    if not tolerance.is_exact:
        verb += f" {'beyond' if failing.any() else 'within'} the tolerance"
        if failing.any():
            mask[mask.copy()] = failing
            absolute, ulps = absolute[failing], ulps[failing]
    count = len(absolute)
    largest = float(absolute.max())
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
        texts = [number(value, digits) for value in plain]
        if len(set(texts)) > 1:
            break
    return texts


def _spans(mask: Array) -> list[tuple[int, int]]:
    """Return the bounding box of a bool array's true values: each axis's first and last index."""
    spans = []
    for axis in range(mask.ndim):
        other_axes = tuple(other for other in range(mask.ndim) if other != axis)
        indices = np.flatnonzero(mask.any(other_axes))
        spans.append((indices[0], indices[-1]))
    return spans


def spans_text(axes: Sequence[str], spans: Sequence[tuple[int, int]]) -> str:
    return ", ".join(
        f"{axis} {first} to {last}" if last > first else f"{axis} {first}"
        for axis, (first, last) in zip(axes, spans, strict=False)
    )
