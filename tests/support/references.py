"""Each model preset's Hugging Face processor, and the settings that differ from the class's."""

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}

PROCESSORS = {
    "clip": ("CLIP", {}),
    "siglip": ("Siglip", {}),
    "siglip2-naflex": ("Siglip2", {}),
    "dinov2": ("Bit", IMAGENET | {"size": {"shortest_edge": 256}}),
    "vit": ("ViT", {}),
    "resnet": ("ConvNext", IMAGENET | {"size": {"shortest_edge": 224}}),
    "detr": ("Detr", {}),
    "rt-detr": ("RTDetr", {}),
    "sam": ("Sam", {}),
    "depth-anything": (
        "DPT",
        IMAGENET
        | {
            "size": {"height": 518, "width": 518},
            "keep_aspect_ratio": True,
            "ensure_multiple_of": 14,
        },
    ),
    "qwen2-vl": ("Qwen2VL", {}),
    "gemma3": ("Gemma3", {"size": {"height": 896, "width": 896}}),
    "gemma4": ("Gemma4", {}),
    "llava-next": (
        "LlavaNext",
        {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}},
    ),
    "internvl": (
        "GotOcr2",
        IMAGENET | {"size": {"height": 448, "width": 448}, "crop_to_patches": True},
    ),
    "smolvlm": (
        "SmolVLM",
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    ),
    "pixtral": ("Pixtral", {}),
}
