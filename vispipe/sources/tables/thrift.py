"""The little of Thrift's compact protocol that Parquet's page headers and footers need."""

from typing import IO, Any

_TRUE, _FALSE, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 5, 6, 8, 9, 12

Struct = dict[int, Any]  # by the numbers of its fields


class Long(int):
    """A number that is stored as an i64. Any other int is an i32."""


def encode(value: Any) -> bytes:
    """Return a number that is not negative, bytes, a list of up to 14 of one type, or a Struct."""
    if isinstance(value, int):
        return _varint(value << 1)
    if isinstance(value, bytes):
        return _varint(len(value)) + value
    if isinstance(value, list):
        return bytes([len(value) << 4 | _type_of(value[0])]) + b"".join(map(encode, value))
    fields = []
    previous = 0
    for number, field in sorted(value.items()):
        fields.append(bytes([(number - previous) << 4 | _type_of(field)]) + encode(field))
        previous = number
    return b"".join(fields) + b"\0"


def _type_of(value: Any) -> int:
    return {int: _I32, Long: _I64, bytes: _BINARY, list: _LIST, dict: _STRUCT}[type(value)]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def read_struct(file: IO[bytes]) -> Struct:
    """Return the numbers and the structs in a struct, or raise ValueError or IndexError."""
    fields: Struct = {}
    number = 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        number += step
        if not step or kind not in (_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT):
            raise ValueError("no page header has such a field")
        if kind == _STRUCT:
            fields[number] = read_struct(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file) + file.tell())
        elif kind in (_I32, _I64):
            zigzag = _read_varint(file)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
    return fields


def _read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 63, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number is too long")
