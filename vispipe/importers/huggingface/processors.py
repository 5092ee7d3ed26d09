"""Hugging Face's image processors: the family of each, and its class defaults."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vispipe.importers.huggingface import families as f
from vispipe.importers.huggingface import in_floats, patched, tiled
from vispipe.importers.huggingface.settings import Recipe, Settings

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers
# Each of these is a mean and a standard deviation.
HALVES = 0.5, 0.5
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
OPENAI = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
REVERSED = IMAGENET[0][::-1], IMAGENET[1][::-1]


class Processor(NamedTuple):
    """One class. Its defaults name every option of its own, also those that have no value."""

    family: Callable[[Settings], Recipe]
    defaults: dict[str, Any]
    output: Mapping[str, Any] = {}

    def but(
        self, family: Callable[[Settings], Recipe] | None = None, **defaults: Any
    ) -> "Processor":
        """Return a class like this one, with another family or other defaults."""
        return self._replace(family=family or self.family, defaults=self.defaults | defaults)

    def giving(self, **output: Any) -> "Processor":
        """Return a class like this one, with these keys in its config's `[output]`."""
        return self._replace(output=output)


def class_with(
    family: Callable[[Settings], Recipe],
    resample: int | None,
    norm: tuple[Any, Any] | None,
    size: Any = None,
    crop: Any = None,
    unset: str = "",
    /,
    **defaults: Any,
) -> Processor:
    """Return a class with these defaults.

    `norm` is the mean and deviation, or None if it does not normalise. A number as `size` is a
    square, or in a tuple the short side and perhaps the long one. `crop` is the centre crop's size.
    `unset` names the options that have no default, with spaces between them.
    """
    options = dict.fromkeys(unset.split()) | {"resample": resample}
    options |= dict(zip(("image_mean", "image_std"), norm or (None, None), strict=True))
    if isinstance(size, tuple):
        size = dict(zip(("shortest_edge", "longest_edge"), size, strict=False))
        options["default_to_square"] = False  # what a bare number means in a file
    options |= {"size": [size, size] if isinstance(size, int) else size, "do_normalize": bool(norm)}
    return Processor(family, options | {"crop_size": crop, "do_center_crop": bool(crop)} | defaults)


_p = class_with
_SHORT = {"default_to_square": False}
_CLIP = _p(f.plain, BICUBIC, OPENAI, (224,), 224)
_DETR = _p(f.detr, BILINEAR, IMAGENET)
_DPT = _p(f.dpt, BICUBIC, HALVES, 384, None, "keep_aspect_ratio size_divisor", ensure_multiple_of=1)
_PATCH_14 = {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
_AREAS = {"min_pixels": None, "max_pixels": None}
_QWEN = _p(patched.qwen2_vl, BICUBIC, OPENAI, (3136, 1003520), **_PATCH_14, **_AREAS)
_ERNIE = _p(
    patched.qwen2_vl, BICUBIC, OPENAI, (3136, 4842768), **_PATCH_14 | {"temporal_patch_size": 1}
)
_GLM = _p(patched.glm4v, BICUBIC, OPENAI, (12544, 11760000), **_PATCH_14)
_PATCH_16 = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 1}
_HUNYUAN = _p(patched.hunyuan_vl, BICUBIC, OPENAI, (512**2, 2048**2), **_PATCH_16, **_AREAS)
_GEMMA4 = _p(patched.gemma4, BICUBIC, (0, 1), do_normalize=False, patch_size=16).but(
    max_soft_tokens=280, pooling_kernel_size=3
)
_PAN_AND_SCAN = "do_pan_and_scan pan_and_scan_min_crop_size pan_and_scan_max_num_crops"
_GOT = _p(
    tiled.got_ocr2, BICUBIC, OPENAI, 384, crop_to_patches=False, min_patches=1, max_patches=12
)
_TILES_512 = _GOT.but(size=[512, 512], crop_to_patches=True)
_SMOL = _p(tiled.smolvlm, LANCZOS, HALVES, {"longest_edge": 1456}, None, "return_row_col_info").but(
    max_image_size={"longest_edge": 364}, do_pad=True, do_image_splitting=True
)
_PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_SIX_BY_SIX = [[384 * rows, 384 * columns] for rows in range(1, 7) for columns in range(1, 7)]
_ARIA_GRIDS = "12 13 14 15 16 17 18 24 23 22 21 31 32 41 42 51 61 71 81"
_MINICPM = (
    _p(tiled.minicpm, BICUBIC, HALVES, max_slice_nums=9, scale_resolution=448)
    .but(patch_size=14, slice_mode=True, downsample_mode="16x")
    .giving(layout="strip")
)
_DEEPSEEK = _p(f.deepseek_vl, BICUBIC, OPENAI, 384, min_size=14, do_pad=True)
_DEEPSEEK_OCR = _p(tiled.deepseek_ocr, BICUBIC, HALVES, 1024, background_color=[127] * 3).but(
    crop_to_patches=True, min_patches=2, max_patches=6, tile_size=768
)
_MASKFORMER = _p(f.maskformer, BILINEAR, IMAGENET, (800, 1333), size_divisor=32)
_DOC_LAYOUT = _p(f.pp_doclayout, BICUBIC, (0, 1), 800)
_NOUGAT = _p(f.nougat, BILINEAR, IMAGENET, [896, 672]).but(
    do_thumbnail=True, do_pad=True, do_crop_margin=True
)

