"""Gives an archive's inputs their labels, which are the members that `--keep` names.

A label belongs to the input with its stem: `cat.1.cls` to `cat.1.png`. As in WebDataset, it also
serves inputs that have none of their own and whose names go on after a dot, as `cat.left.png` does.

An archive is streamed as long as each input has its own labels next to it. For any other input, a
second reading collects all the archive's labels, once.
"""

import json
import logging
import os
import tempfile
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from typing import Any

from vispipe.base.errors import InputError
from vispipe.base.redaction import redacted
from vispipe.sources import stamps
from vispipe.sources.data_sets import archives, kept
from vispipe.sources.remote.retries import RetryPolicy
from vispipe.sources.selection import FOLDER, WHOLE, Entry, Index, Selection, Span

MAX_WAITING_BYTES = 128 << 20  # of one sample's inputs, while a label may still follow
_LEAST_BYTES = 512 << 10  # an input counts as this much, which also bounds their number
_Key = tuple[str, str]  # a label's stem and its extension
_Label = bytes | InputError
_log = logging.getLogger("vispipe")


def read(
    archive: str, selection: Selection, retry_policy: RetryPolicy, span: Span
) -> Generator[Entry, None, None]:
    """Yield an archive's inputs from a span's offset on, with their labels."""
    # What lies in a span was counted when the archive was cut.
    counting = selection if span == WHOLE else selection.uncounted
    read_members = partial(archives.members, archive, counting, span.offset)
    with closing(retry_policy.resumed(read_members)) as members:
        if selection.keep:
            labels = partial(_label_index, archive, selection.uncounted, retry_policy, span)
            yield from labelled(redacted(archive), members, selection, labels)
        else:
            yield from members


def index(archive: str, selection: Selection) -> Index:
    """Return where to begin for each input. With labels, that is at its sample's start."""
    offsets = array("q")
    leads = array("q")
    last_sample = None
    for name, offset in archives.offsets(archive, selection):
        sample = sample_of(name)
        if not selection.extensions or sample != last_sample:
            sample_offset = offset
            sample_start = len(offsets)
        last_sample = sample
        if not selection.kept_as(name):
            leads.append(len(offsets) - sample_start)
            offsets.append(sample_offset)
    return Index(len(offsets), offsets, leads)


def _label_index(
    archive: str, selection: Selection, retry_policy: RetryPolicy, span: Span
) -> "LabelIndex":
    """Return an archive's labels. An actor reads them once for all its spans of one file."""
    labels_of = _read_labels if span == WHOLE else _labels_of_spans
    return labels_of(archive, selection, retry_policy, stamps.of_path(archive))


def _read_labels(
    archive: str, selection: Selection, retry_policy: RetryPolicy, version: object
) -> "LabelIndex":
    read_members = partial(archives.members, archive, selection, 0, reads_inputs=False)
    return LabelIndex(redacted(archive), retry_policy.resumed(read_members), selection)


_labels_of_spans: Callable[..., "LabelIndex"] = lru_cache(1)(_read_labels)


def sample_of(name: str) -> str:
    """Return a name up to the first dot of its last part."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


class LabelIndex:
    """All the labels of an archive. Their content waits in a temporary file."""

    def __init__(self, archive: str, members: Iterable[Entry], selection: Selection) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Each label's offset and size in the file, or why it cannot be used.
        self._extents: dict[_Key, tuple[int, int] | InputError] = {}
        self._inputs = Counter[str]()
        self._fault: InputError | None = None
        for entry in members:
            if entry.name == archive:
                self._fault = entry.content
            elif keys := _keys(entry.name, selection):
                self._add(keys, entry.content)
            else:
                self._inputs[entry.name] += 1
        self._stems = set(map(_stem, self._inputs))

    def _add(self, keys: list[_Key], label: _Label) -> None:
        for key in keys:
            if key in self._extents and self._read(key) != label:
                self._extents[key] = InputError("the archive has several that differ")
            elif isinstance(label, InputError):
                self._extents[key] = label
            else:
                offset = self._file.seek(0, os.SEEK_END)
                self._extents[key] = offset, self._file.write(label)

    def _read(self, key: _Key) -> _Label:
        extent = self._extents[key]
        if isinstance(extent, InputError):
            return extent
        offset, size = extent
        self._file.seek(offset)
        return self._file.read(size)

    def label(self, name: str, extension: str, nearby: dict[_Key, _Label]) -> _Label | None:
        """Return an input's label. Those `nearby` come first, since names may be used twice."""
        for stem in _stems(name):
            key = stem, extension
            if key not in nearby and key not in self._extents:
                continue
            if self._is_anothers(stem, name):
                break
            if key in nearby:
                return nearby[key]
            if self._inputs[name] > 1:
                return InputError("several members have its name, and no label is next to this one")
            return self._read(key)
        return self._fault  # the label may be in what was lost

    def _is_anothers(self, stem: str, name: str) -> bool:
        """Return whether an input is the next of a series, as `cat.1.png` is after `cat.png`."""
        rest = _stem(name)[len(stem) :]
        return stem in self._stems and any(map(str.isdigit, rest))


