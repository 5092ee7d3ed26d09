"""One run of a job: it takes the folder, deals with what is there, and does what is left."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from vispipe.base.errors import Error
from vispipe.jobs.cluster import Cluster
from vispipe.jobs.journal import Journal, Mode, earlier_job
from vispipe.jobs.parts import JobSettings, Part
from vispipe.jobs.rerun import overwrite
from vispipe.jobs.rerun.repair import Repair
from vispipe.jobs.rerun.retry import Retry
from vispipe.jobs.storage.folders import Manifest
from vispipe.pipeline import Pipeline


class Run(NamedTuple):
    """A run that holds its folder's lock."""

    settings: JobSettings
    manifest: Manifest
    files: Sequence[str]
    pipe: Pipeline
    cluster: Cluster | None
    on_progress: Callable[[int], None]

    def do(self, mode: Mode) -> Journal:
        """Do the work, and return its journal."""
        settings = self.settings
        repair = None
        earlier = earlier_job(settings.folder, mode, settings.shard)
        if mode == "overwrite":
            overwrite.check(self.pipe, settings, self.files)
        elif mode == "resume" and earlier:
            uncounted = settings.selection.uncounted
            repair_settings = settings._replace(stop_at_error=False, selection=uncounted)
            repair = Repair(repair_settings, self.manifest, earlier)
            self._finish(repair, repair.begin(self.files))
            earlier = earlier_job(settings.folder, mode, settings.shard)
        journal_class = Retry if mode == "retry" else Journal
        journal = journal_class(settings, self.manifest, earlier)
        left = journal.begin(self.files)
        if repair:
            journal.summary.add_redone(repair.summary)
        self._finish(journal, left)
        return journal

    def _finish(self, journal: Journal, parts: list[Part]) -> None:
        journal.on_progress = self.on_progress
        self.on_progress(journal.summary.inputs)
        try:
            if self.cluster:
                is_through = self.cluster.run(journal, journal.settings, parts)
            else:
                is_through = journal.run(self.pipe, parts)
            journal.end(is_through)
        except BaseException:
            with suppress(OSError, Error):  # the first failure is the one to report
                journal.store.flush()
            raise
        finally:
            with suppress(OSError):  # the next run sweeps them up
                journal.folder.remove(journal.provisional)
