"""Arithmetic on a number of one image, or equally on an array with one for each of many.

Geometry and the GPU's records are written with these, and so plan a whole batch in one pass.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def lesser(a: Any, b: Any) -> Any:
    return (a if a < b else b) if type(a) is type(b) is int else np.minimum(a, b)


def greater(a: Any, b: Any) -> Any:
    return (a if a > b else b) if type(a) is type(b) is int else np.maximum(a, b)


def choose(condition: Any, a: Any, b: Any) -> Any:
    if type(condition) is np.ndarray:
        return np.where(condition, a, b)
    return a if condition else b


def truncated(x: Any) -> Any:
    return x.astype(np.int64) if type(x) is np.ndarray else int(x)


def some(condition: Any) -> bool:
    return bool(condition.any() if type(condition) is np.ndarray else condition)


def largest(x: Any) -> int:
    return int(x.max() if type(x) is np.ndarray else x)


def each(rule: Callable[[int, int], tuple[int, int]], height: Any, width: Any) -> tuple[Any, Any]:
    """Applies a size rule, which may branch as it likes, to one image at a time."""
    if type(height) is not np.ndarray:
        return rule(height, width)
    heights, widths = zip(*map(rule, height.tolist(), width.tolist()), strict=True)
    return np.array(heights), np.array(widths)


def listed(x: Any, count: int) -> list[Any]:
    return x.tolist() if type(x) is np.ndarray else [x] * count
