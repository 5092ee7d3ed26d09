"""Renders the pages of PDFs before they are wanted, also those of the files that come next.

A thread waits for each busy worker, and ends when no further page may begin. So a reader that
pauses, or is dropped, leaves no thread behind.
"""

import itertools
import math
import os
import threading
import uuid
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError, attempt
from vispipe.sources.documents import pdf_processes
from vispipe.sources.documents.local_files import LocalFile
from vispipe.sources.documents.pdf_processes import Reply, Request
from vispipe.sources.remote.client import Client

POINTS_PER_INCH = 72
MAX_PIXELS = 1 << 28  # of a page, as of any image by default
MAX_AHEAD_PIXELS = (512 << 20) // 3
_PAGES_FOR_A_WORKER = 4
_USUAL_SQUARE_INCHES = 100  # a little more than A4 and Letter have


@dataclass(eq=False)
class _Page:
    room: int  # the pixels that are set aside for it once it has begun
    has_begun: bool = False
    result: Array | InputError | None = None


@dataclass(eq=False)
class Document:
    """One reading of a file's pages from `position` up to `stop`."""

    file: str
    position: int = 0  # the page that is wanted next
    stop: int | None = None
    count: int | None = None  # of its pages, once it has been opened
    fault: InputError | None = None  # why it cannot be opened
    local: LocalFile | None = None
    pages: dict[int, _Page] = field(default_factory=dict)
    room: int = 0  # the pixels of the page that was measured last
    threads: int = 0  # that work on it
    is_dropped: bool = False
    reading: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def left(self) -> range:
        count = self.count or 0
        return range(self.position, count if self.stop is None else min(self.stop, count))


_Task = tuple[Document, int | None]  # a page to render, or else the file is to be opened


class PagesAhead:
    """The pages that one reader takes next. It expects the `files` whole, and in this order."""

    def __init__(self, dpi: float, client: Client, files: Iterable[str] = ()) -> None:
        self._dpi = dpi
        self._client = client
        self._following = dict(itertools.pairwise(files))
        self._changed = threading.Condition()  # it guards all that follows, and the documents
        self._documents: list[Document] = []  # the first is being read
        self._threads = 0
        self._failure: BaseException | None = None
        self._process: int | None = None  # that has begun to read

    def __reduce__(self) -> tuple[Any, ...]:
        return PagesAhead, (self._dpi, self._client)  # an actor's next file may be any

    @contextmanager
    def opened(self, file: str, start: int, stop: int | None) -> Iterator[Document]:
        """Give a document once it has its `count` or its `fault`."""
        self._check_process()
        with self._changed:
            names = [document.file for document in self._documents]
            del self._documents[: names.index(file) if file in names else len(names)]
            if not self._documents or self._documents[0].is_dropped or start or stop is not None:
                self._documents = [Document(file, start, stop)]
            document = self._documents[0]
        try:
            with self._changed:
                while document.count is None:
                    self._wait()
            yield document
        finally:
            # The garbage collector may get here on any thread, and within the lock.
            document.is_dropped = True

    def pages(self, document: Document) -> Generator[Array | InputError, None, None]:
        """Yield the pages of the opened document as RGB, u8 [rows, columns, 3], or their errors."""
        for number in document.left:
            self._check_process()
            with self._changed:
                while number not in document.pages or document.pages[number].result is None:
                    self._wait()
                result = document.pages.pop(number).result
                document.position += 1
                self._start_threads()
            assert result is not None
            yield result

    def _check_process(self) -> None:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise Error("reading a PDF cannot go on after a fork; call `read` in the child")

    def _wait(self) -> None:
        if self._failure:
            raise self._failure
        self._start_threads()
        self._changed.wait()

    def _start_threads(self) -> None:
        while self._threads < pdf_processes.pool().size and (task := self._begin(None)):
            threading.Thread(target=self._work, args=task, name="vispipe-pdf", daemon=True).start()
            self._threads += 1

    def _begin(self, last: Document | None) -> _Task | None:
        """Take a task. Each worker that joins a document must open it and load its fonts."""

        def cost(task: _Task) -> int:
            return 0 if task[0] is last else 2 if task[0].threads else 1

        task = min(self._possible(), key=cost, default=None)
        if task:
            document, number = task
            document.threads += 1
            if number is not None:
                document.pages.setdefault(number, _Page(self._room(document))).has_begun = True
        return task

    def _possible(self) -> Iterator[_Task]:
        """Yield each document's first task that lies within the limits on reading ahead."""
        documents = self._documents
        if self._failure or (documents[0].is_dropped and documents[0].left):
            return
        places = _PAGES_FOR_A_WORKER * pdf_processes.pool().size
        begun = (page for each in documents for page in each.pages.values() if page.has_begun)
        free = MAX_AHEAD_PIXELS - sum(page.room for page in begun)
        is_next = True  # nothing comes before this, so it may begin whatever its size
        has_gap = False  # an earlier document is not yet open, and may take all the places
        for document in self._expected():
            if document.count is None:
                if not document.threads:
                    yield document, None
                    return
                has_gap = True
                is_next = False
            for number in () if has_gap else document.left[:places]:
                page = document.pages.get(number)
                if not (page and page.has_begun):
                    if is_next or (page.room if page else self._room(document)) <= free:
                        yield document, number
                    is_next = False
                    break
                is_next = False
            places -= max(len(document.left), 1)
            if places <= 0:
                return

    def _expected(self) -> Iterator[Document]:
        """Yield the documents from the one that is being read on, and add further ones."""
        yield from self._documents
        while file := self._following.get(self._documents[-1].file):
            self._documents.append(Document(file))
            yield self._documents[-1]

    def _room(self, document: Document) -> int:
        return max(document.room, math.ceil(_USUAL_SQUARE_INCHES * self._dpi**2))

    def _work(self, document: Document, number: int | None) -> None:
        task: _Task | None = document, number
        try:
            while task:
                document, number = task
                reply = attempt(self._ask, document, number)
                with self._changed:
                    self._record(document, number, reply)
                    del reply  # the reader may let go of the page before the next one is done
                    task = self._begin(document)
                    self._threads -= task is None
                    self._start_threads()
                    self._changed.notify_all()
        except BaseException as error:  # the reader raises it
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _ask(self, document: Document, number: int | None) -> Reply:
        local = document.local = document.local or LocalFile(document.file, self._client)
        request = Request(local.path, local.own_stamp, document.reading)
        if number is not None:
            room = min(document.pages[number].room, MAX_PIXELS)
            request = request._replace(page=number, scale=self._dpi / POINTS_PER_INCH, room=room)
        return pdf_processes.pool().ask(request)

    def _record(self, document: Document, number: int | None, reply: Reply | InputError) -> None:
        document.threads -= 1
        if number is None:
            document.fault = reply if isinstance(reply, InputError) else None
            document.count = 0 if isinstance(reply, InputError) else reply.pages
            return
        page = document.pages[number]
        if isinstance(reply, InputError):
            page.result = reply
            return
        rows, columns = reply.size
        if not 0 < rows * columns <= MAX_PIXELS:
            page.result = InputError(
                f"the page has {columns:,} x {rows:,} pixels at {self._dpi:g} dpi; "
                f"the limit is {MAX_PIXELS:,}"
            )
            return
        page.room = document.room = rows * columns
        page.result = reply.pixels
        page.has_begun = reply.pixels is not None  # if not, it begins again with enough room
