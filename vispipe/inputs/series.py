"""An argument with an entry for each input, such as `boxes` or `masks`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from vispipe.base.errors import InputError

Entry = TypeVar("Entry")
_END = object()


class Series(NamedTuple, Generic[Entry]):
    """The entries of the inputs that `map` takes, one input after another."""

    name: str
    given_for: Callable[[Any], Any]  # takes the input's row
    read: Callable[[Any], Entry]
    rest: Iterator[Any]

    def take(self, row: Any) -> Entry:
        if (given := self.given_for(row)) is _END:
            raise InputError("it has fewer entries than there are images", self.name)
        return self.read(given)

    def check_end(self) -> None:
        if next(self.rest, _END) is not _END:
            raise InputError("it has more entries than there are images", self.name)


def series_of(
    name: str, given: Iterable[Any] | Callable[[Any], Any], read: Callable[[Any], Entry]
) -> Series[Entry]:
    """Return the series of an iterable in step with the inputs, or of a function of each row."""
    if callable(given):
        return Series(name, given, read, iter(()))
    entries = iter(given)
    return Series(name, lambda row: next(entries, _END), read, entries)


def check_count(name: str, entries: int, inputs: int) -> None:
    if entries != inputs:
        raise InputError(
            f"it has {entries:,} entries for {inputs:,} images; give one for each", name
        )
