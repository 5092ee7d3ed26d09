"""Divides a job into parts, and finds what is left of them after the lines of a manifest.

A part is one archive, or the loose files between two. Batches are counted from its start, so
they are the same in one run, in a resumed one and on a cluster.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vispipe.base.errors import ConfigError
from vispipe.config.model import Config
from vispipe.jobs.folders import Folder
from vispipe.sources.archives import is_archive
from vispipe.sources.patience import Patience


class JobSettings(NamedTuple):
    """All that a process needs to work on a part."""

    config: Config
    fingerprint: str
    folder: Folder
    batch_size: int
    max_shard_bytes: int
    stop_at_error: bool
    patience: Patience


class Part(NamedTuple):
    first: int  # its first file's place among the job's
    files: Sequence[str]
    done: Sequence[str] = ()  # its first inputs, which the manifest has already

    def split(self, size: int) -> Iterator["Part"]:
        """Yield parts of `size` files, which must be a multiple of the batch size."""
        for start in range(0, len(self.files), size):
            done = self.done if start == 0 else ()
            yield Part(self.first + start, self.files[start : start + size], done)


def divide(files: Sequence[str]) -> Iterator[Part]:
    first = 0
    for are_archives, group in itertools.groupby(files, is_archive):
        for own in ([file] for file in group) if are_archives else [list(group)]:
            yield Part(first, own)
            first += len(own)


def remaining(files: Sequence[str], sources: Iterable[str], batch_size: int) -> list[Part]:
    """Return what is left after a manifest's `sources`. No finished archive is opened again."""
    left: list[Part] = []
    recorded = iter(sources)
    source = next(recorded, None)
    for part in divide(files):
        if source is None:
            left.append(part)
        elif is_archive(part.files[0]):
            (archive,), done = part.files, []
            while source is not None and (source + "/").startswith(archive + "/"):
                done.append(source)
                source = next(recorded, None)
            if not done:
                raise changed(source, archive)
            if source is None and done[-1] != archive:  # its own failure is its last line
                left.append(part._replace(done=done))
        else:
            for count, file in enumerate(part.files):
                if source is None:
                    start = count - count % batch_size
                    left.append(
                        Part(part.first + start, part.files[start:], part.files[start:count])
                    )
                    break
                if source != file:
                    raise changed(source, file)
                source = next(recorded, None)
    if source is not None:
        raise changed(source, None)
    return left


def changed(recorded: str | None, found: str | None) -> ConfigError:
    now = "they now end" if found is None else f"there is now {found}"
    return ConfigError(
        f"cannot resume, since the inputs have changed: where the job had {recorded}, {now}; "
        "give the same inputs, or start again with --overwrite"
    )
