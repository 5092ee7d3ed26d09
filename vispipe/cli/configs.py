"""The CONFIG argument, where it may name a checkpoint."""

import os
import re
from pathlib import Path
from typing import Any

from vispipe.base import resources
from vispipe.config import reader
from vispipe.config.model import Config

_NAME_ON_THE_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_checkpoint(name: str) -> bool:
    """Return whether a name is a model's. A lone word is a preset, so that a typo is called one."""
    if name.lower() in resources.presets() or name.lower().endswith(".toml"):
        return False
    if os.path.isdir(name) or name.lower().endswith(".json"):
        return True
    return not os.path.lexists(name) and _NAME_ON_THE_HUB.fullmatch(name) is not None


def read_table(name: str) -> tuple[Path, dict[str, Any]]:
    """Return the folder from which a config's files are named, and its content."""
    if not is_checkpoint(name):
        return reader.read_table(name)
    from vispipe import importers  # a command that has its config need not wait for these

    return Path(), importers.convert(name)


def load(name: str) -> Config:
    return reader.load(read_table(name)[1], name) if is_checkpoint(name) else reader.load(name)


def load_standalone(name: str) -> Config:
    """Return a config that needs nothing but its input files, as any checkpoint's does."""
    return load(name) if is_checkpoint(name) else reader.load_standalone(name)
