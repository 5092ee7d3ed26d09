"""Turns the names of files into items for a Pipeline: opens containers and downloads URLs."""

from collections.abc import Generator, Iterable
from contextlib import closing

from vispipe.base.redaction import redacted
from vispipe.inputs.items import OneImagePath
from vispipe.sources import containers, downloads
from vispipe.sources.documents import lone_images, sorting
from vispipe.sources.remote import urls
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.selection import WHOLE, Entry, Selection, Span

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
        if container := containers.container_of(file):
            inputs = containers.contents(file, selection, retry_policy, span)
            if not container.marker:
                inputs = (lone_images.checked(entry, selection) for entry in inputs)
            yield from inputs
            continue
        path = str(file)
        name = redacted(path)
        content = OneImagePath(path) if selection.paging and not urls.is_url(path) else path
        entry = Entry(name, content, selection.columns_of(name))
        yield lone_images.checked(entry, selection) if type(file) is sorting.OddFile else entry
