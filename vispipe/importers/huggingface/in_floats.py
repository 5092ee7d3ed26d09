"""The Hugging Face processors that resize in floats: their stages and outputs."""

from vispipe.base.errors import ConfigError
from vispipe.importers.huggingface import families
from vispipe.importers.huggingface.settings import Recipe, Settings, StageTable, WholePair

_TO_LEVELS: list[StageTable] = [{"op": "round"}, {"op": "cast", "to": "u8"}]


def _normalized_first(s: Settings, match: str) -> list[StageTable]:
    """Return the stage of a class that normalises before it resizes."""
    s.refuse("do_normalize", False)
    (values,) = s.values()
    return s.in_floats(match, mean=values["mean"], std=values["std"])


def dinov3(s: Settings) -> Recipe:
    return [*s.in_floats("torch", scales=True), *families.unpadded(s)[0]], {}


def rf_detr(s: Settings) -> Recipe:
    first = s.in_floats("torch-aliased", scales=True)
    stages, extra = families.detr(s)
    return [*first, *stages], extra


def owlv2(s: Settings) -> Recipe:
    s.refuse_pil("it blurs and resizes with SciPy")
    s = s.but(resample=2)
    stages: list[StageTable] = [{"op": "extend", "square": True}] if s.is_on("do_pad") else []
    stages += s.in_floats("torch-blurred", scales=True)
    return [*stages, *s.resize(size=s.sides("size")), *s.values()], {}


def depth_pro(s: Settings) -> Recipe:
    return [*_normalized_first(s, "torch-aliased"), *s.resize_to_size()], {}


def zoedepth(s: Settings) -> Recipe:
    stages: list[StageTable] = [{"op": "reflect"}] if s.is_on("do_pad") else []
    stages += s.in_floats("torch-corners", scales=True)
    keeps_aspect = s.is_on("keep_aspect_ratio")
    keys = {"rule": "least-change-down"} if keeps_aspect else {}
    if s.options["ensure_multiple_of"] != 1 / 32:  # the class's default
        rule = "least-change" if keeps_aspect else "stretch"
        keys = {"rule": rule, "multiple": s.get("ensure_multiple_of")}
    return [*stages, *s.resize(size=s.sides("size"), **keys), *s.values()], {}


def pp_doclayout_v4(s: Settings) -> Recipe:
    s.refuse("do_center_crop")
    stages = [*s.in_floats("torch-aliased"), *s.resize_to_size(), *_TO_LEVELS]
    stages += [*s.but(do_normalize=False).values(), *s.but(do_rescale=False).values()]
    return [*stages, *s.pad()], {}


def pp_ocr_det(s: Settings) -> Recipe:
    s.refuse("do_resize", False)
    side = s.get("limit_side_len")
    longest = s.get("max_side_limit")
    keys = {"shortest": side, "longest": longest}
    if s.require("limit_type", "max", "min") == "max":
        if side > longest:
            raise ConfigError("a limit_side_len above max_side_limit is not supported")
        keys = {"longest": side}
    stages = [*s.in_floats("torch"), *s.resize(rule="limits", **keys, multiple=32, min_side=32)]
    return [*stages, *s.bgr_values()], {"target_sizes": {"kind": "original_size", "dtype": "f32"}}


def slanext(s: Settings) -> Recipe:
    s = s.but(resample=2)
    stages = [*s.in_floats("slanext"), *s.resize(rule="fit", size=max(s.sides("size")))]
    return [*stages, *s.center_crop(), *s.values(), *s.pad()], {}


def phi4(s: Settings) -> Recipe:
    side = s.square("size")
    patch = s.get("patch_size")
    grid = {"rule": "enough", "size": side, "max_tiles": s.get("dynamic_hd")}
    stages = [{"op": "canvas", "grid": grid, "fill": 255, **s.but(resample=2).resampling()}]
    stages += _normalized_first(s, "torch-aliased")
    return [*stages, s.tiles(side, overview="first", stack=True)], {
        "image_sizes": "canvas_size",
        "image_attention_mask": {"kind": "tile_patch_mask", "patch": patch},
        "num_img_tokens": {"kind": "tile_tokens", "patch": patch},
    }


def molmo2(s: Settings) -> Recipe:
    side = s.square("size")
    patch = s.get("patch_size")
    pool = s.get("pooling_size", WholePair)
    before, after = s.get("overlap_margins", tuple[int, int])
    if before != after:
        raise ConfigError("unequal overlap_margins are not supported")
    grid = {"rule": "least-scale", "max_tiles": s.get("max_crops"), "overlap": 2 * before * patch}
    stages = s.in_floats("torch-aliased")
    stages.append(s.tiles(side, grid=grid, overview="first"))
    stages += [*_TO_LEVELS, *s.values()]
    stages.append({"op": "patches", "size": patch, "pad_to": (side // patch) ** 2})
    return stages, {
        "image_token_pooling": {"kind": "pooling", "size": pool},
        "image_grids": {"kind": "pooled_grids", "size": pool},
        "image_num_crops": "pictures",
    }
