"""For each family of Hugging Face processors: its stages, and its extra outputs."""

from vispipe.base.errors import ConfigError
from vispipe.importers.settings import Settings, Stage

Recipe = tuple[list[Stage], dict[str, str]]


def plain(s: Settings) -> Recipe:
    size = s.size("size", s.get("default_to_square"))
    s.refuse("use_square_size")
    return [*s.resize_to(size), *s.center_crop(), *s.values(), *s.pad()], {}


def convnext(s: Settings) -> Recipe:
    (side,), share = s.sides("size", "shortest_edge", square=False), s.get("crop_pct", float)
    geometry = s.resize(size=[side, side])
    if geometry and side < 384 and share > 0:
        geometry = [*s.resize(shortest=int(side / share)), *s.crop([side, side])]
    return [*geometry, *s.center_crop(), *s.values()], {}


def detr(s: Settings) -> Recipe:
    size = s.size("size", s.get("default_to_square"))
    if isinstance(s.given.get("size"), int) and s.has("max_size"):
        size["longest_edge"] = s.get("max_size", int)
    if s.has("pad_and_return_pixel_mask"):
        s.defaults = s.defaults | {"do_pad": s.get("pad_and_return_pixel_mask")}
    s.read.add("max_size")  # it counts only beside a bare number
    pad = s.pad()
    return [*s.resize_to(size), *s.values(), *pad], {"pixel_mask": "pixel_mask"} if pad else {}


def sam(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    stages = [*s.resize(longest=s.sides("size", "longest_edge")[0]), *s.values(), *s.pad()]
    return stages, {"original_sizes": "original_size", "reshaped_input_sizes": "resized_size"}


def sam2(s: Settings) -> Recipe:
    s.refuse("do_pad")
    return plain(s)[0], {"original_sizes": "original_size"}


def dpt(s: Settings) -> Recipe:
    rule = "least-change" if s.get("keep_aspect_ratio") else "stretch"
    stages = s.resize(rule=rule, size=s.sides("size"), multiple=s.get("ensure_multiple_of", int))
    s.refuse("do_center_crop")
    stages += s.values()
    s.read.add("size_divisor")
    if s.get("do_pad"):
        stages.append({"op": "pad", "multiple": s.get("size_divisor", int), "align": "center"})
    return stages, {}


def siglip2(s: Settings) -> Recipe:
    patch, count = s.get("patch_size", int), s.get("max_num_patches", int)
    resize = s.resize(rule="patch-budget", max_pixels=count * patch**2, multiple=patch)
    stages = [*resize, *s.values(), {"op": "patches", "size": patch, "pad_to": count}]
    return stages, {"pixel_attention_mask": "patch_mask", "spatial_shapes": "grid"}


def qwen2_vl(s: Settings) -> Recipe:
    patch, merge = s.get("patch_size", int), s.get("merge_size", int)
    size, limits = s.size("size"), {}
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        limits[key] = s.get(key, int) if s.has(key) or edge not in size else size[edge]
    resize = s.resize(rule="pixel-range", **limits, multiple=patch * merge, max_aspect=200)
    patches = {
        "op": "patches",
        "size": patch,
        "layout": "chw",
        "frames": s.get("temporal_patch_size", int),
    }
    return [*resize, *s.values(), patches | {"merge": merge, "order": "merged"}], {
        "image_grid_thw": "grid_thw"
    }


def gemma3(s: Settings) -> Recipe:
    names = {
        "min_aspect": "min_ratio_to_activate",
        "min_length": "min_crop_size",
        "max_strips": "max_num_crops",
    }
    s.read |= {f"pan_and_scan_{name}" for name in names.values()}
    geometry = s.resize(size=s.sides("size"))
    if s.get("do_pan_and_scan"):
        keys = {key: s.get(f"pan_and_scan_{name}", int | float) for key, name in names.items()}
        geometry = [{"op": "strips", "size": s.sides("size"), **keys, **s.resampling()}]
    return [*geometry, *s.values()], {"num_crops": "crops"}


def gemma4(s: Settings) -> Recipe:
    patch, merge = s.get("patch_size", int), s.get("pooling_kernel_size", int)
    count = s.get("max_soft_tokens", int) * merge**2
    resize = s.resize(rule="pixel-budget", max_pixels=count * patch**2, multiple=patch * merge)
    stages = [
        *resize,
        *s.values(),
        {"op": "patches", "size": patch, "merge": merge, "pad_to": count},
    ]
    return stages, {"image_position_ids": "patch_positions", "num_soft_tokens_per_image": "tokens"}


def llava_next(s: Settings) -> Recipe:
    s.refuse("do_pad", False)
    s.read |= {"do_resize", "do_center_crop"}  # with one size throughout, they do nothing
    sides = {*s.size("size", square=False).values(), *s.sides("crop_size")}
    if len(sides) != 1:
        raise ConfigError("options 'size' and 'crop_size' that differ are not supported")
    canvases = s.get("image_grid_pinpoints", list[list[int]])
    tiles = {
        "op": "tiles",
        "size": sides.pop(),
        "canvases": canvases,
        "overview": "first",
        "stack": True,
    }
    return [tiles | s.resampling(), *s.values()], {"image_sizes": "original_size"}


def got_ocr2(s: Settings) -> Recipe:
    counts = {"min_tiles": s.get("min_patches", int), "max_tiles": s.get("max_patches", int)}
    geometry = s.resize(size=s.sides("size"))
    if s.get("crop_to_patches"):
        geometry = [
            {"op": "tiles", "size": s.sides("size"), **counts, "overview": "last", **s.resampling()}
        ]
    return [*geometry, *s.values()], {"num_patches": "count"}


def smolvlm(s: Settings) -> Recipe:
    s.refuse("do_pad", False)
    s.refuse("return_row_col_info")
    (longest,), (tile,) = (s.sides(key, "longest_edge") for key in ("size", "max_image_size"))
    if longest > 4096:
        raise ConfigError("the option size with a 'longest_edge' above 4096 is not supported")
    second: Stage = (
        {"rule": "cover", "multiple": tile} if s.get("do_image_splitting") else {"size": tile}
    )
    stages = [
        *s.resize(rule="longest-even", longest=longest),
        {"op": "resize", **second, **s.resampling()},
        {"op": "tiles", "size": tile, "overview": "last", "stack": True, **s.resampling()},
    ]
    return [*stages, *s.values()], {"pixel_attention_mask": "pixel_mask"}


def pixtral(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    patch, size = set(s.sides("patch_size")), s.size("size")
    if len(patch) > 1:
        raise ConfigError("the option patch_size with unequal sides is not supported")
    box = size["longest_edge"] if "longest_edge" in size else s.sides("size")
    stages = [*s.resize(rule="shrink", size=box, multiple=patch.pop()), *s.values()]
    return stages + [{"op": "pad"}] * s.get("do_pad"), {"image_sizes": "resized_size"}
