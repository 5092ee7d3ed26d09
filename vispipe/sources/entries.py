"""Turns the names of files into items for a Pipeline: opens containers and downloads URLs."""

import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.files import as_input_errors, read_all
from vispipe.base.redaction import redacted
from vispipe.sources import containers, streams
from vispipe.sources.data_sets.zip_paths import OpenZips
from vispipe.sources.remote import urls
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.selection import WHOLE, Entry, Selection, Span

MAX_AHEAD_BYTES = 256 << 20  # of the downloads that are not yet wanted
_DEFAULT_RETRY_POLICY = RetryPolicy()


def entries(
    files: Iterable[str], selection: Selection, retry_policy: RetryPolicy = _DEFAULT_RETRY_POLICY
) -> Generator[Entry, None, None]:
    """Yield the inputs in these files.

    A transient error is tried again and, if it lasts, raises UnavailableError in its place.
    """
    return fetched(listed(files, selection, retry_policy), selection, retry_policy)


def listed(
    files: Iterable[str], selection: Selection, retry_policy: RetryPolicy, span: Span = WHOLE
) -> Generator[Entry, None, None]:
    """Yield the inputs with their URLs not yet downloaded, so that passing over one is cheap."""
    no_values = dict.fromkeys(selection.keep)
    for file in files:
        if containers.is_container(file):
            yield from containers.contents(file, selection, retry_policy, span)
        else:
            yield Entry(redacted(file), file, no_values)


def fetched(
    inputs: Iterable[Entry], selection: Selection, retry_policy: RetryPolicy
) -> Generator[Entry, None, None]:
    """Yield the entries with each URL replaced by its content."""
    with closing(OpenZips()) as zips:
        for threads, group in itertools.groupby(inputs, _threads):
            if threads:
                yield from _Downloads(selection, retry_policy, zips).entries(group, threads)
            else:
                yield from group


def _threads(entry: Entry) -> int:
    """Return how many inputs like this one are downloaded at once."""
    if not (isinstance(entry.item, str) and urls.is_url(entry.item)):
        return 0
    return urls.requests_at_once(entry.item)


class _Downloads:
    """Fetches several files at once. All but the one that is wanted next share a bound in bytes."""

    def __init__(self, selection: Selection, retry_policy: RetryPolicy, zips: OpenZips) -> None:
        self.selection = selection
        self.retry_policy = retry_policy
        self.zips = zips
        self.changed = threading.Condition()
        self.has_ended = False
        # The bytes that each download holds until it is handed over, by its index and in order.
        self.held: dict[int, int] = {}

    def entries(self, inputs: Iterator[Entry], threads: int) -> Iterator[Entry]:
        started: deque[tuple[int, Entry, Future[Any]]] = deque()
        numbered = enumerate(inputs)
        with ThreadPoolExecutor(threads, thread_name_prefix="vispipe-download") as pool:
            try:
                while True:
                    for index, entry in itertools.islice(numbered, threads - len(started)):
                        with self.changed:
                            self.held[index] = 0
                        started.append((index, entry, pool.submit(self._fetch, index, entry.item)))
                    if not started:
                        return
                    index, entry, future = started.popleft()
                    item, stamp = future.result()
                    if isinstance(item, ResourceError):
                        item = self.retry_policy.give_up(entry.name, item)
                    with self.changed:
                        del self.held[index]
                        self.changed.notify_all()
                    origin = (entry.item, stamp) if stamp else None
                    yield entry._replace(item=item, fetched=origin)
            finally:
                with self.changed:
                    self.has_ended = True
                    self.changed.notify_all()

    def _fetch(self, index: int, url: str) -> tuple[Any, Stamp | None]:
        for pause in itertools.chain(self.retry_policy.pauses(), [None]):
            item, stamp = self._download(index, url)
            if not isinstance(item, ResourceError) or pause is None:
                break
            with self.changed:
                self.held[index] = 0
                if self.changed.wait_for(lambda: self.has_ended, pause):
                    break
        return item, stamp

    def _download(self, index: int, url: str) -> tuple[Any, Stamp | None]:
        """Return a URL's item and stamp, or its failure with no traceback to keep data alive."""
        try:
            with as_input_errors():
                if urls.is_in_zip(url):
                    data, stamp = self.zips.read(url)
                    self._hold(index, len(data))
                else:
                    with streams.opened(url) as file:
                        data = read_all(file, partial(self._hold, index))
                        stamp = streams.stamp_of(file)
                return self.selection.item(data, urls.plain_name(url)), stamp
        except InputError as error:
            return error.named(None), None
        except ConfigError as error:  # a table's cell may name any scheme
            return InputError(str(error)), None

    def _hold(self, index: int, size: int) -> None:
        """Count bytes that have arrived, and wait until there is room for more."""

        def may_go_on() -> bool:
            has_room = sum(self.held.values()) <= MAX_AHEAD_BYTES
            is_wanted_next = index == next(iter(self.held))
            return has_room or is_wanted_next or self.has_ended

        with self.changed:
            self.held[index] += size
            self.changed.wait_for(may_go_on)
        if self.has_ended:
            raise CancelledError
