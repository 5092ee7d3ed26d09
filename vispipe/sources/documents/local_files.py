"""Puts a file on this machine, for a reader that jumps about in it from other threads."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress

from vispipe.base.files import as_input_errors
from vispipe.sources import stamps, streams
from vispipe.sources.remote import urls
from vispipe.sources.remote.client import Client


class LocalFile(os.PathLike[str]):
    """A path as it is, or a copy of a URL's file that lasts as long as this object.

    It raises InputError if the file cannot be read.
    """

    def __init__(self, file: str, client: Client) -> None:
        with as_input_errors(), streams.opened(file, client) as stream:
            self.stamp = streams.stamp_of(stream)  # of the original, for a job to record
            if urls.is_url(file):
                descriptor, self.path = tempfile.mkstemp(prefix="vispipe-")
                weakref.finalize(self, _remove, self.path, os.getpid())
                with open(descriptor, "wb") as copy:
                    shutil.copyfileobj(stream, copy)
                self.own_stamp = stamps.of_status(os.stat(self.path))
            else:
                assert self.stamp
                self.path = file if os.path.isabs(file) else os.path.join(os.getcwd(), file)
                self.own_stamp = self.stamp

    def __fspath__(self) -> str:
        return self.path


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.remove(path)
