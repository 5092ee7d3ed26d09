"""Which Hugging Face class a model's settings are for, decided as AutoImageProcessor decides."""

import re
from collections.abc import Iterable
from typing import Any

from vispipe.base.errors import ConfigError
from vispipe.base.schema import convert, located
from vispipe.importers.files import JsonObject, LoadedSettings
from vispipe.importers.huggingface import videos
from vispipe.importers.huggingface.images import REFUSED
from vispipe.importers.huggingface.processors import PROCESSORS

# Checkpoints carry these names, which transformers has dropped or never had.
_OLD_NAMES = dict.fromkeys(("Qwen2_5_VL", "Qwen2_5VL", "Qwen3VL", "Qwen3_VL"), "Qwen2VL")
# The models that borrow a class. Every other model type is its class's name.
_BORROWERS = {
    "CLIP": "aimv2 altclip florence2 git groupvit kosmos-2 metaclip_2 mlcd vipllava xclip",
    "Bit": "dinov2 focalnet hiera pixio",
    "ViT": "clipseg dinat ijepa mgp-str swiftformer swin swinv2 trocr vit_mae vit_msn",
    "Siglip": "colpali gemma3n paligemma",
    "ConvNext": "convnextv2 cvt regnet resnet",
    "Detr": "omdet-turbo table-transformer",
    "Sam": "sam_hq",
    "DPT": "depth_anything",
    "Qwen2VL": "colqwen2 qwen2_5_omni qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_omni_moe qwen3_vl",
    "Gemma3": "shieldgemma2",
    "GotOcr2": "aya_vision internvl",
    "Pixtral": "mistral3",
    "Beit": "data2vec-vision",
    "Blip": "blip-2 instructblip",
    "Donut": "donut-swin",
    "EfficientNet": "align",
    "GroundingDino": "grounding-dino mm-grounding-dino",
    "MobileViT": "mobilevitv2",
    "Pvt": "pvt_v2",
    "Segformer": "upernet",
    "VideoMAE": "timesformer",
}
_VIDEO_BORROWERS = {
    "Qwen2VL": "exaone4_5 hyperclovax_vision_v2 llava_onevision1_5 qwen2_5_omni qwen2_5_vl "
    "qwen3_omni_moe",
    "Qwen3VL": "cosmos3_omni dots3_note lfm3_vl qwen3_5 qwen3_5_moe qwen3_vl_moe qwen4 qwen4_exp "
    "qwen4_moe",
    "InstructBlipVideo": "instructblip",
    "LlavaOnevision": "videoprism",
    "MuseGlimmer": "muse_spark",
}
_VIDEO_NAMES = [*videos.VIDEO_PROCESSORS, *videos.REFUSED]


def video_processor_name(loaded: LoadedSettings) -> str:
    """Return the key in VIDEO_PROCESSORS of the class that AutoVideoProcessor would load."""
    stated = _stated(loaded.settings, "video_processor_type", "AutoVideoProcessor")
    if not stated:
        images = _stated(loaded.settings, "image_processor_type", "AutoImageProcessor") or ""
        stated = images.removesuffix("ImageProcessor")
        if stated not in _VIDEO_NAMES:
            stated = _stated(loaded.model, "video_processor_type", "AutoVideoProcessor")
    if not stated:
        stated = _by_model_type(loaded.model, _VIDEO_NAMES, _VIDEO_BORROWERS, "video processor")
    name: str = stated.removesuffix("VideoProcessor")
    if name not in videos.VIDEO_PROCESSORS:
        reason = videos.REFUSED.get(name, "docs/models.md lists the video processors that are")
        raise ConfigError(f"{stated:.80} is not supported: {reason}")
    return name


def processor_name(loaded: LoadedSettings) -> str:
    """Return the key in PROCESSORS of the class that the settings, or else the model, name."""
    stated = (
        _stated(loaded.settings, "image_processor_type", "AutoImageProcessor")
        or _stated(loaded.settings, "feature_extractor_type", "AutoFeatureExtractor")
        or _stated(loaded.model, "image_processor_type", "AutoImageProcessor")
        or _by_model_type(loaded.model, PROCESSORS, _BORROWERS, "processor")
    )
    name = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", stated)
    name = _OLD_NAMES.get(name, name)
    if name not in PROCESSORS:
        reason = REFUSED.get(name, "docs/models.md lists the classes that are")
        raise ConfigError(f"{stated:.80} is not supported: {reason}")
    return name


def _by_model_type(
    model: JsonObject, names: Iterable[str], borrowers: dict[str, str], what: str
) -> str:
    """Return the class that a model's type implies, or else words for that type."""
    if not (model_type := _entry(model, "model_type", str)):
        raise ConfigError(f"it names no {what}; keep the model's config.json beside it")
    classes = {}
    for name in names:
        for known_type in (name.lower(), *borrowers.get(name, "").split()):
            classes[known_type.replace("_", "")] = name
    return classes.get(model_type.replace("_", ""), f"the model type {model_type}")


def _stated(table: JsonObject, key: str, loader: str) -> Any:
    """Return the class under a key, unless the model brings code of its own for that loader."""
    if loader in (_entry(table, "auto_map", JsonObject) or {}):
        raise ConfigError(f"its auto_map names custom code for {loader}, which is not supported")
    return _entry(table, key, str)


def _entry(table: JsonObject, key: str, kind: Any) -> Any:
    with located(f"key {key!r}"):
        return convert(table.get(key), kind | None)
