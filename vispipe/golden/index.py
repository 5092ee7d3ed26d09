"""The text file that describes a golden set. Every later release must read what this writes."""

import hashlib
import io
import json
import os
import re
from pathlib import Path
from typing import Annotated, cast

import msgspec
import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import Error, InputError, shape_text
from vispipe.base.files import as_input_errors, open_regular, read_file

FORMAT_VERSION = 1
INDEX = "vispipe-golden.json"
# A name of this form is the same file on every system, and cannot lead out of the folder.
VALUES_NAME = r"[a-z0-9_-]+-[0-9a-f]{16}\.bin"

_SUMMARY = rf"^({'|'.join(dtypes.TYPES)}) \[(\d+(, \d+)*)?\] [0-9a-f]{{32}}\Z"
# An array's type, shape and digest, on one line so that a diff reads well.
ArraySummary = Annotated[str, msgspec.Meta(pattern=_SUMMARY)]
KeyTexts = dict[str, str]


class Damaged(Error):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"the golden set is damaged: {path}: {cause}. Restore it, or record it again"
        )


class RecordedInput(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a set holds about one input. An array that was given in memory has no `file`."""

    file: str | None = None
    pixels: ArraySummary
    bands: str
    outputs: Annotated[dict[str, ArraySummary], msgspec.Meta(min_length=1)]
    values: Annotated[str, msgspec.Meta(pattern=rf"^{VALUES_NAME}\Z")] | None = None


class RecordedConfig(msgspec.Struct, forbid_unknown_fields=True):
    """A set's config. Its fingerprint tells whether it has changed, and the rest tells where."""

    fingerprint: str
    stages: list[KeyTexts]
    tables: dict[str, KeyTexts]


class Origin(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where a set's config and inputs are. `inputs` start at `folder`, other paths at the set."""

    preset: str | None = None
    config: str | None = None
    dtype: str | None = None
    folder: str | None = None
    inputs: list[str] = []


class Index(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    origin: Origin
    settings: RecordedConfig
    images: dict[str, RecordedInput]


def read(path: Path) -> Index:
    try:
        table = json.loads(read_file(path))
        version = table.get("format_version") if isinstance(table, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise Error(
                f"{path} has format version {version}, and this vispipe reads up to "
                f"{FORMAT_VERSION}; upgrade vispipe"
            )
        return msgspec.convert(table, Index)
    except InputError as error:
        raise Error(f"cannot read {path}: {error.cause}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Damaged(path, error) from None


def encode(index: Index) -> bytes:
    text = json.dumps(msgspec.to_builtins(index), indent=2, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")  # a path need not be valid Unicode


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def file_digest(path: str | os.PathLike[str]) -> str:
    """Return the `digest` of a file, which is never in memory whole."""
    with as_input_errors(), open_regular(path) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()[:32]


def summarise(array: Array) -> str:
    """Return any array's type, shape and digest, as in `u8 [2, 3] 9f86...`."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return f"{spec_text(array)} {digest(data)}"


def spec_text(array: Array) -> str:
    return f"{dtypes.NAMES[array.dtype]} {shape_text(array.shape)}"


def spec_in(summary: str) -> str:
    return summary.rpartition(" ")[0]


def spec_of(summary: str) -> tuple[DType, tuple[int, ...]]:
    name, _, shape = spec_in(summary).partition(" ")
    return dtypes.TYPES[name], tuple(map(int, re.findall(r"\d+", shape)))
