"""Walks folders and matches patterns, in order of name, by one rule for paths and for URLs."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence

from vispipe.base.errors import ConfigError
from vispipe.sources import urls

MAX_RANGE = 10_000_000
_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")

# The folders that must not be entered: the output, and those that a link would lead back into.
Barred = frozenset[str]


def is_pattern(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def ranges(text: str) -> list[str]:
    """`a-{08..10}` gives `a-08`, `a-09` and `a-10`."""
    if not (found := _RANGE.search(text)):
        return [text]
    first, last = found.groups()
    step = 1 if int(first) <= int(last) else -1
    numbers, tails = range(int(first), int(last) + step, step), ranges(text[found.end() :])
    if len(numbers) * len(tails) > MAX_RANGE:
        raise ConfigError(f"{text}: a range may give at most {MAX_RANGE:,} names")
    width = max((len(end) for end in (first, last) if end.startswith("0")), default=1)
    return [f"{text[: found.start()]}{n:0{width}}{tail}" for n in numbers for tail in tails]


def identity(folder: str) -> str:
    return folder.rstrip("/") if urls.is_url(folder) else os.path.realpath(folder)


def is_folder(path: str) -> bool:
    return urls.kind(path) == "directory" if urls.is_url(path) else os.path.isdir(path)


def exists(path: str) -> bool:
    return urls.kind(path) is not None if urls.is_url(path) else os.path.lexists(path)


def walk(folder: str, suffixes: tuple[str, ...], barred: Barred) -> Iterator[str]:
    """The files with these endings, at any depth."""
    if (own := identity(folder)) in barred:
        return
    if (children := _children(folder)) is None:
        yield folder  # it fails as an input, and so is reported with its cause
        return
    prefix = os.path.join(folder, "")
    for name, has_children in children:
        if name.startswith("."):
            continue
        if has_children:
            yield from walk(prefix + name, suffixes, barred | {own})
        elif name.lower().endswith(suffixes):
            yield prefix + name


def glob(pattern: str, suffixes: tuple[str, ...], barred: Barred) -> Iterator[tuple[str, bool]]:
    """Each file that matches or that `walk` finds in a folder that does, and whether it matches.

    The standard library's would go round link loops, and misread `holiday [2020]/*.jpg`.
    """

    def matches(folder: str, parts: Sequence[str], barred: Barred) -> Iterator[tuple[str, bool]]:
        part, *rest = parts
        if (children := _children(folder or ".")) is None:
            yield folder, False  # as in `walk`
            return
        if part == "**" and rest:
            yield from matches(folder, rest, barred)
            rest = [*parts]
        barred |= {identity(folder or ".")}
        for name, has_children in _select(children, part):
            path = os.path.join(folder, name)
            if not has_children:
                yield from [] if rest else [(path, True)]
            elif not rest:
                yield from ((file, False) for file in walk(path, suffixes, barred))
            elif name == ".." or identity(path) not in barred:
                yield from matches(path, rest, barred)

    parts = pattern.split("/")
    fixed = next(place for place, part in enumerate(parts) if is_pattern(part))
    root = "".join(f"{part}/" for part in parts[:fixed])
    if is_folder(root or "."):
        yield from matches(root, [part for part in parts[fixed:] if part not in ("", ".")], barred)


def _select(children: list[tuple[str, bool]], part: str) -> list[tuple[str, bool]]:
    if literal := [child for child in [*children, ("..", True)] if child[0] == part]:
        return literal
    visible = (child for child in children if part.startswith(".") or not child[0].startswith("."))
    return [child for child in visible if fnmatch.fnmatchcase(child[0], part)]


def _children(folder: str) -> list[tuple[str, bool]] | None:
    """None if a local folder cannot be read."""
    if urls.is_url(folder):
        return sorted(urls.children(folder))
    try:
        with os.scandir(folder) as listing:
            return sorted(
                (entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())
                for entry in listing
            )
    except OSError:
        return None
