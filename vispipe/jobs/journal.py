"""Starts or resumes a job in its folder, and commits its results.

The order of writes makes any moment safe to stop at: job.json precedes the shards, a shard is
stored before the manifest names it, and the manifest is stored before job.json says "complete".
"""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from vispipe.base.errors import ConfigError, InputError
from vispipe.base.redaction import redacted
from vispipe.jobs import parts
from vispipe.jobs.outputs.interface import Backlog, Receipt
from vispipe.jobs.parts import JobSettings, Lines
from vispipe.jobs.rerun import models, old_lines, recovery
from vispipe.jobs.storage import layout
from vispipe.jobs.storage.folders import Folder, Manifest
from vispipe.jobs.storage.layout import JOB, MANIFEST, Job, Line
from vispipe.jobs.summary import Summary
from vispipe.jobs.writer import BatchWriter
from vispipe.pipeline import Pipeline
from vispipe.plan.rules import collation_of
from vispipe.sources import containers
from vispipe.sources.kinds import SEARCH_VERSION
from vispipe.sources.sharding import Shard

Mode = Literal["new", "resume", "retry", "overwrite"]
# A cluster names shards by the indices of files. No job has this many, so a revision starts here.
_FIRST_REVISED = 10**9


def earlier_job(folder: Folder, mode: Mode, shard: Shard | None) -> Job | None:
    """Return the job to resume, or raise ConfigError if the folder's content forbids this run."""
    try:
        sizes = folder.sizes()
    except FileNotFoundError:
        return None
    if JOB not in sizes:
        for name in sorted(sizes):
            is_empty_manifest = name == MANIFEST and not sizes[name]  # taking the lock makes one
            if not name.startswith(".") and not is_empty_manifest:
                raise ConfigError(
                    f"{folder.name} holds {name} but no {JOB}, so it may not be a job's output, "
                    "and neither --resume nor --overwrite will touch it; choose another folder"
                )
        return None
    job = layout.decode_job(folder.read(JOB), folder.name)
    stored_shard = job.division.shard if job.division else None
    # Workers that all pass --overwrite would otherwise delete one another's results.
    are_of_one_job = stored_shard and shard and stored_shard.total == shard.total
    if stored_shard != shard and (mode != "overwrite" or are_of_one_job):
        stored = f"shard {stored_shard}" if stored_shard else "a job with no --shard"
        given = f"shard {shard}" if shard else "no --shard"
        raise ConfigError(
            f"{folder.name} holds {stored}, and this run has {given}; "
            "each shard needs a folder of its own"
        )
    if mode == "new":
        raise ConfigError(
            f"{folder.name} already holds a job's output; "
            "--resume continues it and --overwrite replaces it"
        )
    return None if mode == "overwrite" else job


def locked(folder: Folder) -> AbstractContextManager[Manifest]:
    # Locking would leave a file in a folder that is not ours.
    earlier_job(folder, "overwrite", None)
    return folder.lock()


