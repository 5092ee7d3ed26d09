"""Gives an archive's inputs the kept members of their samples.

As in WebDataset, a sample is a run of members whose names agree up to the first dot.
"""

import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from vispipe.base.errors import InputError
from vispipe.sources import kept
from vispipe.sources.selection import Entry, Selection

MAX_WAITING_BYTES = 128 << 20  # of one sample's inputs, while a kept member may still follow
_LEAST_BYTES = 512 << 10  # an input counts as this much, which also bounds their number
_log = logging.getLogger("vispipe")


def sample_of(name: str) -> str:
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def labelled(archive: str, members: Iterable[Entry], selection: Selection) -> Iterator[Entry]:
    """Yield the inputs among the members, and any fault of the archive after them."""
    lacking, total = dict.fromkeys(selection.keep, 0), 0
    for entry, found in _gathered(archive, members, selection):
        values = {extension: found.get(extension) for extension in selection.keep}
        for extension, value in values.items():
            lacking[extension] += extension not in found
            if isinstance(value, InputError):
                values[extension], cause = None, f"its .{extension} cannot be read: {value.cause}"
                entry = entry._replace(item=InputError(cause))
        total += 1
        yield entry._replace(kept=values)
    for extension, count in lacking.items():
        if count:
            _log.warning(f"{archive}: {count:,} of {total:,} have no .{extension} next to them")


def _gathered(
    archive: str, members: Iterable[Entry], selection: Selection
) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Yield each input with the values of its sample, once no more of them can follow."""
    waiting, latest = deque[tuple[Entry, dict[str, Any]]](), dict[str, tuple[str, Any]]()
    keep, sample, held = selection.keep, None, 0
    for entry in members:
        if entry.name == archive:  # a missing value may be in what was lost
            lost = dict.fromkeys(keep, entry.item)
            yield from ((own, lost | found) for own, found in waiting)
            yield entry, dict.fromkeys(keep)
            return
        if sample != (sample := sample_of(entry.name)):
            yield from waiting
            waiting, latest, held = deque(), {}, 0
        # The whole stem must agree, since in `a.1.jpg`, `a.1.txt`, `a.2.jpg` it tells them apart.
        for extension in (extensions := selection.kept_as(entry.name)):
            stem, value = entry.name[: -len(extension)], _value(extension.lower(), entry.item)
            latest[extension] = stem, value
            for own, found in waiting:
                if own.name.startswith(stem):
                    found[extension] = value
        if not extensions:
            found = {k: value for k, (stem, value) in latest.items() if entry.name.startswith(stem)}
            waiting.append((entry, found))
            held += max(entry.size, _LEAST_BYTES)
        while waiting and (len(waiting[0][1]) == len(keep) or held > MAX_WAITING_BYTES):
            held -= max(waiting[0][0].size, _LEAST_BYTES)
            yield waiting.popleft()
    yield from waiting


def _value(extension: str, data: bytes | InputError) -> Any:
    """Return a member's content as the type that its extension stands for, or as text or bytes."""
    if isinstance(data, InputError):
        return data
    with suppress(ValueError, RecursionError):
        if extension.endswith("json"):
            return kept.to_json(json.loads(data))
        if extension.endswith("cls"):
            return int(data)
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    return kept.to_json(data)
