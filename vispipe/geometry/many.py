"""Arithmetic that takes a plain number for one image, or an array [images] for many.

Geometry is written with these, and so plans all of a batch's new sizes in one pass. Plain numbers
stay out of NumPy, whose overhead would slow a call on one image.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

Rule = TypeVar("Rule", bound=Callable[..., Any])
_ARRAY_RULES: set[Callable[..., Any]] = set()


def minimum(a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int:
        return a if a < b else b
    return np.minimum(a, b)


def maximum(a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int:
        return a if a > b else b
    return np.maximum(a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    if type(condition) is np.ndarray:
        return np.where(condition, a, b)
    return a if condition else b


def truncated(x: Any) -> Any:
    return x.astype(np.int64) if type(x) is np.ndarray else int(x)


def rounded(x: Any) -> Any:
    return np.rint(x).astype(np.int64) if type(x) is np.ndarray else round(x)


def any_of(condition: Any) -> bool:
    return bool(np.count_nonzero(condition) if type(condition) is np.ndarray else condition)


def largest(x: Any) -> int:
    return int(x.max() if type(x) is np.ndarray else x)


def at_once(rule: Rule) -> Rule:
    """Mark a size rule that takes arrays too. The commonest do, since a loop costs 1 us a size."""
    _ARRAY_RULES.add(rule)
    return rule


def each(rule: Callable[[int, int], tuple[int, ...]], height: Any, width: Any) -> Any:
    """Apply a size rule, or a `partial` of one, to one size or to arrays [images] of sizes.

    The result is a tuple of numbers, or of arrays [images]. Most rules branch, and so are called
    for one image at a time.
    """
    if type(height) is not np.ndarray or getattr(rule, "func", rule) in _ARRAY_RULES:
        return rule(height, width)
    results = map(rule, height.tolist(), width.tolist())
    return tuple(map(np.array, zip(*results, strict=True)))


def numbers_of(table: Any) -> Any:
    """Return the columns of an array [images, k]: [k, images], or k plain numbers for one image."""
    return table[0].tolist() if len(table) == 1 else table.T.copy()


def matrix(numbers: Sequence[Any], count: int) -> Any:
    """Return i64 [count, len(numbers)]. Each of `numbers` is plain, or an array [count]."""
    if count == 1:
        return np.array([numbers], np.int64)
    table = np.zeros((count, len(numbers)), np.int64)
    for column, number in enumerate(numbers):
        if type(number) is np.ndarray or number:  # half of a view's fields are plain zeros
            table[:, column] = number
    return table


def packed(numbers: Sequence[Any], count: int) -> list[bytes]:
    """Return the rows of `matrix`, each as its bytes."""
    if count == 1:
        return [struct.pack(f"{len(numbers)}q", *numbers)]
    return list(matrix(numbers, count).view(f"V{8 * len(numbers)}")[:, 0].tolist())
