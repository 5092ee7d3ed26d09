"""`vispipe.read`, and the choice of inputs that it shares with the commands."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

from vispipe.base.errors import ConfigError, quoted, unknown
from vispipe.inputs.items import Item
from vispipe.sources import containers, entries, kinds, search, sharding
from vispipe.sources.documents import DPI, MAX_DPI, paging
from vispipe.sources.documents.pdf_ahead import PagesAhead
from vispipe.sources.documents.sorting import PdfFile
from vispipe.sources.frames import FrameChoice
from vispipe.sources.remote.client import DEFAULT_CLIENT, TIMEOUT, Client
from vispipe.sources.remote.retries import RETRIES, RetryPolicy
from vispipe.sources.selection import Selection
from vispipe.sources.sharding import Division, Shard

_Path = str | os.PathLike[str]
_KINDS = ("image", "video", "tensor", "samples")


def read(
    inputs: _Path | Iterable[_Path],
    *,
    keep: str | Iterable[str] | None = None,
    column: str | None = None,
    shard: tuple[int, int] | None = None,
    kind: Literal["image", "video", "tensor", "samples"] = "image",
    dpi: float = DPI,
    step: int | None = None,
    fps: float | None = None,
    downloads: int | None = None,
    timeout: float = TIMEOUT,
    headers: Mapping[str, str] | None = None,
    retries: int = RETRIES,
) -> Iterator[Item]:
    """Yield the inputs in files, folders, documents, archives, tables and URLs, for `Pipeline.map`.

    Each item has a `name`, its `content`, and the `columns` that `keep` names. With no `keep`, a
    loose file has the column "folder". `column` is that of a table's inputs, and `kind` is the
    config's, or "samples" for images and .npy files. `shard=(i, n)` gives part `i` of `n`, counted
    from 0. `downloads` URLs are fetched at once, with the `headers`, and each is tried `retries`
    more times after a transient error, such as `timeout` seconds of silence.

    Each page of a PDF or a TIFF is an input, and a PDF is rendered at `dpi`. Given `step` or `fps`,
    so are those frames of each video, with the column "time".

    The files are found now, and read as the items are taken. The content of an item that cannot be
    read is its InputError, so it fails alone in `map`.
    """
    if kind not in _KINDS:
        raise unknown("kind", kind, _KINDS)
    if not isinstance(retries, int) or retries < 0:
        raise ConfigError(f"retries must be a whole number, not {quoted(retries)}")
    if not isinstance(headers, Mapping | None):
        raise ConfigError("headers must be a mapping from names to values")
    request = Request(
        inputs=_texts(inputs, "inputs must be paths or URLs"),
        column=column,
        keep=tuple(dict.fromkeys(_texts(keep or (), "keep must be names"))),
        shard=None if shard is None else Shard.of(shard),
        client=Client(downloads, timeout, tuple((headers or {}).items())),
        dpi=dpi,
        step=step,
        fps=fps,
    )
    if not request.inputs:
        return iter(())
    files, selection, _ = request.find(kind)
    selection = selection._replace(shows_folder=not request.keep)
    return entries.entries(files, selection, RetryPolicy(retries, skips=True))


def _texts(given: Any, rule: str) -> list[str]:
    is_one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    values = [given] if is_one else list(given)
    for value in values:
        if not isinstance(value, str | os.PathLike):
            raise ConfigError(f"{rule}, not {type(value).__name__}")
    return [str(os.fsdecode(value)) for value in values]


def _resolution(dpi: Any) -> float:
    if isinstance(dpi, bool) or not isinstance(dpi, Real) or not 1 <= float(dpi) <= MAX_DPI:
        raise ConfigError(f"dpi must be a number from 1 to {MAX_DPI:,}, not {quoted(dpi)}")
    return int(float(dpi)) if float(dpi).is_integer() else float(dpi)


class InputSet(NamedTuple):
    """The files to read, and what to take from them."""

    files: list[str]
    selection: Selection
    division: Division | None  # of a shard

    @property
    def left_out(self) -> kinds.LeftOut:
        """What the search has passed over, and the reading of archives so far."""
        assert self.selection.left_out is not None
        return self.selection.left_out

    @property
    def total(self) -> int | None:
        """The number of inputs, unless only reading can tell it."""
        return None if containers.among(self.files) else len(self.files)


class Request(NamedTuple):
    """The inputs that a caller asks for, as they were given."""

    inputs: Sequence[str]
    lists: Sequence[str] = ()  # files with further inputs, one on each line
    column: str | None = None
    keep: tuple[str, ...] = ()
    shard: Shard | None = None
    client: Client = DEFAULT_CLIENT
    dpi: float = DPI
    step: int | None = None
    fps: float | None = None

    def find(
        self,
        kind: str,
        output: search.OutputFolder | None = None,
        version: int = kinds.SEARCH_VERSION,
        division: Division | None = None,
    ) -> InputSet:
        """Find and check the files. A resumed job gives its `version` and `division`."""
        left_out = kinds.LeftOut()
        dpi = _resolution(self.dpi)
        frames = self._frames(kind, version)
        takes_videos = frames is not None
        files = search.find_any(
            self.inputs, kind, self.lists, output, left_out, version, takes_videos
        )
        file_kind = kinds.file_kind(kind, version)
        if kinds.has_pages(kind, version):
            file_kind = kinds.with_pages(file_kind, True, takes_videos)
        selection = Selection(
            file_kind, self.column, self.keep, left_out, self.client, version=version
        )
        containers.check(files, selection, takes_videos)
        input_set = self._share(files, selection, division)
        if not kinds.has_pages(kind, version):
            return input_set
        pdfs = [file for file in input_set.files if isinstance(file, PdfFile)]
        renderer = paging.renderer() if pdfs else None
        # The shards must agree on the number of pages in a PDF that they share.
        if renderer is None and any(map(input_set.selection.portion_of, pdfs)):
            raise ConfigError(paging.INSTALL)
        ahead = PagesAhead(dpi, self.client)
        settings = paging.Paging(dpi, frames, renderer, ahead, kinds.keeps_bands(kind))
        return input_set._replace(
            selection=input_set.selection._replace(paging=settings).expecting(pdfs)
        )

    def _frames(self, kind: str, version: int) -> FrameChoice | None:
        if self.step is None and self.fps is None:
            return None
        choice = FrameChoice(step=self.step, fps=self.fps)
        if not kinds.has_pages(kind, kinds.SEARCH_VERSION):
            raise ConfigError(f'--step and --fps are for image configs, not for kind = "{kind}"')
        if not kinds.has_pages(kind, version):
            raise ConfigError("an earlier release began this job, with no --step or --fps")
        return choice

    def _share(self, files: list[str], selection: Selection, division: Division | None) -> InputSet:
        if self.shard is None:
            return InputSet(files, selection, None)
        if division is None or division.shard != self.shard:
            division = Division.of(self.shard, files, self.client)
        elif division.names != sharding.checksum(files):
            raise ConfigError(
                f"cannot resume shard {self.shard}, since the inputs have changed, and so would "
                "every shard's part of them; give the same inputs, or start all the shards again"
            )
        files, portions = division.share(files)
        return InputSet(files, selection._replace(portions=portions), division)
