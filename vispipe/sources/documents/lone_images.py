"""Checks what must be one input: a member of an archive, a table's cell, or a download.

A job counts those before it reads them, so none may become several. A Pipeline would take a TIFF's
first directory, and lose its other pages in silence. A local file is not opened twice for this: its
path gets a type, and the Pipeline checks the bytes that it reads anyway.
"""

import re
from contextlib import closing

from vispipe.base.errors import InputError, ResourceError, attempt
from vispipe.decode import tiff_pages
from vispipe.decode.video import demux
from vispipe.inputs.items import OneImagePath, image_of
from vispipe.sources import kinds
from vispipe.sources.documents.contents import Content
from vispipe.sources.documents.sorting import VIDEO_HINT, Rules
from vispipe.sources.remote import urls
from vispipe.sources.selection import Entry, Selection

_COMMONEST = (b"\xff\xd8\xff", b"\x89PNG")
_OTHER_URI = re.compile(r"(?i:data):(?![^,]*,(/9j/|iVBORw))")  # than of those, in base64
_REMEDY = "give it as a file of its own"


def checked(entry: Entry, selection: Selection) -> Entry:
    """Return an entry with its one image, or with its failure if it holds several."""
    item = entry.content
    if selection.paging is None or (isinstance(item, bytes) and item.startswith(_COMMONEST)):
        return entry
    rules = Rules(selection.takes_videos, selection.paging.keeps_bands)
    if isinstance(item, str) and item[:5].lower() == "data:":
        item = image_of(item) if _OTHER_URI.match(item) else None
    if isinstance(item, bytes):
        page = attempt(_only_page, Content.of_bytes(item), urls.plain_name(entry.name), rules)
        return entry.replace(content=page) if page else entry
    if not isinstance(item, str):
        return entry
    name = urls.plain_name(item)
    if urls.is_url(item):  # it is checked again once it has been downloaded
        return entry.replace(content=_video(rules)) if name.endswith(kinds.VIDEOS) else entry
    entry = entry.replace(content=OneImagePath(item))
    is_plain = not kinds.may_have_pages(name) or tiff_pages.has_one_directory(item)
    return entry if is_plain else _of_path(entry, name, rules)


def _of_path(entry: Entry, name: str, rules: Rules) -> Entry:
    """Check a local file. If it cannot be read, the Pipeline says so, and a job may try again."""
    content = attempt(Content.of_path, entry.content)
    if isinstance(content, InputError):
        return entry
    with closing(content):
        page = attempt(_only_page, content, name, rules)
    if page is None or isinstance(page, ResourceError):
        return entry
    assert content.stamp
    return entry.replace(content=page, fetched=(str(entry.content), content.stamp))


def _only_page(content: Content, name: str, rules: Rules) -> bytes | None:
    """Return a TIFF's one page if a thumbnail comes before it, or raise InputError for several."""
    if tiff := content.tiff():
        return tiff.only_page(rules.keeps_bands)
    head = content.head()
    if kinds.looks_like_image(head):
        return None
    if kinds.looks_like_pdf(head):
        raise InputError(
            f"it is a PDF; to have its pages read, {_REMEDY}, or as a URL that ends in .pdf"
        )
    if name.endswith(kinds.VIDEOS) or demux.looks_like_video(head):
        raise _video(rules)
    return None


def _video(rules: Rules) -> InputError:
    if not rules.takes_videos:
        return InputError(f"it is a video, and the config is for images; {VIDEO_HINT}")
    return InputError(
        f"it is a video; to have its frames read, {_REMEDY}, or as a URL with a video's ending"
    )
