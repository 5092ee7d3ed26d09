"""The Hugging Face processors that make several pictures of an image: stages and outputs."""

from typing import Any

import numpy as np

from vispipe.base.dtypes import TYPES
from vispipe.base.errors import ConfigError
from vispipe.importers.huggingface.settings import (
    Ratio,
    Real,
    Recipe,
    Settings,
    StageTable,
    WholePair,
)

_LOCAL = "pixel_values_local"


def _side(kind: str, index: int | list[int], **keys: Any) -> dict[str, Any]:
    """Return the table of an extra output that takes the height (0) or width (1) of a pair."""
    return {"kind": kind, "take": index, **keys}


def _counts(s: Settings) -> dict[str, int]:
    return {"min_tiles": s.get("min_patches"), "max_tiles": s.get("max_patches")}


def _canvases(s: Settings, key: str) -> Any:
    if not (canvases := s.get(key, list[WholePair])):
        raise ConfigError(f"the option {key!r} is empty")
    return canvases


def gemma3(s: Settings) -> Recipe:
    geometry = s.resize_to_size()
    if s.is_on("do_pan_and_scan"):
        s.refuse("do_resize", False)  # the two back ends disagree on what it means here
        keys = {
            "min_aspect": s.get("pan_and_scan_min_ratio_to_activate", Ratio),
            "min_length": s.get("pan_and_scan_min_crop_size"),
            "max_strips": s.get("pan_and_scan_max_num_crops"),
        }
        geometry = [{"op": "strips", "size": s.sides("size"), **keys, **s.resampling()}]
    return [*geometry, *s.values()], {"num_crops": "crops"}


def llava_next(s: Settings) -> Recipe:
    s.refuse("do_pad", False)
    size = s.size("size")
    canvases = _canvases(s, "image_grid_pinpoints")
    sides = list(size.values()) if set(size) == {"shortest_edge"} else s.sides("size")
    if s.has("crop_size"):
        sides += s.sides("crop_size")
    side = sides[0]
    if len(set(sides)) > 1:
        raise ConfigError("options 'size' and 'crop_size' that differ are not supported")
    stages = [s.tiles(side, canvases=canvases, overview="first", stack=True)]
    # With whole tiles of one size throughout, do_resize and do_center_crop do nothing.
    if any(length % side for canvas in canvases for length in canvas):
        stages = [stages[0] | {"ragged": True}, *s.resize_to_size(), *s.center_crop()]
    return [*stages, *s.values()], {"image_sizes": "original_size"}


def llava_onevision(s: Settings) -> Recipe:
    stages, extra = llava_next(s)
    return stages, extra | {"batch_num_images": {"kind": "constant", "value": 1}}


def got_ocr2(s: Settings) -> Recipe:
    geometry = s.resize_to_size()
    # The PIL class does not tile at all when it may make only one tile.
    if s.is_on("crop_to_patches") and not (s.is_pil and s.get("max_patches") == 1):
        geometry = [s.tiles(s.sides("size"), **_counts(s), overview="last")]
    return [*geometry, *s.values()], {"num_patches": "count"}


def cohere2(s: Settings) -> Recipe:
    geometry = s.resize_to_size()
    if s.is_on("crop_to_patches"):
        grid = {"rule": "least-scale", "max_tiles": s.get("max_patches")}
        geometry = [s.tiles(s.square("size"), grid=grid, overview="last")]
    return [*geometry, *s.values()], {"num_patches": "count"}


def granite_docling(s: Settings) -> Recipe:
    s.require("dense_max_patches", 0, None)
    most = s.get("max_patches") if s.is_on("crop_to_patches") else 1
    counts = {"min_tiles": min(s.get("min_patches"), most), "max_tiles": most}
    grid = {"rule": "nearest-aspect", **counts, "max_across": 16}
    return [s.tiles(s.sides("size"), grid=grid, overview="last", stack=True), *s.values()], {
        "pixel_attention_mask": {"kind": "tile_mask", "dtype": "bool"},
        "rows": _side("tile_grid", [0]),
        "cols": _side("tile_grid", [1]),
    }


