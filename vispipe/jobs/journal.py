"""Starts or resumes a job in its folder, and commits its results.

The order of writes makes any moment safe to stop at: job.json precedes the shards, a shard is
stored before the manifest names it, and the manifest is stored before job.json says "complete".
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from vispipe.base.errors import ConfigError, InputError
from vispipe.config.model import Config
from vispipe.jobs import layout, parts, recovery
from vispipe.jobs.fingerprint import fingerprint
from vispipe.jobs.folders import Folder, Manifest
from vispipe.jobs.layout import JOB, MANIFEST, Job, Line
from vispipe.jobs.summary import Summary
from vispipe.jobs.writer import Receipt, ShardWriter
from vispipe.pipeline import Pipeline
from vispipe.plan.rules import framing_of
from vispipe.sources import containers
from vispipe.sources.selection import Selection

Mode = Literal["new", "resume", "overwrite"]
Lines = Iterable[tuple[int, Line]]  # each with the place of its file
_NAMED_CHANGES = 5
_log = logging.getLogger("vispipe")


def earlier_job(folder: Folder, mode: Mode) -> Job | None:
    """Return the job to resume, or raise ConfigError if the folder's content forbids this run."""
    try:
        sizes = folder.sizes()
    except FileNotFoundError:
        return None
    if JOB not in sizes:
        for name in sorted(sizes):
            if not name.startswith(".") and (name != MANIFEST or sizes[name]):
                raise ConfigError(
                    f"{folder.name} holds {name} but no {JOB}, so it may not be a job's output, "
                    "and neither --resume nor --overwrite will touch it; choose another folder"
                )
        return None
    job = layout.decode_job(folder.read(JOB), folder.name)
    if mode == "new":
        raise ConfigError(
            f"{folder.name} already holds a job's output; "
            "--resume continues it and --overwrite replaces it"
        )
    return job if mode == "resume" else None


@contextmanager
def opened(folder: Folder, mode: Mode, kind: type["Journal"]) -> Iterator["Journal"]:
    earlier_job(folder, "overwrite")  # locking would leave a file in a folder that is not ours
    with folder.lock() as manifest:
        journal = kind(folder, manifest, earlier_job(folder, mode))
        try:
            yield journal
        finally:
            with suppress(OSError):  # the next run sweeps them up
                folder.remove(journal.provisional)


