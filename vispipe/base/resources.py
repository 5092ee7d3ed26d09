"""Where the shipped kernels and presets are, and where compiled kernels are kept."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds both folders inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
CONFIGS = _ROOT / "configs"


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.toml"))}


def cache_folder() -> Path:
    if folder := os.environ.get("VISPIPE_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vispipe")
