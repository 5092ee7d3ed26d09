"""A shard's bytes: a safetensors file whose metadata names the format and the config."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import IO

from vispipe.base import tensor_files
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.jobs.storage.layout import FORMAT_VERSION, Line

_OPENING = b'{"__metadata__":{"vispipe_format_version":'
_PIECE_BYTES = 4 << 20


class DamagedShardError(Exception):
    """A shard's bytes are not what a job wrote."""


def encode(tensors: Mapping[str, Array], fingerprint: str) -> list[memoryview]:
    """Return the pieces of a shard, to be written in order. Each tensor is [output rows, ...]."""
    metadata = {"vispipe_format_version": str(FORMAT_VERSION), "vispipe_fingerprint": fingerprint}
    return tensor_files.encode_safetensors(tensors, metadata)


def checksum(buffers: Iterable[bytes | memoryview]) -> int:
    """Return the CRC-32 of a shard's bytes. zlib frees the GIL meanwhile."""
    crc = 0
    for buffer in buffers:
        crc = zlib.crc32(buffer, crc)
    return crc


def is_vispipes(file: IO[bytes]) -> bool:
    """Return whether a file begins as a shard does, as far as it goes."""
    return _OPENING.startswith(file.read(8 + len(_OPENING))[8:])


def is_whole(file: IO[bytes], size: int, crc: int | None) -> bool:
    """Return whether a shard has this checksum or, without one, the size that its header gives."""
    if crc is not None:
        return checksum(iter(lambda: file.read(_PIECE_BYTES), b"")) == crc
    try:
        _, headers = tensor_files.safetensors_header(file, size)
    except tensor_files.FORMAT_ERRORS:
        return False
    return bool(headers)


def header_bytes(names: Iterable[str]) -> int:
    """Return a bound on the length of a header for tensors with these names."""
    return 160 + sum(len(json.dumps(name)) + 200 for name in names)


def ends_with(tensors: Mapping[str, Array], line: Line) -> bool:
    """Return whether a line of the manifest has the last output rows of its shard."""
    return all(len(tensors.get(name, ())) == stop for name, (_, stop) in line.rows.items())


def has_rows_after(data: bytes, line: Line) -> bool:
    """Return whether a shard can be read, and goes on after the rows of a line of the manifest."""
    try:
        return not ends_with(decode(data), line)
    except DamagedShardError:
        return False


def decode(data: bytes) -> dict[str, Array]:
    """Return a shard's tensors, each [output rows, ...] and writable."""
    try:
        return tensor_files.decode_safetensors(data)
    except (InputError, *tensor_files.FORMAT_ERRORS) as error:
        raise DamagedShardError(str(error) or repr(error)) from None