def ovis2(s: Settings) -> Recipe:
    geometry = s.resize_to_size()
    if s.is_on("crop_to_patches") and s.get("max_patches") > 1:
        grid = {"rule": "nearest-aspect", **_counts(s)}
        if s.is_on("use_covering_area_grid"):
            grid = {"rule": "covering", "max_tiles": s.get("max_patches")}
        geometry = [s.tiles(s.square("size"), grid=grid, overview="first-of-several")]
    return [*geometry, *s.center_crop(), *s.values()], {"grids": "tile_grid"}


def perception_lm(s: Settings) -> Recipe:
    s.refuse("do_resize", False)
    side = s.get("tile_size")
    most = s.get("max_num_tiles")
    tiles = s.tiles(side, max_tiles=1, stack=True)
    if s.options["vision_input_type"] == "thumb+tile":
        grid = {"rule": "most-scale" if most > 1 else "least-scale", "max_tiles": most}
        tiles = s.tiles(side, grid=grid, overview="first", stack=True)
    return [tiles, *s.values()], {}


def smolvlm(s: Settings) -> Recipe:
    s.refuse("do_pad", False)
    (longest,) = s.sides("size", "longest_edge")
    (tile,) = s.sides("max_image_size", "longest_edge")
    if longest > 4096:
        raise ConfigError("the option size with a 'longest_edge' above 4096 is not supported")
    second: StageTable = (
        {"rule": "cover", "multiple": tile} if s.is_on("do_image_splitting") else {"size": tile}
    )
    first: StageTable = {"rule": "longest-even"}
    if "max_image_tiles" in s.defaults and s.is_on("do_image_splitting"):
        most = s.get("max_image_tiles") * tile**2
        first = {"rule": "longest-tiled", "multiple": tile, "max_pixels": most}
    stages = [*s.resize(**first, longest=longest), {"op": "resize", **second, **s.resampling()}]
    extra: dict[str, Any] = {"pixel_attention_mask": "pixel_mask"}
    if s.is_on("return_row_col_info"):
        extra |= {"rows": _side("split_grid", [0]), "cols": _side("split_grid", [1])}
    return [*stages, s.tiles(tile, overview="last", stack=True), *s.values()], extra


def mllama(s: Settings) -> Recipe:
    most = s.get("max_image_tiles")
    grid = {"rule": "least-scale-padded", "max_tiles": most}
    kinds = {
        "aspect_ratio_ids": "grid_number",
        "aspect_ratio_mask": "tile_mask",
        "num_tiles": "count",
    }
    extra = {name: {"kind": kind, "nested": True} for name, kind in kinds.items()}
    return [s.tiles(s.square("size"), grid=grid, pad_to=most), *s.values()], extra


def llama4(s: Settings) -> Recipe:
    for key in ("do_rescale", "do_normalize"):
        s.refuse(key, False)
    grid = {"rule": "least-scale-padded", "max_tiles": s.get("max_patches"), "f32": True}
    stages = [s.tiles(s.square("size"), grid=grid, overview="last")]
    mean, std = (
        np.float32(s.get(key, Real | tuple[Real, ...])).astype(TYPES["bf16"]).astype(float).tolist()
        for key in ("image_mean", "image_std")
    )
    for op, other in (("mul", s.get("rescale_factor", Ratio)), ("sub", mean), ("div", std)):
        stages += [{"op": op, "other": other}, {"op": "cast", "to": "bf16"}]
    return stages, {"aspect_ratios": "tile_grid"}


def aria(s: Settings) -> Recipe:
    side = s.require("max_image_size", 490, 980)
    stages = s.but(do_resize=True).resize(
        rule="longest-down", longest=side, min_side=s.get("min_image_size")
    )
    if s.is_on("split_image"):
        stages.insert(0, s.tiles(side, canvases=_canvases(s, "split_resolutions"), ragged=True))
    extra = {"pixel_mask": {"kind": "pixel_mask", "dtype": "bool"}, "num_crops": "most_pictures"}
    return [*stages, {"op": "pad", "size": side}, *s.values()], extra


def minicpm(s: Settings) -> Recipe:
    s.refuse("do_resize", False)
    if "small_image_upsize" in s.defaults:
        s.require("small_image_upsize", "always")
    side = s.get("scale_resolution")
    patch = s.get("patch_size")
    multiple = patch * (2 if s.options["downsample_mode"] == "4x" else 4)
    most = s.get("max_slice_nums") if s.is_on("slice_mode") else 1
    grid = {"rule": "slices", "max_tiles": most, "multiple": multiple}
    overview = {"rule": "area", "size": side, "multiple": multiple}
    stages = [s.tiles(side, grid=grid, overview="first", overview_size=overview), *s.values()]
    return [*stages, {"op": "patches", "size": patch, "layout": "chw", "flatten": False}], {
        "target_sizes": {"kind": "grid", "dtype": "i32"},
        "grids": "split_grid",
        "num_patches_per_image": "pictures",
    }


