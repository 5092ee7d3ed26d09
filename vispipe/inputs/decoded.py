"""Remembers the arrays that `decode` gave, so that a config which would misread one refuses it.

A bare array does not say in which order it has its channels. Only the very objects are known: a
copy or a slice is the caller's own array, which the caller may have rearranged.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from vispipe.config.model import Input

# By each array's `id`: the `[input]` under which it was decoded, and what removes the entry.
_LIVING: dict[int, tuple[Input, weakref.ref[Any]]] = {}


def remember(images: Iterable[Any], policy: Input) -> None:
    for image in images:
        _LIVING[id(image)] = policy, weakref.ref(image, partial(_LIVING.pop, id(image)))


def any_conflicts(items: Iterable[Any], policy: Input) -> bool:
    return any(conflict(item, policy) for item in items if id(item) in _LIVING)


def conflict(item: Any, policy: Input) -> str | None:
    """Return why a config would misread an input, if that is an array which `decode` gave."""
    if (known := _LIVING.get(id(item))) is None:
        return None
    origin = known[0]
    for key in ("order", "layout"):
        theirs, ours = getattr(origin, key), getattr(policy, key)
        if theirs != ours:
            return (
                f'it was decoded with [input] {key} = "{theirs}", and this config has "{ours}"; '
                f"give both pipelines the same {key}"
            )
    if origin.bands is not None and policy.bands is not None:
        return (
            "`decode` has picked its bands, and [input] bands would pick among those again; "
            "decode with a config that has no `bands`"
        )
    return None
