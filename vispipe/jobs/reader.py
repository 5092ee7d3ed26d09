"""Reads a job's output back."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

import deflate

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error
from vispipe.jobs.storage import layout, shards
from vispipe.jobs.storage.folders import Folder, folder_at
from vispipe.jobs.storage.layout import JOB, MANIFEST, Job, Line
from vispipe.jobs.storage.shards import DamagedShardError
from vispipe.sources.data_sets import kept

_PIECE_BYTES = 1 << 16
_log = logging.getLogger("vispipe")
_Tensors = dict[str, Array]


@overload
def read_output(
    folder: str | os.PathLike[str], columns: Literal[False] = False
) -> Iterator[tuple[str, _Tensors]]: ...
@overload
def read_output(
    folder: str | os.PathLike[str], columns: Literal[True]
) -> Iterator[tuple[str, _Tensors, dict[str, Any]]]: ...
def read_output(folder: str | os.PathLike[str], columns: bool = False) -> Iterator[Any]:
    """Yield each source that succeeded in `vispipe run`, in order, with its rows of every output.

    With `columns`, a dict of the values that `--keep` copied comes third. `folder` is a path or a
    URL. One shard is in memory at a time, and one more for each `--retry-failed`. Of an unfinished
    job this gives what is done, and logs a warning. Missing or damaged files raise `vispipe.Error`.
    """
    output = folder_at(os.fspath(folder))
    with _reading(output, JOB):
        job = layout.decode_job(output.read(JOB), output.name)
    if job.model:
        raise Error(
            f"{output.name} holds the results of `vispipe infer`, which are Parquet; "
            f"read them with pyarrow.parquet.read_table({output.shown(layout.RESULTS)!r})"
        )
    if not job.complete:
        _log.warning(f"{output.name} holds an unfinished job; `vispipe run --resume` finishes it")
    return (
        (line.source, tensors, _columns(output, line)) if columns else (line.source, tensors)
        for line, tensors in _successes(output, job)
    )


def _successes(folder: Folder, job: Job) -> Iterator[tuple[Line, _Tensors]]:
    held: dict[str, _Tensors] = {}  # until its last row, since retried inputs lie among the others
    for line in _lines(folder, job):
        if (shard := line.shard) is None:
            continue
        if shard not in held:
            with _reading(folder, shard):
                held[shard] = _tensors(folder.read(shard), line)
        yield line, _rows(folder, line, held[shard])
        if shards.ends_with(held[shard], line):
            del held[shard]


def _tensors(data: bytes, line: Line) -> _Tensors:
    tensors = shards.decode(data)
    if line.crc32 is not None and line.crc32 != deflate.crc32(data):
        raise DamagedShardError("its checksum is wrong; `vispipe run --resume` makes it again")
    return tensors


def _rows(folder: Folder, line: Line, tensors: _Tensors) -> _Tensors:
    """Return one input's views [its output rows, ...] of a shard's tensors [output rows, ...]."""
    for name, (start, stop) in line.rows.items():
        if name not in tensors or not 0 <= start <= stop <= len(tensors[name]):
            raise Error(f"{folder.name}: {line.shard} lacks the rows of {line.source}")
    return {name: tensors[name][slice(*span)] for name, span in line.rows.items()}


def _columns(folder: Folder, line: Line) -> dict[str, Any]:
    try:
        return {name: kept.from_json(value) for name, value in line.columns.items()}
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise Error(f"{folder.name}: the columns of {line.source} are damaged") from None


def _lines(folder: Folder, job: Job) -> Iterator[Line]:
    count = 0
    for text, line in layout.decode_lines(_texts(folder)):
        if line is None:
            if job.complete or text.endswith(b"\n"):
                raise Error(f"{folder.name}: line {count + 1:,} of {MANIFEST} is damaged")
            _log.warning(f"{folder.name}: the last line of {MANIFEST} was cut short")
            return
        count += 1
        yield line
    if count < (job.inputs or 0):
        raise Error(f"{folder.name}: {MANIFEST} has {count:,} of its {job.inputs:,} lines")


def _texts(folder: Folder) -> Iterator[bytes]:
    """Yield the manifest's lines.

    No handler of exceptions is open at a `yield`. Python closes an unfinished iterator as it exits,
    when the classes that a handler names may be gone.
    """
    with _reading(folder, MANIFEST):
        file = folder.open(MANIFEST)
    with file:
        while True:
            with _reading(folder, MANIFEST):
                texts = file.readlines(_PIECE_BYTES)
            if not texts:
                return
            yield from texts


@contextmanager
def _reading(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, DamagedShardError) as error:
        cause = getattr(error, "strerror", None) or str(error) or repr(error)
        raise Error(f"cannot read {folder.shown(name)}: {cause}") from None