def lfm2_vl(s: Settings) -> Recipe:
    s.refuse("do_pad", False)
    s.require("downsample_factor", 2)
    patch = s.get("encoder_patch_size")
    tile = s.get("tile_size")
    tokens = s.get("max_image_tokens")
    area = (2 * patch) ** 2  # a token is 2 x 2 patches
    count = 4 * tokens
    small = {"rule": "pixel-range", "multiple": 2 * patch, "thin": "raise"}
    small |= {"min_pixels": s.get("min_image_tokens") * area, "max_pixels": tokens * area}
    grid = {"rule": "nearest-aspect", "max_tiles": 1, "if_side_above": 1 << 32}
    if s.is_on("do_image_splitting"):
        count = max(count, (tile // patch) ** 2)
        least, most = s.get("min_tiles"), s.get("max_tiles")
        if (least, most) != (1, 1):
            if least > 2 or most < 4:  # the order of a set would settle ties
                raise ConfigError("min_tiles above 2 or max_tiles below 4 is not supported")
            above = int(tokens * area * s.get("max_pixels_tolerance", Ratio))
            grid = {"rule": "nearest-aspect", "min_tiles": least, "max_tiles": most}
            grid |= {"if_area_above": above, "multiple": 2 * patch}
    overview = "last" if s.is_on("use_thumbnail") else "instead"
    stages = [s.tiles(tile, grid=grid, overview=overview, overview_size=small), *s.values()]
    extra: dict[str, Any] = {"pixel_attention_mask": "patch_mask", "spatial_shapes": "grid"}
    if s.is_on("return_row_col_info"):
        extra |= {"image_rows": _side("tile_grid", 0), "image_cols": _side("tile_grid", 1)}
        extra["image_sizes"] = "overview_size"
    return [*stages, {"op": "patches", "size": patch, "pad_to": count}], extra


def deepseek_ocr(s: Settings, side: int | None = None, stretches: bool = False) -> Recipe:
    s = s.but(do_resize=True)
    tile = s.get("tile_size")
    is_tiled = s.is_on("crop_to_patches")
    if side is None:
        side = s.sides("size")[0] if is_tiled else tile
    fill = s.get("background_color", list[int])
    square = {"op": "extend", "size": side, "align": "center", "fill": fill}
    stages = s.resize(size=side) if stretches else [*s.resize(rule="fit", size=side), square]
    grid = {"rule": "nearest-aspect", **_counts(s), "if_side_above": tile if is_tiled else 1 << 32}
    local = {"stages": [s.tiles(tile, grid=grid), *s.values()]}
    return [*stages, *s.values()], {
        _LOCAL: local,
        "num_local_patches": {"kind": "count", "of": _LOCAL},
    }


def unlimited_ocr(s: Settings) -> Recipe:
    side = max(s.sides("size"))
    stretches = not s.is_on("crop_to_patches") and side <= s.get("maximum_pad_value")
    stages, extra = deepseek_ocr(s, side, stretches)
    return stages, extra | {"patches_grid": _side("tile_grid", [1, 0], of=_LOCAL)}


def step3(s: Settings) -> Recipe:
    s = s.but(do_resize=True)
    side = s.sides("size")[0]
    window = s.get("patch_size")
    longest = s.get("max_image_size")
    square = {"op": "extend", "square": True, "if_aspect_above": 4, "if_side_below": 32}
    shrink = s.resize(rule="fit-down", size=longest, enlarge=False)
    tiles = s.tiles(window, grid={"rule": "windows", "if_side_above": side, "longest": longest})
    return [square, *shrink, *s.resize(size=side), *s.values()], {
        "num_local_patches": {"kind": "count", "of": _LOCAL},
        _LOCAL: {"stages": [square, tiles, *s.resize(size=window), *s.values()]},
        "patch_newline_masks": {"kind": "row_ends", "of": _LOCAL},
    }
