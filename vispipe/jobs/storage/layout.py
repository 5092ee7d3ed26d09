"""The names in a job's folder, job.json, and the manifest's lines.

Format 1 has tensors. Format 2 has a model's results, and releases that know only 1 refuse it.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec

from vispipe.base.errors import ConfigError
from vispipe.sources.sharding import Division, Shard

FORMAT_VERSION = 1
RESULTS_FORMAT_VERSION = 2
RESULTS = "results"
MANIFEST = "manifest.jsonl"
JOB = "job.json"
LOCK = ".vispipe-lock"
_SHARD = re.compile(r"shard-\d{6,}(-\d{6,})?\.safetensors")
_RESULT_FILE = r"shard-[0-9]{9}(_[0-9]{9})*\.parquet"
_RESULT = re.compile(f"{RESULTS}/{_RESULT_FILE}")
_STAGED = re.compile(rf"\.{_RESULT_FILE}\.[0-9]+\.staged")
_WAITING = re.compile(r"\.rows-[0-9a-f]{32}\.waiting")
_DATA_FILES = [_SHARD.pattern, _RESULT_FILE, _STAGED.pattern, _WAITING.pattern]
_JOB_FILES = "|".join([*_DATA_FILES, *map(re.escape, (MANIFEST, JOB, LOCK))])
_PARTIAL = re.compile(rf"\.({_JOB_FILES})(\.[0-9a-f]{{32}})?\.part")
_OWN_FILE = re.compile(f"{_JOB_FILES}|{_PARTIAL.pattern}")


class StoredShard(msgspec.Struct, frozen=True):
    """Which part of the inputs a job has, and what that was worked out from."""

    index: int
    count: int
    names_crc32: int
    sizes: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]

    @classmethod
    def of(cls, division: Division) -> "StoredShard":
        return cls(*division.shard, division.names, division.sizes)


class StoredModel(msgspec.Struct, frozen=True):
    """The model of `vispipe infer`. The `fingerprint` decides, and the rest explains a refusal."""

    name: str
    fingerprint: str  # of the weights, the task and its options
    task: str | None
    dtype: str
    threshold: float | None
    label: str | None  # the kept column of true labels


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
    model: StoredModel | None = None
    paging: dict[str, str | int | float] = {}  # how PDFs are rendered, and which frames are taken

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
    row: int | None = None  # in a file of results


def shard_name(*numbers: int) -> str:
    return f"shard-{'-'.join(f'{number:06}' for number in numbers)}.safetensors"


def result_name(numbers: tuple[int, ...]) -> str:
    """Return the name of a file of results. Such names sort as their numbers do."""
    return f"{RESULTS}/shard-{'_'.join(f'{number:09}' for number in numbers)}.parquet"


def result_numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", name)))


def staged_name(result: str, crc: int | None) -> str:
    """Return the name under which a file of results waits for the manifest that has its `crc`."""
    return f".{result.rpartition('/')[2]}.{crc}.staged"


def waiting_name() -> str:
    """Return a unique name for a batch's rows that are not yet in a file of results."""
    return f".rows-{uuid.uuid4().hex}.waiting"


def partial_name(name: str) -> str:
    """Return a unique name to write under, since a cluster may try one shard twice at once.

    It never lies among the results, where a reader might take it.
    """
    return f".{name.rpartition('/')[2]}.{uuid.uuid4().hex}.part"


def is_result(name: str) -> bool:
    return _RESULT.fullmatch(name) is not None


def is_staged(name: str) -> bool:
    return _STAGED.fullmatch(name) is not None


def is_shard(name: str) -> bool:
    """Return whether a manifest may name a file: one of tensors, or one of results."""
    return _SHARD.fullmatch(name) is not None or is_result(name)


def is_data(name: str) -> bool:
    """Return whether a file is a shard, or the remains of an interrupted write."""
    return is_shard(name) or any(kind.fullmatch(name) for kind in (_PARTIAL, _STAGED, _WAITING))


def is_own(name: str) -> bool:
    return name in (MANIFEST, JOB) or is_data(name)


def path_of(name: str) -> str | None:
    """Return where in its folder a job would write a file with this name, if it would."""
    if not _OWN_FILE.fullmatch(name):
        return None
    return f"{RESULTS}/{name}" if is_result(f"{RESULTS}/{name}") else name


def in_use(folder: str) -> ConfigError:
    return ConfigError(f"{folder} is in use by another run")


def encode_job(job: Job) -> bytes:
    """Return job.json. It names `column`, `keep`, `shard` and `paging` only if they apply."""
    table = msgspec.to_builtins(job)
    for key in ("column", "keep", "shard", "paging"):
        if not table[key]:
            del table[key]
    if job.model is None:
        del table["model"]
    if job.search_version == 1:
        del table["search_version"]
    return json.dumps(table).encode() + b"\n"


def decode_job(data: bytes, folder: str) -> Job:
    try:
        table = json.loads(data)
        known = RESULTS_FORMAT_VERSION if "model" in table else FORMAT_VERSION
        if (version := table["format_version"]) > known:
            raise ConfigError(
                f"{folder} has output format {version}, and this vispipe knows only "
                f"{known}; upgrade it"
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
            pattern = _SHARD if line.row is None else _RESULT
            is_whole = line.error is not None or pattern.fullmatch(line.shard or "")
            yield text, line if is_whole else None
