"""Checks a TOML table against a function's signature, which is its schema."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, get_args, get_origin

import msgspec

from vispipe.base.errors import ConfigError, quoted, shortened, unknown


@contextmanager
def located(location: str) -> Iterator[None]:
    """Prefix errors with the file, stage or key that they concern."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{shortened(location, 300)}: {error}") from None


def squash(word: str) -> str:
    """Return a word without case and separators, so that `hard_swish` equals `HardSwish`."""
    return re.sub("[-_ ]", "", word.lower())


@cache
def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a function's keyword-only parameters by their keys. `else_` stands for `else`."""
    declared = inspect.signature(function, eval_str=True).parameters.values()
    return {p.name.rstrip("_"): p for p in declared if p.kind is p.KEYWORD_ONLY}


def bind(function: Callable[..., Any], table: Any, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the keyword arguments that a table gives. Keys in `also` are left to the caller."""
    if not isinstance(table, Mapping):
        raise ConfigError(f"expected a table, got {quoted(table)}")
    known = parameters(function)
    for key in table:
        if key not in known and key not in also:
            raise unknown("key", key, [*known, *also])
    arguments = {}
    for key, parameter in known.items():
        if table.get(key) is not None:
            with located(f"key {key!r}"):
                arguments[parameter.name] = convert(table[key], parameter.annotation)
        elif parameter.default is parameter.empty:
            raise ConfigError(f"key {key!r} is required")
    return arguments


def choices(annotation: Any) -> tuple[str, ...]:
    """Return the words of a `Literal`, optional or not."""
    for option in (annotation, *get_args(annotation)):
        if get_origin(option) is Literal:
            return get_args(option)
    return ()


def convert(value: Any, annotation: Any) -> Any:
    """Return a config's value as the annotated type, or raise ConfigError."""
    if words := choices(annotation):
        for word in words:
            if isinstance(value, str) and squash(word) == squash(value):
                return word
        raise unknown("value", value, words)
    if hasattr(value, "tolist") and annotation is not Any:  # NumPy values in a config from Python
        value = value.tolist()
    try:
        return msgspec.convert(value, annotation)
    except UnicodeEncodeError:
        raise ConfigError(f"{quoted(value)} is not valid Unicode") from None
    except msgspec.ValidationError as error:
        message = str(error).replace("`", "").replace(" | null", "").replace(" - at $", " at ")
        if isinstance(value, int | float) and "got" not in message:
            message += f", got {quoted(value)}"
        raise ConfigError(message[0].lower() + message[1:]) from None
