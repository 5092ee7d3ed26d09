"""For each Hugging Face processor: small settings that work, and the values of its own options."""

import json
import math

import numpy as np

from support import noise
from vispipe import importers

FLAG = [True, False]
SQUARE = {"height": 32, "width": 32}
SIZES = [SQUARE, {"height": 24, "width": 40}, {"shortest_edge": 32}, 32]
SIZES += [{"shortest_edge": 32, "longest_edge": 50}, {"max_height": 50, "max_width": 40}]
LEVELS = [[0.3, 0.5, 0.7], [0.485, 0.456, 0.406]]
COMMON = {
    **dict.fromkeys(["do_resize", "do_rescale", "do_normalize", "do_center_crop", "do_pad"], FLAG),
    "size": SIZES,
    "crop_size": [27, {"height": 51, "width": 20}, SQUARE],
    "pad_size": [{"height": 140, "width": 130}],
    "resample": [0, 1, 2, 3],
    "rescale_factor": [1 / 255, 1 / 127.5],
    "image_mean": LEVELS,
    "image_std": LEVELS,
}
AREAS = [{"shortest_edge": 900, "longest_edge": 3000}, {"shortest_edge": 64, "longest_edge": 9000}]
PATCHES = {"patch_size": [4, 7], "merge_size": [2, 1], "temporal_patch_size": [1, 2]}
QWEN = {"size": AREAS, **PATCHES}
DETR = {"size": [SIZES[4], *SIZES]}
CROPPED = {"size": [{"shortest_edge": 36}, *SIZES], "crop_size": [SQUARE, 27]}
DIVIDED = {"size": [{"shortest_edge": 40}], "size_divisor": [8, 1, 13]}
DPT = {"keep_aspect_ratio": FLAG, "ensure_multiple_of": [4, 1, 14], "size_divisor": [7, 32]}
TILES = {"crop_to_patches": FLAG, "max_patches": [6, 1, 12, 20], "min_patches": [1, 2]}
OCR = TILES | {"size": [{"height": 48, "width": 48}], "tile_size": [32, 20]}
PINPOINTS = [[[32, 64], [64, 32], [96, 96]], [[48, 70], [100, 40]]]
NEXT = {"size": [SQUARE, {"shortest_edge": 32}], "crop_size": [SQUARE]}
NEXT |= {"image_grid_pinpoints": PINPOINTS}
MINICPM = {"scale_resolution": [40, 64], "patch_size": [2, 7], "max_slice_nums": [9, 1, 4]}
MINICPM |= {"slice_mode": FLAG, "downsample_mode": ["4x", "16x"]}
PAGES = [{"height": 60, "width": 44}, {"height": 40, "width": 70}, [44, 60]]
DONUT = {"size": PAGES, "do_thumbnail": FLAG}
NOUGAT = DONUT | {"do_crop_margin": [False]}
SMOL = {"size": [{"longest_edge": 96}, {"longest_edge": 50}], "return_row_col_info": FLAG}
SMOL |= {"max_image_size": [{"longest_edge": 32}, {"longest_edge": 20}], "do_image_splitting": FLAG}
GEMMA4 = {"patch_size": [4, 2], "max_soft_tokens": [70, 140], "pooling_kernel_size": [2, 1, 3]}

