"""Hugging Face's image processors: which family each is in, and its class defaults."""

import re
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
_COMMON = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_SQUARE = {"default_to_square": True}
_CLIP = _BICUBIC | _OPENAI | {"size": 224, "crop_size": 224, "do_center_crop": True}
_DETR = (
    _BILINEAR
    | _IMAGENET
    | {"size": {"shortest_edge": 800, "longest_edge": 1333}, "max_size": 1333, "do_pad": True}
)
_SMOL = (
    _LANCZOS
    | _HALVES
    | {
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_pad": True,
        "do_image_splitting": True,
    }
)
_PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]

PROCESSORS: dict[str, tuple[Callable[[Settings], f.Recipe], dict[str, Any]]] = {
    "CLIP": (f.plain, _CLIP),
    "Bit": (f.plain, _CLIP),
    "ViT": (f.plain, _BILINEAR | _HALVES | _SQUARE | {"size": 224}),
    "Siglip": (f.plain, _BICUBIC | _HALVES | {"size": [224, 224]}),
    "Siglip2": (f.siglip2, _BILINEAR | _HALVES | {"patch_size": 16, "max_num_patches": 256}),
    "ConvNext": (f.convnext, _BICUBIC | _HALVES | {"size": 384, "crop_pct": 0.875}),
    "Detr": (f.detr, _DETR),
    "RTDetr": (f.detr, _BILINEAR | _IMAGENET | {"size": [640, 640], "do_normalize": False}),
    "Sam": (
        f.sam,
        _BILINEAR | _IMAGENET | {"size": {"longest_edge": 1024}, "pad_size": 1024, "do_pad": True},
    ),
    "Sam2": (f.sam2, _BILINEAR | _IMAGENET | _SQUARE | {"size": 1024}),
    "Sam3": (f.sam2, _BILINEAR | _HALVES | _SQUARE | {"size": 1008}),
    "DPT": (f.dpt, _BICUBIC | _HALVES | {"size": 384, "ensure_multiple_of": 1}),
    "Qwen2VL": (
        f.qwen2_vl,
        _BICUBIC
        | _OPENAI
        | {
            "size": {"shortest_edge": 3136, "longest_edge": 1003520},
            "patch_size": 14,
            "merge_size": 2,
            "temporal_patch_size": 2,
        },
    ),
    "Gemma3": (f.gemma3, _BILINEAR | _HALVES | {"size": 224}),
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
        _BICUBIC | _OPENAI | {"size": 384, "min_patches": 1, "max_patches": 12},
    ),
    "SmolVLM": (f.smolvlm, _SMOL),
    "Idefics3": (f.smolvlm, _SMOL),
    "Pixtral": (
        f.pixtral,
        _BICUBIC | _OPENAI | {"size": {"longest_edge": 1024}, "patch_size": 16, "do_pad": True},
    ),
}
_BY_MODEL_TYPE = {name.lower(): name for name in PROCESSORS} | {
    "resnet": "ConvNext",
    "dinov2": "Bit",
}
# These concern labels, text, or how results are returned. Our images are always RGB.
_NO_EFFECT = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class"),
    *("do_convert_rgb", "return_tensors", "device", "disable_grouping", "input_data_format"),
    *("format", "do_convert_annotations", "do_reduce_labels", "reduce_labels", "mask_size"),
    *("mask_pad_size", "image_seq_length", "_valid_processor_keys", "default_to_square"),
    *("transformers_version", "_commit_hash", "video_sampling", "aspect_ratio_setting"),
}


def processor_name(settings: dict[str, Any], model_type: str | None) -> str:
    stated = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    if not stated:
        if model_type is None:
            raise ConfigError("it names no processor; keep the model's config.json beside it")
        stated = _BY_MODEL_TYPE.get(
            str(model_type).replace("_", ""), f"the model type {model_type}"
        )
    name = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", str(stated))
    if name not in PROCESSORS:
        raise ConfigError(f"{stated} is not supported; these are: {', '.join(PROCESSORS)}")
    return name


def convert(given: dict[str, Any], model_type: str | None, backend: str) -> dict[str, Any]:
    name = processor_name(given, model_type)
    family, defaults = PROCESSORS[name]
    settings = Settings(given, _COMMON | defaults, backend)
    stages, extra = family(settings)
    for key, value in settings.given.items():
        is_default = (key, value) == ("data_format", "channels_first") or value is False
        if key not in settings.read | _NO_EFFECT and not is_default:
            raise ConfigError(f"the option {key!r} of {name}ImageProcessor is not supported")
    return {"stages": stages} | ({"output": {"extra": extra}} if extra else {})
