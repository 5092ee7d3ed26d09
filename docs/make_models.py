"""Writes the tables at the end of docs/models.md from the importers' own.

Run it after changing a processor: python docs/make_models.py
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vispipe.importers import hugging_face
from vispipe.importers.hugging_face import REFUSED, REFUSED_OPTIONS
from vispipe.importers.processors import PROCESSORS
from vispipe.stages import STAGES, Kind

PAGE = Path(__file__).with_name("models.md")
MARK = "<!-- docs/make_models.py writes the rest of this page. -->\n"


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _refused_options(name: str) -> list[str]:
    return [key for key in REFUSED_OPTIONS if PROCESSORS[name].defaults.get(key)]


def _stage(stage: dict[str, Any]) -> str:
    rule = stage.get("rule") or stage.get("grid", {}).get("rule")
    details = [rule, stage.get("match")]
    details = [word for word in details if word not in (None, "torchvision", "pillow-13")]
    return stage["op"] + f" ({', '.join(details)})" * bool(details)


def _supported(name: str) -> str:
    config = hugging_face.convert(name, dict.fromkeys(_refused_options(name), False), "torchvision")
    shown = [
        stage
        for stage in config["stages"]
        if STAGES[stage["op"]].kind is Kind.GEOMETRY or stage["op"] in ("pad", "patches")
    ]
    extras = config.get("output", {}).get("extra", {})
    return f"{', '.join(map(_stage, shown))} | {_code(extras)}"


def _table(heading: str, cells: dict[str, str]) -> str:
    """Return a table in which the classes with the same cells share a row."""
    rows = defaultdict(list)
    for name in sorted(cells, key=str.lower):
        rows[cells[name]].append(name)
    lines = [f"| {', '.join(names)} | {own} |\n" for own, names in rows.items()]
    return f"| Class | {heading} |\n|{'---|' * (heading.count('|') + 2)}\n{''.join(lines)}"


def page() -> str:
    refused = REFUSED | {
        name: f"only with `{key} = true`, its default: {REFUSED_OPTIONS[key]}"
        for name in PROCESSORS
        for key in _refused_options(name)
    }
    reasons = {name: f"{why[0].upper()}{why[1:]}." for name, why in refused.items()}
    supported = {name: _supported(name) for name in PROCESSORS}
    return (
        f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n"
        f"### Refused\n\n{_table('Reason', reasons)}\n"
        f"### Supported\n\nThese are {len(PROCESSORS)} classes, with their default settings.\n\n"
        f"{_table('Geometry | Other outputs', supported)}"
    )


if __name__ == "__main__":
    PAGE.write_text(page())
