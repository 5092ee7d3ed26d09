"""Replaces each URL among the inputs by its content, several at a time and in order.

A URL that waits for a retry holds no thread. The inputs after it are fetched meanwhile, so the
pauses of all the dead links in that window pass at the same time.
"""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.files import as_input_errors, read_all
from vispipe.sources import streams
from vispipe.sources.data_sets.zip_paths import OpenZips
from vispipe.sources.documents import lone_images
from vispipe.sources.remote import urls
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.selection import Entry, Selection

# These bound the inputs that are fetched before they are wanted.
MAX_AHEAD_BYTES = 256 << 20
MAX_AHEAD_INPUTS = 1 << 15


def fetched(
    inputs: Iterable[Entry], selection: Selection, retry_policy: RetryPolicy
) -> Generator[Entry, None, None]:
    """Yield the entries with each URL replaced by its content."""
    remaining = iter(inputs)
    with closing(_Window(selection, retry_policy)) as window:
        for entry in remaining:
            if _is_url(entry):
                yield from window.entries(entry, remaining)
            else:
                yield entry


def _is_url(entry: Entry) -> bool:
    return isinstance(entry.content, str) and urls.is_url(entry.content)


@dataclass(eq=False, slots=True)
class _Slot:
    """An input in the window."""

    number: int
    entry: Entry
    pauses: Iterator[float]
    result: Entry | BaseException | None = None
    held_bytes: int = 0


class _Window:
    """The inputs from the one that is wanted next on. The caller's thread starts each download."""

    def __init__(self, selection: Selection, retry_policy: RetryPolicy) -> None:
        self.selection = selection
        self.retry_policy = retry_policy
        self.zips = OpenZips(selection.client)
        self.tasks = SimpleQueue[_Slot | None]()
        self.threads = 0
        self.numbers = itertools.count()
        self.changed = threading.Condition()  # it guards all that follows
        self.slots = deque[_Slot]()
        self.ready: list[tuple[int, _Slot]] = []  # a heap of those that may start, oldest first
        self.paused: list[tuple[float, int, _Slot]] = []  # a heap, by the time of their retry
        self.running: set[_Slot] = set()
        self.at_once = 1  # how many may run, going by the latest URL
        self.held_bytes = 0
        self.has_ended = False

    def entries(self, first: Entry, others: Iterator[Entry]) -> Iterator[Entry]:
        """Yield `first` and then some of the `others`, until the window is empty."""
        self._add(first)
        has_more = True
        failure = None
        while self.slots:
            with self.changed:
                self._start_downloads()
                takes_more = has_more and self._takes_more()
                if not takes_more and self.slots[0].result is None:
                    self.changed.wait(self.paused[0][0] - time.monotonic() if self.paused else None)
                    continue
            if not takes_more:
                yield self._hand_over()
                continue
            try:
                self._add(next(others))
            except StopIteration:
                has_more = False
            except Exception as error:  # the inputs before it are finished first
                has_more = False
                failure = error
        if failure:
            raise failure

    def close(self) -> None:
        with self.changed:
            self.has_ended = True
            self.changed.notify_all()
        for _ in range(self.threads):  # none is waited for, since its server may be silent
            self.tasks.put(None)
        self.zips.close()

    def _takes_more(self) -> bool:
        """Return whether to take another input. The window grows only while the caller waits."""
        is_full = self.held_bytes > MAX_AHEAD_BYTES or len(self.slots) >= MAX_AHEAD_INPUTS
        if is_full or len(self.running) >= self.at_once:
            return False
        if self.slots[0].result is None:
            return True
        return len(self.slots) <= self.at_once and _is_url(self.slots[-1].entry)

    def _add(self, entry: Entry) -> None:
        slot = _Slot(next(self.numbers), entry, self.retry_policy.pauses())
        with self.changed:
            self.slots.append(slot)
            if _is_url(entry):
                self.at_once = urls.requests_at_once(entry.content, self.selection.client)
                heapq.heappush(self.ready, (slot.number, slot))
            else:
                slot.result = entry
                self._count(slot, entry.size)

    def _start_downloads(self) -> None:
        while self.paused and self.paused[0][0] <= time.monotonic():
            heapq.heappush(self.ready, heapq.heappop(self.paused)[1:])
        while self.ready and len(self.running) < self.at_once:
            _, slot = self.ready[0]
            if self.held_bytes > MAX_AHEAD_BYTES and slot is not self.slots[0]:
                break
            heapq.heappop(self.ready)
            self.running.add(slot)
            self.tasks.put(slot)
            if self.threads < len(self.running):
                # Python would wait at its exit for a pool's threads, which may be waiting for room.
                threading.Thread(target=self._work, name="vispipe-download", daemon=True).start()
                self.threads += 1

    def _work(self) -> None:
        for slot in iter(self.tasks.get, None):
            self._try(slot)
            del slot  # an idle thread must not keep a file in memory

    def _hand_over(self) -> Entry:
        with self.changed:
            slot = self.slots.popleft()
            self.held_bytes -= slot.held_bytes
            self.changed.notify_all()
        entry = slot.result
        if isinstance(entry, BaseException):
            raise entry
        assert entry
        if isinstance(entry.content, ResourceError) and _is_url(slot.entry):
            return entry.replace(content=self.retry_policy.give_up(entry.name, entry.content))
        return entry

    def _try(self, slot: _Slot) -> None:
        """Download once. After a transient error, put a retry off."""
        result: Entry | BaseException
        try:
            result = self._download(slot)
        except InputError as error:
            result = slot.entry.replace(content=error.named(None))
        except ConfigError as error:  # a table's cell may name any scheme
            result = slot.entry.replace(content=InputError(str(error)))
        except BaseException as error:
            result = error
        is_transient = isinstance(result, Entry) and isinstance(result.content, ResourceError)
        pause = next(slot.pauses, None) if is_transient else None
        with self.changed:
            self.running.remove(slot)
            if pause is None:
                slot.result = result
            else:
                self._count(slot, -slot.held_bytes)
                heapq.heappush(self.paused, (time.monotonic() + pause, slot.number, slot))
            self.changed.notify_all()

    def _download(self, slot: _Slot) -> Entry:
        url = slot.entry.content
        with as_input_errors():
            if urls.is_in_zip(url):
                data, stamp = self.zips.read(url)
                self._hold(slot, len(data))
            else:
                with streams.opened(url, self.selection.client) as file:
                    data = read_all(file, partial(self._hold, slot))
                    stamp = streams.stamp_of(file)
            content = self.selection.item(data, urls.plain_name(url))
        entry = slot.entry.replace(content=content, fetched=(url, stamp) if stamp else None)
        return lone_images.checked(entry, self.selection)

    def _count(self, slot: _Slot, size: int) -> None:
        slot.held_bytes += size
        self.held_bytes += size

    def _hold(self, slot: _Slot, size: int) -> None:
        """Count bytes that have arrived, and wait until there is room for more."""
        with self.changed:
            self._count(slot, size)
            self.changed.wait_for(partial(self._may_go_on, slot))
        if self.has_ended:
            raise CancelledError

    def _may_go_on(self, slot: _Slot) -> bool:
        wanted = self.slots[0]
        if self.held_bytes <= MAX_AHEAD_BYTES or slot is wanted or self.has_ended:
            return True
        # If the wanted input's retry has no thread to run on, the oldest download must end first.
        is_waiting = wanted.result is None and wanted not in self.running
        is_oldest = all(slot.number <= other.number for other in self.running)
        return is_waiting and is_oldest and len(self.running) >= self.at_once
