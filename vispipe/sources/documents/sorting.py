"""Tells documents and videos from single images.

A name alone cannot say that a file is such a container: that depends on the config, and for a TIFF
on its pages. So the search gives the name a type, which stays with it throughout a job.
"""

import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NoReturn

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.files import as_input_errors, open_regular
from vispipe.decode.video import demux
from vispipe.inputs.items import image_of
from vispipe.sources import kinds
from vispipe.sources.documents import tiff_pages
from vispipe.sources.documents.tiff_pages import Tiff
from vispipe.sources.remote import urls
from vispipe.sources.selection import Entry, Selection

VIDEO_HINT = "--step or --fps gives a video's frames, as does read(step=) or read(fps=)"
_ALONE = "are read only from a file of its own"
_TIFF_URI = re.compile(r"data:[^,]{0,200},(SUk[qr]|TU0A)")
_FILES_AT_ONCE = 2048
_TIMED_FILES = 7  # of those
_SLOW_SECONDS = 2e-4  # if a look at a file takes so long, it waits for a disk or a network
_THREADS = 16


class PdfFile(str):
    """The name of a PDF."""


class TiffFile(str):
    """The name of a local TIFF with several pages."""


class VideoFile(str):
    """The name of a video whose frames are wanted."""


class OddFile(str):
    """The name of a loose file that a Pipeline must not get as it is."""


class Content:
    """A file's bytes, which can be read at any offset."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]

    def head(self) -> bytes:
        return self.read(0, kinds.HEAD_BYTES)

    def tiff(self) -> Tiff | None:
        return Tiff(self.read, self.size) if self.read(0, 4) in tiff_pages.SIGNATURES else None


class LocalContent(Content):
    """The same for a path, whose failures are InputErrors. A search opens very many of these."""

    def __init__(self, path: str) -> None:
        with as_input_errors():
            self._file = open_regular(path, buffering=0)
            status = os.fstat(self._file.fileno())
            super().__init__(self._file.read(kinds.HEAD_BYTES))
        self.size = status.st_size
        self.stamp = status.st_size, status.st_mtime_ns

    def read(self, offset: int, length: int) -> bytes:
        if offset + length <= len(self._data):
            return self._data[offset : offset + length]
        try:
            self._file.seek(offset)
            data = self._file.read(length)
            while len(data) < length and (more := self._file.read(length - len(data))):
                data += more  # one call gives up to 2 GiB
            return data
        except OSError:
            with as_input_errors():  # it costs more than a small read does
                raise

    def close(self) -> None:
        self._file.close()


def sorted_out(
    files: Sequence[str], takes_videos: bool, is_known: Callable[[str], bool]
) -> list[str]:
    """Return the names, each with its type. No URL is opened, and no file that `is_known`."""
    doubtful = [
        file for file in files if kinds.may_have_pages(urls.plain_name(file)) and not is_known(file)
    ]
    sort = partial(_sorted, takes_videos)
    typed: list[str] = []
    with ThreadPoolExecutor(_THREADS, "vispipe-search") as pool:
        for start in range(0, len(doubtful), _FILES_AT_ONCE):
            seconds = []
            for file in doubtful[start : start + _TIMED_FILES]:
                before = time.perf_counter()
                typed.append(sort(file))
                seconds.append(time.perf_counter() - before)
            rest = doubtful[start + _TIMED_FILES : start + _FILES_AT_ONCE]
            # For files in the system's cache, threads would only contend for the GIL.
            is_slow = statistics.median(seconds) > _SLOW_SECONDS
            typed += pool.map(sort, rest) if is_slow else map(sort, rest)
    special = {name: name for name in typed if type(name) is not str}
    return [special.get(file, file) for file in files]


def _sorted(takes_videos: bool, file: str) -> str:
    name = urls.plain_name(file)
    if takes_videos and name.endswith(kinds.VIDEOS):
        return VideoFile(file)
    by_name = PdfFile(file) if name.endswith(kinds.PDFS) else file
    if urls.is_url(file):
        return OddFile(file) if name.endswith(kinds.VIDEOS) else by_name
    try:
        with closing(LocalContent(file)) as content:
            if tiff := content.tiff():
                if tiff.has_several_pages:
                    return TiffFile(file)
                return file if tiff.begins_with_page else OddFile(file)
            head = content.head()
    except ResourceError as error:
        raise ConfigError(f"cannot tell what {file} holds: {error.cause}") from None
    except InputError:  # it fails when it is read
        return by_name
    if kinds.looks_like_image(head):
        return file
    if kinds.looks_like_pdf(head):
        return PdfFile(file)
    if name.endswith(kinds.VIDEOS) or demux.looks_like_video(head):
        return VideoFile(file) if takes_videos else OddFile(file)
    return by_name


def as_one_image(entry: Entry, selection: Selection) -> Entry:
    """Return an entry that is to be one input, or its failure if it holds several images.

    A job counts an archive's members and a table's rows before it reads them, so none may become
    several inputs. A Pipeline would take a TIFF's first directory, whatever that is.
    """
    item = entry.content
    if selection.paging is None:
        return entry
    takes_videos = selection.takes_videos
    try:
        if isinstance(item, str) and _TIFF_URI.match(item):
            item = image_of(item)
        if isinstance(item, bytes) and not item.startswith((b"\xff\xd8\xff", b"\x89PNG")):
            page = _only_page(Content(item), urls.plain_name(entry.name), takes_videos)
            return entry.replace(content=page) if page else entry
        if not isinstance(item, str) or item.startswith("data:"):
            return entry
        name = urls.plain_name(item)
        if urls.is_url(item):  # it is looked at again once it has been downloaded
            if name.endswith(kinds.VIDEOS):
                _refuse_video(takes_videos)
        elif kinds.may_have_pages(name):
            return _of_path(entry, name, takes_videos)
    except InputError as error:
        return entry.replace(content=error.named(None))
    return entry


def _of_path(entry: Entry, name: str, takes_videos: bool) -> Entry:
    is_open = False
    try:
        with closing(LocalContent(entry.content)) as content:
            is_open = True
            page = _only_page(content, name, takes_videos)
    except InputError as error:
        if is_open and not isinstance(error, ResourceError):
            raise
        return entry  # the Pipeline meets the fault too, and a job then tries again
    return entry.replace(content=page, fetched=(entry.content, content.stamp)) if page else entry


def _only_page(content: Content, name: str, takes_videos: bool) -> bytes | None:
    """Return a TIFF's one page if a thumbnail comes before it, or raise InputError for several."""
    if tiff := content.tiff():
        if len(tiff.pages) > 1:
            raise InputError(
                f"the TIFF has {len(tiff.pages):,} pages, which {_ALONE} on this machine"
            )
        if tiff.pages and tiff.damage:
            raise tiff.damage
        return None if tiff.begins_with_page else tiff.page(0)
    head = content.head()
    if kinds.looks_like_image(head):
        return None
    if kinds.looks_like_pdf(head):
        raise InputError(f"a PDF's pages {_ALONE}, or from a URL that is an input and ends in .pdf")
    if name.endswith(kinds.VIDEOS) or demux.looks_like_video(head):
        _refuse_video(takes_videos)
    return None


def _refuse_video(takes_videos: bool) -> NoReturn:
    if takes_videos:
        raise InputError(
            f"a video's frames {_ALONE}, or from a URL that is an input and has a video's ending"
        )
    raise InputError(f"it is a video, and the config is for images; {VIDEO_HINT}")
