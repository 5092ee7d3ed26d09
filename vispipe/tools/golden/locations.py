"""Names a set's inputs, and finds them and the config again wherever the project has moved."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vispipe.base import resources
from vispipe.base.errors import ConfigError
from vispipe.sources import search
from vispipe.tools.golden.index import Origin


class Inputs(NamedTuple):
    """Files and folders, and the folder from which their files are named."""

    paths: Sequence[str]
    base: str

    @staticmethod
    def of(paths: Sequence[str]) -> "Inputs":
        """The base is the deepest folder that holds them all."""
        whole = map(os.path.abspath, paths)
        folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in whole]
        return Inputs(paths, os.path.commonpath(folders or [os.getcwd()]))

    def files(self, tensors: bool) -> dict[str, str]:
        """By name. Raises ConfigError if there is none."""
        return self._named(search.find(self.paths, tensors))

    def remaining_files(self, tensors: bool) -> dict[str, str]:
        """To a check, files that are gone are missing images, and not a wrong call."""
        paths = [path for path in self.paths if os.path.lexists(path)]
        try:
            found = search.find(paths, tensors)
        except ConfigError:
            return {}
        return self._named(found)

    def _named(self, files: list[str]) -> dict[str, str]:
        named: dict[str, str] = {}
        for file in files:
            name = name_of(_posix(os.path.relpath(file, self.base)))
            if os.path.abspath(named.setdefault(name, file)) != os.path.abspath(file):
                raise ConfigError(f"two files in {self.base} have the name {name!r} in Unicode")
        return named


def name_of(text: str) -> str:
    """Valid Unicode, and in one form, since macOS may take accents apart."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def origin_of(
    folder: Path, config: str | Path | None, dtype: str | None, inputs: Inputs | None
) -> Origin:
    origin = Origin(dtype=dtype)
    if isinstance(config, str) and config.lower() in resources.presets():
        origin.preset = config.lower()
    elif config is not None:
        parent, name = os.path.split(os.path.abspath(config))
        origin.config = _posix(os.path.join(_route(folder, parent), name))
    if inputs:
        origin.folder = _route(folder, inputs.base)
        origin.inputs = sorted({_posix(os.path.relpath(p, inputs.base)) for p in inputs.paths})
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


def inputs_of(folder: Path, origin: Origin) -> Inputs:
    if origin.folder is None:
        raise ConfigError(f"{folder} does not say where its inputs are; name them after it")
    base = _follow(folder, origin.folder)
    return Inputs([os.path.normpath(os.path.join(base, path)) for path in origin.inputs], base)


def _route(folder: Path, target: str) -> str:
    """Through links or past them, whichever stays nearer to the set, and so within the project."""
    start = os.path.realpath(folder)
    routes = [_posix(os.path.relpath(end, start)) for end in (target, os.path.realpath(target))]
    return min(routes, key=lambda route: route.split("/").count(".."))


def _follow(folder: Path, route: str) -> str:
    return os.path.normpath(os.path.join(os.path.realpath(folder), route))


def _posix(path: str) -> str:
    return Path(path).as_posix()
