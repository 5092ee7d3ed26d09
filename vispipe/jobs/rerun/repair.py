"""Does a job's stale batches again before it is resumed, and replaces their manifest lines."""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter

from vispipe.base.errors import ConfigError
from vispipe.base.redaction import redacted
from vispipe.jobs.journal import Revision
from vispipe.jobs.parts import Lines, Part
from vispipe.jobs.rerun import audit
from vispipe.jobs.summary import Summary
from vispipe.sources import containers
from vispipe.sources.selection import Entry


class Repair(Revision):
    """The journal of a repair. Its summary counts only what is done again."""

    def _prepare(self, files: Sequence[str], lines: Lines, is_finished: bool) -> list[Part]:
        self._batches = audit.audited(self.settings, files, lines)
        # What is stale at the end is left to the resumed job, which stores its progress as it goes.
        self._is_cut = bool(self._batches) and self._batches[-1].is_stale
        while self._batches and self._batches[-1].is_stale:
            self._batches.pop()
        self._is_finished = is_finished and not self._is_cut
        self.summary = Summary("")
        self._stale = [batch for batch in self._batches if batch.is_stale]
        if self._stale:
            self.sweep()
        return list(self._parts())

    def _parts(self) -> Iterator[Part]:
        first = self._first_free_index()
        size = self.settings.batch_size
        for _, group in itertools.groupby(self._stale, attrgetter("part.first")):
            batches = list(group)
            files = batches[0].part.files
            if batches[0].part.is_loose:
                chosen: list[str] = []
                for batch in batches:
                    chosen += files[batch.start : batch.start + batch.count]
                part = Part(first, chosen)
            elif batches[0].is_replaced:
                part = Part(first, files)
            else:
                stop = batches[-1].start + batches[-1].count
                numbers = {batch.start // size for batch in batches}
                part = Part(first, files, sieve=partial(_in_batches, numbers, size, stop))
            yield part
            first += len(part.files)

    def end(self, is_through: bool) -> None:
        if not (self._stale or self._is_cut or self._has_secrets):
            return
        kept = sum(batch.count for batch in self._batches if not batch.is_stale)
        total = kept + len(self._new) if self._is_finished else None
        # Whether it is complete stays as it was, until the resumed job has counted again.
        self.is_through = bool(self.earlier and self.earlier.complete)
        self._may_lack_containers = True
        self._replace_manifest(self._merged(), total)

    def _merged(self) -> Iterator[bytes]:
        old = self._stored_lines()
        new = self._new
        for batch in self._batches:
            recorded = list(itertools.islice(old, batch.count))
            if not batch.is_stale:
                yield from (text for text, _ in recorded)
            elif batch.is_replaced:
                for file in batch.part.files:
                    yield from self._new_lines_of(file)
            else:
                for _, line in recorded:
                    if not new or json.loads(new[0])["source"] != line.source:
                        raise ConfigError(
                            f"cannot resume, since {line.source} has to be done again and is no "
                            "longer in its place; the output is as it was"
                        )
                    yield new.popleft()

    def _new_lines_of(self, file: str) -> Iterator[bytes]:
        new = self._new
        if not containers.is_container(file):
            yield new.popleft()
            return
        while new and containers.holds(redacted(file), json.loads(new[0])["source"]):
            yield new.popleft()


def _in_batches(
    numbers: set[int], size: int, stop: int, inputs: Iterator[Entry]
) -> Iterator[Entry]:
    """Yield the inputs of the batches with these numbers, which end before the index `stop`."""
    for index, entry in enumerate(itertools.islice(inputs, stop)):
        if index // size in numbers:
            yield entry
