"""How the image processors that make `labels` of `segmentation_maps` treat those maps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vispipe.importers.huggingface.settings import Settings, StageTable

_NEAREST = {"resample": 0}
_NO_VALUES = dict.fromkeys(("do_rescale", "do_normalize", "do_flip_channel_order"), False)


class Labels(NamedTuple):
    """A class takes a map through its images' geometry, with some options replaced."""

    replaced: dict[str, Any]
    can_reduce: bool  # whether it follows `do_reduce_labels`
    sizes: Mapping[str, tuple[str, Any]] = {}  # the option in each size's place, and its default


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


LABELS = {
    # These resize a map with the images' own filter, which blends labels.
    **dict.fromkeys(("Beit", "CHMv2", "DPT", "Sapiens2"), Labels({}, can_reduce=True)),
    **dict.fromkeys(("MobileNetV2", "MobileViT", "Segformer"), Labels(_NEAREST, can_reduce=True)),
    "Sam": Labels(
        _NEAREST,
        can_reduce=False,
        sizes={
            "size": ("mask_size", {"longest_edge": 256}),
            "pad_size": ("mask_pad_size", _square(256)),
        },
    ),
    "Sam2": Labels(_NEAREST, can_reduce=False, sizes={"size": ("mask_size", _square(256))}),
    "Sam3": Labels(_NEAREST, can_reduce=False, sizes={"size": ("mask_size", _square(288))}),
}


def options_for_maps(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a class replaces when it takes a map for an image."""
    replaced, _, sizes = LABELS[name]
    return _NO_VALUES | replaced | {key: given.get(*option) for key, option in sizes.items()}


def blends(stages: list[StageTable]) -> bool:
    """Return whether some stages make new values from neighbouring ones."""
    return any(not stage.get("filter", "nearest").startswith("nearest") for stage in stages)


def mask_keys(name: str, s: Settings, stages: list[StageTable]) -> dict[str, Any]:
    """Return the keys of `[output]` with which `masks` gives a class's labels, if any can."""
    if name not in LABELS:
        return {}
    options = options_for_maps(name, s.given)
    if any(options[key] != s.options[key] for key in LABELS[name].sizes):
        return {}
    if "resample" not in options and blends(stages):
        return {}
    keys: dict[str, Any] = {}
    if any(stage.get("match") == "torchvision" for stage in stages):
        keys["mask_filter"] = "nearest-exact"
    if any(stage["op"] in ("center_crop", "pad") for stage in stages):
        keys["mask_fill"] = 0
    return keys
