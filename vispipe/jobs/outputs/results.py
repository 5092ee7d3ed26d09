"""The output of `vispipe infer`: a model's answers, as the rows of a Parquet data set.

Workers only turn batches into Arrow tables. One process gathers those into files, so that the files
are few, are in input order and have one schema, however the work was divided.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from vispipe.jobs.outputs import columns
from vispipe.jobs.outputs.interface import Packed, Packer, ProcessedBatch, Store
from vispipe.jobs.outputs.result_store import ResultStore
from vispipe.jobs.storage import result_files
from vispipe.jobs.storage.folders import Folder, Manifest
from vispipe.jobs.storage.layout import StoredModel


class Results(NamedTuple):
    """The `Output` for a model, after preprocessing with this fingerprint."""

    fingerprint: str
    model: StoredModel
    keep: dict[str, Any]  # the kept columns, with their `columns.empty_types`

    @property
    def rewrites_shards(self) -> bool:
        return True

    def packer(
        self, processed: ProcessedBatch, folder: Folder, name: Callable[[int], str]
    ) -> Packer:
        return partial(self._pack, processed)

    def store(self, folder: Folder, manifest: Manifest, shards: set[str]) -> Store:
        metadata = result_files.metadata(self.fingerprint, self.model)
        return ResultStore(folder, manifest, shards, columns.without_outputs(self.keep), metadata)

    def _pack(self, processed: ProcessedBatch, outputs: dict[str, Any], begun: int) -> Packed:
        lines = []
        successes = []
        file_stamps = processed.file_stamps(begun)
        for outcome in processed.inputs:
            if isinstance(outcome.result, str):
                line = {"source": outcome.name, "error": outcome.result}
            else:
                line = {"shard": "", "source": outcome.name}  # as `result_files.UNPLACED` has it
                successes.append(outcome)
            lines.append(outcome.noted(line, file_stamps))
        if not successes:
            return Packed(_encoded(lines))
        splits = processed.batch.splits
        table = columns.table_of(successes, self.keep, outputs, splits, self.model.task)
        return Packed(_encoded(lines), rows=result_files.serialized(table))


def _encoded(lines: list[dict[str, Any]]) -> bytes:
    """Return JSON Lines in ASCII. msgspec is several times quicker, but escapes too little."""
    with suppress(UnicodeEncodeError, TypeError):  # it takes no subclass of a number either
        if (data := msgspec.json.Encoder().encode_lines(lines)).isascii():
            return data
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()
