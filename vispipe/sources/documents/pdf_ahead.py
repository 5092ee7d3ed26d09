"""Renders the pages of PDFs before they are wanted, also those of the files that come next.

A thread waits for each busy worker, and ends when no further page may begin. So a reader that
pauses, or is dropped, leaves no thread behind.
"""

import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError, attempt
from vispipe.sources.documents import pdf_processes
from vispipe.sources.documents.local_files import LocalFile
from vispipe.sources.documents.pdf_processes import Reply, Request
from vispipe.sources.remote.client import Client

MAX_PIXELS = 1 << 28  # of a page, as of any image by default
MAX_AHEAD_PIXELS = (512 << 20) // 3
_PAGES_FOR_A_WORKER = 4
_POINTS_PER_INCH = 72
_USUAL_SQUARE_INCHES = 100  # a little more than A4 and Letter have
_readings = itertools.count(1)

Page = Array | InputError  # RGB, u8 [rows, columns, 3]


@dataclass(eq=False)
class Document:
    """One reading of a file's pages from `position` up to `stop`."""

    file: str
    position: int = 0  # the page that is wanted next
    stop: int | None = None
    count: int | None = None  # of its pages, once it has been opened
    fault: InputError | None = None  # why it cannot be opened
    local: LocalFile | None = None
    reading: int = field(default_factory=_readings.__next__)
    offset: int = 0  # makes a page's number its place among the pages of all the documents
    begun: int = 0  # the pages before this one have begun, apart from those in `again`
    again: list[tuple[int, int]] = field(default_factory=list)  # a heap of pages and their pixels
    done: dict[int, Page] = field(default_factory=dict)
    last_pixels: int = 0  # of the page that was measured last
    threads: int = 0  # that work on it

    @property
    def end(self) -> int:
        count = self.count or 0
        return count if self.stop is None else min(self.stop, count)

    @property
    def has_pages_to_begin(self) -> bool:
        return bool(self.again) or self.begun < self.end

    @property
    def is_finished(self) -> bool:
        return self.count is not None and self.position >= self.end


class _Task(NamedTuple):
    document: Document
    page: int | None = None  # with none, the file is only to be opened
    room: int = 0  # the pixels that are set aside for it


class PagesAhead:
    """The pages that one reader takes next. It expects the `files` whole, and in this order."""

    def __init__(self, dpi: float, client: Client, files: Iterable[str] = ()) -> None:
        self._dpi = dpi
        self._client = client
        self._following = dict(itertools.pairwise(files))
        self._window: _Window | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PagesAhead, (self._dpi, self._client)  # an actor's next file may be any

    @contextmanager
    def opened(
        self, file: str, start: int, stop: int | None
    ) -> Iterator[tuple[Document, Iterator[Page]]]:
        """Give a document once it has its `count` or its `fault`, and its pages in the span."""
        window, self._window = self._window, None
        if not (window and (start, stop) == (0, None) and window.moves_on_to(file)):
            if window:
                window.is_dropped = True
            window = _Window(Document(file, start, stop), self._following, self._dpi, self._client)
        document = window.head
        try:
            window.wait_until_open()
            yield document, (window.take() for _ in range(start, document.end))
        finally:
            # The garbage collector may get here on any thread, so this takes no lock.
            window.is_dropped = not document.is_finished
            if document.is_finished:
                self._window = window


