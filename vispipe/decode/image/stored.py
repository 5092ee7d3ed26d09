"""An opened image whose pixels are not yet decoded, and the errors of decoding it."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import NamedTuple

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError

_PLAINER = {"not identified by this driver": "it gives no size or no kind of pixel"}


class StoredImage(NamedTuple):
    """An image as it is stored, before it is turned upright.

    `samples` decodes it to u8 [rows, columns] or [rows, columns, 1 to 4]: grey or RGB, with any
    alpha last.
    """

    format: str
    height: int
    width: int
    exif_orientation: int  # from 1 to 8
    samples: Callable[[], Array]


@contextlib.contextmanager
def decoding(format: str) -> Iterator[None]:
    """Turn what Pillow raises on a damaged file into an `InputError`."""
    try:
        yield
    except (Error, MemoryError, CancelledError):
        raise
    except Exception as error:  # Pillow's plugins raise all kinds
        # Pillow's count of bytes would make every truncated file a cause of its own.
        if "truncated" in str(error).lower():
            raise InputError(f"the {format} data is truncated") from None
        raise InputError(f"cannot decode the {format} data: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """Return what a plugin's error says. A failed assertion or look-up says nothing by itself."""
    text = str(error).strip()
    if text and not isinstance(error, KeyError):
        return _PLAINER.get(text, text)
    detail = f"{type(error).__name__} {text}".strip()
    return f"it is damaged or of a kind that the decoder does not know ({detail})"
