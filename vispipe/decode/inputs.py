"""Says what an input is."""

import os
from typing import Any

PATHS = (str, os.PathLike)
BUFFERS = (bytes, bytearray, memoryview)


def name_of(item: Any, position: int) -> str:
    if isinstance(item, PATHS):
        return os.fsdecode(item)
    return os.fsdecode(getattr(item, "filename", None) or f"input {position}")
