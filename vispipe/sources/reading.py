"""`vispipe.read`, and the choice of inputs that it shares with the commands."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from vispipe.base.errors import ConfigError, quoted, unknown
from vispipe.inputs.items import Item
from vispipe.sources import containers, entries, kinds, search, sharding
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
    downloads: int | None = None,
    timeout: float = TIMEOUT,
    headers: Mapping[str, str] | None = None,
    retries: int = RETRIES,
) -> Iterator[Item]:
    """Yield the inputs in files, folders, patterns, archives, tables and URLs, for `Pipeline.map`.

    Each item has a `name`, its `content`, and the `columns` that `keep` names. With no `keep`, a
    loose file has the column "folder". `column` is that of a table's inputs, and `kind` is the
    config's, or "samples" for images and .npy files. `shard=(i, n)` gives part `i` of `n`, counted
    from 0. `downloads` URLs are fetched at once, with the `headers`, and each is tried `retries`
    more times after a transient error, such as `timeout` seconds of silence.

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


class Found(NamedTuple):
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
        return None if any(map(containers.is_container, self.files)) else len(self.files)


class Request(NamedTuple):
    """The inputs that a caller asks for, as they were given."""

    inputs: Sequence[str]
    lists: Sequence[str] = ()  # files with further inputs, one on each line
    column: str | None = None
    keep: tuple[str, ...] = ()
    shard: Shard | None = None
    client: Client = DEFAULT_CLIENT

    def find(
        self,
        kind: str,
        output: search.OutputFolder | None = None,
        version: int = kinds.SEARCH_VERSION,
        division: Division | None = None,
    ) -> Found:
        """Find and check the files. A resumed job gives its `version` and `division`."""
        left_out = kinds.LeftOut()
        files = search.find_any(self.inputs, kind, self.lists, output, left_out, version)
        file_kind = kinds.file_kind(kind, version)
        selection = Selection(
            file_kind, self.column, self.keep, left_out, self.client, version=version
        )
        containers.check(files, selection)
        if self.shard is None:
            return Found(files, selection, None)
        if division is None or division.shard != self.shard:
            division = Division.of(self.shard, files, self.client)
        elif division.names != sharding.checksum(files):
            raise ConfigError(
                f"cannot resume shard {self.shard}, since the inputs have changed, and so would "
                "every shard's part of them; give the same inputs, or start all the shards again"
            )
        files, portions = division.share(files)
        return Found(files, selection._replace(portions=portions), division)
