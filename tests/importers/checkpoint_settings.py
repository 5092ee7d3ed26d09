"""Settings of the kinds that published checkpoints have, with their old spellings and stray keys.

They are not copies of those files, and most leave out the mean and the deviation.
"""

from vispipe.importers.huggingface.processors import IMAGENET, OPENAI


def square(side):
    return {"height": side, "width": side}


def edges(short, long):
    return {"shortest_edge": short, "longest_edge": long}


def norm(pair):
    return {"image_mean": pair[0], "image_std": pair[1]}


HALVES = norm(([0.5] * 3, [0.5] * 3))
# What transformers 4's fast classes saved beside their options.
FAST = dict.fromkeys(["crop_size", "device", "do_center_crop", "input_data_format"])
FAST |= {"data_format": "channels_first", "default_to_square": True, "return_tensors": None}
MASKS = {"ignore_index": 255, "num_labels": 80, "reduce_labels": False, "size_divisor": 32}
PATCH_14 = {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}

CHECKPOINTS = [
    ("Aria", {"max_image_size": 980, "min_image_size": 336, "split_image": False, **HALVES}),
    ("Beit", {"size": 224, "crop_size": 224, "do_center_crop": False, "resample": 2}),
    ("Blip", {"size": 384, "do_pad": True, "size_divisor": 32}),
    ("Blip", {"size": square(224), "do_convert_rgb": True, "resample": 3}),
    ("BridgeTower", {"size": 288, "do_center_crop": True, "size_divisor": 32, "resample": 3}),
    ("ChineseCLIP", {"size": square(224), "do_center_crop": False}),
    ("Cohere2Vision", {"size": square(512), "max_patches": 12, "img_size": 512, **FAST, **HALVES}),
    ("ConditionalDetr", {"size": 800, "max_size": 1333, "format": "coco_detection"}),
    ("DeiT", {"size": 256, "crop_size": 224, "resample": 3, **norm(IMAGENET)}),
    ("DepthPro", {"size": square(1536), "resample": 2, **FAST, **HALVES}),
    ("DINOv3ViT", {"size": square(224), "resample": 2, "disable_grouping": None, **FAST}),
    ("Donut", {"size": [960, 1280], "do_align_long_axis": False, "do_thumbnail": True}),
    ("EfficientNet", {"size": square(224), "resample": 0, "do_center_crop": False}),
    ("Emu3", {"size": {"min_pixels": 512**2, "max_pixels": 1024**2}, "spatial_factor": 8}),
    ("Eomt", {"size": edges(640, 640), "do_pad": True, "do_split_image": False}),
    ("Fuyu", {"target_height": 1080, "target_width": 1920, "padding_value": 1.0}),
    ("Glm4v", {"size": edges(12544, 9633792), **PATCH_14}),
    ("GLPN", {"size_divisor": 32, "resample": 2, "do_rescale": True}),
    ("GroundingDino", {"size": edges(800, 1333), "do_pad": True, "format": "coco_detection"}),
    ("Idefics", {"image_size": 224, "image_num_channels": 3, **norm(OPENAI)}),
    ("Idefics2", {"size": edges(378, 980), "do_image_splitting": True, "do_pad": True}),
    ("Janus", {"size": square(384), "background_color": [127] * 3, "min_size": 14, **HALVES}),
    ("LayoutLMv3", {"size": 224, "apply_ocr": False, "ocr_lang": None, "resample": 2}),
    ("Lfm2Vl", {"max_num_patches": 1024, "use_thumbnail": False, "resample": 3, **FAST}),
    ("Llama4", {"size": square(336), "max_patches": 16, "resize_to_max_canvas": False, **FAST}),
    ("LlavaOnevision", {"size": square(384), "do_pad": True, "resample": 3, **HALVES}),
    ("Mask2Former", {"size": square(384), "_max_size": 1333, **MASKS}),
    ("MaskFormer", {"size": 640, "max_size": 2560, "size_divisibility": 32}),
    ("Mllama", {"size": square(560), "max_image_tiles": 4, "do_pad": True, **norm(OPENAI)}),
    ("MobileNetV2", {"size": {"shortest_edge": 256}, "crop_size": square(224)}),
    ("MobileViT", {"size": 288, "crop_size": 256, "do_flip_channels": True, "resample": 2}),
    ("Owlv2", {"size": square(1008), "do_pad": True, "resample": 2}),
    ("OwlViT", {"size": [768, 768], "crop_size": 768, "do_center_crop": False, "rescale": True}),
    ("PerceptionLM", {"tile_size": 448, "max_num_tiles": 4, "vision_input_type": "thumb+tile"}),
    ("Phi4Multimodal", {"size": square(448), "dynamic_hd": 36, "patch_size": 14, **FAST}),
    ("Segformer", {"size": 512, "reduce_labels": True, "resample": 2}),
    ("SuperPoint", {"size": {"height": 480, "width": 640}, "do_grayscale": False}),
    ("Swin2SR", {"pad_size": 8, "do_pad": True}),
    ("VideoMAE", {"size": 224, "do_center_crop": True, "resample": 2, **norm(IMAGENET)}),
    ("Vilt", {"size": 384, "size_divisor": 32, "resample": 3}),
    ("Yolos", {"size": edges(512, 1333), "do_pad": True, "format": "coco_detection"}),
    ("ZoeDepth", {"size": {"height": 384, "width": 512}, "ensure_multiple_of": 32}),
]