PROCESSORS: dict[str, Processor] = {
    "Apertus1p5": _p(
        f.apertus,
        BICUBIC,
        HALVES,
        {"min_pixels": 128**2, "max_pixels": 1400**2},
        spatial_factor=16,
        do_pad=True,
    ),
    "Aria": _p(tiled.aria, BICUBIC, HALVES, None, None, "split_image", max_image_size=980).but(
        min_image_size=336,
        split_resolutions=[[490 * int(n) for n in g] for g in _ARIA_GRIDS.split()],
    ),
    "Beit": _p(f.unpadded, BICUBIC, HALVES, 224, crop_size=224),
    "Bit": _CLIP,
    "Blip": _p(f.plain, BICUBIC, OPENAI, 384),
    "BridgeTower": _p(
        f.bridgetower, BICUBIC, OPENAI, (288,), {"shortest_edge": 288}, size_divisor=32, do_pad=True
    ),
    "Chameleon": _p(f.plain, LANCZOS, (1, 1), (512,), 512, rescale_factor=0.0078),
    "ChineseCLIP": _CLIP,
    "CHMv2": _p(f.dpt, BICUBIC, ([0.42, 0.411, 0.296], [0.213, 0.156, 0.143]), 384).but(
        do_resize=False, do_pad=True, ensure_multiple_of=16, keep_aspect_ratio=True, size_divisor=16
    ),
    "CLIP": _CLIP,
    "Cohere2Vision": _TILES_512.but(tiled.cohere2, patch_size=16),
    "CohereCompass": _QWEN,
    "ConditionalDetr": _DETR,
    "ConvNext": _p(f.convnext, BICUBIC, HALVES, (384,), crop_pct=0.875),
    "Cosmos3Edge": _p(patched.cosmos3, BICUBIC, HALVES, (256**2, 4096**2), **_PATCH_16),
    "DeepseekOcr2": _DEEPSEEK_OCR,
    "DeepseekVL": _DEEPSEEK.but(background_color=None),
    "DeepseekVLHybrid": _DEEPSEEK.but(f.deepseek_vl_hybrid, background_color=None)
    .but(high_res_size=[1024, 1024], high_res_resample=BICUBIC, high_res_background_color=None)
    .but(high_res_image_mean=OPENAI[0], high_res_image_std=OPENAI[1]),
    "DeformableDetr": _DETR,
    "DeiT": _p(f.plain, BICUBIC, HALVES, 256, 224),
    "DepthPro": _p(in_floats.depth_pro, BILINEAR, HALVES, 1536),
    "Detr": _DETR,
    "DINOv3ViT": _p(in_floats.dinov3, BILINEAR, IMAGENET, 224),
    "Donut": _p(f.donut, BILINEAR, HALVES, [2560, 1920], do_thumbnail=True, do_pad=True),
    "DPT": _DPT,
    "EfficientNet": _p(
        f.efficientnet,
        BICUBIC,
        HALVES,
        346,
        None,
        "rescale_offset",
        crop_size=289,
        include_top=True,
    ),
    "Emu3": _p(f.emu3, BICUBIC, OPENAI, min_pixels=512**2, max_pixels=1024**2, spatial_factor=8),
    "Eomt": _p(f.eomt, BILINEAR, IMAGENET, (640, 640)),
    "Ernie4_5_VL_Moe": _ERNIE,
    "Ernie4_5_VLMoe": _ERNIE,
    "Flava": _p(f.unpadded, BICUBIC, OPENAI, 224, 224),
    "Fuyu": _p(f.fuyu, BILINEAR, HALVES, [1080, 1920], None, "patch_size", do_pad=True)
    .but(padding_value=1, padding_mode="constant")
    .giving(name="images", nested=True),
    "Gemma3": _p(
        tiled.gemma3,
        BILINEAR,
        HALVES,
        224,
        None,
        _PAN_AND_SCAN,
        pan_and_scan_min_ratio_to_activate=None,
    ),
    "Gemma4": _GEMMA4,
    "Gemma4Unified": _GEMMA4.but(patched.gemma4_unified),
    "Glm46V": _GLM,
    "Glm4v": _GLM,
    "Glm5Next": _GLM.but(
        patched.glm5_next, patch_expand_factor=1, min_image_tokens=16, max_image_tokens=8000
    ),
    "Glmga": _GLM.but(patched.glmga, patch_expand_factor=1),
    "GlmImage": _QWEN.but(patched.glm_image),
    "GLPN": _p(f.glpn, BILINEAR, None, size_divisor=32),
    "GotOcr2": _GOT,
    "GraniteDocling": _TILES_512.but(tiled.granite_docling, max_patches=32, dense_max_patches=0),
    "GroundingDino": _DETR,
    "HunYuanVL": _HUNYUAN,
    "HYV4VL": _HUNYUAN,
    "Idefics": _p(f.idefics, BICUBIC, OPENAI, 224, None, "image_size image_num_channels"),
    "Idefics2": _p(
        f.idefics2, BILINEAR, HALVES, (378, 980), None, "do_image_splitting", do_pad=True
    ).giving(nested=True),
    "Idefics3": _SMOL,
    "Inkling": _p(patched.inkling, LANCZOS, OPENAI, 40, None, "rescale_image_frac", **_SHORT),
    "Inkling2": _p(patched.inkling2, None, HALVES, 40),
    "Janus": _DEEPSEEK.but(background_color=None),
    "Kimi_K25": _p(patched.kimi, BICUBIC, HALVES, {"max_height": 512, "max_width": 512}).but(
        max_patches=16384, patch_size=14, merge_size=2
    ),
    "LayoutLMv2": _p(f.layoutlmv2, BILINEAR, None, 224, apply_ocr=True),
    "LayoutLMv3": _p(f.unpadded, BILINEAR, HALVES, 224, apply_ocr=True),
    "Levit": _p(f.levit, BICUBIC, IMAGENET, (224,), 224),
    "Lfm2Vl": _p(
        tiled.lfm2_vl,
        BILINEAR,
        HALVES,
        512,
        None,
        "return_row_col_info max_num_patches",
        do_pad=True,
    )
    .but(downsample_factor=2, encoder_patch_size=16, min_image_tokens=64, max_image_tokens=256)
    .but(do_image_splitting=True, min_tiles=2, max_tiles=10, tile_size=512)
    .but(use_thumbnail=True, max_pixels_tolerance=2),
    "Llama4": _p(tiled.llama4, BILINEAR, HALVES, 336, max_patches=16),
    "Llava": _CLIP.but(f.llava),
    "LlavaNext": _CLIP.but(tiled.llava_next, image_grid_pinpoints=_PINPOINTS, do_pad=True),
    "LlavaOnevision": _p(tiled.llava_onevision, BICUBIC, OPENAI, 384, **_SHORT).but(
        image_grid_pinpoints=_SIX_BY_SIX, do_pad=True
    ),
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MiniCPMOcr": _MINICPM.but(downsample_mode="4x", small_image_upsize="always"),
    "MiniCPMV4_6": _MINICPM,
    "MiniMaxM3VL": _QWEN.but(patched.minimax, size={"shortest_edge": 3136, "longest_edge": 451584}),
    "Mllama": _p(tiled.mllama, BILINEAR, HALVES, 224, max_image_tiles=4).giving(nested=True),
    "MobileNetV1": _p(f.plain, BILINEAR, HALVES, (256,), 224),
    "MobileNetV2": _p(f.unpadded, BILINEAR, HALVES, (256,), 224),
    "MobileViT": _p(f.mobilevit, BICUBIC, None, (224,), 256, do_flip_channel_order=True),
    "Molmo2": _p(in_floats.molmo2, BILINEAR, HALVES, 378, max_crops=8, patch_size=14).but(
        overlap_margins=[4, 4], pooling_size=[2, 2]
    ),
    "MuseGlimmer": _p(patched.muse_glimmer, LANCZOS, HALVES, max_image_tokens=4096, **_PATCH_14),
    "NemotronH_Omni_Reasoning_V3": _p(
        patched.nemotron, BICUBIC, OPENAI, None, None, "norm_mean norm_std"
    )
    .but(patch_size=16, downsample_ratio=0.5, max_model_len=16384)
    .but(min_num_patches=1024, max_num_patches=13312),
    "NeoMME": _p(patched.neomme, BILINEAR, HALVES, None, None, "max_side", patch_size=32),
    "Nougat": _NOUGAT,
    "OneFormer": _p(f.oneformer, BILINEAR, IMAGENET, (800, 1333)),
    "Ovis2": _GOT.but(tiled.ovis2, use_covering_area_grid=True),
    "Ovis2_5": _p(patched.ovis2_5, BILINEAR, HALVES, (448**2, 1344 * 1792), **_PATCH_16),
    "Owlv2": _p(in_floats.owlv2, BILINEAR, OPENAI, 960, do_pad=True),
    "OwlViT": _p(f.plain, BICUBIC, OPENAI, 768, crop_size=768),
    "PaddleOCRVL": _QWEN.but(patched.paddleocr_vl, temporal_patch_size=1).but(
        size={"shortest_edge": 384**2, "longest_edge": 1536**2}
    ),
    "Perceiver": _p(f.perceiver, BICUBIC, IMAGENET, 224, 256),
    "PerceptionLM": _p(tiled.perception_lm, BICUBIC, HALVES, 448, tile_size=448).but(
        max_num_tiles=36, vision_input_type="thumb+tile"
    ),
    "Phi4Multimodal": _p(in_floats.phi4, BICUBIC, HALVES, 448, patch_size=14, dynamic_hd=36).giving(
        name="image_pixel_values"
    ),
    "PI0": _p(f.plain, BICUBIC, HALVES, {"max_height": 224, "max_width": 224}, **_SHORT).but(
        do_pad=True, pad_size=224
    ),
    "Pixtral": _p(f.pixtral, BICUBIC, OPENAI, {"longest_edge": 1024}, patch_size=16, do_pad=True),
    "PoolFormer": _p(f.poolformer, BICUBIC, IMAGENET, (224,), 224, crop_pct=0.9),
    "PPChart2Table": _p(f.plain, BICUBIC, OPENAI, 1024),
    "PPDocLayoutV2": _DOC_LAYOUT,
    "PPDocLayoutV3": _DOC_LAYOUT,
    "PPDocLayoutV4": _DOC_LAYOUT.but(in_floats.pp_doclayout_v4),
    "PPFormulaNet": _NOUGAT.but(size=[768, 768], image_mean=0.7931, image_std=0.1738),
    "PPLCNet": _p(f.pp_lcnet, BILINEAR, REVERSED, 256, 224, resize_short=256, size_divisor=1),
    "PPOCRV5ServerDet": _p(in_floats.pp_ocr_det, BILINEAR, REVERSED, 960).but(
        limit_side_len=960, limit_type="max", max_side_limit=4000
    ),
    "PromptDepthAnything": _DPT.but(f.prompt_depth_anything),
    "Pvt": _p(f.plain, BICUBIC, IMAGENET, 224),
    "Qwen2VL": _QWEN,
    "RfDetr": _DETR.but(in_floats.rf_detr),
    "RTDetr": _p(f.rt_detr, BILINEAR, IMAGENET, 640, do_normalize=False, **_SHORT),
    "Sam": _p(f.sam, BILINEAR, IMAGENET, {"longest_edge": 1024}, pad_size=1024, do_pad=True),
    "Sam2": _p(f.sam2, BILINEAR, IMAGENET, 1024),
    "Sam3": _p(f.sam2, BILINEAR, HALVES, 1008),
    "Sapiens2": _p(f.sapiens2, BILINEAR, IMAGENET, [1024, 768], crop_size=224),
    "Segformer": _p(f.uncropped, BILINEAR, IMAGENET, 512),
    "SegGpt": _p(f.uncropped, BICUBIC, IMAGENET, 448),
    "Siglip": _p(f.plain, BICUBIC, HALVES, 224, **_SHORT),
    "Siglip2": _p(patched.siglip2, BILINEAR, HALVES, patch_size=16, max_num_patches=256),
    "SLANeXt": _p(in_floats.slanext, BILINEAR, IMAGENET, 512, do_pad=True, pad_size=512),
    "SmolVLM": _SMOL,
    "Step3p7": _p(tiled.step3, BILINEAR, OPENAI, 728, patch_size=504, max_image_size=3024),
    "SuperPoint": _p(f.rescaled, BILINEAR, None, [480, 640], **_SHORT),
    "Swin2SR": _p(f.swin2sr, None, None, do_pad=True, size_divisor=8),
    "TextNet": _p(f.textnet, BILINEAR, IMAGENET, (640,), crop_size=224, size_divisor=32),
    "Tipsv2": _p(f.plain, BILINEAR, None, 448),
    "Tipsv2Dpt": _p(f.plain, BILINEAR, None, 448),
    "Tvp": _p(
        f.tvp, BILINEAR, HALVES, {"longest_edge": 448}, 448, do_pad=True, pad_size=448, **_SHORT
    )
    .but(constant_values=0, pad_mode="constant", do_flip_channel_order=True)
    .giving(nested=True),
    "UltraVBert": _SMOL.but(
        size={"longest_edge": 3072}, max_image_size={"longest_edge": 512}, max_image_tiles=27
    ),
    "UnlimitedOcr": _DEEPSEEK_OCR.but(
        tiled.unlimited_ocr, max_patches=32, tile_size=640, maximum_pad_value=640
    ),
    "VideoLlama3": _QWEN.but(patched.video_llama3, image_mean=0.5, image_std=0.5).but(
        temporal_patch_size=1, merge_size=1
    ),
    "VideoLlava": _CLIP.but(f.vivit).giving(name="pixel_values_images"),
    "VideoMAE": _p(f.unpadded, BILINEAR, HALVES, (224,), 224).giving(nested=True),
    "Vilt": _p(f.vilt, BICUBIC, HALVES, (384,), size_divisor=32, do_pad=True),
    "ViT": _p(f.plain, BILINEAR, HALVES, 224),
    "VitPose": _p(f.vitpose, None, IMAGENET, [256, 192]).but(
        do_affine_transform=True, normalize_factor=200
    ),
    "Vivit": _p(
        f.vivit, BILINEAR, HALVES, (256,), 224, rescale_factor=1 / 127.5, offset=True
    ).giving(nested=True),
    "Yolos": _DETR.but(f.yolos),
    "ZoeDepth": _p(in_floats.zoedepth, BILINEAR, HALVES, [384, 512], do_pad=True).but(
        keep_aspect_ratio=True, ensure_multiple_of=1 / 32
    ),
}
