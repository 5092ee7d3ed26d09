"""Turns the names of files into items for a Pipeline: opens containers and downloads URLs."""

import os
from collections.abc import Generator, Iterable
from contextlib import closing
from urllib.parse import unquote

from vispipe.base.redaction import redacted
from vispipe.sources import containers, downloads
from vispipe.sources.remote import urls
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.selection import FOLDER, WHOLE, Entry, Selection, Span

_DEFAULT_RETRY_POLICY = RetryPolicy()


def entries(
    files: Iterable[str], selection: Selection, retry_policy: RetryPolicy = _DEFAULT_RETRY_POLICY
) -> Generator[Entry, None, None]:
    """Yield the inputs in these files.

    A transient error is tried again and, if it lasts, raises UnavailableError in its place.
    """
    with closing(listed(files, selection, retry_policy)) as inputs:
        yield from downloads.fetched(inputs, selection, retry_policy)


def listed(
    files: Iterable[str], selection: Selection, retry_policy: RetryPolicy, span: Span = WHOLE
) -> Generator[Entry, None, None]:
    """Yield the inputs with their URLs not yet downloaded, so that passing over one is cheap."""
    for file in files:
        if containers.is_container(file):
            yield from containers.contents(file, selection, retry_policy, span)
            continue
        path = str(file)
        name = redacted(path)
        columns = dict.fromkeys(selection.keep)
        if selection.keeps_folder or selection.shows_folder:
            columns[FOLDER] = _folder_of(name)
        yield Entry(name, path, columns)


def _folder_of(file: str) -> str | None:
    """Return the name of a loose file's folder, or None if it lies at a root."""
    if urls.is_in_zip(file):
        folder = os.path.dirname(urls.zip_parts(file)[0])
    elif urls.is_web(file):
        folder = unquote(os.path.dirname(_path_of(file)))
    elif urls.is_url(file):
        folder = os.path.dirname(file.partition("://")[2])
    else:
        folder = os.path.dirname(os.path.abspath(file))
    return os.path.basename(folder) or None


def _path_of(url: str) -> str:
    return urls.without_query(url).partition("://")[2].partition("/")[2]
