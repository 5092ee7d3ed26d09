"""Divides the inputs among shards that never talk to one another.

Loose files are divided by their number. The containers of each kind are laid end to end by their
sizes, and that length is divided. A container in which a border falls is shared in portions.
"""

import bisect
import itertools
import operator
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError, quoted
from vispipe.base.redaction import redacted
from vispipe.sources import containers
from vispipe.sources.documents.sorting import TiffFile
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import Client
from vispipe.sources.selection import Portion

# A border moves by up to this part of a shard, if that spares a container from being read twice.
_SLACK = Fraction(1, 20)


class Shard(NamedTuple):
    """One of several parts of the inputs."""

    number: int  # from 0
    total: int

    @classmethod
    def of(cls, pair: Any) -> "Shard":
        try:
            shard = cls(*map(operator.index, pair))
        except TypeError:
            raise ConfigError(f"shard must be two whole numbers, not {quoted(pair)}") from None
        if not 0 <= shard.number < shard.total:
            raise ConfigError(f"there is no shard {shard}: those of N count from 0 to N - 1")
        return shard

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


class Division(NamedTuple):
    """All that decides what a shard has. A job stores it, since a file's size may change."""

    shard: Shard
    names: int  # a checksum of the names of all the shards' files
    sizes: tuple[int, ...]  # of the containers among those

    @classmethod
    def of(cls, shard: Shard, files: Sequence[str], client: Client) -> "Division":
        container_files = containers.among(files)
        threads = min((urls.requests_at_once(file, client) for file in container_files), default=1)
        with ThreadPoolExecutor(threads, "vispipe-search") as pool:
            sizes = tuple(pool.map(partial(_size, client), container_files))
        return cls(shard, checksum(files), sizes)

    def share(self, files: Sequence[str]) -> tuple[list[str], tuple[Portion, ...]]:
        """Return the shard's files in their order, and its portions of those that it shares."""
        number, total = self.shard
        loose = []
        sized = defaultdict[object, list[tuple[int, int]]](list)
        sizes = iter(self.sizes)
        for position, file in enumerate(files):
            if container := containers.container_of(file):
                sized[container.noun, _has_size(file)].append((position, next(sizes)))
            else:
                loose.append(position)
        taken = loose[len(loose) * number // total : len(loose) * (number + 1) // total]
        portions = []
        for alike in sized.values():
            for position, start, stop in self._overlaps(alike):
                taken.append(position)
                if stop - start < 1:
                    portions.append(Portion(files[position], start, stop, total))
        return [files[position] for position in sorted(taken)], tuple(portions)

    def _overlaps(self, alike: list[tuple[int, int]]) -> Iterator[tuple[int, Fraction, Fraction]]:
        """Yield the containers that the shard reaches, with the fractions of each that bound it.

        `alike` has the position and the size of each container of one kind.
        """
        number, total = self.shard
        offsets = list(itertools.accumulate((size for _, size in alike), initial=0))
        low = _border(offsets, number, total)
        high = _border(offsets, number + 1, total)
        for (position, size), offset in zip(alike, offsets, strict=False):
            start = max((low - offset) / size, Fraction(0))
            stop = min((high - offset) / size, Fraction(1))
            if start < stop:
                yield position, start, stop


def checksum(files: Sequence[str]) -> int:
    crc = 0
    for file in files:
        # A TIFF that gains or loses its further pages moves the borders too.
        end = b"/\0" if isinstance(file, TiffFile) else b"\0"
        crc = zlib.crc32(os.fsencode(redacted(file)) + end, crc)
    return crc


def _border(offsets: list[int], number: int, total: int) -> Fraction:
    """Return the byte at which a shard begins, given those at which the containers do."""
    length = Fraction(offsets[-1], total)
    border = length * number
    after = bisect.bisect_left(offsets, border)
    nearest = min(offsets[max(after - 1, 0) : after + 1], key=lambda offset: abs(offset - border))
    return Fraction(nearest) if abs(nearest - border) <= _SLACK * length else border


def _has_size(file: str) -> bool:
    """Return whether every shard is sure to learn the same size. A web server need not tell it."""
    return not (urls.is_web(file) or urls.is_in_zip(file))


def _size(client: Client, file: str) -> int:
    if not _has_size(file):
        return 1
    try:
        size = urls.stamp(file, False, client)[0] if urls.is_url(file) else os.stat(file).st_size
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"cannot divide the inputs into shards without the size of {file}: {cause}"
        ) from None
    return max(size, 1)
