"""Gathers batches of results into files, and commits each with its lines of the manifest."""

import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import reduce
from typing import Any

import pyarrow as pa

from vispipe.base.errors import ConfigError, quoted
from vispipe.jobs.outputs import rewriting, schemas
from vispipe.jobs.outputs.interface import Packed
from vispipe.jobs.storage import layout, result_files
from vispipe.jobs.storage.folders import Folder, Manifest
from vispipe.jobs.storage.layout import MANIFEST, RESULTS
from vispipe.jobs.storage.shards import checksum

MAX_FILE_BYTES = 32 << 20  # of rows in memory, with their lines
# A row waits for a tenth of the time that the run has taken, within these bounds.
MIN_SECONDS, MAX_SECONDS = 1.0, 60.0
_SHARE_OF_TIME = 0.1
_log = logging.getLogger("vispipe")


class ResultStore:
    """The `Store` of results. A thread writes one file while the next one's batches come in.

    `empty_schema` is for a job with no result, and `metadata` goes into every file.
    """

    def __init__(
        self,
        folder: Folder,
        manifest: Manifest,
        shards: set[str],
        empty_schema: Any,
        metadata: Mapping[str, str],
    ) -> None:
        self._folder = folder
        self._manifest = manifest
        self._shards = shards
        self._empty_schema = empty_schema
        self._metadata = metadata
        self._begun = time.monotonic()
        self._writer = _one_thread()
        self._open: _File | None = None  # the file that takes the next batch
        self._writing: list[Future[None]] = []
        self._has_failed = False
        self._schema: Any = None  # that holds every row so far
        self._stored_schema: Any = None  # of the files
        self._last_schema = empty_schema  # of the latest batch, which the next one usually has

    def recover(self) -> None:
        for name in sorted(self._folder.sizes(_is_foreign)):
            raise ConfigError(
                f"{self._folder.name} holds {name}, which would be read with the results; "
                "move that file, or choose another folder"
            )
        rewriting.recover(self._folder)

    def append(self, batches: list[Packed]) -> None:
        for batch in batches:
            table = self._table(batch)
            if table is not None:
                self._widen(table.schema)
            if self._open is None or not self._open.add(batch.lines, table, self._schema):
                self._wait(for_all_but=1)
                self._open = _File()
                self._open.add(batch.lines, table, self._schema)
                self._writing.append(self._writer.submit(self._write, self._open))
            self._folder.remove(batch.files)

    def flush(self) -> None:
        if self._open:
            self._open.close()
        self._writer.shutdown()
        self._writer = _one_thread()
        self._wait(for_all_but=0)

    def finish(self) -> None:
        if not self._shards:  # readers refuse a folder with no file
            data = result_files.encode(self._empty_schema.empty_table(), self._metadata)
            self._folder.write(layout.result_name((0,)), [data])

    def replace(self, lines: Iterable[bytes], batches: list[Packed]) -> None:
        def tables() -> Iterator[Any]:
            return (table for table in map(self._table, batches) if table is not None)

        self._read_schema()
        schema = reduce(schemas.widened, (table.schema for table in tables()), self._schema)
        self._rewrite(lines, tables(), schema)
        self.finish()
        self._folder.remove(name for batch in batches for name in batch.files)

    def _table(self, batch: Packed) -> Any:
        rows = self._folder.read(batch.files[0]) if batch.files else batch.rows
        return None if rows is None else result_files.deserialized(rows)

    def _widen(self, schema: Any) -> None:
        if self._schema is None:
            self._read_schema()
            _tell_of_renamed(schema)
        elif schema.equals(self._last_schema, check_metadata=True):
            return
        self._schema = schemas.widened(self._schema, schema)
        self._last_schema = schema

    def _read_schema(self) -> None:
        """Take the schema of an earlier run's files. A repair finds some of them damaged."""
        present = self._folder.sizes()
        for name in sorted(self._shards & present.keys()):
            with self._folder.stream(name, reads_ahead=False) as file:
                if result_files.is_vispipes(file):
                    with suppress(OSError, *schemas.INCOMPATIBLE):  # pyarrow's words for damage
                        schema = result_files.opened(file).schema_arrow
                        self._stored_schema = schema.remove_metadata()
                        break
        self._schema = self._stored_schema

    def _wait(self, for_all_but: int) -> None:
        while len(self._writing) > for_all_but or (self._writing and self._writing[0].done()):
            self._writing[0].result()  # a failure stays, and is raised again
            del self._writing[0]

    def _write(self, file: "_File") -> None:
        """Commit a file once it is full or due. Nothing follows a failure."""
        seconds = _SHARE_OF_TIME * (time.monotonic() - self._begun)
        file.close(after=min(max(seconds, MIN_SECONDS), MAX_SECONDS))
        if self._has_failed:
            return
        self._has_failed = True
        lines = b"".join(file.lines)
        if file.tables:
            lines = self._write_rows(file, lines)
        self._manifest.append(lines)
        file.lines.clear()
        self._has_failed = False

    def _write_rows(self, file: "_File", lines: bytes) -> bytes:
        """Store a file's rows, and return its lines with their places."""
        if self._shards and self._is_wider(file.schema):
            self._manifest.flush()
            self._rewrite(self._stored_lines(), iter(()), file.schema)
        self._stored_schema = file.schema
        table = pa.concat_tables(schemas.conformed(table, file.schema) for table in file.tables)
        file.tables.clear()
        number = layout.result_numbers(max(self._shards))[0] + 1 if self._shards else 0
        name = layout.result_name((number,))
        data = result_files.encode(table, self._metadata)
        self._folder.write(name, [data])
        self._folder.sync()
        self._shards.add(name)
        # Only the start of a line follows a line break, since JSON escapes those in texts.
        before, *successes = (b"\n" + lines).split(b"\n" + result_files.UNPLACED)
        opening = b"\n" + result_files.placed(name, checksum([data]))
        openings = [opening % row for row in range(len(successes))]
        pieces = itertools.chain.from_iterable(zip(openings, successes, strict=True))
        return b"".join([before, *pieces])[1:]

    def _is_wider(self, schema: Any) -> bool:
        """Return whether the stored files have to be written again, to have a schema."""
        return self._stored_schema is None or not schemas.is_same(self._stored_schema, schema)

    def _stored_lines(self) -> Iterator[bytes]:
        with self._folder.open(MANIFEST) as file:
            yield from file

    def _rewrite(self, lines: Iterable[bytes], tables: Iterator[Any], schema: Any) -> None:
        rewrite = rewriting.Rewrite(
            self._folder, tables, schema, self._is_wider(schema), self._metadata, MAX_FILE_BYTES
        )
        self._manifest.replace(rewrite.staged(lines))
        rewrite.publish()
        self._shards.clear()
        self._shards.update(rewrite.names)


