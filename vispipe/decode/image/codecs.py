"""C functions of the codecs that wheels bring. Through Python their output would be copied."""

import ctypes
import importlib
from typing import Any


def function(module: str, name: str) -> Any:
    """Return a function of an extension or of a library that it links, if it is exported.

    A DLL exports none, and there Pillow does the work.
    """
    try:
        return getattr(ctypes.CDLL(importlib.import_module(module).__file__), name, None)
    except (ImportError, OSError):  # Pillow can be built without a codec
        return None


def address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
