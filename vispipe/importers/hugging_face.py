"""Hugging Face's image processors: which family each is in, and its class defaults."""

from collections.abc import Callable
from typing import Any

from vispipe.base.errors import ConfigError
from vispipe.importers import families as f
from vispipe.importers.settings import Settings

_BILINEAR, _BICUBIC, _LANCZOS = {"resample": 2}, {"resample": 3}, {"resample": 1}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# A class's defaults name every option that it has, so those with no value are listed too.
_COMMON = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "default_to_square"), True),
    **dict.fromkeys(("size", "do_center_crop", "crop_size", "do_pad", "pad_size")),
    "rescale_factor": 1 / 255,
}
_SHORT_SIDE = {"default_to_square": False}  # what a bare number means as the option `size`
_CLIP = (
    _BICUBIC
    | _OPENAI
    | _SHORT_SIDE
    | {"size": {"shortest_edge": 224}, "crop_size": 224, "do_center_crop": True}
)
_SMOL = (
    _LANCZOS
    | _HALVES
    | {
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_pad": True,
        "do_image_splitting": True,
        "return_row_col_info": False,
    }
)
_PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_PAN_AND_SCAN = (
    *("do_pan_and_scan", "pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops"),
    "pan_and_scan_min_ratio_to_activate",
)

PROCESSORS: dict[str, tuple[Callable[[Settings], f.Recipe], dict[str, Any]]] = {
    "CLIP": (f.plain, _CLIP),
    "Bit": (f.plain, _CLIP),
    "ViT": (f.plain, _BILINEAR | _HALVES | {"size": [224, 224]}),
    "Siglip": (f.plain, _BICUBIC | _HALVES | _SHORT_SIDE | {"size": [224, 224]}),
    "Siglip2": (f.siglip2, _BILINEAR | _HALVES | {"patch_size": 16, "max_num_patches": 256}),
    "ConvNext": (
        f.convnext,
        _BICUBIC | _HALVES | _SHORT_SIDE | {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    ),
    "Detr": (f.detr, _BILINEAR | _IMAGENET),
    "RTDetr": (
        f.rt_detr,
        _BILINEAR | _IMAGENET | _SHORT_SIDE | {"size": [640, 640], "do_normalize": False},
    ),
    "Sam": (
        f.sam,
        _BILINEAR | _IMAGENET | {"size": {"longest_edge": 1024}, "pad_size": 1024, "do_pad": True},
    ),
    "Sam2": (f.sam2, _BILINEAR | _IMAGENET | {"size": [1024, 1024]}),
    "Sam3": (f.sam2, _BILINEAR | _HALVES | {"size": [1008, 1008]}),
    "DPT": (
        f.dpt,
        _BICUBIC
        | _HALVES
        | {"size": [384, 384], "ensure_multiple_of": 1}
        | dict.fromkeys(("keep_aspect_ratio", "size_divisor")),
    ),
    "Qwen2VL": (
        f.qwen2_vl,
        _BICUBIC
        | _OPENAI
        | {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
        | dict.fromkeys(("min_pixels", "max_pixels")),
    ),
    "Gemma3": (f.gemma3, _BILINEAR | _HALVES | {"size": [224, 224]} | dict.fromkeys(_PAN_AND_SCAN)),
    "Gemma4": (
        f.gemma4,
        _BICUBIC
        | {
            "image_mean": 0,
            "image_std": 1,
            "do_normalize": False,
            "patch_size": 16,
            "max_soft_tokens": 280,
            "pooling_kernel_size": 3,
        },
    ),
    "LlavaNext": (f.llava_next, _CLIP | {"image_grid_pinpoints": _PINPOINTS, "do_pad": True}),
    "GotOcr2": (
        f.got_ocr2,
        _BICUBIC
        | _OPENAI
        | {"size": [384, 384], "crop_to_patches": False, "min_patches": 1, "max_patches": 12},
    ),
    "SmolVLM": (f.smolvlm, _SMOL),
    "Idefics3": (f.smolvlm, _SMOL),
    "Pixtral": (
        f.pixtral,
        _BICUBIC | _OPENAI | {"size": {"longest_edge": 1024}, "patch_size": 16, "do_pad": True},
    ),
}
# These concern labels, text, or how results are returned. Our images are always RGB.
_NO_EFFECT = (
    *("do_convert_rgb", "return_tensors", "device", "disable_grouping", "input_data_format"),
    *("data_format", "format", "do_convert_annotations", "do_reduce_labels", "mask_size"),
    *("mask_pad_size", "image_seq_length"),
)
# Files hold these beside the options. As keywords, transformers would ignore them.
_ONLY_IN_FILES = (
    *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class"),
    *("auto_map", "_valid_processor_keys", "transformers_version", "_commit_hash"),
    *("reduce_labels", "video_sampling", "aspect_ratio_setting"),
    *("max_size", "pad_and_return_pixel_mask"),
)


def options(name: str) -> list[str]:
    """Return the names of a class's options, which keywords may override."""
    return [*(_COMMON | PROCESSORS[name][1]), *_NO_EFFECT]


def convert(name: str, given: dict[str, Any], backend: str) -> dict[str, Any]:
    """Return the stages and outputs of a class with these settings."""
    known = {*options(name), *_ONLY_IN_FILES}
    for key, value in given.items():
        if key not in known and value is not None and value is not False:
            raise ConfigError(f"the option {key!r:.80} of {name}ImageProcessor is not supported")
    family, defaults = PROCESSORS[name]
    settings = Settings(given, _COMMON | defaults, is_pil=backend == "pil")
    settings.center_crop()  # transformers demands its size even of a class that never crops
    stages, extra = family(settings)
    return {"stages": stages} | ({"output": {"extra": extra}} if extra else {})
