"""What a command wants from its files, and what it gets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vispipe.base import tensor_files


class Selection(NamedTuple):
    """What to take from archives and tables, which together are called containers."""

    suffixes: tuple[str, ...]  # of the members that are inputs
    column: str | None = None  # of a table's inputs, unless it is to be found
    keep: tuple[str, ...] = ()  # the columns and extensions whose values go with each input

    def kept_as(self, name: str) -> list[str]:
        """Return the extensions in `keep` that a member has. With any, it is not an input."""
        return [own for own in self.keep if name.lower().endswith(f".{own.lower()}")]

    def takes(self, name: str) -> bool:
        """Return whether a member of an archive is an input or is kept."""
        parts = [part for part in name.split("/") if part not in (".", "..")]
        is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
        return not is_hidden and (name.lower().endswith(self.suffixes) or bool(self.kept_as(name)))

    def item(self, data: bytes, name: str) -> Any:
        """Return a file's content as a Pipeline takes it. `name` tells a tensor's format."""
        is_tensor = self.suffixes == tensor_files.SUFFIXES
        return tensor_files.from_bytes(data, name.lower()) if is_tensor else data


class Stretch(NamedTuple):
    """Some consecutive inputs of a container, by their places in it."""

    start: int = 0
    stop: int | None = None
    offset: int = 0  # the byte of a tar at which reading begins
    lead: int = 0  # the inputs between that byte and `start`


WHOLE = Stretch()


class Entry(NamedTuple):
    """An input on its way to a Pipeline."""

    name: str
    item: Any  # its path, URL, bytes or array, or else the InputError of fetching it
    kept: Mapping[str, Any] = {}  # as JSON's types

    @property
    def size(self) -> int:
        """The bytes that its item holds in memory."""
        return len(self.item) if isinstance(self.item, bytes) else getattr(self.item, "nbytes", 0)
