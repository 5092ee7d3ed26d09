"""Spells the values that `--keep` copies in strict JSON, and reads them back.

A value that JSON lacks becomes an object with one key, which is `$` and the name of its type.
"""

import base64
import math
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from vispipe.base.redaction import redacted, redacted_text
from vispipe.sources.remote import urls

_MAX_DEPTH = 64


def _instant(text: str) -> datetime | np.datetime64:
    """Return a datetime or, since that would lose nanoseconds, NumPy's kind in UTC."""
    value = datetime.fromisoformat(text)
    nanoseconds = re.search(r"\.\d{6}(\d{3})", text)
    if nanoseconds is None:
        return value
    utc = value.replace(tzinfo=None) - (value.utcoffset() or timedelta())
    return np.datetime64(utc, "ns") + np.timedelta64(int(nanoseconds[1]), "ns")


def _nanoseconds(value: timedelta) -> int:
    return value // timedelta(microseconds=1) * 1000 + getattr(value, "nanoseconds", 0)


def _duration(count: int) -> timedelta | np.timedelta64:
    return np.timedelta64(count, "ns") if count % 1000 else timedelta(microseconds=count // 1000)


# Each tag's type, encoder and decoder. A datetime is also a date, so it comes first.
_TAGS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "$float": (float, repr, float),
    "$datetime": (datetime, lambda value: value.isoformat(), _instant),
    "$date": (date, date.isoformat, date.fromisoformat),
    "$time": (time, time.isoformat, time.fromisoformat),
    "$nanoseconds": (timedelta, _nanoseconds, _duration),
    "$decimal": (Decimal, str, Decimal),
    "$uuid": (UUID, str, UUID),
}
_SCALARS = (int, *(kind for kind, _, _ in _TAGS.values()))


def public(value: Any, depth: int = 0) -> Any:
    """Return a value with no secrets in its URLs, or raise ValueError if it cannot be stored."""
    if isinstance(value, str):
        if "://" not in value:
            return value
        is_lone_url = urls.is_url(value) and " " not in value
        return redacted(value) if is_lone_url else redacted_text(value)
    if value is None or isinstance(value, _SCALARS):
        return value
    if depth >= _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        items = [public(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: public(item, depth + 1) for key, item in value.items()}
    raise ValueError(f"its type is {type(value).__name__}")


def columns_to_json(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_json(value) for name, value in columns.items()}


def to_json(value: Any) -> Any:
    """Return a `public` value as JSON's types."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {_escaped(key): to_json(item) for key, item in value.items()}
    return next(
        {tag: encode(value)} for tag, (kind, encode, _) in _TAGS.items() if isinstance(value, kind)
    )


def _escaped(key: str) -> str:
    """Return a user's key, with a further `$` if it could be taken for a tag."""
    return f"${key}" if key.startswith("$") else key


def without_secrets(value: Any) -> Any:
    """Return a value of JSON's types with its texts as `public` gives them."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items()}
    return public(value)


def from_json(value: Any) -> Any:
    """Return the value that `to_json` was given, with lists for its tuples."""
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    for tag in value.keys() & _TAGS:
        _, _, decode = _TAGS[tag]
        return decode(value[tag])
    return {key.removeprefix("$"): from_json(item) for key, item in value.items()}
