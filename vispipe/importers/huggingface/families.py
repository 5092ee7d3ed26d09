"""The Hugging Face processors that make one picture of an image: their stages and outputs.

Each public function is a family of classes, named after one of them. It takes the settings `s`,
and returns the config's stages and extra outputs. `processors.py` gives each class its family.
"""

from vispipe.base.errors import ConfigError
from vispipe.importers.huggingface.settings import Ratio, Real, Recipe, Settings, StageTable

_MASK = {"pixel_mask": "pixel_mask"}


def plain(s: Settings) -> Recipe:
    return [*s.resize_to_size(), *s.center_crop(), *s.values(), *s.pad()], {}


def unpadded(s: Settings) -> Recipe:
    return plain(s.but(do_pad=False))


def uncropped(s: Settings) -> Recipe:
    return plain(s.but(do_pad=False, do_center_crop=False))


def rescaled(s: Settings) -> Recipe:
    return uncropped(s.but(do_normalize=False))


def llava(s: Settings) -> Recipe:
    square = {"op": "extend", "square": True, "align": "center"}
    first = [square | {"fill": s.mean_colour()}] if s.is_on("do_pad") else []
    return [*first, *unpadded(s)[0]], {}


def idefics(s: Settings) -> Recipe:
    s.require("image_num_channels", None, 3)
    return plain(s.but(size=[s.get("image_size")] * 2) if s.has("image_size") else s)


def convnext(s: Settings) -> Recipe:
    geometry = []
    if s.is_on("do_resize"):
        (side,) = s.sides("size", "shortest_edge")
        geometry = s.resize(size=[side, side])
        if side < 384:
            shortest = int(side / s.get("crop_pct", Ratio))
            geometry = [*s.resize(shortest=shortest), *s.crop([side, side])]
    return [*geometry, *s.center_crop(), *s.values()], {}


def levit(s: Settings) -> Recipe:
    if s.is_on("do_resize") and "shortest_edge" in (size := s.size("size")):
        s = s.but(size={"shortest_edge": int(256 / 224 * size["shortest_edge"])})
    return plain(s)


def poolformer(s: Settings) -> Recipe:
    if s.is_on("do_resize") and s.has("crop_pct"):
        side = s.size("size").get("shortest_edge") or s.square("size")
        s = s.but(size={"shortest_edge": int(side / s.get("crop_pct", Ratio))})
    return plain(s)


def perceiver(s: Settings) -> Recipe:
    crop: list[StageTable] = []
    if s.is_on("do_center_crop"):
        parts = [a / b for a, b in zip(s.sides("size"), s.sides("crop_size"), strict=True)]
        odd = "first" if s.is_pil else "last"
        crop = [{"op": "center_crop", "fraction": parts, "odd_border": odd}]
    return [*crop, *uncropped(s)[0]], {}


def mobilevit(s: Settings) -> Recipe:
    s = s.but(do_normalize=False)
    values = s.bgr_values() if s.is_on("do_flip_channel_order") else s.values()
    return [*s.resize_to_size(), *s.center_crop(), *values], {}


def layoutlmv2(s: Settings) -> Recipe:
    return [*s.resize_to_size(), {"op": "channel_order", "order": "bgr"}], {}


def _offset_values(s: Settings, key: str) -> list[StageTable]:
    """Return the values of a class that may take 1 off between rescaling and normalising."""
    if not (s.is_on(key) and s.is_on("do_rescale")):
        return s.values()
    first = s.but(do_normalize=False).values()
    last = s.but(do_rescale=False).values()
    return [*first, {"op": "sub", "other": 1}, *last]


def efficientnet(s: Settings) -> Recipe:
    stages = [*s.resize_to_size(), *s.center_crop(), *_offset_values(s, "rescale_offset")]
    if s.is_on("include_top"):
        stages += s.but(do_rescale=False, do_normalize=True, image_mean=0).values()
    return stages, {}


def vivit(s: Settings) -> Recipe:
    if s.is_on("do_resize") and "shortest_edge" in (size := s.size("size")):
        s = s.but(size={"shortest_edge": size["shortest_edge"]})
    return [*s.resize_to_size(), *s.center_crop(), *_offset_values(s, "offset")], {}


def tvp(s: Settings) -> Recipe:
    s.require("pad_mode", "constant")
    longest = s.size("size").get("longest_edge")
    resize = s.resize(rule="longest-ratio", longest=longest) if longest else s.resize_to_size()
    values = s.bgr_values() if s.is_on("do_flip_channel_order") else s.values()
    pad = [stage | {"value": s.get("constant_values", Real)} for stage in s.pad()]
    return [*resize, *s.center_crop(), *values, *pad], {}


def rt_detr(s: Settings) -> Recipe:
    if s.is_on("do_resize") and set(s.size("size")) == {"shortest_edge"}:
        raise ConfigError("the option size needs a 'longest_edge' beside its 'shortest_edge'")
    pad = s.pad()
    return [*s.resize_to_size(), *s.values(), *pad], _MASK if pad else {}


