"""Paths of the form `zip://MEMBER::ARCHIVE`, which the datasets library stores for zipped folders.

fsspec would read the archive's whole directory again for each member.
"""

import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from vispipe.base.errors import InputError, ResourceError
from vispipe.sources import streams
from vispipe.sources.data_sets import archives
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import Client
from vispipe.sources.remote.urls import Stamp

_MAX_OPEN = 8


@dataclass
class _OpenZip:
    archive: zipfile.ZipFile
    stamp: Stamp | None
    resources: ExitStack = field(repr=False)


class OpenZips:
    """The archives that were used last. Any thread may read from them, one at a time."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._open: OrderedDict[str, _OpenZip] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, path: str) -> tuple[bytes, Stamp | None]:
        """Return a member's content and the stamp of its archive, or raise InputError."""
        member, file = urls.zip_parts(path)
        with self._using(file) as opened:
            try:
                entry = opened.archive.getinfo(member)
            except KeyError:
                raise InputError("the archive has no such member") from None
            return archives.zip_member(opened.archive, entry), opened.stamp

    @contextmanager
    def _using(self, file: str) -> Iterator[_OpenZip]:
        with self._lock:
            opened = self._open.pop(file, None) or _open(file, self._client)
            try:
                yield opened
            except ResourceError:  # the next try needs a new connection
                opened.resources.close()
                raise
            except InputError:
                self._keep(file, opened)
                raise
            self._keep(file, opened)

    def _keep(self, file: str, opened: _OpenZip) -> None:
        self._open[file] = opened
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)[1].resources.close()

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].resources.close()


def _open(file: str, client: Client) -> _OpenZip:
    with ExitStack() as stack:
        stream = stack.enter_context(streams.opened(file, client, jumps=True, reads_ahead=False))
        try:
            archive = stack.enter_context(zipfile.ZipFile(stream))
        except Exception as error:  # zipfile raises all kinds
            raise archives.fault_of(error) from None
        return _OpenZip(archive, streams.stamp_of(stream), stack.pop_all())
