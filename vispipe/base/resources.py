"""Where the shipped kernels and presets are."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds both folders inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
CONFIGS = _ROOT / "configs"


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.toml"))}
