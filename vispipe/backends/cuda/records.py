"""Structs that Python fills and the kernels read, defined once for both."""

import struct
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

_CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f64": "d"}


class Record:
    """A struct. Each field is a scalar type's name or another Record, alone or with a length."""

    def __init__(self, name: str, /, **fields: "str | Record | tuple[str | Record, int]") -> None:
        self.name = name
        self.texts: list[str] = []  # the CUDA declarations of the nested structs, and then its own
        self._values = itemgetter(*fields)
        self._sequences: list[int] = []  # the indices of the arrays of scalars, the last one first
        lines = ""
        layout = ""
        for index, (field, spec) in enumerate(fields.items()):
            kind, count = spec if isinstance(spec, tuple) else (spec, None)
            if isinstance(kind, Record):
                self.texts += kind.texts
                layout += f"0q{kind.size * (count or 1)}s"
            else:
                layout += f"{count or 1}{_CODES[kind]}"
                if count is not None:
                    self._sequences.insert(0, index)
            type_name = kind.name if isinstance(kind, Record) else kind
            length = f"[{count}]" if count else ""
            lines += f"  {type_name} {field}{length};\n"
        self._struct = struct.Struct(f"{layout}0q")
        self.size: int = self._struct.size
        self.texts.append(
            f"struct __align__(8) {name} {{\n{lines}}};\n"
            f"static_assert(sizeof({name}) == {self.size});\n"
        )

    def pack(self, **fields: Any) -> bytes:
        """Return the struct's bytes. A nested record, or an array of them, is given as bytes."""
        values = list(self._values(fields))
        for index in self._sequences:
            values[index : index + 1] = values[index]
        return self._struct.pack(*values)


def declarations(constants: Mapping[str, int], *records: Record) -> str:
    """Return the start of a kernel's source: the numbers and structs that Python shares."""
    numbers = "".join(
        f"constexpr i32 {name} = {int(value)};\n" for name, value in constants.items()
    )
    structs = dict.fromkeys(text for record in records for text in record.texts)
    return '#include "common/prelude.cuh"\n' + numbers + "".join(structs)


def aligned(size: Any, alignment: int = 16) -> Any:
    return (size + (alignment - 1)) & -alignment


def blocks_for(count: int, each: int) -> int:
    return (count + (each - 1)) // each
