"""Tells documents and videos from single images.

A name alone cannot say that a file is such a container: that depends on the config, and for a TIFF
on its pages. So the search gives the name a type, which stays with it throughout a job.
"""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.decode import tiff_pages
from vispipe.decode.video import demux
from vispipe.sources import kinds
from vispipe.sources.documents.contents import Content
from vispipe.sources.remote import urls

VIDEO_HINT = "--step or --fps gives a video's frames, as does read(step=) or read(fps=)"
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


class Rules(NamedTuple):
    """What counts as several inputs."""

    takes_videos: bool
    keeps_bands: bool  # a TIFF whose pages may be bands is one input


def sorted_out(files: Sequence[str], rules: Rules, known: tuple[str, ...] = ()) -> list[str]:
    """Return the names, each with its type. No URL is opened, and no file with a `known` ending."""
    names = zip(files, map(urls.plain_name, files), strict=True)
    doubtful = [f for f, name in names if kinds.may_have_pages(name) and not name.endswith(known)]
    sort = partial(_sorted, rules)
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


def _sorted(rules: Rules, file: str) -> str:
    is_url = urls.is_url(file)
    if not is_url and tiff_pages.has_one_directory(file):
        return file
    name = urls.plain_name(file)
    if name.endswith(kinds.VIDEOS) and (rules.takes_videos or is_url):
        return VideoFile(file) if rules.takes_videos else OddFile(file)
    by_name = PdfFile(file) if name.endswith(kinds.PDFS) else file
    if is_url:
        return by_name
    try:
        with closing(Content.of_path(file)) as content:
            if tiff := content.tiff():
                if tiff.has_several_images(rules.keeps_bands):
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
        return VideoFile(file) if rules.takes_videos else OddFile(file)
    return by_name
