"""Checks what must be one input: a member of an archive, a table's cell, or a download.

A job counts those before it reads them, so none may become several. A Pipeline would take a TIFF's
first directory, and lose its other pages in silence.
"""

import re
from contextlib import closing

from vispipe.base.errors import InputError, ResourceError, attempt
from vispipe.decode.video import demux
from vispipe.inputs.items import image_of
from vispipe.sources import kinds
from vispipe.sources.documents import tiff_pages
from vispipe.sources.documents.contents import Content
from vispipe.sources.documents.sorting import VIDEO_HINT, Rules
from vispipe.sources.remote import urls
from vispipe.sources.selection import Entry, Selection

_COMMONEST = (b"\xff\xd8\xff", b"\x89PNG")
_TIFF_URI = re.compile(r"data:[^,]{0,200},(SUk[qr]|TU0A)")
_REMEDY = "give it as a file of its own"


def checked(entry: Entry, selection: Selection) -> Entry:
    """Return an entry with its one image, or with its failure if it holds several."""
    item = entry.content
    if selection.paging is None or (isinstance(item, bytes) and item.startswith(_COMMONEST)):
        return entry
    rules = Rules(selection.takes_videos, selection.paging.keeps_bands)
    if isinstance(item, str) and item.startswith("data:"):
        item = image_of(item) if _TIFF_URI.match(item) else None
    if isinstance(item, bytes):
        page = attempt(_only_page, Content.of_bytes(item), urls.plain_name(entry.name), rules)
        return entry.replace(content=page) if page else entry
    if not isinstance(item, str) or not kinds.may_have_pages(name := urls.plain_name(item)):
        return entry
    if urls.is_url(item):  # it is checked again once it has been downloaded
        return entry.replace(content=_video(rules)) if name.endswith(kinds.VIDEOS) else entry
    return entry if tiff_pages.has_one_directory(item) else _of_path(entry, name, rules)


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
    return entry.replace(content=page, fetched=(entry.content, content.stamp))


def _only_page(content: Content, name: str, rules: Rules) -> bytes | None:
    """Return a TIFF's one page if a thumbnail comes before it, or raise InputError for several."""
    if tiff := content.tiff():
        if not rules.has_several(tiff):
            return None if tiff.begins_with_page else tiff.page(0)
        raise tiff.damage or InputError(
            f"the TIFF has {len(tiff.pages):,} pages; to have them read, {_REMEDY} on this machine"
        )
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