# The first value of each option makes the small settings. A class with no `size` here gets SIZES.
OWN = {
    name: options
    for names, options in {
        "Apertus1p5": {"size": [{"min_pixels": 900, "max_pixels": 3000}], "spatial_factor": [4, 7]},
        "Aria": {"max_image_size": [490], "min_image_size": [336, 20], "split_image": FLAG[::-1]},
        "Bit ChineseCLIP Chameleon CLIP DeiT Flava Levit Llava MobileNetV1 MobileNetV2": CROPPED,
        "VideoLlava VideoMAE": CROPPED,
        "BridgeTower": DIVIDED | {"crop_size": [{"shortest_edge": 32}]},
        "CHMv2 DPT PromptDepthAnything": DPT,
        "Cohere2Vision GotOcr2 GraniteDocling": TILES,
        "CohereCompass HunYuanVL HYV4VL MiniMaxM3VL PaddleOCRVL Qwen2VL VideoLlama3": QWEN
        | {"max_pixels": [None, 2000]},
        "ConditionalDetr DeformableDetr Detr GroundingDino OneFormer RfDetr Yolos": DETR,
        "Cosmos3Edge Ernie4_5_VL_Moe Ernie4_5_VLMoe Glm46V Glm4v Ovis2_5": QWEN,
        "DeepseekOcr2": OCR,
        "DeepseekVL Janus": {"min_size": [4, 14]},
        "DeepseekVLHybrid": {
            "high_res_size": [{"height": 64, "width": 64}],
            "high_res_resample": [3, 2],
            "high_res_image_mean": LEVELS,
        },
        "Donut": DONUT,
        "EfficientNet": {"rescale_offset": FLAG, "include_top": FLAG},
        "Emu3": {"min_pixels": [900], "max_pixels": [3000], "spatial_factor": [8, 3]},
        "Eomt": DETR,
        "Fuyu": {"size": [{"height": 60, "width": 90}], "padding_value": [1.0, 7.0]},
        "Gemma4 Gemma4Unified": GEMMA4 | {"size": [None]},
        "Glm5Next": PATCHES | {"min_image_tokens": [16, 2], "max_image_tokens": [60, 200]},
        "Glmga": QWEN | {"patch_expand_factor": [1, 2]},
        "GlmImage": QWEN,
        "GLPN": {"size_divisor": [4, 7]},
        "Idefics": {"image_size": [None, 40]},
        "Idefics2": DETR | {"do_image_splitting": FLAG},
        "Idefics3 SmolVLM": SMOL,
        "Kimi_K25": {
            "size": [{"max_height": 20, "max_width": 20}],
            "max_patches": [100, 900],
            "patch_size": [4, 7],
            "merge_size": [2, 1],
        },
        "LayoutLMv2 LayoutLMv3": {"apply_ocr": [False]},
        "Lfm2Vl": {
            "encoder_patch_size": [4, 2],
            "tile_size": [32, 24],
            "min_image_tokens": [4, 9],
            "max_image_tokens": [16, 30],
            "max_tiles": [10, 5],
            **dict.fromkeys(["use_thumbnail", "do_image_splitting", "return_row_col_info"], FLAG),
        },
        "Llama4": {"max_patches": [16, 1, 5]},
        "LlavaNext LlavaOnevision": NEXT,
        "Mask2Former MaskFormer": DETR | {"size_divisor": [8, 0, 13]},
        "MiniCPMOcr MiniCPMV4_6": MINICPM,
        "Mllama": {"max_image_tiles": [4, 1, 6]},
        "MobileViT": CROPPED | {"do_flip_channel_order": FLAG},
        "Molmo2": {
            "size": [{"height": 36, "width": 36}, {"height": 80, "width": 80}],
            "patch_size": [4, 2],
            "overlap_margins": [[2, 2], [0, 0], [1, 1]],
            "pooling_size": [[2, 2], [3, 2]],
            "max_crops": [8, 3],
        },
        "MuseGlimmer": PATCHES | {"max_image_tokens": [60, 200], "size": [None]},
        "NemotronH_Omni_Reasoning_V3": {
            "patch_size": [4, 7],
            "min_num_patches": [30, 4],
            "max_num_patches": [200, 90],
            "downsample_ratio": [0.5, 1.0, 0.25],
        },
        "NeoMME": {"size": [None], "patch_size": [8, 5], "max_side": [50, None]},
        "Nougat PPFormulaNet": NOUGAT,
        "Ovis2": TILES | {"use_covering_area_grid": FLAG},
        "Perceiver": {"crop_size": [{"height": 37, "width": 37}, {"height": 30, "width": 50}]},
        "PerceptionLM": {
            "tile_size": [32, 20],
            "max_num_tiles": [12, 1, 36],
            "vision_input_type": ["thumb+tile", "vanilla"],
        },
        "Phi4Multimodal": {"patch_size": [4, 8], "dynamic_hd": [6, 36]},
        "PI0": {"size": [SIZES[5]], "pad_size": [{"height": 50, "width": 40}]},
        "Pixtral": {"size": [{"longest_edge": 64}], "patch_size": [8, 14]},
        "PoolFormer": CROPPED | {"crop_pct": [0.9, 1.0]},
        "PPLCNet": CROPPED | {"resize_short": [40, None], "size_divisor": [1, 8]},
        "PPOCRV5ServerDet": {
            "limit_side_len": [96, 64],
            "limit_type": ["max", "min"],
            "max_side_limit": [200, 150],
        },
        "Sam": {"size": [{"longest_edge": 64}], "pad_size": [{"height": 64, "width": 64}]},
        "Siglip2": {"patch_size": [8, 4], "max_num_patches": [30, 64]},
        "SLANeXt": {"pad_size": [{"height": 40, "width": 40}]},
        "Step3p7": {"size": [{"height": 70, "width": 70}], "patch_size": [40, 25]}
        | {"max_image_size": [200, 3024]},
        "Swin2SR": {"size_divisor": [8, 3]},
        "TextNet Vilt": DIVIDED,
        "Tvp": {
            "size": [{"longest_edge": 40}, SQUARE],
            "crop_size": [{"height": 40, "width": 40}, 27],
            "pad_size": [{"height": 44, "width": 40}],
            "do_flip_channel_order": FLAG,
            "constant_values": [0, 3],
        },
        "UltraVBert": SMOL | {"max_image_tiles": [4, 27, 1]},
        "UnlimitedOcr": OCR | {"maximum_pad_value": [640, 20]},
        "Vivit": CROPPED | {"offset": FLAG},
        "ZoeDepth": {"keep_aspect_ratio": FLAG, "ensure_multiple_of": [4, 1 / 32, 32]},
        "ConvNext": CROPPED | {"crop_pct": [0.9, 1.0]},
    }.items()
    for name in names.split()
}