def labelled(
    archive: str, members: Iterable[Entry], selection: Selection, index: Callable[[], LabelIndex]
) -> Iterator[Entry]:
    """Yield the inputs among the members, and any fault of the archive after them."""
    lacking = Counter[str]()
    total = 0
    whole_index = cache(index)
    for entry, nearby in _gathered(archive, members, selection):
        values = dict.fromkeys(selection.keep)
        is_archives_fault = entry.name == archive
        extensions = () if is_archives_fault else selection.extensions
        if selection.keeps_folder and not is_archives_fault:
            folder = entry.name.removeprefix(archive).rpartition("/")[0]
            values[FOLDER] = folder.rpartition("/")[2] or None
        for extension in extensions:
            label = _own_label(entry.name, extension, nearby)
            if label is None:
                label = whole_index().label(entry.name, extension, nearby)
            if label is None:
                lacking[extension] += 1
            elif isinstance(label, InputError):
                cause = f"its .{extension} cannot be read: {label.cause}"
                entry = entry.replace(content=InputError(cause))
            else:
                values[extension] = _value(extension.lower(), label)
        total += 1
        yield entry.replace(columns=values)
    for extension, count in lacking.items():
        _log.warning(f"{archive}: {count:,} of {total:,} have no .{extension}")


def _gathered(
    archive: str, members: Iterable[Entry], selection: Selection
) -> Iterator[tuple[Entry, dict[_Key, _Label]]]:
    """Yield each input with the labels next to it, once it has its own or no more can follow."""
    sample = None
    waiting = deque[Entry]()  # that sample's inputs
    nearby: dict[_Key, _Label] = {}  # its labels
    names: set[str] = set()  # of all its members
    held_bytes = 0
    for entry in members:
        if sample != sample_of(entry.name) or entry.name in names or entry.name == archive:
            yield from ((waiting_input, nearby) for waiting_input in waiting)
            sample = sample_of(entry.name)
            waiting = deque()
            nearby = {}
            names = set()
            held_bytes = 0
        names.add(entry.name)
        if entry.name != archive and (keys := _keys(entry.name, selection)):
            nearby |= dict.fromkeys(keys, entry.content)
        else:
            waiting.append(entry)
            held_bytes += max(entry.size, _LEAST_BYTES)
        while waiting and (
            held_bytes > MAX_WAITING_BYTES or _has_all(waiting[0], selection, nearby)
        ):
            held_bytes -= max(waiting[0].size, _LEAST_BYTES)
            yield waiting.popleft(), nearby
    yield from ((waiting_input, nearby) for waiting_input in waiting)


def _has_all(entry: Entry, selection: Selection, nearby: dict[_Key, _Label]) -> bool:
    return all(
        _own_label(entry.name, extension, nearby) is not None for extension in selection.extensions
    )


def _own_label(name: str, extension: str, nearby: dict[_Key, _Label]) -> _Label | None:
    """Return the label that is named as `a.png.cls` or `a.cls` is for `a.png`."""
    return nearby.get((name, extension), nearby.get((_stem(name), extension)))


def _keys(name: str, selection: Selection) -> list[_Key]:
    return [(name[: -len(extension) - 1], extension) for extension in selection.kept_as(name)]


def _stem(name: str) -> str:
    """Return a name without its last ending."""
    return name.rpartition(".")[0] if "." in name.rpartition("/")[2] else name


def _stems(name: str) -> Iterator[str]:
    """Yield a name, and then what is left as each of its endings is taken off."""
    yield name
    while _stem(name) != name:
        name = _stem(name)
        yield name


def _value(extension: str, data: bytes) -> Any:
    """Return a member's content as the type that its extension stands for, or as text or bytes."""
    # Binary data may begin with the mark of UTF-16 by chance.
    is_wide = extension.endswith(("json", "cls", "txt")) and data[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return data
    with suppress(ValueError, RecursionError):
        if extension.endswith("json"):
            return kept.public(json.loads(text))
        if extension.endswith("cls"):
            return int(text)
    return kept.public(data if "\0" in text else text)
