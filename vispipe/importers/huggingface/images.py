"""Turns the settings of a Hugging Face image processor into a config, or refuses them."""

from typing import Any

from vispipe.base.errors import ConfigError
from vispipe.importers.huggingface import labels, releases
from vispipe.importers.huggingface.processors import PROCESSORS
from vispipe.importers.huggingface.settings import Settings

COMMON = {
    **dict.fromkeys(("do_resize", "do_rescale", "default_to_square"), True),
    **dict.fromkeys(("do_pad", "pad_size")),
    "rescale_factor": 1 / 255,
}
# transformers gives these classes whichever back end is asked for.
ONLY_PIL = frozenset(["Emu3", "VideoLlava", "Vivit"])
_NO_PIL = """
    Apertus1p5 CHMv2 Cohere2Vision DepthPro DINOv3ViT Gemma4Unified Inkling Inkling2 Kimi_K25
    Lfm2Vl Llama4 MiniCPMOcr MiniMaxM3VL Molmo2 MuseGlimmer NemotronH_Omni_Reasoning_V3 NeoMME
    PerceptionLM Phi4Multimodal PI0 PPDocLayoutV2 PPDocLayoutV3 PPDocLayoutV4 PPFormulaNet PPLCNet
    PPOCRV5ServerDet RfDetr Sam2 Sam3 Sapiens2 SLANeXt Step3p7 Tipsv2 Tipsv2Dpt UltraVBert
    UnlimitedOcr
"""
ONLY_TORCHVISION = frozenset(_NO_PIL.split())
# The options that are on by default and cannot be followed, and why.
REFUSED_OPTIONS = {
    "apply_ocr": "it runs Tesseract",
    "do_crop_margin": "the crop depends on the pixels, and sizes are planned from headers",
}
_STATISTICS = "it normalises by each image's mean and deviation, in sums whose order is torch's own"
_PAIRS = "it takes images in pairs, and makes them grey or not by their pixels"
REFUSED = {
    **dict.fromkeys(("Kosmos2_5", "Pix2Struct"), _STATISTICS),
    **dict.fromkeys(("PPOCRV5ServerRec", "PPOCRV6SmallRec"), "its size depends on the batch"),
    **dict.fromkeys(("EfficientLoFTR", "LightGlue", "SuperGlue"), _PAIRS),
    "ImageGPT": "it gives the indices of a palette",
    "TimmWrapper": "import the model's timm config.json in its place",
    "UVDoc": "it also gives a list of the images at their own sizes",
    "VitMatte": "it takes a trimap beside each image",
}
# These concern labels, text, or how results are returned. Our images are always RGB.
NO_EFFECT = (
    *("do_convert_rgb", "return_tensors", "device", "disable_grouping", "input_data_format"),
    *("data_format", "format", "do_convert_annotations", "do_reduce_labels", "mask_size"),
    *("mask_pad_size", "image_seq_length", "ignore_index", "num_labels", "num_text", "repo_path"),
    *("class_info_file", "use_image_id", "prompt_scale_to_meter", "ocr_lang", "tesseract_config"),
)
# Files hold these beside the options. As keywords, transformers would ignore them.
_ONLY_IN_FILES = (
    *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class"),
    *("auto_map", "_valid_processor_keys", "transformers_version", "_commit_hash"),
    *("reduce_labels", "video_sampling", "aspect_ratio_setting"),
    *("max_size", "pad_and_return_pixel_mask", "_max_size", "metadata", "class_names"),
    *("dict", "character", "character_list", "td_token", "bos_id", "eos_id", "spatial_patch_size"),
    releases.QUIRKS,
)
# Checkpoints of these classes have keys that their code does not read.
_UNREAD = {
    "Blip": ["size_divisor"],
    "Cohere2Vision": ["img_size"],
    "Fuyu": ["target_height", "target_width"],
    "MaskFormer": ["size_divisibility"],
    "MobileViT": ["do_flip_channels"],
    "OwlViT": ["rescale"],
}
# These have an effect only with labels, or with a flag that is refused when it is on.
_IDLE = (
    *("keypoint_heatmap_", "codebook_", "mask_group_", "input_size_patches", "total_mask_patches"),
    *("dense_m", "rescale_image_max_"),
)


def options(name: str) -> list[str]:
    """Return the names of a class's options, which keywords may override."""
    return [*(COMMON | PROCESSORS[name].defaults), *NO_EFFECT]


def runs_on_pil(name: str, backend: str) -> bool:
    """Return whether transformers gives a class's PIL version when asked for this back end."""
    return name in ONLY_PIL or (backend == "pil" and name not in ONLY_TORCHVISION)


def check_known(given: dict[str, Any], known: set[str], processor: str) -> None:
    """Refuse any setting that might have an effect which is not known here."""
    for key, value in given.items():
        is_set = value is not None and value is not False
        if is_set and not (key in known or key in _ONLY_IN_FILES or key.startswith(_IDLE)):
            raise ConfigError(f"the option {key!r:.80} of {processor} is not supported")


def convert(name: str, given: dict[str, Any], backend: str) -> dict[str, Any]:
    """Return the stages and outputs of a class with these settings."""
    check_known(given, {*options(name), *_UNREAD.get(name, ())}, f"{name}ImageProcessor")
    family, defaults, output = PROCESSORS[name]
    settings = Settings(given, COMMON | defaults, runs_on_pil(name, backend))
    for key, reason in REFUSED_OPTIONS.items():
        if settings.is_on(key):
            raise ConfigError(f"the option {key} = true is not supported: {reason}")
    if settings.is_on("do_center_crop"):  # transformers demands this even if it never crops
        settings.size("crop_size")
    settings.refuse_one_channel()
    stages, extra = releases.amended(given, *family(settings))
    output = {**output, **labels.mask_keys(name, settings, stages)}
    if extra:
        output["extra"] = dict(extra)
    if not output:
        return {"stages": stages}
    return {"stages": stages, "output": output}
