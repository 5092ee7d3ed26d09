"""The Hugging Face processors that resize in floats: their stages and outputs.

They get the bits of torch with AVX-512 and two or more threads. These are the largest differences
of `pixel_values` from torch 2.14.1's other variants, on a photograph at sizes from 97x61 to
4000x3000 (for Owlv2 with AVX2, up to 5200x900). `ATEN_CPU_CAPABILITY=avx2` or `default`, and
`torch.set_num_threads(1)`, choose a variant. The last three round to 8 bits on the way.

                                 AVX2    One thread  No vectors
    DINOv3ViT                    0       0           8.3e-7
    NemotronH_Omni_Reasoning_V3  0       0           2.5e-6
    PPOCRV5ServerDet             0       0           1.4e-6
    DepthPro                     0       1.8e-7      2.4e-5
    RfDetr                       0       9.5e-7      2.6e-5
    ZoeDepth                     0       3.6e-7      2.4e-7
    Owlv2                        3.0e-6  7.2e-7      4.3e-5
    Phi4Multimodal               0       0           1.1e-2
    Molmo2                       0       7.8e-3      7.8e-3
    PPDocLayoutV4                0       0           3.9e-3
"""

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