class _File:
    """The batches for one file. One thread adds them, until it or the writing thread closes it."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.tables: list[Any] = []
        self.schema: Any = None  # that holds its rows and all earlier ones
        self._bytes = 0
        self._adding = threading.Lock()
        self._closed = threading.Event()

    def add(self, lines: bytes, table: Any, schema: Any) -> bool:
        """Add a batch, unless the file is closed."""
        with self._adding:
            if self._closed.is_set():
                return False
            self.lines.append(lines)
            self._bytes += len(lines)
            if table is not None:
                self.tables.append(table)
                self.schema = schema
                self._bytes += table.get_total_buffer_size()
            if self._bytes >= MAX_FILE_BYTES:
                self._closed.set()
            return True

    def close(self, after: float = 0) -> None:
        """Close it after so many seconds, or return as soon as another thread has."""
        self._closed.wait(after)
        with self._adding:
            self._closed.set()


def _one_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="vispipe-results")


def _is_foreign(name: str) -> bool:
    """Return whether another program's file lies among the results, where readers would take it."""
    folder, _, base = name.rpartition("/")
    is_hidden = base.startswith((".", "_")) or not base
    return folder == RESULTS and not is_hidden and not layout.is_result(name)


def _tell_of_renamed(schema: Any) -> None:
    for field in schema:
        name = (field.metadata or {}).get(schemas.KEPT, b"").decode()
        if name and name != field.name:
            _log.warning(
                f"the results have another column named {quoted(name)}, "
                f"so the kept one is stored as {quoted(field.name)}"
            )
