"""Hugging Face's video processors, by family: their stages and outputs, and how they sample."""

from typing import Any

from vispipe.base.errors import ConfigError
from vispipe.importers.huggingface import families, patched
from vispipe.importers.huggingface.settings import Ratio, Recipe, Settings, Whole

Keys = dict[str, Any]  # of [input]
_THW = {"video_grid_thw": "grid_thw"}
_SMOLVLM_LONGEST = 4096
_CAP_SHARE = 0.9  # Qwen2-VL's frames may fill this much of `max_video_tokens`


def vivit(s: Settings) -> Recipe:
    shift = []
    if s.is_on("do_rescale"):
        shift = [{"op": "mul", "other": s.get("rescale_factor", Ratio)}, {"op": "sub", "other": 1}]
    return [*s.resize_to_size(), *s.center_crop(), *shift, *s.but(do_rescale=False).values()], {}


def sam2(s: Settings) -> Recipe:
    s.refuse("do_resize", False)
    s.refuse("do_center_crop")
    s.sides("size")
    extra = {"original_sizes": "original_size", "reshaped_input_sizes": "resized_size"}
    return families.unpadded(s)[0], extra


def smolvlm(s: Settings) -> Recipe:
    s.refuse("do_resize", False)
    size = s.size("size")
    (side,) = s.sides("max_image_size", "longest_edge")
    if "longest_edge" in size:
        first = s.resize(rule="longest-even", longest=min(size["longest_edge"], _SMOLVLM_LONGEST))
    else:
        first = s.resize(size=s.sides("size"))
    extra = {"pixel_attention_mask": "pixel_mask"} if s.is_on("do_pad") else {}
    return [*first, *s.resize(size=side), *s.values()], extra


def qwen2_vl(s: Settings) -> Recipe:
    resize = patched.in_range(s)
    if s.is_on("cap_pixels_per_frame"):
        pixels = int(s.get("max_video_tokens") * patched.unit(s) ** 2 * _CAP_SHARE)
        cap = pixels * s.get("temporal_patch_size")
        resize = patched.in_range(s, rule="shared-range", cap_pixels=cap)
    return [*resize, *patched.patches(s)], _THW


def qwen3_vl(s: Settings, **patches: Any) -> Recipe:
    keys = {"frame_multiple": s.get("temporal_patch_size")}
    if "cap_pixels_per_frame" in s.defaults and s.is_on("cap_pixels_per_frame"):
        keys["cap_pixels"] = s.get("max_video_tokens") * patched.unit(s) ** 2
    return [*patched.in_range(s, rule="clip-range", **keys), *patched.patches(s, **patches)], _THW


def cosmos3(s: Settings) -> Recipe:
    s.require("temporal_patch_size", 1)
    return qwen3_vl(s, layout="hwc")


def ovis2_5(s: Settings) -> Recipe:
    return patched.ovis2_5(s)[0], _THW


def muse_glimmer(s: Settings) -> Recipe:
    return patched.muse_glimmer(s.but(max_image_tokens=s.get("max_video_frame_tokens")))[0], _THW


_GEMMA4 = {
    "video_position_ids": "patch_positions",
    "num_frames_per_video": "frames",
    "num_soft_tokens_per_video": "frame_tokens",
}


def gemma4(s: Settings) -> Recipe:
    return patched.gemma4(s)[0], _GEMMA4


def gemma4_unified(s: Settings) -> Recipe:
    return patched.gemma4_unified(s)[0], _GEMMA4


def _count_or_rate(s: Settings) -> Keys:
    if s.has("num_frames") and s.has("fps"):
        raise ConfigError("the options num_frames and fps exclude each other; set one to null")
    if s.has("num_frames"):
        return {"frames": s.get("num_frames")}
    return {"fps": s.get("fps", Ratio)} if s.has("fps") else {}


def _bounds(s: Settings) -> Keys:
    return {key: s.get(key) for key in ("min_frames", "max_frames")}


def starts(s: Settings) -> Keys:
    return _count_or_rate(s)


def grouped(s: Settings) -> Keys:
    multiple = {"frame_multiple": s.get("temporal_patch_size")}
    return {"sampling": "grouped", **_count_or_rate(s), **_bounds(s), **multiple}


def middles(s: Settings) -> Keys:
    if s.options["initial_shift"] is not True:
        raise ConfigError("sampling with an initial_shift other than true is not supported")
    if s.has("num_frames"):  # the count wins over the rate
        s = s.but(fps=None)
    return {"sampling": "middles", **_count_or_rate(s)}


def ends(s: Settings) -> Keys:
    keys = {"sampling": "ends", **_count_or_rate(s), **_bounds(s)}
    if "fps" in keys:
        keys["assumed_fps"] = 24
    return keys


def trimmed(s: Settings) -> Keys:
    return {"sampling": "trimmed", "fps": s.get("fps", Ratio), "max_frames": s.get("num_frames")}


def own_sampling(s: Settings) -> Keys:
    raise ConfigError(
        "it samples by a rule of its own; use `accelerate`, or turn do_sample_frames off "
        "and give it the frames to take"
    )


def as_smolvlm_starts(s: Settings) -> Settings:
    """Return the settings once its constructor has read `video_sampling`."""
    if not s.has("video_sampling"):
        return s
    sampling = s.get("video_sampling", dict[str, Any])
    size = s.given["size"] if "size" in s.given else sampling.get("video_size")
    return s.but(num_frames=sampling.get("max_frames"), fps=sampling.get("fps"), size=size)


def as_vjepa2_starts(s: Settings) -> Settings:
    """Return the settings once its constructor has derived the size from the crop's."""
    crop = s.get("crop_size", Whole | dict[str, Whole])
    side = crop if isinstance(crop, int) else s.sides("crop_size")[0]
    return s.but(size={"shortest_edge": int(side * 256 / 224)})
