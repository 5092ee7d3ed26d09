"""Changes files of results that are stored already: for a retry, a repair or a wider schema.

The new files are first staged outside the data set, under names that hold their checksums. The new
manifest then commits the change, and they are moved into place. If that is interrupted, the next
run sees from the checksums which staged files the manifest means.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from vispipe.jobs.outputs import schemas
from vispipe.jobs.storage import layout, result_files
from vispipe.jobs.storage.folders import Folder, successes
from vispipe.jobs.storage.layout import MANIFEST
from vispipe.jobs.storage.shards import checksum

_PLACE = ("shard", "crc32", "row")  # the keys of a line that say where its row is


def recover(folder: Folder) -> None:
    """Move into place the staged files that the manifest names. A sweep removes any others."""
    present = folder.sizes()
    if MANIFEST not in present or not any(map(layout.is_staged, present)):
        return
    wanted = {name: layout.staged_name(name, line.crc32) for name, line in successes(folder)}
    if staged := {name: source for name, source in wanted.items() if source in present}:
        _publish(folder, staged, wanted.keys() - staged.keys())


def _publish(folder: Folder, staged: Mapping[str, str], valid: Collection[str]) -> None:
    """Move staged files to their names. `valid` are the stored files that are right beside them.

    The others go first, so that no row is ever there twice and no two schemas are. The first one
    to be replaced stays until it is, since some readers refuse an empty folder.
    """
    first = min(staged, default=None)
    stored = filter(layout.is_result, folder.sizes())
    folder.remove(sorted((x for x in stored if x != first and x not in valid), reverse=True))
    folder.sync()
    for name in sorted(staged):
        folder.move(staged[name], name)
    folder.sync()


class _Rows(NamedTuple):
    """Consecutive rows of a new table or, with None, of a stored file."""

    table: Any
    start: int
    stop: int


@dataclass
class _Draft:
    """A file as it is to be: the rows that stay in the stored file `origin`, and new ones."""

    origin: str
    name: str
    lines: list[bytes] = field(default_factory=list)
    rows: list[_Rows] = field(default_factory=list)
    stored_rows: int = 0
    new_bytes: float = 0

    def add_row(self, table: Any, row: int) -> None:
        if self.rows and self.rows[-1].table is table and self.rows[-1].stop == row:
            self.rows[-1] = _Rows(table, self.rows[-1].start, row + 1)
        else:
            self.rows.append(_Rows(table, row, row + 1))


class Rewrite:
    """One change. A new row joins the file of the row before it, so that the order holds.

    `tables` have the new rows. If the `schema` `is_wider` than the stored one, every file changes.
    A file that gains `max_bytes` is continued under a name that sorts before the next file's.
    """

    def __init__(
        self,
        folder: Folder,
        tables: Iterator[Any],
        schema: Any,
        is_wider: bool,
        metadata: Mapping[str, str],
        max_bytes: int,
    ) -> None:
        self.names: set[str] = set()  # of the files in the new manifest
        self._folder = folder
        self._schema = schema
        self._is_wider = is_wider
        self._metadata = metadata
        self._max_bytes = max_bytes
        self._new_rows = self._rows_of(tables)
        self._row_counts = Counter(name for name, _ in successes(folder))
        self._staged: dict[str, str] = {}
        self._valid: set[str] = set()  # the stored files that lose no row and keep their schema

    def staged(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Stage the files that change, and yield the new manifest."""
        first = layout.result_name((0,))
        draft = _Draft(first, first)
        for text in lines:
            line = json.loads(text)
            shard = line.get("shard")
            if shard and shard != draft.origin:
                yield from self._finished(draft)
                draft = _Draft(shard, shard)
            elif shard is not None and draft.new_bytes >= self._max_bytes:
                yield from self._finished(draft)
                draft = _Draft(draft.origin, self._name_after(draft))
            draft.lines.append(text)
            if shard:
                draft.add_row(None, line["row"])
                draft.stored_rows += 1
            elif shard is not None:
                table, row, size = next(self._new_rows)
                draft.add_row(table, row)
                draft.new_bytes += size + len(text)
        yield from self._finished(draft)
        self._folder.sync()

    def publish(self) -> None:
        _publish(self._folder, self._staged, self._valid)

    def _rows_of(self, tables: Iterator[Any]) -> Iterator[tuple[Any, int, float]]:
        """Yield each new row's table, its index there, and its size in bytes."""
        for table in tables:
            size = table.get_total_buffer_size() / len(table)
            conformed = schemas.conformed(table, self._schema)
            for row in range(len(table)):
                yield conformed, row, size

    def _name_after(self, draft: _Draft) -> str:
        numbers = layout.result_numbers(draft.name)
        if draft.name != draft.origin:
            return layout.result_name((*numbers[:-1], numbers[-1] + 1))
        # An earlier change may have continued the same file. Zeros lead in before what it added.
        stored = map(layout.result_numbers, self._row_counts)
        lengths = (len(other) for other in stored if other[: len(numbers)] == numbers)
        zeros = (0,) * (max(lengths, default=len(numbers)) - len(numbers))
        return layout.result_name((*numbers, *zeros, 1))

    def _finished(self, draft: _Draft) -> Iterator[bytes]:
        """Stage a file if it differs from the stored one, and yield its lines."""
        if not draft.rows:
            yield from draft.lines
            return
        self.names.add(draft.name)
        has_all_rows = draft.stored_rows == self._row_counts[draft.name] > 0
        if has_all_rows and not self._is_wider:
            self._valid.add(draft.name)
            if not draft.new_bytes:
                yield from draft.lines
                return
        opening = result_files.placed(draft.name, self._stage(draft))
        row = 0
        for text in draft.lines:
            line = json.loads(text)
            if "shard" in line:
                rest = {key: value for key, value in line.items() if key not in _PLACE}
                text = opening % row + json.dumps(rest, separators=(",", ":"))[1:].encode() + b"\n"
                row += 1
            yield text

    def _stage(self, draft: _Draft) -> int:
        """Write a file under its staged name, and return its checksum."""
        stored: Any = None
        if draft.stored_rows:
            stored = result_files.decode(self._folder.read(draft.origin))
            stored = schemas.conformed(stored, self._schema)
        pieces = [(stored if x.table is None else x.table)[x.start : x.stop] for x in draft.rows]
        data = result_files.encode(pa.concat_tables(pieces), self._metadata)
        crc = checksum([data])
        self._staged[draft.name] = layout.staged_name(draft.name, crc)
        self._folder.write(self._staged[draft.name], [data])
        return crc
