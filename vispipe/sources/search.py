"""Expands the command line's files, folders, patterns and lists into the names of files."""

import codecs
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.redaction import redacted
from vispipe.sources import containers, kinds, streams, trees
from vispipe.sources.data_sets import saved_sets
from vispipe.sources.documents import paging, sorting
from vispipe.sources.kinds import SEARCH_VERSION, LeftOut
from vispipe.sources.remote import urls
from vispipe.sources.tables import columnar
from vispipe.sources.trees import Reach

STDIN = "-"
_HEADS_AT_ONCE = 4096  # bounds the requests that wait for a thread
_DOCUMENTS = kinds.PDFS + kinds.VIDEOS
_READ_HINT = "vispipe.read gives every page"
_log = logging.getLogger("vispipe")


class OutputFolder(NamedTuple):
    """Where a job writes, and what gives a file's path in there if its name is one of the job's."""

    location: str
    path_of: Callable[[str], str | None]


def find(paths: Iterable[str], kind: str) -> list[str]:
    """Return local files. One that is named is always taken; folders give known kinds."""
    search = _Search(kind, SEARCH_VERSION, None, LeftOut(), is_local=True)
    files = search.checked([file for path in paths for file in search.expand(path)])
    if search.left_out:
        _log.info(search.left_out.sentence())
    search.warn()
    if search.has_pages:
        tiffs = [file for file in files if file.lower().endswith(kinds.TIFFS)]
        sorts = map(type, sorting.sorted_out(tiffs, search.rules))
        if count := Counter(sorts)[sorting.TiffFile]:
            _log.warning(f"{count:,} TIFF(s) give only their first page; {_READ_HINT}")
    return files


def find_any(
    paths: Iterable[str],
    kind: str,
    lists: Iterable[str] = (),
    output: OutputFolder | None = None,
    left_out: LeftOut | None = None,
    version: int = SEARCH_VERSION,
    takes_videos: bool = False,
) -> list[str]:
    """Return files as `find` does, with containers, URLs, and the files that `lists` name.

    What the search passes over is counted in `left_out`. If it `takes_videos`, they are containers
    for an image config.
    """
    counts = LeftOut() if left_out is None else left_out
    search = _Search(kind, version, output, counts, is_local=False, takes_videos=takes_videos)
    files: list[str] = []
    for path in paths:
        is_stdin = path == STDIN and not os.path.lexists(path)
        files += search.listed(path) if is_stdin else search.expand(urls.localized(path))
    for name in lists:
        files += search.listed(name)
    remote = filter(urls.is_url, map(urls.outer_file, files))
    one_of_each_scheme = {url.partition(":")[0]: url for url in remote}
    for url in one_of_each_scheme.values():
        urls.require(url)
    files = search.checked(files)
    search.warn()
    if search.has_pages:
        files = sorting.sorted_out(files, search.rules, containers.ENDINGS)
    return list(_containers_once(files, version))


