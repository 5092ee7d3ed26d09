"""Output format 1: the names in a job's folder, job.json, and the manifest's lines."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec

from vispipe.base.errors import ConfigError
from vispipe.sources.sharding import Division, Shard

FORMAT_VERSION = 1
MANIFEST = "manifest.jsonl"
JOB = "job.json"
LOCK = ".vispipe-lock"
_SHARD = re.compile(r"shard-\d{6,}(-\d{6,})?\.safetensors")
_JOB_FILES = "|".join([_SHARD.pattern, *map(re.escape, (MANIFEST, JOB, LOCK))])
_PARTIAL = re.compile(rf"\.({_JOB_FILES})(\.[0-9a-f]{{32}})?\.part")


class StoredShard(msgspec.Struct, frozen=True):
    """Which part of the inputs a job has, and what that was worked out from."""

    index: int
    count: int
    names_crc32: int
    sizes: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]

    @classmethod
    def of(cls, division: Division) -> "StoredShard":
        return cls(*division.shard, division.names, division.sizes)


class Job(msgspec.Struct, frozen=True):
    """The content of job.json. The required keys tell it from another program's job.json."""

    format_version: int
    fingerprint: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    batch_size: Annotated[int, msgspec.Meta(ge=1)]
    complete: bool
    inputs: int | None = None  # once it has gone through them all
    column: str | None = None
    keep: tuple[str, ...] = ()
    search_version: int = 1
    shard: StoredShard | None = None

    @property
    def division(self) -> Division | None:
        if (shard := self.shard) is None:
            return None
        return Division(Shard(shard.index, shard.count), shard.names_crc32, shard.sizes)


class Line(msgspec.Struct):
    """One line of the manifest: an input with its rows in a shard, or else with its error."""

    source: str
    shard: str | None = None
    rows: dict[str, tuple[int, int]] = {}  # its start and stop on the first axis of each tensor
    error: str | None = None
    columns: dict[str, Any] = {}
    stamp: tuple[int, int] | None = None
    file: str | None = None  # that a table's cell names
    file_stamp: tuple[int, int] | None = None
    crc32: int | None = None  # of the whole shard


def shard_name(*numbers: int) -> str:
    return f"shard-{'-'.join(f'{number:06}' for number in numbers)}.safetensors"


def partial_name(name: str) -> str:
    """Return a unique name to write under, since a cluster may try one shard twice at once."""
    return f".{name}.{uuid.uuid4().hex}.part"


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def is_data(name: str) -> bool:
    """Return whether a file is a shard, or the remains of an interrupted write."""
    return bool(_SHARD.fullmatch(name) or _PARTIAL.fullmatch(name))


def is_own(name: str) -> bool:
    return name in (MANIFEST, JOB) or is_data(name)


def in_use(folder: str) -> ConfigError:
    return ConfigError(f"{folder} is in use by another run")


def encode_job(job: Job) -> bytes:
    """Return job.json. It names `column`, `keep` and `shard` only if they were given."""
    table = msgspec.to_builtins(job)
    for key in ("column", "keep", "shard"):
        if not table[key]:
            del table[key]
    if job.search_version == 1:
        del table["search_version"]
    return json.dumps(table).encode() + b"\n"


def decode_job(data: bytes, folder: str) -> Job:
    try:
        table = json.loads(data)
        if (version := table["format_version"]) > FORMAT_VERSION:
            raise ConfigError(
                f"{folder} has output format {version}, and this vispipe knows only "
                f"{FORMAT_VERSION}; upgrade it"
            )
        return msgspec.convert(table, Job)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        raise ConfigError(f"{folder}: its {JOB} is damaged, or is not a vispipe job's") from None


def decode_lines(texts: Iterable[bytes]) -> Iterator[tuple[bytes, Line | None]]:
    """Yield each line's text and its meaning, which is None if the line is torn or damaged."""
    for text in texts:
        try:
            # msgspec's own parser refuses the lone surrogates that stand for undecodable bytes.
            line = msgspec.convert(json.loads(text), Line)
        except (ValueError, RecursionError, msgspec.ValidationError):
            yield text, None
        else:
            is_whole = line.error is not None or _SHARD.fullmatch(line.shard or "")
            yield text, line if is_whole else None
