"""Turns the names of files into items for a Pipeline: opens archives and downloads URLs."""

import itertools
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vispipe.base import tensor_files
from vispipe.base.errors import InputError, attempt
from vispipe.sources import archives, urls

_DOWNLOADS = 32

# An input's name, and its path, bytes or array, or else the InputError of fetching it.
Entry = tuple[str, Any]


def entries(files: Iterable[str], suffixes: tuple[str, ...]) -> Iterator[Entry]:
    """Yield the inputs in these files. `suffixes` are those of the members that count."""
    for (are_archives, are_urls), group in itertools.groupby(files, _kind):
        names = iter(group)
        found: Iterator[Entry] = ((name, name) for name in names)
        if are_archives:
            found = (member for name in names for member in archives.members(name, suffixes))
        elif are_urls:
            found = _downloads(names)
        yield from map(_as_tensor, found) if suffixes == tensor_files.SUFFIXES else found


def _kind(name: str) -> tuple[bool, bool]:
    return archives.is_archive(name), urls.is_url(name)


def _downloads(names: Iterator[str]) -> Iterator[Entry]:
    started: deque[tuple[str, Future[bytes | InputError]]] = deque()
    with ThreadPoolExecutor(_DOWNLOADS, thread_name_prefix="vispipe-download") as pool:
        while True:
            for name in itertools.islice(names, _DOWNLOADS - len(started)):
                started.append((name, pool.submit(attempt, _download, name)))
            if not started:
                return
            name, future = started.popleft()
            yield name, future.result()


def _download(url: str) -> bytes | InputError:
    try:
        with urls.open_url(url) as file, urls.as_os_errors():
            return attempt(archives.read_all, file, getattr(file, "size", None))
    except OSError as error:
        return InputError(error.strerror or str(error))


def _as_tensor(entry: Entry) -> Entry:
    """A Pipeline takes a tensor file only by its path."""
    name, item = entry
    if not isinstance(item, bytes):
        return entry
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input" + Path(archives.plain_name(name)).suffix[:16])
        path.write_bytes(item)
        return name, attempt(tensor_files.read, path)
