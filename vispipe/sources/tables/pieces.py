"""What the readers of tables give: a few rows at a time, or why those are lost."""

import os
import re
from typing import Any

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.files import is_transient

PIECE_ROWS = 64
# A table row, with the record batch that begins there or else the InputError of that one lost row.
Piece = tuple[int, Any]


def fault_of(error: Exception) -> InputError:
    """Return what a failure to read a table means. pyarrow raises OSError for damage too."""
    if isinstance(error, InputError):
        return error.named(None)
    # Only a damaged length asks for 100 GB at once.
    if isinstance(error, MemoryError) and not re.search(r"\d{12}", str(error)):
        return ResourceError("there is not enough memory to read it")
    if isinstance(error, OSError) and is_transient(error):
        return ResourceError(os.strerror(error.errno or 0))
    if isinstance(error, ConfigError):
        return InputError(str(error))
    cause = " ".join(str(error).split()) or repr(error)
    return InputError(f"the table is truncated or damaged: {cause}")
