"""Expands the command line's files, folders, patterns and lists into the names of files."""

import codecs
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vispipe.base import tensor_files
from vispipe.base.errors import ConfigError
from vispipe.sources import archives, containers, tables, trees, urls

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic"),
    *(".heif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"),
    *(".tga", ".qoi"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".ts", ".mts", ".m2ts"),
)
# For each kind of input, the endings of the files that a folder gives.
SUFFIXES = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES, "tensor": tensor_files.SUFFIXES}
STDIN = "-"
_log = logging.getLogger("vispipe")


class OutputFolder(NamedTuple):
    """Where a job writes, and a test for the names of its own files there."""

    name: str
    owns: Callable[[str], bool]


def find(paths: Iterable[str], kind: str) -> list[str]:
    """Return local files. One that is named is always taken; folders give known kinds."""
    search = _Search(SUFFIXES[kind], None, is_local=True)
    return search.checked([file for path in paths for file in search.expand(path)])


def find_any(
    paths: Iterable[str],
    kind: str,
    lists: Iterable[str] = (),
    output: OutputFolder | None = None,
) -> list[str]:
    """Return files as `find` does, with containers, URLs, and the files that `lists` name."""
    search = _Search(SUFFIXES[kind], output, is_local=False)
    files: list[str] = []
    for path in paths:
        is_stdin = path == STDIN and not os.path.lexists(path)
        files += _listed(path) if is_stdin else search.expand(urls.localized(path))
    for name in lists:
        files += _listed(name)
    for url in {file.partition(":")[0]: file for file in files if urls.is_url(file)}.values():
        urls.require(url)
    return search.checked(list(_containers_once(files)))


@dataclass
class _Search:
    suffixes: tuple[str, ...]
    output: OutputFolder | None
    is_local: bool

    def __post_init__(self) -> None:
        self.barred = frozenset([trees.identity(self.output.name)] if self.output else [])
        self.known = self.suffixes + (() if self.is_local else archives.SUFFIXES)
        self.tables = () if self.is_local else tables.SUFFIXES

    def expand(self, path: str) -> Iterator[str]:
        if self.is_local and urls.is_url(path):
            raise ConfigError(f"{path}: this command reads local files only")
        try:
            names = trees.ranges(path)
            for name in [path] if len(names) > 1 and os.path.lexists(path) else names:
                yield from self._one(name)
        except OSError as error:
            raise ConfigError(f"cannot list {path}: {error.strerror}") from None

    def _one(self, path: str) -> Iterable[str]:
        is_pattern = trees.is_pattern(path)
        if urls.is_url(path) and (
            urls.is_web(path) or (path.lower().endswith(self.known) and not is_pattern)
        ):
            return [path]  # with no request, since a range may give thousands
        if trees.is_folder(path):
            return self._folder(path)
        if is_pattern and not trees.exists(path):
            if matches := list(dict.fromkeys(self._matches(path))):
                return matches
            if re.search("[*?]", path):
                raise ConfigError(f"no input files match {path}")
        return [path]

    def _matches(self, pattern: str) -> list[str]:
        """Return what a pattern gives. Tables that it does not name count only if all are such."""
        names_a_kind, found = not pattern.endswith("*"), []
        for path, is_match in trees.glob(pattern, self.suffixes + self.tables, self.barred):
            is_wanted = names_a_kind or path.lower().endswith(self.known + self.tables)
            if not is_match or (is_wanted and not pattern.endswith("/")):
                found.append((path, is_match and names_a_kind))
        are_tables = all(tables.is_table(path) for path, _ in found)
        return [path for path, named in found if named or are_tables or not tables.is_table(path)]

    def _folder(self, folder: str) -> list[str]:
        """Return a folder's loose files, or else its archives, or else its tables.

        Archives are often the source of the files beside them, and tables their index.
        """
        kinds: dict[str, list[str]] = {"file": [], "archive": [], "table": []}
        for file in trees.walk(folder, self.known + self.tables, self.barred):
            is_archive, is_table = archives.is_archive(file), tables.is_table(file)
            kinds["archive" if is_archive else "table" if is_table else "file"].append(file)
        taken, *others = [kind for kind, files in kinds.items() if files] or ["file"]
        if taken != "file":
            _log.info(f"{folder}: reading its {len(kinds[taken]):,} {taken}(s)")
        for kind in others:
            count = len(kinds[kind])
            _log.warning(f"{folder}: left out {count:,} {kind}(s); name them to have them read")
        return kinds[taken]

    def checked(self, files: list[str]) -> list[str]:
        if self.barred:
            files = [file for file in files if not self._is_output(file)]
        if not files:
            outside = " outside the output folder" if self.barred else ""
            endings = ", ".join(self.known + self.tables)
            raise ConfigError(f"no input files: none{outside} ends in {endings}")
        return files

    def _is_output(self, file: str) -> bool:
        """Return whether a file is the job's own output, which a shell's pattern may name."""
        folder, name = os.path.split(file)
        return (
            bool(self.output and self.output.owns(name))
            and trees.identity(folder or ".") in self.barred
        )


def _listed(name: str) -> list[str]:
    """Return the names in a list: one on each line or, if there are NULs, between those."""
    try:
        data = sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes()
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ConfigError(f"{name}: the list is UTF-16 text; save it as UTF-8")
    data = data.removeprefix(codecs.BOM_UTF8)
    lines = data.split(b"\0") if b"\0" in data else data.splitlines()
    return [urls.localized(os.fsdecode(line)) for line in lines if line.strip()]


def _containers_once(files: Iterable[str]) -> Iterator[str]:
    """Yield the files with no container twice, since a manifest could not tell the two apart."""
    seen = set()
    for file in files:
        if file not in seen:
            yield file
            if containers.is_container(file):
                seen.add(file)
