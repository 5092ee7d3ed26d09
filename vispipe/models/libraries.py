"""Imports the libraries that run models, keeps them quiet, and turns their errors into ours."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pickle import UnpicklingError
from typing import Any

from vispipe.base.errors import ConfigError, Error, is_out_of_memory, out_of_memory, shortened

_EXTRAS = {
    "torch": "[transformers] or [timm]",
    "transformers": "[transformers]",
    "timm": "[timm]",
    "onnxruntime": "[onnx]",
}
_LOGGERS = ("transformers", "huggingface_hub", "timm")
_MAX_CAUSE = 500  # characters


def require(name: str) -> Any:
    """Return an optional library, or raise an error that says how to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        cause = "" if error.name == name else f", which cannot be imported ({error})"
        raise ConfigError(
            f"it needs {name}{cause}; install vispipe's extra {_EXTRAS[name]}"
        ) from None


def cause_of(error: BaseException) -> str:
    """Return another library's message, on one line."""
    return shortened(" ".join(str(error).split()) or type(error).__name__, _MAX_CAUSE)


@contextmanager
def failing_as(failure: str) -> Iterator[None]:
    """Turn any error of another library into ours, with `failure` before its cause."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # a damaged file can make a loader raise anything
        message = f"{failure}: {cause_of(error)}"
        if _began_in_a_pickle(error):
            # The libraries' own messages advise options that would run the file's code.
            message = f"{failure}: its pickle holds more than weights, or is damaged"
        if is_out_of_memory(error):
            raise out_of_memory(message) from None
        raise ConfigError(message) from None


def _began_in_a_pickle(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, UnpicklingError):
        error = error.__context__
    return error is not None


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the progress bars, load reports and warnings of the Hub, transformers and timm."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        with suppress(ImportError):
            hub = import_module("huggingface_hub.utils")
            # The switch of transformers moves this one too, so this one is put back last.
            were_off = hub.are_progress_bars_disabled()
            stack.callback(hub.disable_progress_bars if were_off else hub.enable_progress_bars)
            hub.disable_progress_bars()
        for name in _LOGGERS:
            if name in sys.modules:  # a library sets its own level as it is imported
                logger = logging.getLogger(name)
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        if transformers := sys.modules.get("transformers"):
            bars = transformers.utils.logging
            if bars.is_progress_bar_enabled():
                stack.callback(bars.enable_progress_bar)
                bars.disable_progress_bar()
        yield
