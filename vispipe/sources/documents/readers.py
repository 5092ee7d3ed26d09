"""Reads the pages of PDFs and TIFFs and the frames of videos, for their rows of `CONTAINERS`."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError, InputError, ResourceError, attempt
from vispipe.base.redaction import redacted
from vispipe.sources.documents import paging
from vispipe.sources.documents.contents import Content
from vispipe.sources.documents.local_files import LocalFile
from vispipe.sources.documents.pdf_ahead import PagesAhead
from vispipe.sources.frames import FrameChoice, FrameList
from vispipe.sources.remote import urls
from vispipe.sources.remote.urls import Stamp
from vispipe.sources.selection import Entry, Index, Selection

# An input's number, its content, and the columns that it has of its own.
_Page = tuple[int, Any, dict[str, Any]]
_Pages = Generator[_Page, None, None]


class _Opened(NamedTuple):
    """A file of which the inputs in some span are being read."""

    stamp: Stamp | None
    total: int  # of all its inputs
    pages: Iterator[_Page]
    damage: InputError | None = None  # what follows its last input


@dataclass(frozen=True)
class Reader:
    """One kind of file. `opened` takes it, the selection, and the start and stop of its inputs."""

    opened: Callable[[str, Selection, int, int | None], AbstractContextManager[_Opened]]

    def index(self, file: str, selection: Selection) -> Index:
        try:
            with self.opened(file, selection, 0, 0) as opened:
                if isinstance(opened.damage, ResourceError):
                    raise opened.damage
                # Each task of a cluster would download all of a remote file.
                group_rows = opened.total if urls.is_url(file) else 0
                return Index(opened.total, group_rows=group_rows, is_cut=opened.damage is not None)
        except ResourceError:
            raise
        except InputError:  # whoever reads it meets the fault, and reports it
            return Index()

    def read(
        self, file: str, selection: Selection, start: int, stop: int | None
    ) -> Generator[Entry, None, None]:
        name = str(redacted(file))
        columns = selection.columns_of(name)
        stamp = None
        try:
            with self.opened(file, selection, start, stop) as opened:
                stamp = opened.stamp
                for number, content, own_columns in opened.pages:
                    yield Entry(f"{name}/{number}", content, columns | own_columns, stamp)
                fault = opened.damage
        except InputError as error:
            fault = error
        if fault:
            yield Entry(name, fault.named(None), columns, stamp)


@contextmanager
def _pdf(file: str, selection: Selection, start: int, stop: int | None) -> Iterator[_Opened]:
    settings = selection.paging
    assert settings
    if settings.renderer is None:
        raise InputError(paging.INSTALL)
    if settings.renderer != paging.renderer():
        raise ConfigError(f"every node of the cluster needs {settings.renderer}")
    # Counting the pages must not disturb the reading ahead.
    ahead = PagesAhead(settings.dpi, selection.client) if stop == 0 else settings.ahead
    with ahead.opened(file, start, stop) as (document, rendered):
        pages: _Pages = ((number, page, {}) for number, page in enumerate(rendered, start))
        stamp = document.local.stamp if document.local else None
        yield _Opened(stamp, document.count or 0, pages, document.fault)


@contextmanager
def _tiff(file: str, selection: Selection, start: int, stop: int | None) -> Iterator[_Opened]:
    with closing(Content.of_path(file)) as content:
        if (tiff := content.tiff()) is None:
            raise InputError("it changed while it was read")
        numbers = range(len(tiff.pages))[start:stop]
        pages: _Pages = ((number, attempt(tiff.page, number), {}) for number in numbers)
        yield _Opened(content.stamp, len(tiff.pages), pages, tiff.damage)


@contextmanager
def _video(file: str, selection: Selection, start: int, stop: int | None) -> Iterator[_Opened]:
    assert selection.paging and selection.paging.frames
    choice = selection.paging.frames
    local = LocalFile(file, selection.client)
    try:
        if urls.is_url(file):
            chosen = FrameList(local, choice, redacted(file))
        else:
            chosen = _local_frames(local.path, local.own_stamp, choice)
    except InputError as error:  # with its stamp, a job sees when it has been mended
        yield _Opened(local.stamp, 0, iter(()), error)
        return
    with closing(_frames(chosen, start, stop)) as frames:
        yield _Opened(local.stamp, len(chosen), frames, chosen.damage)


@lru_cache(1)
def _local_frames(path: str, stamp: Stamp, choice: FrameChoice) -> FrameList:
    """Return a video's frames. An actor goes through its packets once for all its spans."""
    return FrameList(path, choice, path)


def _frames(chosen: FrameList, start: int, stop: int | None) -> _Pages:
    with closing(chosen.frames(start, stop)) as frames:
        # They have ended before the last one is given. To close them there would stop the
        # decoders, which the batches in flight still need.
        for frame, _ in itertools.pairwise(itertools.chain(frames, [None])):
            assert frame
            yield frame.index, frame.content, dict(frame.columns)


PDF = Reader(_pdf)
TIFF = Reader(_tiff)
VIDEO = Reader(_video)
