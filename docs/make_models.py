"""Writes the tables of classes at the end of docs/models.md from the importers' own.

Run it after changing a processor: python docs/make_models.py
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vispipe.importers.huggingface import images, releases, video_families, videos
from vispipe.importers.huggingface.images import REFUSED, REFUSED_OPTIONS
from vispipe.importers.huggingface.processors import PROCESSORS

PAGE = Path(__file__).with_name("models.md")
MARK = "<!-- docs/make_models.py writes the rest of this page. -->\n"


def _names(classes: Iterable[str]) -> str:
    return ", ".join(sorted(classes, key=str.lower))


def _table(configs: dict[str, dict[str, Any]]) -> str:
    """Return a table in which the classes with the same extra outputs share a row."""
    rows = defaultdict(list)
    for name in sorted(configs, key=str.lower):
        extras = configs[name].get("output", {}).get("extra", {})
        rows[", ".join(f"`{extra}`" for extra in extras) or "None"].append(name)
    lines = [f"| {_names(names)} | {outputs} |" for outputs, names in rows.items()]
    return "\n".join(["| Supported | Other outputs |", "|---|---|", *lines])


def _image_processors() -> list[str]:
    configs = {}
    conditions = defaultdict(list)
    for name, processor in PROCESSORS.items():
        keys = list(filter(processor.defaults.get, REFUSED_OPTIONS))
        configs[name] = images.convert(name, dict.fromkeys(keys, False), "torchvision")
        for key in keys:
            conditions[key].append(name)
    return [
        "### Image processors",
        f"vispipe supports {len(PROCESSORS)} of them, and refuses these {len(REFUSED)} with an "
        f"error that says why: {_names(REFUSED)}.",
        *(f"Give `{key}=False` for these: {_names(names)}." for key, names in conditions.items()),
        _table(configs),
    ]


def _video_processors() -> list[str]:
    supported = videos.VIDEO_PROCESSORS
    own = [name for name in supported if supported[name].sampling is video_families.own_sampling]
    return [
        "### Video processors",
        f"vispipe supports {len(supported)} of them, and refuses these {len(videos.REFUSED)}: "
        f"{_names(videos.REFUSED)}.",
        "Only `accelerate` follows the sampling of these, so import them with "
        f"`do_sample_frames=False`: {_names(own)}.",
        _table({name: videos.convert(name, {"do_sample_frames": False}) for name in supported}),
    ]


def _older_classes() -> list[str]:
    names = (name.replace("ImageProcessorFast", " (fast)") for name in releases.REFUSED)
    listed = _names(name.replace("ImageProcessor", " (slow)") for name in names)
    return [
        "### Older classes",
        f"These classes of transformers 4.57 are always refused as live objects: {listed}.",
    ]


def page() -> str:
    paragraphs = [*_image_processors(), *_video_processors(), *_older_classes()]
    text = "\n\n".join(paragraphs)
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{text}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