class Journal:
    """The account of what a job has stored, kept by the run that holds its folder."""

    def __init__(self, folder: Folder, manifest: Manifest, earlier: Job | None) -> None:
        self.folder, self.manifest, self.earlier = folder, manifest, earlier
        self.summary = Summary("")
        self.shards: set[str] = set()
        self.provisional: set[str] = set()  # the shards that only a later manifest will name
        self.is_complete = False
        self.on_progress: Callable[[int], None] = lambda inputs: None
        self._kept_bytes = 0

    def begin(
        self, config: Config, files: Sequence[str], selection: Selection, size: int | None
    ) -> list[parts.Part]:
        """Return the parts that are left. Nothing changes until the job is known to be the same."""
        size = size or (self.earlier and self.earlier.batch_size) or config.input.batch_size
        self.fingerprint, self.batch_size, self.selection = fingerprint(config), size, selection
        count, is_finished = 0, False
        if earlier := self.earlier:
            self._check(earlier, config)
            count = recovery.sound_lines(self.folder)
            is_finished = bool(earlier.complete) and count >= (earlier.inputs or 0)
        lines = _noting_changes(files, parts.matched(files, self._recorded(count)))
        left = self._prepare(files, lines, is_finished)
        self.summary.resumed = self.summary.inputs
        self.summary.succeeded_earlier = self.summary.succeeded
        return left

    def _prepare(self, files: Sequence[str], lines: Lines, is_finished: bool) -> list[parts.Part]:
        """Go through the recorded lines, make the folder ready, and return the parts to do."""
        left = parts.remaining(files, lines, self.batch_size, is_finished)
        self.manifest.truncate(self._kept_bytes)
        self.sweep()  # first, since the disk may be full
        if left or not is_finished:
            self._store(None)
        return left

    def _check(self, earlier: Job, config: Config) -> None:
        if earlier.fingerprint is None:
            reason = "an older vispipe wrote it, and did not record its config"
        elif earlier.fingerprint != self.fingerprint:
            reason = "it was begun with a different config or --dtype"
        elif earlier.batch_size != self.batch_size and framing_of(config).depends_on_batch:
            reason = (
                f"its padding depends on the batch, and it had --batch-size {earlier.batch_size}"
            )
        elif earlier.column != self.selection.column:
            reason = f"it had --column {earlier.column}" if earlier.column else "it had no --column"
        elif set(earlier.keep) != set(self.selection.keep):
            keep = ",".join(earlier.keep)
            reason = f"it had --keep {keep}" if keep else "it had no --keep"
        else:
            return
        raise ConfigError(f"cannot resume {self.folder.name}: {reason}; --overwrite replaces it")

    def _recorded(self, count: int) -> Iterator[Line]:
        """Yield the manifest's first lines, and add them to the account."""
        if not count:
            return
        with self.folder.open(MANIFEST) as file:
            for text, line in layout.decode_lines(itertools.islice(file, count)):
                assert line
                if line.shard:
                    self.shards.add(line.shard)
                    self.summary.succeeded += 1
                else:
                    self.summary.add_errors([InputError(line.error or "", line.source)])
                self._kept_bytes += len(text)
                yield line

    def run(self, pipe: Pipeline, settings: parts.JobSettings, left: Sequence[parts.Part]) -> bool:
        """Do the parts in this process, and return whether it went through them all."""
        self.summary.device = pipe.device
        numbered = map(layout.shard_name, itertools.count(len(self.shards)))
        names = (name for name in numbered if name not in self.shards)  # retries leave gaps
        return ShardWriter(settings, lambda place: next(names), self.commit).run(pipe, left)

    def commit(self, receipts: list[Receipt]) -> None:
        self._append(receipts)
        for receipt in receipts:
            self.shards.update(receipt.shards)
            self.summary.succeeded += receipt.succeeded
            self.summary.add_errors(receipt.errors)
            self.summary.add_timings(receipt.timings)
        self.on_progress(self.summary.inputs)

    def _append(self, receipts: list[Receipt]) -> None:
        self.manifest.append(b"".join(receipt.lines for receipt in receipts))

    def sweep(self) -> None:
        """Remove partial files, and shards that the manifest does not name."""
        self.folder.remove(filter(layout.is_data, self.folder.sizes().keys() - self.shards))

    def end(self, is_complete: bool) -> None:
        self.manifest.flush()
        if is_complete:
            self._store(self.summary.inputs)
        self.is_complete = is_complete

    def _store(self, total: int | None) -> None:
        """Write job.json. Only a complete job has a `total` of inputs."""
        state = self.fingerprint, self.batch_size, total is not None, total
        job = Job(layout.FORMAT_VERSION, *state, self.selection.column, self.selection.keep)
        self.folder.write(JOB, [layout.encode_job(job)])
        self.folder.sync()


def _noting_changes(files: Sequence[str], lines: Lines) -> Lines:
    """Yield the lines, and then warn of the files that have changed since they succeeded."""
    changed, checked = [], None
    for place, line in lines:
        if line.stamp and line.shard and place != checked:
            checked = place
            if containers.stamp(files[place]) not in (None, line.stamp):
                changed.append(files[place])
        yield place, line
    if changed:
        names = ", ".join(changed[:_NAMED_CHANGES]) + ", ..." * (len(changed) > _NAMED_CHANGES)
        _log.warning(
            f"{len(changed):,} input file(s) have changed size or time stamp since they were "
            f"recorded: {names}; the output keeps the earlier results, unless you --overwrite it"
        )
