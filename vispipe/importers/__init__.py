"""Configs from the files that describe other libraries' preprocessing, without those libraries."""

import json
import os
from typing import Any

from vispipe.errors import unknown
from vispipe.importers import files, hugging_face, timm
from vispipe.schema import located

BACKENDS = ("torchvision", "pil")


def convert(source: str | os.PathLike[str], backend: str = "torchvision") -> dict[str, Any]:
    """A config's content. What cannot be reproduced exactly is a ConfigError."""
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    with located(os.fspath(source)):
        found = files.find(source)
        if found.is_timm:
            return {"version": 1, "stages": timm.stages(found.settings)}
        return {"version": 1, **hugging_face.convert(found.settings, found.model_type, backend)}


def to_toml(config: dict[str, Any]) -> str:
    """One stage to a line, which no TOML library writes. JSON's values are valid TOML."""

    def inline(value: Any) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{ " + ", ".join(f"{key} = {inline(inner)}" for key, inner in value.items()) + " }"

    lines = [f"version = {config['version']}", "stages = ["]
    lines += [*(f"  {inline(stage)}," for stage in config["stages"]), "]"]
    if extra := config.get("output", {}).get("extra"):
        lines += [
            "",
            "[output.extra]",
            *(f"{name} = {inline(kind)}" for name, kind in extra.items()),
        ]
    return "\n".join(lines) + "\n"
