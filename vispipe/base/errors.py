"""The exceptions that vispipe raises, and the wording that their messages share."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Error(Exception):
    """Base of every error that vispipe raises."""


class ConfigError(Error):
    """The config, or an argument that stands for part of it, is wrong."""


class InputError(Error):
    """An input cannot be processed. `source` names it and `cause` says why."""

    def __init__(self, cause: str, source: str | None = None) -> None:
        super().__init__(cause if source is None else f"{source}: {cause}")
        self.cause = cause
        self.source = source

    def named(self, source: str | None) -> Self:
        """Return the same failure under this name, and with no traceback to keep pixels alive."""
        return type(self)(self.cause, source)


class ResourceError(InputError):
    """An input failed through a passing fault of the machine, so another try may succeed."""


class DeviceError(Error):
    """The GPU is missing, unusable or out of memory."""


def unknown(what: str, word: object, valid: Iterable[str]) -> ConfigError:
    """The error for a word outside a vocabulary, offering the nearest valid one."""
    words = list(valid)
    if nearest := difflib.get_close_matches(str(word).lower(), words, n=1):
        hint = f"did you mean {nearest[0]!r}?"
    else:
        hint = f"choose from {', '.join(words)}" if words else "there is none to choose from"
    return ConfigError(f"unknown {what} {word!r}; {hint}")


def shape_text(shape: Iterable[object]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def attempt(function: Callable[..., T], *args: Any) -> T | InputError:
    """Call a function on one input, and return its failure, so that the others lose nothing."""
    try:
        return function(*args)
    except InputError as error:
        return error.named(None)
    except MemoryError:
        return ResourceError("there is not enough memory to process it")
