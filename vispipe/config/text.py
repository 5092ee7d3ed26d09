"""Writes configs as TOML with one stage to a line, which no TOML library does."""

import json
import re
from collections.abc import Mapping
from typing import Any


def to_toml(config: Mapping[str, Any]) -> str:
    lines = [f"version = {config['version']}", "stages = ["]
    lines += [*(f"  {inline(stage)}," for stage in config["stages"]), "]"]
    for name, section in config.items():
        if name not in ("version", "stages") and section:
            lines += ["", f"[{name}]", *map(_pair, section.items())]
    return "\n".join(lines) + "\n"


def inline(value: Any) -> str:
    """Return a value as TOML on one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(map(_pair, value.items())) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    if isinstance(value, float):
        return repr(value)  # TOML has inf and nan
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f]", lambda control: f"\\u{ord(control[0]):04x}", text)


def _pair(item: tuple[str, Any]) -> str:
    key, value = item
    return f"{key if re.fullmatch('[A-Za-z0-9_-]+', key) else inline(key)} = {inline(value)}"
