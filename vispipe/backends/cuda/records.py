"""Structs that the host fills and the kernels read, defined once for both."""

import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array

_CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f64": "d"}


class Record:
    """Each field is a scalar type's name or another Record, alone or paired with a length.

    `pack` takes scalars one by one, and a nested record, or an array of them, as bytes.
    """

    def __init__(self, name: str, /, **fields: "str | Record | tuple[str | Record, int]") -> None:
        self.name = name
        lines, layout = [], ""
        self._inner: list[Record] = []
        self._codes: list[str] = []  # one for each scalar at any depth, and "0q" for padding
        for field, spec in fields.items():
            kind, count = spec if isinstance(spec, tuple) else (spec, None)
            if isinstance(kind, Record):
                self._inner.append(kind)
                self._codes += ["0q", *kind._codes * (count or 1)]
                layout += f"0q{kind.size * (count or 1)}s"
            else:
                self._codes += _CODES[kind] * (count or 1)
                layout += f"{count or 1}{_CODES[kind]}"
            suffix = "" if count is None else f"[{count}]"
            lines.append(f"  {getattr(kind, 'name', kind)} {field}{suffix};\n")
        self._codes.append("0q")
        self._flat = struct.Struct("".join(self._codes))
        self.size: int = self._flat.size
        self.pack = struct.Struct(f"{layout}0q").pack
        self._text = (
            f"struct __align__(8) {name} {{\n{''.join(lines)}}};\n"
            f"static_assert(sizeof({name}) == {self.size});\n"
        )

    @cached_property
    def _slots(self) -> list[tuple[str, int]]:
        """Each scalar's type, and its index among elements of that type's size."""
        return [
            (code, struct.calcsize("".join(self._codes[: n + 1])) // struct.calcsize(code) - 1)
            for n, code in enumerate(self._codes)
            if code != "0q"
        ]

    def pack_each(self, scalars: Sequence[Any], count: int) -> list[bytes]:
        """`count` records, from the scalars at all depths. An array has one for each record."""
        if count == 1:
            return [self._flat.pack(*scalars)]
        table = np.zeros((count, self.size), np.uint8)
        columns = {code: table.view(code).T for code in _CODES.values()}
        for (code, index), value in zip(self._slots, scalars, strict=True):
            columns[code][index] = value
        return list(table.view(f"V{self.size}")[:, 0].tolist())

    def table(self, records: Sequence[bytes]) -> Array:
        """Packed records as rows of 64-bit words, to fill in a field of all of them at once."""
        return np.frombuffer(bytearray().join(records), np.int64).reshape(-1, self.size // 8)

    def texts(self) -> list[str]:
        return [text for inner in self._inner for text in inner.texts()] + [self._text]


def declarations(constants: Mapping[str, int], *records: Record) -> str:
    """The start of a kernel's source: the numbers and structs that it shares with the host."""
    numbers = "".join(
        f"constexpr i32 {name} = {int(value)};\n" for name, value in constants.items()
    )
    structs = dict.fromkeys(text for record in records for text in record.texts())
    return '#include "prelude.cuh"\n' + numbers + "".join(structs)


def lay_end_to_end(sizes: Array) -> list[int]:
    """Turn each column of sizes into offsets, in place. Gives the columns' totals."""
    if len(sizes) == 1:
        totals, sizes[0] = sizes[0].tolist(), 0
        return list(totals)
    ends = sizes.cumsum(axis=0)
    np.subtract(ends, sizes, out=sizes)
    return list(ends[-1].tolist())


def aligned(size: int, alignment: int = 16) -> int:
    return (size + (alignment - 1)) & -alignment


def blocks_for(count: int, each: int) -> int:
    return (count + (each - 1)) // each
