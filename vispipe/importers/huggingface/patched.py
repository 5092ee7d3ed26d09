"""The Hugging Face processors that cut an image into patches: their stages and outputs."""

import math
from typing import Any

import numpy as np

from vispipe.base.errors import ConfigError
from vispipe.importers.huggingface.settings import Ratio, Recipe, Settings, StageTable, Whole

_THW = {"image_grid_thw": "grid_thw"}


def siglip2(s: Settings) -> Recipe:
    patch = s.get("patch_size")
    count = s.get("max_num_patches")
    resize = s.resize(rule="patch-budget", max_pixels=count * patch**2, multiple=patch)
    stages = [*resize, *s.values(), {"op": "patches", "size": patch, "pad_to": count}]
    return stages, {"pixel_attention_mask": "patch_mask", "spatial_shapes": "grid"}


def gemma4(s: Settings) -> Recipe:
    patch = s.get("patch_size")
    merge = s.get("pooling_kernel_size")
    tokens = s.get("max_soft_tokens")
    if tokens not in (70, 140, 280, 560, 1120):
        raise ConfigError("the option max_soft_tokens must be 70, 140, 280, 560 or 1120")
    count = tokens * merge**2
    resize = s.resize(rule="pixel-budget", max_pixels=count * patch**2, multiple=patch * merge)
    if resize and resize[0]["filter"] == "nearest-exact":
        resize[0]["filter"] = "nearest"  # this class hands Pillow's number straight to torchvision
    stages = [
        *resize,
        *s.values(),
        {"op": "patches", "size": patch, "merge": merge, "pad_to": count},
    ]
    return stages, {"image_position_ids": "patch_positions", "num_soft_tokens_per_image": "tokens"}


def gemma4_unified(s: Settings) -> Recipe:
    stages, extra = gemma4(s)
    size = s.get("patch_size") * s.get("pooling_kernel_size")
    stages[-1] = {"op": "patches", "size": size, "pad_to": s.get("max_soft_tokens")}
    return stages, extra


def areas(s: Settings) -> list[int]:
    """Return the least and most pixels. The older options for them win over the size's edges."""
    size = dict(s.get("size", dict[str, Whole | None]) if s.has("size") else s.defaults["size"])
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if key in s.defaults and s.has(key):
            size |= {key: None, edge: s.get(key)}
    return s.but(size=size).sides("size", "shortest_edge", "longest_edge")


def unit(s: Settings) -> int:
    """Return the side of a token in pixels."""
    factor = s.get("patch_expand_factor") if "patch_expand_factor" in s.defaults else 1
    return int(s.get("patch_size") * s.get("merge_size") * factor)


def patches(s: Settings, **keys: Any) -> list[StageTable]:
    """Return Qwen2-VL's values and patches, with some keys changed."""
    stage = {"op": "patches", "size": s.get("patch_size"), "layout": "chw"}
    stage |= {
        "frames": s.get("temporal_patch_size"),
        "merge": s.get("merge_size"),
        "order": "merged",
    }
    return [*s.values(), stage | keys]