# The only settings among those above that a class may take and vispipe refuse, by the message.
REFUSALS = {
    "has no nearest-exact": """
        DepthPro DINOv3ViT Molmo2 NemotronH_Omni_Reasoning_V3 Phi4Multimodal PPDocLayoutV2
        PPDocLayoutV3 PPDocLayoutV4 PPOCRV5ServerDet RfDetr
    """,
    "has no lanczos": """
        DINOv3ViT NemotronH_Omni_Reasoning_V3 PPDocLayoutV2 PPDocLayoutV3 PPOCRV5ServerDet
    """,
    "'crop_size' is missing": "Emu3",
    "do_center_crop = true": "CHMv2 DPT Pixtral Sam",
    "do_normalize = false": "DepthPro Inkling Inkling2 Llama4 Phi4Multimodal",
    "do_pad = false": """
        DeepseekVLHybrid Idefics2 Idefics3 Lfm2Vl LlavaNext LlavaOnevision SmolVLM UltraVBert
    """,
    "do_rescale = false": "DINOv3ViT Llama4 Owlv2 RfDetr ZoeDepth",
    "do_resize = false": """
        DeepseekVLHybrid Donut Kimi_K25 MiniCPMOcr MiniCPMV4_6 Nougat PerceptionLM PPFormulaNet
        PPOCRV5ServerDet
    """,
    "do_thumbnail = false": "Donut Nougat PPFormulaNet",
    "expected height, width": """
        CHMv2 DeepseekVL DPT Janus Mask2Former MaskFormer PromptDepthAnything SLANeXt
    """,
    "expected shortest_edge, longest_edge": "Eomt",
    "size with unequal sides": "Cohere2Vision Eomt Inkling2 Ovis2 PoolFormer",
    "temporal_patch_size = 2": "Cosmos3Edge PaddleOCRVL",
}


def may_refuse(name, message):
    return any(words in message and name in names.split() for words, names in REFUSALS.items())


def small(name):
    return {key: values[0] for key, values in ({"size": SIZES} | OWN.get(name, {})).items()}


def varied(name, rng):
    """Return the small settings, with some of the class's own options and of the common ones."""
    class_options, settings = OWN.get(name, {}), small(name)
    settings |= {key: rng.choice(class_options[key]) for key in class_options if rng.random() < 0.5}
    for key in rng.sample(list(COMMON), rng.randint(0, 3)):
        settings[key] = rng.choice(class_options.get(key, COMMON[key]))
    return settings


def config_of(folder, name, settings, backend="torchvision"):
    """Write a class's settings as a checkpoint has them, and import them."""
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(settings | {"image_processor_type": f"{name}ImageProcessor"}))
    return importers.convert(folder, backend)


def random_pixels(rng, count, low=6, high=260):
    """Return images whose sides are spread evenly on a logarithmic scale."""
    sides = [int(math.exp(rng.uniform(math.log(low), math.log(high)))) for _ in range(2 * count)]
    pixels = np.random.default_rng(rng.getrandbits(32))
    return [noise(pixels, *size) for size in zip(sides[::2], sides[1::2], strict=True)]
