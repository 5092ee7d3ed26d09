"""The output of `vispipe run`: each batch's tensors in safetensors shards, which workers write."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from vispipe.base.dtypes import Array
from vispipe.jobs.outputs.interface import Packed, Packer, ProcessedBatch, Store
from vispipe.jobs.storage import shards
from vispipe.jobs.storage.folders import Folder, Manifest
from vispipe.runtime.batch import Batch

_Rows = dict[str, tuple[int, int]]  # where an input starts and stops in each tensor


class Tensors(NamedTuple):
    """The `Output` for a config with this fingerprint."""

    fingerprint: str
    max_shard_bytes: int

    @property
    def model(self) -> None:
        return None

    @property
    def rewrites_shards(self) -> bool:
        return False

    def packer(
        self, processed: ProcessedBatch, folder: Folder, name: Callable[[int], str]
    ) -> Packer:
        spans = list(self._spans(processed))
        plan = {name(processed.first + span[0] - spans[0][0]): span for span in spans}
        return partial(self._write, processed, folder, plan)

    def store(self, folder: Folder, manifest: Manifest, shards: set[str]) -> Store:
        return _TensorStore(folder, manifest, shards)

    def _spans(self, processed: ProcessedBatch) -> Iterator[list[int]]:
        """Yield the indices of the successes in each shard. An input is never divided."""
        batch = processed.batch
        successes = processed.successes
        size = sum(a.dtype.itemsize * math.prod(a.shape) for a in batch.values())
        row_bytes = {name: a.dtype.itemsize * math.prod(a.shape[1:]) for name, a in batch.items()}
        capacity = self.max_shard_bytes - shards.header_bytes(row_bytes)
        start = 0
        if size > capacity:
            used = 0
            for count, index in enumerate(successes):
                needed = sum(
                    row_bytes[name] * len(range(*splits[index]))
                    for name, splits in batch.splits.items()
                )
                if used + needed > capacity and count > start:
                    yield successes[start:count]
                    start = count
                    used = 0
                used += needed
        if successes:
            yield successes[start:]

    def _write(
        self,
        processed: ProcessedBatch,
        folder: Folder,
        plan: dict[str, list[int]],
        arrays: dict[str, Array],
        begun: int,
    ) -> Packed:
        fields: dict[int, dict[str, object]] = {}  # of each success's line
        for shard, span in plan.items():
            tensors, rows = _cut(processed.batch, arrays, span)
            buffers = shards.encode(tensors, self.fingerprint)
            folder.write(shard, buffers)
            crc = shards.checksum(buffers)
            for index, input_rows in rows.items():
                fields[index] = {"shard": shard, "rows": input_rows, "crc32": crc}
        lines = []
        file_stamps = processed.file_stamps(begun)
        for outcome in processed.inputs:
            result = outcome.result
            line: dict[str, object] = {"source": outcome.name}
            line |= {"error": result} if isinstance(result, str) else fields[result]
            lines.append(json.dumps(outcome.noted(line, file_stamps)) + "\n")
        return Packed("".join(lines).encode(), tuple(plan))


class _TensorStore(NamedTuple):
    """Shards are whole before they come here and never change, so only the manifest does."""

    folder: Folder
    manifest: Manifest
    shards: set[str]

    def recover(self) -> None:
        """Do nothing, since every change is one rename."""

    def append(self, batches: list[Packed]) -> None:
        self.folder.sync()
        self.manifest.append(b"".join(batch.lines for batch in batches))
        self.shards.update(name for batch in batches for name in batch.files)

    def flush(self) -> None:
        """Do nothing, since no batch is held back."""

    def finish(self) -> None:
        """Do nothing, since the manifest is enough to read."""

    def replace(self, lines: Iterable[bytes], batches: list[Packed]) -> None:
        self.folder.sync()
        self.manifest.replace(lines)
        self.shards.update(name for batch in batches for name in batch.files)


def _cut(
    batch: Batch, arrays: dict[str, Array], span: list[int]
) -> tuple[dict[str, Array], dict[int, _Rows]]:
    """Return one shard's tensors, and the output rows that each input has in them.

    `arrays` are the batch's outputs, each [output rows, ...]. `span` has the indices of consecutive
    successes. An output that describes the whole batch becomes [1, ...], which its inputs share.
    """
    tensors = {}
    rows = {index: _Rows() for index in span}
    for name, splits in batch.splits.items():
        first_row = splits[span[0]][0]
        end_row = splits[span[-1]][1]
        tensors[name] = arrays[name][first_row:end_row]
        for index in span:
            start, stop = splits[index]
            rows[index][name] = start - first_row, stop - first_row
    for name, array in arrays.items():
        if name not in batch.splits:
            tensors[name] = array[None]
            for index in span:
                rows[index][name] = 0, 1
    return tensors, rows
