"""A shard's bytes, which are a safetensors file.

The library's writer copies the tensors and holds the GIL. The format is a JSON header and then
the raw values, so the header is made here and the tensors' own memory is written after it.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
import safetensors

from vispipe.base.dtypes import Array
from vispipe.base.tensor_files import SAFETENSORS_TYPES
from vispipe.jobs.storage.layout import FORMAT_VERSION, Line

_CODES = {dtype: code for code, dtype in SAFETENSORS_TYPES.items()}
_OPENING = b'{"__metadata__":{"vispipe_format_version":'
_MAX_HEADER_BYTES, _PIECE_BYTES = 100_000_000, 4 << 20


def encode(tensors: Mapping[str, Array], fingerprint: str) -> list[memoryview]:
    metadata = {"vispipe_format_version": str(FORMAT_VERSION), "vispipe_fingerprint": fingerprint}
    header: dict[str, Any] = {"__metadata__": metadata}
    buffers, offset = [], 0
    # The widest types go first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        buffers.append(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *buffers]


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
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, _MAX_HEADER_BYTES):
        return False
    try:
        header = json.loads(file.read(length))
        ends = [own["data_offsets"][1] for name, own in header.items() if name != "__metadata__"]
        return bool(8 + length + max(ends) == size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def header_bytes(names: Iterable[str]) -> int:
    """Return a bound on the length of a header for tensors with these names."""
    return 160 + sum(len(json.dumps(name)) + 200 for name in names)


def ends_with(tensors: Mapping[str, Array], line: Line) -> bool:
    """Return whether a line of the manifest has the last rows of its shard."""
    return all(len(tensors.get(name, ())) == stop for name, (_, stop) in line.rows.items())


def decode(data: bytes) -> dict[str, Array]:
    """Return a shard's tensors. The library's NumPy loader would refuse fp8."""
    tensors = safetensors.deserialize(data)
    if any(own["dtype"] not in SAFETENSORS_TYPES for _, own in tensors):
        raise safetensors.SafetensorError("it has a type that vispipe does not write")
    return {
        name: np.frombuffer(own["data"], SAFETENSORS_TYPES[own["dtype"]]).reshape(own["shape"])
        for name, own in tensors
    }
