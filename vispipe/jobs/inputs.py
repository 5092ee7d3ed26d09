"""Expands the command line's files and folders into a list of files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vispipe import tensor_files
from vispipe.errors import ConfigError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic"),
    *(".heif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"),
    *(".tga", ".qoi"),
)


def find(paths: Iterable[str], tensors: bool, skip: Path | None = None) -> list[str]:
    """A file is taken whatever its name. A folder gives those of a known kind, at any depth."""
    suffixes = tensor_files.SUFFIXES if tensors else IMAGE_SUFFIXES
    skipped = {os.path.realpath(skip)} if skip else set()
    found: list[str] = []
    for path in paths:
        found += _walk(path, suffixes, skipped) if os.path.isdir(path) else [path]
    if not found:
        raise ConfigError(f"no input files: none ends in {', '.join(suffixes)}")
    return found


def _walk(folder: str, suffixes: tuple[str, ...], above: set[str]) -> Iterator[str]:
    """`above` holds the folders that a link must not lead back into."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder  # it fails as an input, and so is reported with its cause
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, suffixes, above | {real})
        elif entry.name.lower().endswith(suffixes):
            yield entry.path
