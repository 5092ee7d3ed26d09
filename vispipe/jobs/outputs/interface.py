"""What a job needs from each kind of output, and what passes between its workers and journal."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from vispipe.base.errors import InputError
from vispipe.base.redaction import redacted
from vispipe.jobs.storage import layout
from vispipe.jobs.storage.folders import Folder, Manifest
from vispipe.runtime.batch import Batch
from vispipe.sources import stamps
from vispipe.sources.data_sets import kept
from vispipe.sources.remote.urls import Stamp

MAX_BACKLOG_BYTES = 64 << 20


class Outcome(NamedTuple):
    """What became of one input."""

    name: str
    columns: Mapping[str, Any]  # the kept values, with Python's types
    types: Mapping[str, Any] | None  # the Arrow types of those that a table has
    result: int | str  # its index among the batch's successes, or the cause of its failure
    stamp: Stamp | None  # of its archive or table
    path: str | None  # of the local file that the Pipeline read
    fetched: tuple[str, Stamp] | None  # the URL that it came from, with its stamp

    def noted(self, line: dict[str, Any], file_stamps: Mapping[str, Stamp]) -> dict[str, Any]:
        """Add the kept values and stamps to its line, given its batch's `file_stamps`."""
        if self.columns:
            line["columns"] = kept.columns_to_json(self.columns)
        file, file_stamp = self.fetched or (self.path, None)
        if self.path:
            file_stamp = file_stamps.get(self.path)
        is_the_file = file and (file == self.name or redacted(file) == self.name)
        if stamp := file_stamp if is_the_file else self.stamp:
            line["stamp"] = stamp
        # Without its secrets, a URL leads nowhere.
        if file and file_stamp and not is_the_file and redacted(file) == file:
            line["file"] = file
            line["file_stamp"] = file_stamp
        return line


class ProcessedBatch(NamedTuple):
    """A batch from the Pipeline, and the outcomes of those of its inputs that are to be stored."""

    batch: Batch
    first: int  # the index of the first input, from the start of the first part
    inputs: list[Outcome]

    @property
    def successes(self) -> list[int]:
        """The indices of those inputs among the batch's successes. They are consecutive."""
        return [outcome.result for outcome in self.inputs if isinstance(outcome.result, int)]

    def file_stamps(self, begun: int) -> dict[str, Stamp]:
        """Return the stamps of the inputs' files, which were read after the nanosecond `begun`."""
        paths = [outcome.path for outcome in self.inputs if outcome.path]
        return stamps.after_reading(paths, begun)


class Packed(NamedTuple):
    """A batch as it leaves a worker."""

    lines: bytes  # for the manifest
    files: tuple[str, ...] = ()  # those that were written for it
    rows: Any = None  # a buffer of what the Store has yet to write, unless that waits in `files`


class Receipt(NamedTuple):
    """What the journal needs to know of a batch."""

    packed: Packed
    succeeded: int
    errors: list[InputError]
    timings: dict[str, Any]


# Takes a batch's outputs on the host, and the nanosecond after which its inputs were read.
Packer = Callable[[dict[str, Any], int], Packed]


class Store(Protocol):
    """Changes a job's shards and manifest together, in the process that holds the folder."""

    def recover(self) -> None:
        """Finish a change to which the manifest of an interrupted run was already committed."""

    def append(self, batches: list[Packed]) -> None:
        """Add some batches at the end. They may be held back for a while."""

    def flush(self) -> None:
        """Store what is held back."""

    def finish(self) -> None:
        """Leave the output readable at the end of a run, even if no input has succeeded."""

    def replace(self, lines: Iterable[bytes], batches: list[Packed]) -> None:
        """Replace the manifest by some of its lines, mixed with all those of some new batches."""


class Output(Protocol):
    """A kind of output. It pickles, so that a cluster's actors can have it."""

    @property
    def model(self) -> layout.StoredModel | None:
        """The model whose answers it holds."""

    @property
    def rewrites_shards(self) -> bool:
        """Whether a shard can lose some of its rows and keep the others."""

    def packer(
        self, processed: ProcessedBatch, folder: Folder, name: Callable[[int], str]
    ) -> Packer:
        """Return a function that packs a batch on any thread. This is called in input order.

        `name` gives a shard's name, from an index in the batch's part that no other shard has.
        """

    def store(self, folder: Folder, manifest: Manifest, shards: set[str]) -> Store:
        """Return its Store, which keeps the manifest's `shards` up to date."""


class Backlog:
    """Receipts that wait for the end of a task or a revision. Many rows wait in the folder."""

    def __init__(self, folder: Folder) -> None:
        self.receipts: list[Receipt] = []
        self._folder = folder
        self._bytes = 0

    def extend(self, receipts: list[Receipt]) -> None:
        for receipt in receipts:
            lines, _, rows = receipt.packed
            self._bytes += len(rows or b"")
            if rows is not None and self._bytes > MAX_BACKLOG_BYTES:
                name = layout.waiting_name()
                self._folder.write(name, [memoryview(rows)])
                receipt = receipt._replace(packed=Packed(lines, (name,)))
            self.receipts.append(receipt)