def in_range(
    s: Settings, frames: int = 1, rule: str = "pixel-range", **keys: Any
) -> list[StageTable]:
    least, most = areas(s)
    if least % frames or most % frames:
        raise ConfigError("a size that temporal_patch_size does not divide is not supported")
    limits = {"min_pixels": least // frames, "max_pixels": most // frames}
    return s.resize(rule=rule, **limits, multiple=unit(s), max_aspect=200, **keys)


def qwen2_vl(s: Settings) -> Recipe:
    return [*in_range(s), *patches(s)], _THW


def minimax(s: Settings) -> Recipe:
    return qwen2_vl(s.but(size=None) if s.options["size"] == [672, 672] else s)


def video_llama3(s: Settings) -> Recipe:
    merges = {"kind": "constant", "value": s.get("merge_size")}
    return qwen2_vl(s)[0], _THW | {"image_merge_sizes": merges}


def hunyuan_vl(s: Settings) -> Recipe:
    return [*in_range(s.but(resample=3)), *patches(s, order="raster")], _THW


def glm4v(s: Settings, **keys: Any) -> Recipe:
    resize = in_range(s, s.get("temporal_patch_size"), thin="truncate")
    return [*resize, *patches(s, **keys)], _THW


def glmga(s: Settings) -> Recipe:
    return glm4v(s.but(patch_expand_factor=1) if s.is_pil else s)  # the PIL class ignores it


def cosmos3(s: Settings) -> Recipe:
    s.require("temporal_patch_size", 1)
    return glm4v(s, layout="hwc")


def ovis2_5(s: Settings) -> Recipe:
    return [*in_range(s, thin="round"), *patches(s)], _THW


def paddleocr_vl(s: Settings) -> Recipe:
    s.require("temporal_patch_size", 1)
    return [*in_range(s, thin="round-each"), *patches(s, order="raster", flatten=False)], _THW


def glm_image(s: Settings) -> Recipe:
    short, long = (round(math.sqrt(area)) for area in areas(s))
    keys = {"shortest": short, "longest": long, "multiple": unit(s), "max_aspect": 4}
    return [*s.resize(rule="half-range", **keys), *patches(s)], _THW


def glm5_next(s: Settings) -> Recipe:
    counts = {"min_tiles": s.get("min_image_tokens"), "max_tiles": s.get("max_image_tokens")}
    canvas = {"op": "canvas", "grid": {"rule": "token-range", "size": unit(s), **counts}}
    canvas |= s.resampling()
    stages = [canvas] if s.is_on("do_resize") else []
    return [*stages, *patches(s)], _THW


def muse_glimmer(s: Settings) -> Recipe:
    most = s.get("max_image_tokens") * unit(s) ** 2
    resize = s.resize(rule="nearest-aspect", max_pixels=most, multiple=unit(s))
    return [*resize, *patches(s, layout="frames-chw", order="raster")], _THW


def kimi(s: Settings) -> Recipe:
    s.refuse("do_resize", False)
    patch = s.get("patch_size")
    side = s.square("size", "max_height", "max_width")
    limits = {"max_pixels": s.get("max_patches") * patch**2, "longest": side * patch}
    stages = [
        *s.resize(rule="patch-cap", **limits, patch=patch),
        {"op": "extend", "multiple": unit(s)},
    ]
    return [*stages, *patches(s.but(temporal_patch_size=1), order="raster", flatten=False)], _THW


def neomme(s: Settings) -> Recipe:
    s.require("size", None)
    patch = s.get("patch_size")
    stages = []
    if s.has("max_side"):
        stages = s.resize(rule="fit", size=s.get("max_side"), enlarge=False, min_side=1)
    stages += [{"op": "extend", "multiple": patch}, *s.values(), {"op": "patches", "size": patch}]
    return stages, {"image_grid_hw": "grid"}


def nemotron(s: Settings) -> Recipe:
    for old, key in (("norm_mean", "image_mean"), ("norm_std", "image_std")):
        if s.has(old) and key not in s.given:
            s.options[key] = s.options[old]
    s = s.but(do_resize=True)
    patch = s.get("patch_size")
    merge = max(round(1 / s.get("downsample_ratio", Ratio)), 1)
    least, most = s.get("min_num_patches"), s.get("max_num_patches")
    if most > (s.get("max_model_len") - 4) * merge**2:  # the batch's length would then count
        raise ConfigError("a max_model_len that is too short for max_num_patches is not supported")
    limits = {"min_pixels": least * patch**2, "max_pixels": max(most, least) * patch**2}
    stages = s.in_floats("torch")
    stages += s.resize(rule="patch-range", **limits, patch=patch, multiple=patch * merge)
    stages += [*s.values(), {"op": "patches", "size": patch, "layout": "chw"}]
    return stages, {"image_grid_hw": "grid"}


def _inkling(s: Settings, margin: int, frames: int) -> list[StageTable]:
    """Return the stages that pad with the level -1, which 8 bits cannot hold."""
    s.refuse("do_normalize", False)
    size = s.square("size")
    (values,) = s.values()
    border = (np.float32(-1) - np.float32(values["mean"])) / np.float32(values["std"])
    cut = {"op": "patches", "size": size, "frames": frames, "flatten": False}
    extend = {"op": "extend", "multiple": size, "margin": [0, margin]}
    return [extend, values, cut | {"border": border.tolist()}]


def inkling(s: Settings) -> Recipe:
    s.require("rescale_image_frac", None, 1)
    return _inkling(s, margin=1, frames=2), {"num_patches": "count"}


def inkling2(s: Settings) -> Recipe:
    return _inkling(s, margin=0, frames=1), _THW
