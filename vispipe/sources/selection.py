"""What a command wants from its files, and what it gets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vispipe.base import tensor_files
from vispipe.sources.kinds import FileKind, LeftOut
from vispipe.sources.remote.urls import Stamp


class Selection(NamedTuple):
    """What to take from archives and tables, which together are called containers."""

    kind: FileKind  # of the members that are inputs
    column: str | None = None  # of a table's inputs, unless it is to be found
    keep: tuple[str, ...] = ()  # the columns and extensions whose values go with each input
    left_out: LeftOut | None = None  # counts the members that are passed over

    def kept_as(self, name: str) -> list[str]:
        """Return the extensions in `keep` that a member has. With any, it is not an input."""
        return [
            extension for extension in self.keep if name.lower().endswith(f".{extension.lower()}")
        ]

    def item(self, data: bytes, name: str) -> Any:
        """Return a file's content as a Pipeline takes it. `name` tells a tensor's format."""
        is_tensor = self.kind.suffixes == tensor_files.SUFFIXES
        return tensor_files.from_bytes(data, name.lower()) if is_tensor else data


class Span(NamedTuple):
    """Some consecutive inputs of a container, by their indices in it."""

    start: int = 0
    stop: int | None = None
    offset: int = 0  # the byte of a tar at which reading begins
    lead: int = 0  # the inputs between that byte and `start`


WHOLE = Span()


class Entry(NamedTuple):
    """An input on its way to a Pipeline."""

    name: str  # with no secrets
    item: Any  # its path, URL, bytes or array, or else the InputError of fetching it
    kept: Mapping[str, Any] = {}  # as JSON's types
    stamp: Stamp | None = None  # of its archive or table
    fetched: tuple[str, Stamp] | None = None  # the URL that its item came from, with its stamp

    @property
    def size(self) -> int:
        """The bytes that its item holds in memory."""
        return len(self.item) if isinstance(self.item, bytes) else getattr(self.item, "nbytes", 0)
