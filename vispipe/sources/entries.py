"""Turns the names of files into items for a Pipeline: opens archives and downloads URLs."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from vispipe.base import tensor_files
from vispipe.base.errors import InputError, ResourceError
from vispipe.base.files import as_input_errors, read_all
from vispipe.sources import archives, streams, urls
from vispipe.sources.patience import Patience

MAX_AHEAD_BYTES = 256 << 20  # of the downloads that are not yet wanted
_DOWNLOADS = 32
_SSH_DOWNLOADS = 8  # each has a connection, and OpenSSH drops some of over ten that start at once
_PATIENCE = Patience()

# An input's name, and its path, bytes or array, or else the InputError of fetching it.
Entry = tuple[str, Any]
_Convert = Callable[[bytes, str], Any]


def entries(
    files: Iterable[str], suffixes: tuple[str, ...], patience: Patience = _PATIENCE
) -> Generator[Entry, None, None]:
    """Yield the inputs in these files. `suffixes` are those of the members that count.

    A passing failure is tried again and, if it lasts, raises UnavailableError in its place.
    """

    def convert(data: bytes, name: str) -> Any:
        if suffixes != tensor_files.SUFFIXES:
            return data
        return tensor_files.from_bytes(data, archives.plain_name(name))

    for (are_archives, threads), group in itertools.groupby(files, _kind):
        names = iter(group)
        if are_archives:
            for archive in names:
                yield from _members(archive, suffixes, convert, patience)
        elif threads:
            yield from _Downloads(convert, patience).entries(names, threads)
        else:
            yield from ((name, name) for name in names)


def _kind(name: str) -> tuple[bool, int]:
    """Return whether a file is an archive, and how many like it are downloaded at once."""
    threads = _SSH_DOWNLOADS if urls.is_ssh(name) else _DOWNLOADS if urls.is_url(name) else 0
    return archives.is_archive(name), threads


def _tried(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return a function's result, or its failure with no traceback to keep the data alive."""
    try:
        with as_input_errors():
            return function(*arguments)
    except InputError as error:
        return error.named(None)


def _members(
    archive: str, suffixes: tuple[str, ...], convert: _Convert, patience: Patience
) -> Iterator[Entry]:
    """Yield an archive's inputs. After a passing failure it is read again, from the start."""
    given, last, pauses = 0, None, patience.pauses()
    while True:
        with closing(archives.members(archive, suffixes, given, last)) as members:
            for name, data in members:
                item = data if isinstance(data, InputError) else _tried(convert, data, name)
                if isinstance(item, ResourceError):
                    if (pause := next(pauses, None)) is not None:
                        break
                    item = patience.give_up(name, item)
                yield name, item
                given, last, pauses = given + 1, name, patience.pauses()
            else:
                return
        time.sleep(pause)


class _Downloads:
    """Fetches several files at once. All but the one that is wanted next share a bound in bytes."""

    def __init__(self, convert: _Convert, patience: Patience) -> None:
        self.convert, self.patience = convert, patience
        self.changed, self.has_ended = threading.Condition(), False
        self.held: dict[int, int] = {}  # bytes by turn, in order, until they are handed over

    def entries(self, names: Iterator[str], threads: int) -> Iterator[Entry]:
        started: deque[tuple[int, str, Future[Any]]] = deque()
        turns = enumerate(names)
        with ThreadPoolExecutor(threads, thread_name_prefix="vispipe-download") as pool:
            try:
                while True:
                    for turn, name in itertools.islice(turns, threads - len(started)):
                        with self.changed:
                            self.held[turn] = 0
                        started.append((turn, name, pool.submit(self._fetch, turn, name)))
                    if not started:
                        return
                    turn, name, future = started.popleft()
                    if isinstance(item := future.result(), ResourceError):
                        item = self.patience.give_up(name, item)
                    with self.changed:
                        del self.held[turn]
                        self.changed.notify_all()
                    yield name, item
            finally:
                with self.changed:
                    self.has_ended = True
                    self.changed.notify_all()

    def _fetch(self, turn: int, url: str) -> Any:
        for pause in itertools.chain(self.patience.pauses(), [None]):
            item = _tried(self._download, turn, url)
            if not isinstance(item, ResourceError) or pause is None:
                break
            with self.changed:
                self.held[turn] = 0
                if self.changed.wait_for(lambda: self.has_ended, pause):
                    break
        return item

    def _download(self, turn: int, url: str) -> Any:
        with streams.opened(url) as file:
            return self.convert(read_all(file, partial(self._hold, turn)), url)

    def _hold(self, turn: int, size: int) -> None:
        """Count bytes that have arrived, and wait until there is room for more."""

        def may_go_on() -> bool:
            has_room = sum(self.held.values()) <= MAX_AHEAD_BYTES
            return has_room or turn == next(iter(self.held)) or self.has_ended

        with self.changed:
            self.held[turn] += size
            self.changed.wait_for(may_go_on)
        if self.has_ended:
            raise CancelledError