def detr(s: Settings) -> Recipe:
    # Its constructor reads these old spellings.
    size = s.given.get("size")
    if size is None:
        s.options["size"] = {"shortest_edge": 800, "longest_edge": 1333}
    elif isinstance(size, int):
        s.options["size"] = {"shortest_edge": size, "longest_edge": s.given.get("max_size", 1333)}
    s.options["do_pad"] = s.given.get("do_pad", s.given.get("pad_and_return_pixel_mask", True))
    return rt_detr(s)


def yolos(s: Settings) -> Recipe:
    stages, extra = detr(s)
    if stages and "longest" in stages[0]:
        stages[0] |= {"rule": "shortest-down", "multiple": 16}
    return stages, extra


def oneformer(s: Settings) -> Recipe:
    return [*uncropped(s)[0], {"op": "pad"}], _MASK


def maskformer(s: Settings) -> Recipe:
    size = s.options["size"] or 800
    longest = s.given.get("max_size")
    if isinstance(size, int) and (longest or not s.given.get("size")):
        s = s.but(size={"shortest_edge": size, "longest_edge": longest or 1333})
    stages, _ = rt_detr(s.but(do_pad=True))
    if s.is_on("do_resize") and s.options["size_divisor"] != 0:
        multiple = s.get("size_divisor")
        if "shortest" in stages[0]:
            stages[0]["multiple"] = multiple
        else:
            stages[0]["size"] = [side + -side % multiple for side in s.sides("size")]
    return stages, _MASK


def eomt(s: Settings) -> Recipe:
    geometry = s.resize_to_size()
    if s.is_on("do_pad"):
        s.refuse("do_resize", False)
        geometry.append({"op": "extend", "size": s.square("size", "shortest_edge", "longest_edge")})
    return [*geometry, *s.values()], {}


def vilt(s: Settings, *crop: StageTable) -> Recipe:
    geometry: list[StageTable] = []
    if s.is_on("do_resize"):
        (short,) = s.sides("size", "shortest_edge")
        keys = {"longest": int(1333 / 800 * short), "multiple": s.get("size_divisor")}
        geometry = s.resize(rule="shortest-half-up", shortest=short, **keys)
    pads = s.is_on("do_pad")
    stages = [*geometry, *crop, *s.values()]
    if not pads:
        return stages, {}
    return [*stages, {"op": "pad"}], _MASK


def bridgetower(s: Settings) -> Recipe:
    if not s.is_on("do_center_crop"):
        return vilt(s)
    (side,) = s.sides("crop_size", "shortest_edge")
    return vilt(s, *s.crop([side, side]))


def textnet(s: Settings) -> Recipe:
    resize = s.resize(shortest=s.sides("size", "shortest_edge")[0], multiple=s.get("size_divisor"))
    return [*resize, *s.center_crop(), *s.values()], {}


def glpn(s: Settings) -> Recipe:
    return [*s.resize(rule="round-down", multiple=s.get("size_divisor")), *s.values()], {}


def pp_lcnet(s: Settings) -> Recipe:
    resize = s.resize_to_size()
    if s.has("resize_short"):
        multiple = s.get("size_divisor") if s.has("size_divisor") else 1
        resize = s.resize(rule="shortest-round", shortest=s.get("resize_short"), multiple=multiple)
    return [*resize, *s.center_crop(), *s.bgr_values()], {}


def pp_doclayout(s: Settings) -> Recipe:
    s.match = "torchvision-aliased"
    return plain(s)


def sapiens2(s: Settings) -> Recipe:
    if not (s.is_on("do_resize") and s.is_on("do_pad")):
        return unpadded(s)
    size = s.sides("size")
    return [*s.resize(rule="fit-down", size=size), *s.crop(size), *s.center_crop(), *s.values()], {}


def swin2sr(s: Settings) -> Recipe:
    key = "pad_size" if s.has("pad_size") and "size_divisor" not in s.given else "size_divisor"
    mirror = {"op": "extend", "multiple": s.get(key), "margin": [1, 1], "mirror": True}
    stages = [mirror] if s.is_on("do_pad") else []
    return [*stages, *s.but(do_normalize=False).values()], {}


def donut(s: Settings, has_width_first: bool = True) -> Recipe:
    for key in ("do_resize", "do_thumbnail"):
        s.refuse(key, False)
    if has_width_first and isinstance(s.given.get("size"), list | tuple):  # as in old files
        s = s.but(size=s.given["size"][::-1])
    size = s.sides("size")
    stages = [*s.resize(shortest=min(size)), *s.resize(rule="thumbnail", size=size)]
    if s.is_on("do_pad"):
        stages.append({"op": "extend", "size": size, "align": "center"})
    return [*stages, *s.center_crop(), *s.values()], {}