class _Window:
    """The pages from the one that is wanted next on, in the head and in the documents after it."""

    def __init__(
        self, head: Document, following: Mapping[str, str], dpi: float, client: Client
    ) -> None:
        self.is_dropped = False
        self._following = following
        self._dpi = dpi
        self._client = client
        self._pool = pdf_processes.pool()
        self._changed = threading.Condition()  # it guards all that follows, and the documents
        self.head = head  # the one that is being read
        head.offset = -head.position
        head.begun = head.position
        self._later = deque[Document]()
        self._unplaced = deque([head])  # from the first that is not open on, in order
        self._active: list[Document] = []  # the placed ones with pages that have not begun
        self._end = 0  # the place after those of the placed documents
        self._held_pixels = 0  # of the pages that have begun and have not been taken
        self._last_count = 0  # the pages of the document that was opened last
        self._usual_pixels = min(math.ceil(_USUAL_SQUARE_INCHES * dpi**2), MAX_PIXELS)
        self._threads = 0
        self._failure: BaseException | None = None

    def moves_on_to(self, file: str) -> bool:
        """Make the next document the head, if it is this file."""
        if self._pool is not pdf_processes.pool():
            return False
        with self._changed:
            if not self._later or self._later[0].file != file:
                return False
            self.head = self._later.popleft()
            return True

    def wait_until_open(self) -> None:
        with self._changed:
            while self.head.count is None:
                self._wait()

    def take(self) -> Page:
        if self._pool is not pdf_processes.pool():
            raise Error("reading a PDF cannot go on after a fork; call `read` in the child")
        head = self.head
        with self._changed:
            while head.position not in head.done:
                self._wait()
            page = head.done.pop(head.position)
            head.position += 1
            self._held_pixels -= _pixels_in(page)
            self._start_threads()
        return page

    def _wait(self) -> None:
        if self._failure:
            raise self._failure
        self._start_threads()
        self._changed.wait()

    def _start_threads(self) -> None:
        while self._threads < self._pool.size and (task := self._begin(None)):
            self._threads += 1
            threading.Thread(
                target=self._work, args=[task], name="vispipe-pdf", daemon=True
            ).start()

    def _begin(self, last: Document | None) -> _Task | None:
        """Take the next task, if any may begin.

        A worker that joins a document must open it and load its fonts. So it stays with its `last`
        one, and else prefers one that no other has.
        """
        if self.is_dropped or self._failure:
            return None
        head = self.head
        limit = head.offset + head.position + _PAGES_FOR_A_WORKER * self._pool.size
        task = self._next_page(last, limit) if last and last in self._active else None
        lone = (self._next_page(each, limit) for each in self._active if not each.threads)
        task = task or next(filter(None, lone), None) or self._next_file(limit)
        task = task or next(filter(None, (self._next_page(x, limit) for x in self._active)), None)
        if task is None:
            return None
        document = task.document
        document.threads += 1
        self._held_pixels += task.room
        if task.page is not None:
            if document.again:
                heapq.heappop(document.again)
            else:
                document.begun += 1
            if document.count is not None and not document.has_pages_to_begin:
                self._active.remove(document)
        return task

    def _next_page(self, document: Document, limit: int) -> _Task | None:
        """Return an active document's next page, if its place is below `limit` and it has room."""
        guess = document.begun, max(document.last_pixels, self._usual_pixels)
        page, room = document.again[0] if document.again else guess
        is_wanted = document is self.head and page == document.position
        fits = document.offset + page < limit and self._held_pixels + room <= MAX_AHEAD_PIXELS
        return _Task(document, page, room) if is_wanted or fits else None

    def _next_file(self, limit: int) -> _Task | None:
        if self.head.count is None and not self.head.threads:
            return _Task(self.head)
        file = self._following.get((self._later[-1] if self._later else self.head).file)
        if file is None or self._end + len(self._unplaced) >= limit:
            return None
        document = Document(file)
        self._later.append(document)
        self._unplaced.append(document)
        # Files tend to be alike, and one request is enough for a file of one page. Half of the
        # memory stays free, in case an earlier file turns out to be long.
        fits = 2 * (self._held_pixels + self._usual_pixels) <= MAX_AHEAD_PIXELS
        if self._last_count == 1 and fits:
            return _Task(document, 0, self._usual_pixels)
        return _Task(document)

    def _work(self, first: _Task) -> None:
        task: _Task | None = first
        try:
            while task:
                reply = attempt(self._ask, task)
                count = self._count(task, reply) if task.document.count is None else None
                with self._changed:
                    self._record(task, count, reply)
                    del reply  # the reader may let go of the page before the next one is done
                    if task.document is self.head:
                        self._changed.notify()
                    task = self._begin(task.document)
                    if task:
                        self._start_threads()
                    else:
                        self._threads -= 1
        except BaseException as error:  # the reader raises it
            with self._changed:
                self._failure = error
                self._changed.notify()

    def _ask(self, task: _Task) -> Reply:
        document = task.document
        local = document.local = document.local or LocalFile(document.file, self._client)
        scale = self._dpi / _POINTS_PER_INCH
        return self._pool.ask(
            Request(local.path, local.own_stamp, document.reading, task.page, scale, task.room)
        )

    def _count(self, task: _Task, reply: Reply | InputError) -> int | InputError:
        """Return the pages of the file that a task was to open, or why it cannot be opened."""
        may_be_the_page = task.page is not None and task.document.local is not None
        if isinstance(reply, InputError) and may_be_the_page:
            reply = attempt(self._ask, _Task(task.document))
        return reply if isinstance(reply, InputError) else reply.pages

    def _record(
        self, task: _Task, count: int | InputError | None, reply: Reply | InputError
    ) -> None:
        document = task.document
        document.threads -= 1
        self._held_pixels -= task.room
        if count is not None:
            document.fault = count if isinstance(count, InputError) else None
            document.count = self._last_count = 0 if isinstance(count, InputError) else count
            self._place()
        if task.page is not None and task.page < document.end:
            self._record_page(document, task.page, reply)

    def _record_page(self, document: Document, number: int, reply: Reply | InputError) -> None:
        page = reply if isinstance(reply, InputError) else self._too_large(reply) or reply.pixels
        if isinstance(reply, Reply) and not isinstance(page, InputError):
            document.last_pixels = math.prod(reply.size)
        if page is not None:
            document.done[number] = page
            self._held_pixels += _pixels_in(page)
            return
        heapq.heappush(document.again, (number, document.last_pixels))
        if document not in self._active and document not in self._unplaced:
            self._active.append(document)
            self._active.sort(key=lambda each: each.offset + each.position)

    def _place(self) -> None:
        """Give the pages their places, up to the first document whose length is not known."""
        while self._unplaced and self._unplaced[0].count is not None:
            document = self._unplaced.popleft()
            document.offset = self._end - document.position
            self._end += max(document.end - document.position, 1)
            if document.has_pages_to_begin:
                self._active.append(document)

    def _too_large(self, reply: Reply) -> InputError | None:
        rows, columns = reply.size
        if 0 < rows * columns <= MAX_PIXELS:
            return None
        return InputError(
            f"the page has {columns:,} x {rows:,} pixels at {self._dpi:g} dpi; "
            f"the limit is {MAX_PIXELS:,}"
        )


def _pixels_in(page: Page) -> int:
    return 0 if isinstance(page, InputError) else page.size // 3
