"""A shard's bytes, which are a safetensors file.

The library's writer copies the tensors and holds the GIL. The format is a JSON header and then
the raw values, so the header is made here and the tensors' own memory is written after it.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors

from vispipe.base.dtypes import Array
from vispipe.base.tensor_files import SAFETENSORS_TYPES
from vispipe.jobs.layout import FORMAT_VERSION, Line

_CODES = {dtype: code for code, dtype in SAFETENSORS_TYPES.items()}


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
