"""The limits on a config's text and tables, which keep the work of reading it linear."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vispipe.base.errors import ConfigError, quoted

MAX_CHARACTERS = 1 << 26
MAX_VALUES = 1 << 26
MAX_DEPTH = 16  # the values of a tensor with six axes are 9 deep
MAX_NAME = 4096  # Linux's longest path
TOO_DEEP = f"lists and tables are nested more than {MAX_DEPTH} deep"
TOO_LARGE = "a number is too large for any type"
# tomllib's time and memory grow with the square of the parts of a dotted key: in Python 3.11, a key
# of 8 kB takes 60 MB, so one of 100 kB would take 9 GB. No useful limit on the size prevents that.
_ENDLESS_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}"""
)


def read_text(path: Path) -> str:
    """Return the text of a file or a pipe, unless it is too much for the parser."""
    with open(path, encoding="utf-8-sig") as file:
        text = file.read(MAX_CHARACTERS + 1)
    if not text:
        raise ConfigError("it is empty")
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"it has more than {MAX_CHARACTERS:,} characters")
    if _ENDLESS_KEY.search(text):
        raise ConfigError(TOO_DEEP)
    return text


def check_table(table: Mapping[Any, Any]) -> None:
    """Refuse what is too deep, too long or too large for the code that gives a table meaning."""
    # From Python, a small list can hold itself, or hold another list a billion times.
    # So each list or table is counted once at each depth: (id, depth) -> (its count, itself).
    counts: dict[tuple[int, int], tuple[int, Any]] = {}

    def count(value: Any, depth: int, key: str) -> int:
        if isinstance(value, str):
            if len(value) > MAX_NAME:
                raise ConfigError(f"{quoted(value)} is longer than {MAX_NAME:,} characters")
            return 1
        if isinstance(value, int) and value.bit_length() > 1024:
            raise ConfigError(f"key {quoted(key)}: {TOO_LARGE}")
        if isinstance(value, int | float) or not isinstance(value, Mapping | Sequence | np.ndarray):
            return 1
        if depth + getattr(value, "ndim", 1) > MAX_DEPTH:
            raise ConfigError(f"key {quoted(key)}: {TOO_DEEP}")
        if (id(value), depth) not in counts:
            # Holding the value keeps its id from being used again.
            counts[id(value), depth] = count_items(value, depth + 1, key), value
        total, _ = counts[id(value), depth]
        if total > MAX_VALUES:
            raise ConfigError(f"it holds more than {MAX_VALUES:,} values")
        return total

    def count_items(items: Any, depth: int, key: str) -> int:
        if isinstance(items, Mapping):
            for name in items:
                if not isinstance(name, str):
                    raise ConfigError(f"keys must be strings, not {quoted(name)}")
            return sum(count(k, depth, k) + count(item, depth, k) for k, item in items.items())
        if isinstance(items, range):
            return len(items[: MAX_VALUES + 1])
        if isinstance(items, np.ndarray):
            if items.dtype != object or items.size > MAX_VALUES:
                return items.size
            items = items.flat
        return sum(count(item, depth, key) for item in items)

    count(table, 0, "")
