"""Walks folders and matches patterns, in order of name, by one rule for paths and for URLs."""

import fnmatch
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from vispipe.base.errors import ConfigError
from vispipe.base.files import is_transient
from vispipe.base.redaction import redacted
from vispipe.sources.remote import urls

MAX_RANGE, MAX_RANGE_CHARACTERS = 10_000_000, 4_000_000_000
_MAX_PATTERN = 4096  # no path is longer
_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")

# The folders that must not be entered: the output, and those that a link would lead back into.
Barred = frozenset[object]
# How a path was reached. A "shut" one is a folder that cannot be listed, which fails as an input.
Reach = Literal["matched", "inside", "hidden", "shut"]
# Yields paths, and further searches to be made where they stand.
_Steps = Iterator["tuple[str, Reach] | _Steps"]


def is_pattern(text: str) -> bool:
    if urls.is_in_zip(text):
        text = urls.zip_parts(text)[0]
    return len(text) <= _MAX_PATTERN and _WILDCARD.search(text) is not None


def ranges(text: str) -> list[str]:
    """Return the names that a text stands for: `a-{08..10}` gives `a-08`, `a-09` and `a-10`."""
    pieces = _RANGE.split(text)
    ends = list(zip(pieces[1::3], pieces[2::3], strict=True))
    count = math.prod(abs(int(last) - int(first)) + 1 for first, last in ends)
    if count > MAX_RANGE or count * len(text) > MAX_RANGE_CHARACTERS:
        raise ConfigError(
            f"{text}: a range may give at most {MAX_RANGE:,} names, "
            f"and {MAX_RANGE_CHARACTERS:,} characters in all"
        )
    choices = [pieces[:1]]
    for (first, last), tail in zip(ends, pieces[3::3], strict=True):
        step = 1 if int(first) <= int(last) else -1
        width = max((len(end) for end in (first, last) if end.startswith("0")), default=1)
        numbers = range(int(first), int(last) + step, step)
        choices.append([f"{number:0{width}}" for number in numbers])
        choices.append([tail])
    return list(map("".join, itertools.product(*choices)))


def identity(folder: str) -> object:
    """Return a value that is the same for every name of a folder."""
    if urls.is_url(folder):
        return redacted(folder).rstrip("/")
    try:
        status = os.stat(folder)
    except OSError:
        return os.path.abspath(folder)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def is_folder(path: str) -> bool:
    return urls.kind(path) == "directory" if urls.is_url(path) else os.path.isdir(path)


def exists(path: str) -> bool:
    return urls.kind(path) is not None if urls.is_url(path) else os.path.lexists(path)


def walk(folder: str, barred: Barred) -> Iterator[tuple[str, Reach]]:
    """Yield the files at any depth. A hidden folder is yielded itself, and is not entered."""
    return _flattened(_walk(folder, barred))


def glob(pattern: str, barred: Barred) -> Iterator[tuple[str, Reach]]:
    """Yield each file that matches, and walk each folder that does.

    The standard library's would go round link loops, and misread `holiday [2020]/*.jpg`.
    """
    tried: set[tuple[str, int]] = set()  # several `**` reach one folder in very many ways

    def matches(folder: str, parts: Sequence[str], barred: Barred) -> _Steps:
        if (folder, len(parts)) in tried:
            return
        tried.add((folder, len(parts)))
        part, *rest = parts
        if (children := _children(folder or ".")) is None:
            yield folder, "shut"
            return
        if part == "**" and rest:
            yield matches(folder, rest, barred)
            rest = [*parts]
        barred |= {identity(folder or ".")}
        for name, has_children in _select(children, part):
            path = urls.join(folder, name)
            if not has_children:
                if not rest:
                    yield path, "matched"
            elif not rest:
                yield _walk(path, barred)
            elif name == ".." or identity(path) not in barred:
                yield matches(path, rest, barred)

    archive = None
    if urls.is_in_zip(pattern):
        pattern, archive = urls.zip_parts(pattern)
    parts = pattern.split("/")
    first_wildcard = next(index for index, part in enumerate(parts) if is_pattern(part))
    root = "".join(f"{part}/" for part in parts[:first_wildcard])
    if archive:
        root = f"zip://{root}::{archive}"
    if is_folder(root or "."):
        rest = [part for part in parts[first_wildcard:] if part not in ("", ".")]
        yield from _flattened(matches(root, rest, barred))


def _walk(folder: str, barred: Barred) -> _Steps:
    folder_identity = identity(folder)
    if folder_identity in barred:
        return
    if (children := _children(folder)) is None:
        yield folder, "shut"
        return
    for name, has_children in children:
        path = urls.join(folder, name)
        if name.startswith("."):
            yield path, "hidden"
        elif has_children:
            yield _walk(path, barred | {folder_identity})
        else:
            yield path, "inside"


def _flattened(steps: _Steps) -> Iterator[tuple[str, Reach]]:
    """Yield the files of nested searches, which may go deeper than Python's stack."""
    stack = [steps]
    while stack:
        if (step := next(stack[-1], None)) is None:
            stack.pop()
        elif isinstance(step, tuple):
            yield step
        else:
            stack.append(step)


def _select(children: list[tuple[str, bool]], part: str) -> list[tuple[str, bool]]:
    """Return the children that one part of a pattern matches. An exact name wins over wildcards."""
    if literal := [child for child in [*children, ("..", True)] if child[0] == part]:
        return literal
    visible = (child for child in children if part.startswith(".") or not child[0].startswith("."))
    return [child for child in visible if fnmatch.fnmatchcase(child[0], part)]


def _children(folder: str) -> list[tuple[str, bool]] | None:
    """Return a folder's names and which are folders, or None if a local one cannot be read."""
    if urls.is_url(folder):
        return sorted(urls.children(folder))
    try:
        with os.scandir(folder) as listing:
            return sorted(
                (entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())
                for entry in listing
            )
    except OSError as error:
        if is_transient(error):
            raise  # else the folder would count as one bad input, and its files be lost
        return None
