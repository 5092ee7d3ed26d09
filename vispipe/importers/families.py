"""For each family of Hugging Face processors: its stages, and its extra outputs."""

from vispipe.base.errors import ConfigError
from vispipe.importers.settings import Ratio, Settings, Stage, Whole, WholePair

Recipe = tuple[list[Stage], dict[str, str]]


def plain(s: Settings) -> Recipe:
    return [*s.resize_to_size(), *s.center_crop(), *s.values(), *s.pad()], {}


def convnext(s: Settings) -> Recipe:
    geometry = []
    if s.is_on("do_resize"):
        (side,) = s.sides("size", "shortest_edge")
        geometry = s.resize(size=[side, side])
        if side < 384:
            shortest = int(side / s.get("crop_pct", Ratio))
            geometry = [*s.resize(shortest=shortest), *s.crop([side, side])]
    return [*geometry, *s.center_crop(), *s.values()], {}


def rt_detr(s: Settings) -> Recipe:
    if s.is_on("do_resize") and set(s.size("size")) == {"shortest_edge"}:
        raise ConfigError("the option size needs a 'longest_edge' beside its 'shortest_edge'")
    pad = s.pad()
    return [*s.resize_to_size(), *s.values(), *pad], {"pixel_mask": "pixel_mask"} if pad else {}


def detr(s: Settings) -> Recipe:
    """Return RT-DETR's recipe, after reading DETR's old spellings as its constructor does."""
    size = s.given.get("size")
    if size is None:
        s.options["size"] = {"shortest_edge": 800, "longest_edge": 1333}
    elif isinstance(size, int):
        s.options["size"] = {"shortest_edge": size, "longest_edge": s.given.get("max_size", 1333)}
    s.options["do_pad"] = s.given.get("do_pad", s.given.get("pad_and_return_pixel_mask", True))
    return rt_detr(s)


def sam(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    stages = [*s.resize(longest=s.sides("size", "longest_edge")[0]), *s.values(), *s.pad()]
    return stages, {"original_sizes": "original_size", "reshaped_input_sizes": "resized_size"}


def sam2(s: Settings) -> Recipe:
    s.is_pil = False  # there is no PIL class, and transformers takes the other in its place
    return plain(s)[0], {"original_sizes": "original_size"}


def dpt(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    rule = "least-change" if s.is_on("keep_aspect_ratio") else "stretch"
    stages = s.resize(rule=rule, size=s.sides("size"), multiple=s.get("ensure_multiple_of"))
    stages += s.values()
    if s.is_on("do_pad"):
        stages.append({"op": "pad", "multiple": s.get("size_divisor"), "align": "center"})
    return stages, {}


def siglip2(s: Settings) -> Recipe:
    patch, count = s.get("patch_size"), s.get("max_num_patches")
    resize = s.resize(rule="patch-budget", max_pixels=count * patch**2, multiple=patch)
    stages = [*resize, *s.values(), {"op": "patches", "size": patch, "pad_to": count}]
    return stages, {"pixel_attention_mask": "patch_mask", "spatial_shapes": "grid"}


def qwen2_vl(s: Settings) -> Recipe:
    patch, merge = s.get("patch_size"), s.get("merge_size")
    # The older options min_pixels and max_pixels win over the edges of the size.
    if not s.has("size"):
        s.options["size"] = {"shortest_edge": 3136, "longest_edge": 1003520}
    size = dict(s.get("size", dict[str, Whole | None]))
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if s.has(key):
            size |= {key: None, edge: s.get(key)}
    s.options["size"] = size
    least, most = s.sides("size", "shortest_edge", "longest_edge")
    resize = s.resize(
        rule="pixel-range",
        min_pixels=least,
        max_pixels=most,
        multiple=patch * merge,
        max_aspect=200,
    )
    frames = s.get("temporal_patch_size")
    patches = {"op": "patches", "size": patch, "layout": "chw", "frames": frames, "merge": merge}
    return [*resize, *s.values(), patches | {"order": "merged"}], {"image_grid_thw": "grid_thw"}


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


def gemma4(s: Settings) -> Recipe:
    patch, merge = s.get("patch_size"), s.get("pooling_kernel_size")
    if (tokens := s.get("max_soft_tokens")) not in (70, 140, 280, 560, 1120):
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


def llava_next(s: Settings) -> Recipe:
    s.refuse("do_pad", False)
    # With one size throughout, do_resize and do_center_crop do nothing.
    size = s.size("size")
    sides = {size["shortest_edge"]} if set(size) == {"shortest_edge"} else {*s.sides("size")}
    if s.has("crop_size"):
        sides.update(s.sides("crop_size"))
    if len(sides) != 1:
        raise ConfigError("options 'size' and 'crop_size' that differ are not supported")
    canvases = s.get("image_grid_pinpoints", list[WholePair])
    if not canvases:
        raise ConfigError("the option 'image_grid_pinpoints' is empty")
    tiles = {
        "op": "tiles",
        "size": sides.pop(),
        "canvases": canvases,
        "overview": "first",
        "stack": True,
    }
    return [tiles | s.resampling(), *s.values()], {"image_sizes": "original_size"}


def got_ocr2(s: Settings) -> Recipe:
    geometry = s.resize_to_size()
    # The PIL class does not tile at all when it may make only one tile.
    if s.is_on("crop_to_patches") and not (s.is_pil and s.get("max_patches") == 1):
        counts = {"min_tiles": s.get("min_patches"), "max_tiles": s.get("max_patches")}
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
        {"rule": "cover", "multiple": tile} if s.is_on("do_image_splitting") else {"size": tile}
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
    return stages + [{"op": "pad"}] * s.is_on("do_pad"), {"image_sizes": "resized_size"}
