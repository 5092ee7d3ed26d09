"""Names a set's inputs, and finds them and the config again wherever the project has moved."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vispipe.base import resources
from vispipe.base.errors import ConfigError
from vispipe.golden.index import Origin
from vispipe.sources import search


class InputPaths(NamedTuple):
    """Files and folders, and the folder from which their files are named."""

    paths: Sequence[str]
    base: str

    @staticmethod
    def of(paths: Sequence[str]) -> "InputPaths":
        """Return the paths with, as their base, the deepest folder that holds them all."""
        whole = map(os.path.abspath, paths)
        folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in whole]
        return InputPaths(paths, os.path.commonpath(folders or [os.getcwd()]))

    def files(self, kind: str, may_be_gone: bool = False) -> dict[str, str]:
        """Return the files by name. With `may_be_gone`, missing paths are left out, not refused."""
        paths = [path for path in self.paths if os.path.lexists(path) or not may_be_gone]
        try:
            files = search.find(paths, kind)
        except ConfigError:
            if not may_be_gone:
                raise
            files = []
        named: dict[str, str] = {}
        for file in files:
            name = normal_name(_relative(file, self.base))
            if os.path.abspath(named.setdefault(name, file)) != os.path.abspath(file):
                raise ConfigError(f"two files in {self.base} have the name {name!r} in Unicode")
        return named


def normal_name(text: str) -> str:
    """Return the text as valid Unicode in one form, since macOS may take accents apart."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def origin_of(
    folder: Path, config: str | Path | None, dtype: str | None, inputs: InputPaths | None
) -> Origin:
    origin = Origin(dtype=dtype)
    if isinstance(config, str) and config.lower() in resources.presets():
        origin.preset = config.lower()
    elif config is not None:
        parent, name = os.path.split(os.path.abspath(config))
        origin.config = Path(_path_from(folder, parent), name).as_posix()
    if inputs:
        origin.folder = _path_from(folder, inputs.base)
        origin.inputs = sorted({_relative(path, inputs.base) for path in inputs.paths})
    return origin


def config_of(folder: Path, origin: Origin) -> str:
    if origin.preset:
        return origin.preset
    if origin.config is None:
        raise ConfigError(f"{folder} does not name a config file; give one with --config")
    path = _follow(folder, origin.config)
    if not os.path.exists(path):
        raise ConfigError(f"{path} is gone; if the config has moved, give it with --config")
    return path


def inputs_of(folder: Path, origin: Origin) -> InputPaths:
    if origin.folder is None:
        raise ConfigError(f"{folder} does not say where its inputs are; name them after it")
    base = _follow(folder, origin.folder)
    return InputPaths([os.path.normpath(os.path.join(base, path)) for path in origin.inputs], base)


def _path_from(folder: Path, target: str) -> str:
    """Return the way to `target` that stays nearer to the set, through links or past them."""
    start = os.path.realpath(folder)
    paths = [_relative(end, start) for end in (target, os.path.realpath(target))]
    return min(paths, key=lambda path: path.split("/").count(".."))


def _follow(folder: Path, path: str) -> str:
    return os.path.normpath(os.path.join(os.path.realpath(folder), path))


def _relative(path: str, start: str) -> str:
    return Path(os.path.relpath(os.path.abspath(path), start)).as_posix()