class Journal:
    """The record of what a job has stored, kept by the run that holds its folder."""

    def __init__(self, settings: JobSettings, manifest: Manifest, earlier: Job | None) -> None:
        self.settings = settings
        self.folder = settings.folder
        self.manifest = manifest
        self.earlier = earlier
        self.summary = Summary("")
        self.shards: set[str] = set()
        self.store = settings.output.store(self.folder, manifest, self.shards)
        self.checksums: dict[str, int | None] = {}  # of the shards of earlier runs
        self.provisional: set[str] = set()  # the shards that only a later manifest will name
        self.out_of_reach: list[str] = []  # the archives and tables that could not be opened
        self.is_through = False  # whether every input has been tried
        self.on_progress: Callable[[int], None] = lambda inputs: None
        self._may_lack_containers = settings.retry_policy.skips
        self._kept_lines = 0  # of the earlier run's manifest
        self._kept_bytes = 0
        self._has_secrets = False

    @property
    def is_complete(self) -> bool:
        return self.is_through and (self._may_lack_containers or not self.out_of_reach)

    def begin(self, files: Sequence[str]) -> list[parts.Part]:
        """Return the parts that are left. Nothing changes until the job is known to be the same."""
        self._containers = set(containers.among(files))
        self._container_names = set(map(redacted, self._containers))
        self._loose_inputs = None if self._containers else len(files)
        is_finished = False
        if earlier := self.earlier:
            self._check(earlier)
        self.store.recover()
        if earlier:
            self._kept_lines = recovery.valid_lines(self.folder)
            is_finished = earlier.inputs is not None and self._kept_lines >= earlier.inputs
        left = self._prepare(
            files, parts.matched(files, self._recorded(), self.settings.shared_files), is_finished
        )
        self.summary.resumed = self.summary.inputs
        self.summary.succeeded_earlier = self.summary.succeeded
        return left

    def _prepare(self, files: Sequence[str], lines: Lines, is_finished: bool) -> list[parts.Part]:
        """Go through the recorded lines, make the folder ready, and return the parts to do."""
        left = parts.remaining(files, lines, self.settings.batch_size, is_finished)
        self.manifest.truncate(self._kept_bytes)
        self.sweep()  # first, since the disk may be full
        if left or not is_finished:
            self._store(None)
        elif self.earlier and self.earlier.complete:
            self._may_lack_containers = True
        return left

    def _check(self, earlier: Job) -> None:
        settings = self.settings
        selection = settings.selection
        is_padded = collation_of(settings.config).depends_on_batch
        if earlier.search_version > SEARCH_VERSION:
            reason = "a newer vispipe began it"
        elif difference := models.difference(earlier.model, settings.output.model):
            reason = difference
        elif earlier.fingerprint != settings.fingerprint and earlier.model:
            reason = "it was begun with different preprocessing"
        elif earlier.fingerprint != settings.fingerprint:
            reason = "it was begun with a different config or --dtype"
        elif earlier.batch_size != settings.batch_size and is_padded:
            reason = (
                f"its padding depends on the batch, and it had --batch-size {earlier.batch_size}"
            )
        elif selection.paging and (conflict := selection.paging.conflict(earlier.paging)):
            reason = conflict
        elif earlier.column != selection.column:
            reason = f"it had --column {earlier.column}" if earlier.column else "it had no --column"
        elif set(earlier.keep) != set(selection.keep):
            keep = ",".join(earlier.keep)
            reason = f"it had --keep {keep}" if keep else "it had no --keep"
        else:
            return
        raise ConfigError(f"cannot resume {self.folder.name}: {reason}; --overwrite replaces it")

    def _stored_lines(self) -> Iterator[tuple[bytes, Line]]:
        """Yield the text and the meaning of the manifest's valid lines, with no secrets."""
        if not self._kept_lines:
            return
        with self.folder.open(MANIFEST) as file:
            for text, line in layout.decode_lines(itertools.islice(file, self._kept_lines)):
                assert line
                public = text
                if self.settings.selection.version == 1:
                    public, line = old_lines.without_secrets(text, line, self._containers)
                self._has_secrets |= public != text
                yield public, line

    def _recorded(self) -> Iterator[Line]:
        """Yield the manifest's valid lines, and count them in the summary."""
        for text, line in self._stored_lines():
            if line.shard:
                self.shards.add(line.shard)
                self.checksums[line.shard] = line.crc32
                self.summary.succeeded += 1
            else:
                self._add_errors([InputError(line.error or "", line.source)])
            self._kept_bytes += len(text)
            yield line

    def _add_errors(self, errors: list[InputError]) -> None:
        self.summary.add_errors(errors)
        for error in errors:
            if error.source in self._container_names and containers.is_out_of_reach(error.cause):
                self.out_of_reach.append(error.source)

    def run(self, pipe: Pipeline, left: Sequence[parts.Part]) -> bool:
        """Do the parts in this process, and return whether it went through them all."""
        self.summary.device = pipe.device
        numbered = map(layout.shard_name, itertools.count(len(self.shards)))
        names = (name for name in numbered if name not in self.shards)  # retries leave gaps
        return BatchWriter(self.settings, lambda input_index: next(names), self.commit).run(
            pipe, left
        )

    def commit(self, receipts: list[Receipt]) -> None:
        self._append(receipts)
        for receipt in receipts:
            self.summary.succeeded += receipt.succeeded
            self._add_errors(receipt.errors)
            self.summary.add_timings(receipt.timings)
        self.on_progress(self.summary.inputs)

    def _append(self, receipts: list[Receipt]) -> None:
        self.store.append([receipt.packed for receipt in receipts])

    def sweep(self) -> None:
        """Remove partial files, and shards that the manifest does not name."""
        self.store.flush()
        unnamed = self.folder.sizes().keys() - self.shards - self.provisional
        self.folder.remove(filter(layout.is_data, unnamed))

    def end(self, is_through: bool) -> None:
        self.store.flush()
        self.store.finish()
        self.manifest.flush()
        # The input at which a job stops may be its last.
        self.is_through = is_through or self.summary.inputs == self._loose_inputs
        if self.is_through:
            self._store(self.summary.inputs)

    def _store(self, total: int | None) -> None:
        """Write job.json. Only a job that has gone through all its inputs has a `total`."""
        settings = self.settings
        model = settings.output.model
        job = Job(
            model=model,
            format_version=layout.RESULTS_FORMAT_VERSION if model else layout.FORMAT_VERSION,
            fingerprint=settings.fingerprint,
            batch_size=settings.batch_size,
            complete=total is not None and self.is_complete,
            inputs=total,
            column=settings.selection.column,
            keep=settings.selection.keep,
            search_version=settings.selection.version,
            shard=layout.StoredShard.of(settings.division) if settings.division else None,
            paging=settings.selection.paging.record() if settings.selection.paging else {},
        )
        self.folder.write(JOB, [layout.encode_job(job)])
        self.folder.sync()


class Revision(Journal):
    """The journal of a run that gives some recorded inputs new outcomes.

    Their shards are stored beside the others, and then a new manifest replaces the old one
    atomically. Until then the output is what it was, so any moment is safe to stop at.
    """

    def __init__(self, settings: JobSettings, manifest: Manifest, earlier: Job | None) -> None:
        super().__init__(settings, manifest, earlier)
        self._new: deque[bytes] = deque()
        self._backlog = Backlog(self.folder)

    def _first_free_index(self) -> int:
        """Return a `Part.first` from which a cluster makes shard names that are not in use."""
        used = [int(re.split("[-._]", name)[1]) for name in self.shards]
        return max(_FIRST_REVISED, max(used, default=0) + 1)

    def _append(self, receipts: list[Receipt]) -> None:
        self._backlog.extend(receipts)
        for receipt in self._backlog.receipts[len(self._backlog.receipts) - len(receipts) :]:
            self._new += receipt.packed.lines.splitlines(keepends=True)
            self.provisional.update(receipt.packed.files)

    def _replace_manifest(self, lines: Iterable[bytes], total: int | None) -> None:
        """Store the new lines, of which there are `total` if they make a finished job."""
        if total is None or total < self._kept_lines:  # a reader would take fewer lines for a loss
            self._store(total)
        self.provisional.clear()
        self.store.replace(lines, [receipt.packed for receipt in self._backlog.receipts])
        self._store(total)
