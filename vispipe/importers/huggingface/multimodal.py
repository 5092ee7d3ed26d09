"""The options that multimodal processors add to each call, which saved settings do not hold.

Only those without which the model would get other tiles or sizes than it was trained on are here.
"""

from collections.abc import Mapping
from typing import Any

from vispipe.base.schema import convert, located
from vispipe.importers.huggingface.settings import Whole

_TILING = ("AyaVisionProcessor", "InternVLProcessor", "QianfanOCRProcessor")
# The side of a token in pixels. These keep each frame between 128 and 768 tokens.
_FRAME_TOKEN_SIDES = {"Qwen2_5OmniProcessor": 28, "Qwen3OmniMoeProcessor": 32}


def call_options(name: str, saved: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Return what a class passes to its image or video processor, given its own saved settings."""
    if kind == "video":
        if name not in _FRAME_TOKEN_SIDES:
            return {}
        area = _FRAME_TOKEN_SIDES[name] ** 2
        size = {"shortest_edge": 128 * area, "longest_edge": 768 * area}
        return {"size": size, "min_pixels": None, "max_pixels": None}
    if name in _TILING:
        return {"crop_to_patches": True}
    if name == "PixtralProcessor" and "patch_size" in saved:
        with located("keys 'patch_size' and 'spatial_merge_size'"):
            patch = convert(saved["patch_size"], Whole)
            merge = convert(saved.get("spatial_merge_size", 1), Whole)
        return {"patch_size": patch * merge}
    return {}
