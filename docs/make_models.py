"""Writes the tables at the end of docs/models.md from the importers' own.

Run it after changing a processor: python docs/make_models.py
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vispipe.importers.huggingface import images, releases, video_families, videos
from vispipe.importers.huggingface.images import REFUSED, REFUSED_OPTIONS
from vispipe.importers.huggingface.processors import PROCESSORS
from vispipe.stages import STAGES, StageKind

PAGE = Path(__file__).with_name("models.md")
MARK = "<!-- docs/make_models.py writes the rest of this page. -->\n"
IMAGES = (
    f"These are {len(PROCESSORS)} classes, with their default settings but for the options that "
    "are refused above."
)
VIDEO = (
    f"These are {len(videos.VIDEO_PROCESSORS)} classes. One with a sampling rule of its own is "
    "imported only with\n`do_sample_frames` off, but [`accelerate`](video.md#accelerate) follows "
    "that rule too."
)
EARLY = (
    "These slow and `Fast` classes of [older releases](#other-releases-of-transformers) are "
    "refused as live objects,\nand `accelerate` leaves their work to them."
)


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
    off = dict.fromkeys(_refused_options(name), False)
    return _described(images.convert(name, off, "torchvision"))


def _supported_video(name: str) -> str:
    rule = videos.VIDEO_PROCESSORS[name].sampling
    sampling = "Its own" if rule is video_families.own_sampling else f"`{rule.__name__}`"
    return f"{sampling} | {_described(videos.convert(name, {'do_sample_frames': False}))}"


def _reasons(refused: dict[str, str]) -> str:
    return _table("Reason", {name: f"{why[0].upper()}{why[1:]}." for name, why in refused.items()})


def _described(config: dict[str, Any]) -> str:
    shown = [
        stage
        for stage in config["stages"]
        if STAGES[stage["op"]].kind is StageKind.GEOMETRY or stage["op"] in ("pad", "patches")
    ]
    extras = config.get("output", {}).get("extra", {})
    return f"{', '.join(map(_stage, shown))} | {_code(extras)}"


def _table(heading: str, cells: dict[str, str]) -> str:
    """Return a table in which the classes with the same cells share a row."""
    rows = defaultdict(list)
    for name in sorted(cells, key=str.lower):
        rows[cells[name]].append(name)
    lines = [f"| {', '.join(names)} | {cell} |\n" for cell, names in rows.items()]
    return f"| Class | {heading} |\n|{'---|' * (heading.count('|') + 2)}\n{''.join(lines)}"


def page() -> str:
    refused = REFUSED | {
        name: f"only with `{key} = true`, its default: {REFUSED_OPTIONS[key]}"
        for name in PROCESSORS
        for key in _refused_options(name)
    }
    clips = {name: _supported_video(name) for name in videos.VIDEO_PROCESSORS}
    supported = {name: _supported(name) for name in PROCESSORS}
    return (
        f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n"
        f"### Refused\n\n{_reasons(refused)}\n"
        f"### Supported\n\n{IMAGES}\n\n"
        f"{_table('Geometry | Other outputs', supported)}\n"
        f"### Video processors\n\n{VIDEO}\n\n"
        f"{_table('Sampling | Geometry | Other outputs', clips)}\n"
        f"These are refused:\n\n{_reasons(videos.REFUSED)}\n"
        f"### Early classes\n\n{EARLY}\n\n{_reasons(releases.REFUSED)}"
    )


if __name__ == "__main__":
    PAGE.write_text(page())
