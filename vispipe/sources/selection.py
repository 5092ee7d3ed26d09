"""What a command wants from its files, and what it gets."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from vispipe.base import tensor_files
from vispipe.inputs.items import Item
from vispipe.sources.documents.paging import Paging
from vispipe.sources.documents.pdf_ahead import PagesAhead
from vispipe.sources.documents.sorting import PdfFile
from vispipe.sources.kinds import SEARCH_VERSION, FileKind, LeftOut
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import DEFAULT_CLIENT, Client
from vispipe.sources.remote.urls import Stamp

FOLDER = "folder"  # the column that holds the name of a file's or a member's folder
TIME = "time"  # the column that holds a frame's time
_GOLDEN_RATIO = 0.6180339887498949


class Portion(NamedTuple):
    """The fraction of a container's inputs that one of several `shards` takes."""

    file: str
    start: Fraction
    stop: Fraction
    shards: int

    def is_dealt(self, index: int) -> bool:
        """Return whether it gets an input, if they cannot be counted and are dealt out in turn.

        The shards take turns. The golden ratio divides a turn evenly where a portion ends in it.
        """
        round_number, turn = divmod(index, self.shards)
        position = (turn + Fraction(round_number * _GOLDEN_RATIO % 1)) / self.shards
        return self.start <= position < self.stop


class Selection(NamedTuple):
    """What to take from containers: archives, tables, documents and videos."""

    kind: FileKind  # of the members that are inputs
    column: str | None = None  # of a table's inputs, unless it is to be found
    keep: tuple[str, ...] = ()  # the columns and extensions whose values go with each input
    left_out: LeftOut | None = None  # counts the members that are passed over
    client: Client = DEFAULT_CLIENT
    portions: tuple[Portion, ...] = ()  # of the containers that other shards have parts of
    version: int = SEARCH_VERSION
    shows_folder: bool = False  # loose files have that column even if it is not kept
    paging: Paging | None = None  # with none, a document is taken as one input

    @property
    def keeps_folder(self) -> bool:
        return FOLDER in self.keep and self.version > 1

    @property
    def takes_videos(self) -> bool:
        return self.paging is not None and self.paging.frames is not None

    @property
    def takes_tensors(self) -> bool:
        return self.kind.suffixes == tensor_files.SUFFIXES

    @property
    def uncounted(self) -> "Selection":
        """The same for a further reading, which must not count what is left out again."""
        return self._replace(left_out=None)

    @property
    def extensions(self) -> tuple[str, ...]:
        """The names in `keep` that stand for members of an archive."""
        names = self.keep
        if self.keeps_folder:
            names = tuple(name for name in names if name != FOLDER)
        return tuple(name for name in names if name != TIME) if self.takes_videos else names

    def columns_of(self, file: str) -> dict[str, Any]:
        """Return the columns of a loose file, which its pages have too."""
        columns = dict.fromkeys(self.keep)
        if self.keeps_folder or self.shows_folder:
            columns[FOLDER] = _folder_of(file)
        return columns

    def kept_as(self, name: str) -> list[str]:
        """Return the kept extensions that a member has. With any, it is not an input."""
        lowered = name.lower()
        return [ending for ending in self.extensions if lowered.endswith(f".{ending.lower()}")]

    def portion_of(self, file: str) -> Portion | None:
        return next((portion for portion in self.portions if portion.file == file), None)

    def expecting(self, files: Sequence[str]) -> "Selection":
        """Return it for a reading of these files, whose PDFs are rendered before their turn."""
        if self.paging is None:
            return self
        whole = [file for file in files if isinstance(file, PdfFile) and not self.portion_of(file)]
        ahead = PagesAhead(self.paging.dpi, self.client, whole)
        return self._replace(paging=self.paging._replace(ahead=ahead))

    def item(self, data: bytes, name: str) -> Any:
        """Return a file's content as a Pipeline takes it. `name` tells a tensor's format."""
        return tensor_files.from_bytes(data, name.lower()) if self.takes_tensors else data


class Span(NamedTuple):
    """Some consecutive inputs of a container, by their indices in it."""

    start: int = 0
    stop: int | None = None
    offset: int = 0  # where reading begins: a byte of a tar, or an entry of a zip's directory
    lead: int = 0  # the inputs between there and `start`


WHOLE = Span()


class Index(NamedTuple):
    """How many inputs a container has before its end or a fault, and how to begin at each."""

    inputs: int = 0  # none, if reading can begin only at the start
    offsets: Sequence[int] = ()  # each input's `Span.offset`, unless all are 0
    leads: Sequence[int] = ()
    group_rows: int = 0  # the most inputs that a reading may have to pass over
    is_cut: bool = False  # a document's or a video's inputs are followed by a fault

    def span(self, start: int, stop: int | None = None) -> Span:
        if not self.offsets or not start:
            return Span(start, stop)
        nearest = min(start, self.inputs - 1)
        return Span(start, stop, self.offsets[nearest], self.leads[nearest] + start - nearest)


@dataclass(frozen=True, eq=False, slots=True)
class Entry(Item):
    """An item with what a job records of its origin.

    Its content is a path, bytes, an array or an InputError, and a URL until that is downloaded.
    Its columns have Python's types, and no secrets.
    """

    stamp: Stamp | None = field(default=None, repr=False)  # of its container
    # The Arrow type of each of its columns that a Parquet or Arrow table has.
    types: Mapping[str, Any] | None = field(default=None, repr=False)
    fetched: tuple[str, Stamp] | None = field(default=None, repr=False)  # its URL and that stamp

    @property
    def size(self) -> int:
        """The bytes that its content holds in memory."""
        content = self.content
        return len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)

    @property
    def for_pipeline(self) -> object:
        """What a Pipeline is given. It would read a bare array by `[input] order` and `layout`."""
        return self if isinstance(self.content, np.ndarray) else self.content

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)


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
