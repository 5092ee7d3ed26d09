"""Reads and records a golden set's folder: the index, and a file of values for each input."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from vispipe.base.dtypes import Array
from vispipe.base.errors import ConfigError, Error, InputError
from vispipe.base.files import read_file
from vispipe.golden import index, packing
from vispipe.golden.index import FORMAT_VERSION, INDEX, Damaged, Index, Origin, RecordedInput
from vispipe.golden.subject import Subject, bands

EXPECTED = "expected"


def safe_name(name: str, *details: str) -> str:
    """Return a short file name that every system takes, and that no other arguments give."""
    words = re.sub("[^a-z0-9_]+", "-", name.lower())[-48:].strip("-") or "input"
    identity = " ".join([name, *details]).encode(errors="backslashreplace")
    return f"{words}-{index.digest(identity)[:16]}"


def expected(folder: Path, entry: RecordedInput) -> dict[str, Array]:
    """Return an input's recorded outputs, of which a set of digests has none."""
    if entry.values is None:
        return {}
    path = folder / EXPECTED / entry.values
    names = sorted(entry.outputs)
    summaries = [entry.outputs[name] for name in names]
    try:
        arrays = packing.unpack(read_file(path), list(map(index.spec_of, summaries)))
    except InputError as error:
        raise Damaged(path, error.cause) from None
    except ValueError as error:
        raise Damaged(path, f"it cannot be unpacked ({error})") from None
    if list(map(index.summarise, arrays)) != summaries:
        raise Damaged(path, f"it does not hold the values that {INDEX} lists")
    return dict(zip(names, arrays, strict=True))


def record(folder: Path, subject: Subject, origin: Origin, digests_only: bool) -> int:
    """Record a golden set and return its size in bytes. After a failure, the old one is whole."""
    if not subject.items:
        raise ConfigError("a golden set needs at least one input")
    new = Index(FORMAT_VERSION, origin, subject.recorded_config, {})
    is_new = not os.path.lexists(folder)
    try:
        old_files = _listed_files(folder / INDEX)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".recording-", dir=folder) as staging:
            for name in sorted(subject.items):
                new.images[name] = _stage(folder, Path(staging), subject, name, digests_only)
            _switch(folder, Path(staging), new)
        files = {entry.values for entry in new.images.values() if entry.values}
        for name in old_files - files:
            (folder / EXPECTED / name).unlink(missing_ok=True)
        paths = [folder / INDEX, *(folder / EXPECTED / name for name in files)]
        return sum(map(os.path.getsize, paths))
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # it is empty only after a failure


def _stage(
    folder: Path, staging: Path, subject: Subject, name: str, digests_only: bool
) -> RecordedInput:
    """Run one input, and put its values into `staging` unless the set has them already."""
    seen = subject.observe(name)
    if seen.error:
        raise InputError(f"{seen.error.cause}; nothing was recorded", seen.error.source)
    assert seen.pixels is not None
    pixels = index.summarise(seen.pixels)
    outputs = seen.summaries()
    entry = RecordedInput(file=seen.file, pixels=pixels, bands=bands(seen.pixels), outputs=outputs)
    if not digests_only:
        keys = sorted(outputs)  # a formatter may reorder the index
        entry.values = safe_name(name, *(outputs[key] for key in keys)) + ".bin"
        try:
            expected(folder, entry)  # it stays, since another liblzma may give other bytes
        except Damaged:
            (staging / entry.values).write_bytes(packing.pack([seen.outputs[key] for key in keys]))
    return entry


def _switch(folder: Path, staging: Path, new: Index) -> None:
    """Move the staged files into the set, and then replace its index in one step.

    Files are named by their content, so new ones never overwrite what the old index needs.
    """
    values = folder / EXPECTED
    for path in sorted(staging.iterdir()):
        values.mkdir(exist_ok=True)
        path.replace(values / path.name)
    if values.is_dir():
        with suppress(FileExistsError), open(values / ".gitattributes", "xb") as attributes:
            attributes.write(b"*.bin binary\n")  # whatever the project does to line ends
    (staging / INDEX).write_bytes(index.encode(new))
    (staging / INDEX).replace(folder / INDEX)


def _listed_files(path: Path) -> set[str]:
    """Return the files of values that an index names, even if a merge has left it unreadable."""
    if not path.is_file():
        return set()
    with suppress(Damaged):
        index.read(path)  # this refuses a newer format
    return set(re.findall(rf'"values":\s*"({index.VALUES_NAME})"', path.read_text("latin-1")))
