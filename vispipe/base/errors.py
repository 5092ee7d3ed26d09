"""The exceptions that vispipe raises, and the wording that their messages share."""

import difflib
import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from vispipe.base.redaction import redacted, redacted_text

T = TypeVar("T")
_MAX_VALUE, _MAX_NAME, _MAX_MESSAGE = 80, 500, 1200  # characters
# torch's allocator on the host, CUDA's libraries, JAX and ONNX Runtime have no class for this.
_LACK_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|failed to allocate memory"
    r"|_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED",
    re.IGNORECASE,
)


class Error(Exception):
    """Base of every error that vispipe raises. No URL in its message has a secret."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted_text(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(Error):
    """The config, or an argument that stands for part of it, is wrong."""

    def __init__(self, *args: object) -> None:
        super().__init__(*map(shortened, args))


class InputError(Error):
    """An input cannot be processed. `source` names it in full, and `cause` says why."""

    def __init__(self, cause: str, source: str | None = None) -> None:
        self.cause = shortened(cause)
        self.source = None if source is None else redacted(source)
        prefix = "" if source is None else f"{shortened(self.source, _MAX_NAME)}: "
        super().__init__(prefix + self.cause)

    def named(self, source: str | None) -> Self:
        """Return the same failure under this name, and with no traceback to keep pixels alive."""
        return type(self)(self.cause, source)


class ResourceError(InputError):
    """An input failed through a transient fault of the machine, so another try may succeed."""


class DeviceError(Error):
    """The GPU is missing, unusable or out of memory."""

    _is_out_of_memory = False  # not a subclass, since statistics show an error's class by name


def out_of_memory(message: str) -> DeviceError:
    """Return the error for a GPU that is full, so that less work or a later try may succeed."""
    error = DeviceError(message)
    error._is_out_of_memory = True
    return error


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error is a lack of memory, ours or a model's, on the host or the GPU."""
    if isinstance(error, DeviceError):
        return error._is_out_of_memory
    if isinstance(error, Error):
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return _LACK_OF_MEMORY.search(str(error)) is not None


def shortened(text: object, limit: int = _MAX_MESSAGE) -> str:
    """Return the text, without its middle if it is long. Its ends say where and why."""
    whole = redacted_text(str(text))  # first, since half a URL would not be known for one
    kept = (limit - 3) // 2
    return whole if len(whole) <= limit else f"{whole[:kept]}...{whole[-kept:]}"


def quoted(value: object) -> str:
    """Return a short `repr` of a user's value, however long or deep that is."""
    brief = reprlib.Repr()
    brief.maxlevel = 2
    brief.maxstring = brief.maxother = _MAX_VALUE
    try:
        if isinstance(value, str):
            value = redacted(value)
        return shortened(brief.repr(value), _MAX_VALUE)
    except ValueError:  # Python refuses to print more than 4,300 digits
        return "an enormous number"


def unknown(what: str, word: object, valid: Iterable[str]) -> ConfigError:
    """Return the error for a word outside a vocabulary, which offers the nearest valid one."""
    words = list(valid)
    spelling = word if isinstance(word, str) else quoted(word)
    if nearest := difflib.get_close_matches(spelling[:_MAX_VALUE].lower(), words, n=1):
        hint = f"did you mean {quoted(nearest[0])}?"
    elif words:
        hint = f"choose from {', '.join(words)}"
    else:
        hint = "there is none to choose from"
    return ConfigError(f"unknown {what} {quoted(word)}; {hint}")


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
