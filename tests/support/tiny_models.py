"""Small models with random weights. Import it after making sure of transformers."""

import io

import numpy as np
import torch
import transformers as T
from PIL import Image, ImageOps

from support import encode, noise

_RNG = np.random.default_rng(0)
FILES = [encode(noise(_RNG, *size), "PNG") for size in [(70, 90), (120, 64), (70, 90)]]
SQUARE = {"size": {"height": 32, "width": 32}}
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = _LAYERS | {"image_size": 32, "patch_size": 16}
TEXT = _LAYERS | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


def upright(files):
    return [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]


def built(kind, config, **options):
    torch.manual_seed(0)
    return kind(config, **options).eval()


def vit(kind=None, **settings):
    config = T.ViTConfig(**VISION, initializer_range=0.3, **settings)
    return built(kind or T.ViTForImageClassification, config)


def resnet(**settings):
    """It has batch norm, so its answers change in training mode."""
    config = T.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **settings)
    return built(T.ResNetForImageClassification, config)


def clip():
    config = T.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=6)
    return built(T.CLIPModel, config)


def saved(folder, model, processor=None):
    model.save_pretrained(folder)
    (processor or T.ViTImageProcessor(**SQUARE)).save_pretrained(folder)
    return folder


def inputs_for(folder, images):
    """What the processor that transformers loads from a folder makes of some images."""
    return T.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
