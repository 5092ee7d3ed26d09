"""Takes a pyarrow column as a sequence of inputs, and reads its files where they lie."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import I64, Array

STORED_KEYS = ("bytes", "path")  # of an image as the datasets library stores it


def is_column(given: Any) -> bool:
    """Return whether this is a pyarrow array or column of something other than numbers."""
    arrow = sys.modules.get("pyarrow")
    if arrow is None or not isinstance(given, arrow.Array | arrow.ChunkedArray):
        return False
    return not arrow.types.is_primitive(given.type)


class Column(Sequence[Any]):
    """A column's values, each of which becomes a Python object only when it is asked for."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        selected = self._array[index]
        return Column(selected) if isinstance(index, slice) else selected.as_py()

    def __iter__(self) -> Iterator[Any]:
        return (value.as_py() for value in self._array)

    def files(self) -> "Files | None":
        """Return the files, if every row holds one: bare, or as the datasets library stores it."""
        arrow = sys.modules["pyarrow"]
        chunks = getattr(self._array, "chunks", [self._array])
        kind = self._array.type
        if arrow.types.is_struct(kind) and (field := kind.get_field_index("bytes")) >= 0:
            if not set(kind.names) <= set(STORED_KEYS):
                return None  # each row then says which field is unknown
            chunks = [chunk.flatten()[field] for chunk in chunks]
            kind = kind[field].type
        is_binary = kind in (arrow.binary(), arrow.large_binary(), arrow.binary_view())
        if not len(self) or not is_binary or any(chunk.null_count for chunk in chunks):
            return None
        wide = [chunk.cast(arrow.large_binary()) for chunk in chunks if len(chunk)]
        return Files(arrow.chunked_array(wide))


class Files(Column):
    """A chunked column of `large_binary`, with no nulls."""

    def spans(self) -> Array:
        """Return i64 [files, 2]: the address and the length of each file."""
        spans = []
        for chunk in self._array.chunks:
            _, offsets, data = chunk.buffers()
            byte_offsets = np.frombuffer(offsets, I64, len(chunk) + 1, 8 * chunk.offset)
            addresses = byte_offsets[:-1] + (data.address if data else 0)
            spans.append(np.stack([addresses, np.diff(byte_offsets)], 1))
        return np.concatenate(spans)

    def copies(self) -> list[bytes]:
        """Return the files. pyarrow would hold the GIL while it copies them."""
        return _native.copy_spans(self.spans())