def nougat(s: Settings) -> Recipe:
    s.refuse_pil("it reduces by whole factors before it resizes")
    stages, _ = donut(s.but(do_center_crop=False), has_width_first=False)
    stages[1]["filter"] = "bicubic"
    return stages, {}


def sam(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    stages = [*s.resize(longest=s.sides("size", "longest_edge")[0]), *s.values(), *s.pad()]
    return stages, {"original_sizes": "original_size", "reshaped_input_sizes": "resized_size"}


def sam2(s: Settings) -> Recipe:
    return plain(s)[0], {"original_sizes": "original_size"}


def dpt(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    rule = "least-change" if s.is_on("keep_aspect_ratio") else "stretch"
    stages = s.resize(rule=rule, size=s.sides("size"), multiple=s.get("ensure_multiple_of"))
    stages += s.values()
    if s.is_on("do_pad"):
        stages.append({"op": "pad", "multiple": s.get("size_divisor"), "align": "center"})
    return stages, {}


def prompt_depth_anything(s: Settings) -> Recipe:
    return dpt(s.but(do_center_crop=False, do_pad=s.is_on("do_pad") and s.has("size_divisor")))


def pixtral(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    patch = s.square("patch_size")
    size = s.size("size")
    box = size["longest_edge"] if "longest_edge" in size else s.sides("size")
    stages = [*s.resize(rule="shrink", size=box, multiple=patch), *s.values()]
    if s.is_on("do_pad"):
        stages.append({"op": "pad"})
    return stages, {"image_sizes": "resized_size"}


def apertus(s: Settings) -> Recipe:
    least, most = s.sides("size", "min_pixels", "max_pixels")
    keys = {"min_pixels": least, "max_pixels": most, "multiple": s.get("spatial_factor")}
    stages = [*s.resize(rule="pixel-range", **keys, max_aspect=200), *s.values()]
    if s.is_on("do_pad"):
        stages.append({"op": "pad"})
    return stages, {"image_sizes": "resized_size"}


def emu3(s: Settings) -> Recipe:
    return apertus(
        s.but(size={key: s.get(key) for key in ("min_pixels", "max_pixels")}, do_pad=True)
    )


def fuyu(s: Settings) -> Recipe:
    s.require("padding_mode", "constant")
    stages = s.resize(rule="fit-down", size=s.sides("size"), enlarge=False)
    if s.is_on("do_pad"):
        level = int(s.require("padding_value", *range(256)))
        stages.append({"op": "pad", "size": s.sides("size"), "value": level})
    return [*stages, *s.values()], {
        "image_unpadded_heights": {"kind": "resized_size", "take": [0]},
        "image_unpadded_widths": {"kind": "resized_size", "take": [1]},
        "image_scale_factors": {"kind": "scale", "take": [0]},
        "image_sizes": "original_size",
    }


def idefics2(s: Settings) -> Recipe:
    s.refuse("do_pad", False)
    stages = s.resize_to_size()
    if stages and "size" not in stages[0]:
        short, long = s.sides("size", "shortest_edge", "longest_edge")
        stages = s.resize(rule="longest-aspect", longest=long, enlarge=False, min_side=short)
    if s.is_on("do_image_splitting"):
        stages.insert(0, {"op": "quarters"})
    return [*stages, *s.values(), {"op": "pad"}], {"pixel_attention_mask": "pixel_mask"}


def _squared(s: Settings) -> list[StageTable]:
    """Return the stages that fit an image in DeepSeek-VL's square, on the colour of the mean."""
    stages = s.resize(rule="fit", size=s.square("size"), min_side=s.get("min_size"))
    if s.is_on("do_pad"):
        fill = s.mean_colour() if s.has("image_mean") else [127] * 3
        # A live processor keeps the colour of the mean that it was made with.
        s.require("background_color", None, fill, tuple(fill))
        frame = {"size": s.square("size")} if stages else {"square": True}
        stages.append({"op": "extend", **frame, "align": "center", "fill": fill})
    return stages


def deepseek_vl(s: Settings) -> Recipe:
    return [*_squared(s), *s.values()], {}


def deepseek_vl_hybrid(s: Settings) -> Recipe:
    s.refuse("do_resize", False)
    s.refuse("do_pad", False)
    keys = ("size", "resample", "image_mean", "image_std", "background_color")
    high = s.but(**{key: s.options[f"high_res_{key}"] for key in keys})
    stages = [
        *_squared(high),
        *s.resize(size=max(s.square("size"), s.get("min_size"))),
        *s.values(),
    ]
    return stages, {"high_res_pixel_values": {"stages": deepseek_vl(high)[0]}}


def vitpose(s: Settings) -> Recipe:
    s.refuse("do_affine_transform", False)
    s.require("normalize_factor", 200)
    warp = {"op": "warp", "size": s.sides("size"), "match": "scipy", "boxes": "vitpose"}
    return [warp, *s.values()], {}
