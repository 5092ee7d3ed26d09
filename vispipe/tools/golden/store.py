"""A golden set's folder: the index, and a file of expected values for each input."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vispipe.base.dtypes import Array
from vispipe.tools.golden import index, packing
from vispipe.tools.golden.index import INDEX, Damaged, Entry, Index

EXPECTED = "expected"


def safe_name(name: str, identity: str) -> str:
    """A short file name that every system takes, and that no other `identity` gets."""
    words = re.sub("[^a-z0-9_]+", "-", name.lower())[-48:].strip("-") or "input"
    return f"{words}-{index.digest(identity.encode(errors='backslashreplace'))[:16]}"


def expected(folder: Path, entry: Entry) -> dict[str, Array]:
    """The recorded outputs; none in a set of digests only."""
    if entry.values is None:
        return {}
    path, names = folder / EXPECTED / entry.values, sorted(entry.outputs)
    summaries = [entry.outputs[name] for name in names]
    try:
        arrays = packing.unpack(path.read_bytes(), list(map(index.form_of, summaries)))
    except OSError as error:
        raise Damaged(path, error.strerror) from None
    except ValueError as error:
        raise Damaged(path, f"it cannot be unpacked ({error})") from None
    if list(map(index.summarise, arrays)) != summaries:
        raise Damaged(path, f"it does not hold the values that {INDEX} lists")
    return dict(zip(names, arrays, strict=True))


class Recording:
    """Files wait in `staging` until all are made.

    They are named by their content, so new ones never overwrite what the old index needs, and
    replacing the index switches from the old set to the new in one step.
    """

    def __init__(self, folder: Path, staging: Path) -> None:
        self.folder, self.staging = folder, staging

    def add(self, name: str, entry: Entry, outputs: dict[str, Array]) -> None:
        keys = sorted(outputs)  # a formatter may reorder the index
        content = " ".join([name, *(entry.outputs[key] for key in keys)])
        entry.values = f"{safe_name(name, content)}.bin"
        try:
            expected(self.folder, entry)  # it stays, since another liblzma may give other bytes
        except Damaged:
            (self.staging / entry.values).write_bytes(packing.pack([outputs[key] for key in keys]))

    def finish(self, new: Index, old_files: set[str]) -> None:
        values = self.folder / EXPECTED
        for path in sorted(self.staging.iterdir()):
            values.mkdir(exist_ok=True)
            path.replace(values / path.name)
        if values.is_dir():
            with suppress(FileExistsError), open(values / ".gitattributes", "xb") as attributes:
                attributes.write(b"*.bin binary\n")  # whatever the project does to line ends
        (self.staging / INDEX).write_bytes(index.encode(new))
        (self.staging / INDEX).replace(self.folder / INDEX)
        for name in old_files - {entry.values for entry in new.images.values()}:
            (values / name).unlink(missing_ok=True)


@contextmanager
def recording(folder: Path) -> Iterator[Recording]:
    is_new = not os.path.lexists(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".recording-", dir=folder) as staging:
            yield Recording(folder, Path(staging))
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise


def files_of(folder: Path) -> set[str]:
    """The files of values that the index names, even if a merge has left it unreadable."""
    path = folder / INDEX
    if not path.exists():
        return set()
    with suppress(Damaged):
        index.read(path)  # this refuses a newer format
    return set(re.findall(rf'"values":\s*"({index.VALUES_NAME})"', path.read_text("latin-1")))