@dataclass
class _Search:
    input_kind: str
    version: int
    output: OutputFolder | None
    left_out: LeftOut
    is_local: bool
    takes_videos: bool = False

    def __post_init__(self) -> None:
        self.kind = kinds.file_kind(self.input_kind, self.version)
        self.has_pages = kinds.has_pages(self.input_kind, self.version)
        self.rules = sorting.Rules(self.takes_videos, kinds.keeps_bands(self.input_kind))
        if self.has_pages and not self.is_local:
            self.kind = kinds.with_pages(self.kind, paging.is_installed(), self.takes_videos)
        self.barred = frozenset([trees.identity(self.output.location)] if self.output else [])
        self.containers = [
            container
            for container in containers.BY_ENDING
            if container.is_searched and container.since <= self.version and not self.is_local
        ]
        self.endings = sum(
            (container.suffixes for container in self.containers), self.kind.suffixes
        )

    def listed(self, name: str) -> list[str]:
        """Return the names in a list: one on each line or, if there are NULs, between those."""
        data = _list_bytes(name)
        is_exact = b"\0" in data
        lines = data.split(b"\0") if is_exact else data.splitlines()
        names = (os.fsdecode(line) for line in lines if line.strip())
        if not is_exact and self.version > 1:
            names = (_as_meant(name) for name in names)
        return [urls.localized(name) for name in names]

    def expand(self, path: str) -> Iterator[str]:
        if self.is_local and urls.is_url(path):
            raise ConfigError(f"{path}: this command reads local files only")
        try:
            names = trees.ranges(path)
            if len(names) > 1 and os.path.lexists(path):  # the braces are part of a file's name
                names = [path]
            for name in names:
                yield from self._one(name)
        except OSError as error:
            raise ConfigError(f"cannot list {path}: {error.strerror}") from None

    def _one(self, path: str) -> Iterable[str]:
        is_pattern = trees.is_pattern(path)
        names_a_file = urls.plain_name(path).endswith(self.endings) and not is_pattern
        names_a_file &= not columnar.is_table(path)  # a folder of tables is often named like one
        if urls.is_url(path) and (urls.is_web(path) or names_a_file):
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
        names_a_kind = not urls.plain_name(pattern).endswith("*")
        reached = list(trees.glob(pattern, self.barred))
        if pattern.endswith("/"):
            reached = [(path, reach) for path, reach in reached if reach != "matched"]
        named = {path for path, reach in reached if reach == "matched" and names_a_kind}
        files = self._inputs(reached, named)
        if not all(columnar.is_table(file) or self._is_document(file) for file in files):
            indexes = {file for file in files if columnar.is_table(file)} - named
            files = self._without(files, indexes)
        return files

    def _folder(self, folder: str) -> list[str]:
        """Return a folder's loose files, or else its archives, or else its tables.

        Archives are often the source of the files beside them, and tables their index. Those that
        outnumber the files can be neither, and are read with them. PDFs and videos are always
        read, and keep nothing else out.
        """
        files = self._inputs(trees.walk(folder, self.barred), set())
        counts = Counter(map(self._sort_of, files))
        sorts = ["file", *(container.noun for container in self.containers)]
        present = [sort for sort in sorts if counts[sort]]
        taken = present[:1]
        if self.version > 1 and len(present) > 1 and 0 < counts["file"] < counts[present[1]]:
            taken = present[:2]
        name = redacted(folder)
        for sort in present:
            if sort not in taken:
                left_out = f"left out {counts[sort]:,} {sort}(s)"
                _log.warning(f"{name}: {left_out}; name them to have them read")
            elif sort != "file":
                _log.info(f"{name}: reading its {counts[sort]:,} {sort}(s)")
        if taken == present:
            return files
        unwanted = set(present) - set(taken)
        return self._without(files, {file for file in files if self._sort_of(file) in unwanted})

    def _is_document(self, file: str) -> bool:
        return self.has_pages and urls.plain_name(file).endswith(_DOCUMENTS)

    def _sort_of(self, file: str) -> str:
        if self._is_document(file):
            return "document"
        container = containers.container_of(file)
        return container.noun if container and container in self.containers else "file"

    def _inputs(self, reached: Iterable[tuple[str, Reach]], named: set[str]) -> list[str]:
        """Return the files that are `named` or of a known kind, in order. Count the others."""
        files = []
        doubtful = []  # only their first bytes can tell
        for path, reach in reached:
            name = urls.plain_name(path)
            if reach == "hidden":
                self.left_out.add(name, is_hidden=True)
            elif reach == "shut" or name.endswith(self.endings) or path in named:
                files.append(path)
            elif self.kind.may_hide_in(name):
                files.append(path)
                doubtful.append(path)
            else:
                self.left_out.add(name)
        files = self._without(files, self._unrecognised(doubtful))
        return self._without(files, saved_sets.surplus(files)) if self.version > 1 else files

    def _without(self, files: list[str], unwanted: set[str]) -> list[str]:
        for file in sorted(unwanted):
            self.left_out.add(urls.plain_name(file))
        return [file for file in files if file not in unwanted] if unwanted else files

    def _unrecognised(self, files: list[str]) -> set[str]:
        """Return the files, all from one search, whose first bytes are not those of an input."""
        if not (files and urls.is_url(files[0])):
            return {file for file in files if not self._holds_input(file)}
        are_inputs: list[bool] = []
        with ThreadPoolExecutor(urls.requests_at_once(files[0]), "vispipe-search") as pool:
            for start in range(0, len(files), _HEADS_AT_ONCE):
                are_inputs += pool.map(self._holds_input, files[start : start + _HEADS_AT_ONCE])
        return {file for file, is_input in zip(files, are_inputs, strict=True) if not is_input}

    def _holds_input(self, file: str) -> bool:
        assert self.kind.recognises
        try:
            with streams.opened(file, reads_ahead=False) as stream:
                return self.kind.recognises(stream.read(kinds.HEAD_BYTES))
        except ResourceError as error:
            if urls.is_url(file) and urls.kind(file) == "directory":  # a server's link to one
                return False
            raise ConfigError(f"cannot tell what {file} holds: {error.cause}") from None
        except InputError as error:
            # A file that may not be read could be an input, and so is to fail as one.
            return containers.is_out_of_reach(error.cause) and _is_there(file)

    def checked(self, files: list[str]) -> list[str]:
        if self.barred:
            files = [file for file in files if not self._is_output(file)]
        if not files:
            outside = " outside the output folder" if self.barred else ""
            counts = f". {self.left_out.sentence()}" if self.left_out else ""
            counts += "".join(f". {hint}" for hint in self._hints())
            raise ConfigError(
                f"no input files: none{outside} is of a known kind of {self.input_kind}{counts}"
            )
        return files

    def warn(self) -> None:
        for hint in self._hints():
            _log.warning(hint)

    def _hints(self) -> Iterator[str]:
        """Yield how the PDFs and the videos that were left out can be read."""
        if not self.has_pages:
            return
        if count := sum(self.left_out[ending] for ending in kinds.PDFS):
            hint = _READ_HINT if self.is_local else paging.INSTALL
            yield f"{count:,} PDF(s) are left out; {hint}"
        count = sum(self.left_out[ending] for ending in kinds.VIDEOS)
        if count and not self.is_local:
            yield f"{count:,} video(s) are left out; {sorting.VIDEO_HINT}"

    def _is_output(self, file: str) -> bool:
        """Return whether a file is the job's own output, which a shell's pattern may name."""
        assert self.output
        if (path := self.output.path_of(os.path.basename(file))) is None:
            return False
        own_folder = os.path.dirname(urls.join(self.output.location, path))
        return trees.identity(os.path.dirname(file) or ".") == trees.identity(own_folder)


def _is_there(file: str) -> bool:
    return urls.is_url(file) or os.path.isfile(file)


def _list_bytes(name: str) -> bytes:
    try:
        data = sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes()
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ConfigError(f"{name}: the list is UTF-16 text; save it as UTF-8")
    return data.removeprefix(codecs.BOM_UTF8)


def _as_meant(line: str) -> str:
    """Return a line without the spaces and quotes around it, unless a file has that very name."""
    bare = line.strip()
    if len(bare) > 2 and bare[0] == bare[-1] == '"':
        bare = bare[1:-1]
    return line if bare != line and os.path.lexists(line) else bare


def _containers_once(files: list[str], version: int) -> Iterator[str]:
    """Yield the files with no container twice, since a manifest could not tell the two apart."""
    seen: dict[str, str] = {}
    present = set(containers.among(files))
    for file in files:
        container = containers.container_of(file) if file in present else None
        if container and container.since > version:
            file = containers.LooseFile(file)
        elif container:
            name = redacted(file)
            if seen.get(name, file) != file:
                raise ConfigError(f"{name} is given twice, with different credentials")
            if name in seen:
                continue
            seen[name] = file
        yield file
