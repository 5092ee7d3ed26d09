"""Records a golden set."""

from pathlib import Path

from vispipe.base.errors import ConfigError, Error, InputError
from vispipe.tools.golden import index, store
from vispipe.tools.golden.index import FORMAT_VERSION, INDEX, Entry, Index, Origin
from vispipe.tools.golden.subject import Subject, bands


def record(folder: Path, subject: Subject, origin: Origin, digests_only: bool) -> int:
    """Gives the set's size in bytes. If anything fails, a set that was there stays whole."""
    if not subject.items:
        raise ConfigError("a golden set needs at least one input")
    new = Index(FORMAT_VERSION, origin, subject.settings, {})
    try:
        old_files = store.files_of(folder)
        with store.recording(folder) as recording:
            for name in sorted(subject.items):
                seen = subject.observe(name)
                if seen.error:
                    raise InputError(f"{seen.error.cause}; nothing was recorded", seen.error.source)
                assert seen.pixels is not None
                new.images[name] = entry = Entry(
                    file=seen.file,
                    pixels=index.summarise(seen.pixels),
                    bands=bands(seen.pixels),
                    outputs={key: index.summarise(array) for key, array in seen.outputs.items()},
                )
                if not digests_only:
                    recording.add(name, entry, seen.outputs)
            recording.finish(new, old_files)
        files = [folder / store.EXPECTED / e.values for e in new.images.values() if e.values]
        return sum(path.stat().st_size for path in [folder / INDEX, *files])
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
