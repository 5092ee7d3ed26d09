"""Structs that the host fills and the kernels read, defined once for both."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from vispipe.dtypes import Array

_CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f64": "d"}


class Record:
    """Each field is a scalar type's name or another Record, alone or paired with a length.

    `pack` takes scalars one by one, and a nested record, or an array of them, as bytes.
    """

    def __init__(self, name: str, /, **fields: "str | Record | tuple[str | Record, int]") -> None:
        self.name = name
        lines, layout = [], ""
        self._inner: list[Record] = []
        for field, spec in fields.items():
            kind, count = spec if isinstance(spec, tuple) else (spec, None)
            if isinstance(kind, Record):
                self._inner.append(kind)
                layout += f"0q{kind.size * (count or 1)}s"
            else:
                layout += f"{count or 1}{_CODES[kind]}"
            suffix = "" if count is None else f"[{count}]"
            lines.append(f"  {getattr(kind, 'name', kind)} {field}{suffix};\n")
        packer = struct.Struct(f"@{layout}0q")
        self.size: int = packer.size
        self.pack = packer.pack
        self._text = (
            f"struct __align__(8) {name} {{\n{''.join(lines)}}};\n"
            f"static_assert(sizeof({name}) == {self.size});\n"
        )

    def texts(self) -> list[str]:
        return [text for inner in self._inner for text in inner.texts()] + [self._text]


def declarations(constants: Mapping[str, int], *records: Record) -> str:
    """The start of a kernel's source: the numbers and structs that it shares with the host."""
    numbers = "".join(
        f"constexpr i32 {name} = {int(value)};\n" for name, value in constants.items()
    )
    structs = dict.fromkeys(text for record in records for text in record.texts())
    return '#include "prelude.cuh"\n' + numbers + "".join(structs)


def table_of(records: Sequence[bytes]) -> Array:
    """Packed records as rows of 64-bit words, to fill in a field of all of them at once."""
    return np.frombuffer(bytearray().join(records), np.int64).reshape(len(records), -1)


def lay_end_to_end(sizes: Array) -> list[int]:
    """Turn each column of sizes into offsets, in place. Gives the columns' totals."""
    ends = sizes.cumsum(axis=0)
    np.subtract(ends, sizes, out=sizes)
    return list(ends[-1].tolist())


def aligned(size: int, alignment: int = 16) -> int:
    return -(-size // alignment) * alignment


def blocks_for(count: int, each: int) -> int:
    return -(-count // each)
