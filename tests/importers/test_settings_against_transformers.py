"""Seeded random settings, saved in a folder and loaded by both vispipe and AutoImageProcessor.

VISPIPE_SETTINGS_CASES sets the number of cases for each class and back end.
"""

import contextlib
import copy
import json
import os
import random
import re

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, noise

import vispipe
from vispipe import importers

transformers = pytest.importorskip("transformers")
torchvision = pytest.importorskip("torchvision")

CASES = int(os.environ.get("VISPIPE_SETTINGS_CASES", 15))
FLAG = [True, False]
SIZES = [
    *(32, 45, [32, 32], [40, 24], {"height": 32, "width": 32}, {"height": 24, "width": 40}),
    *({"shortest_edge": 32}, {"longest_edge": 64}, {"shortest_edge": 32, "longest_edge": 50}),
    *({"max_height": 50, "max_width": 40}, {"shortest_edge": 32, "longest_edge": None}),
]
AREAS = [
    *({"shortest_edge": 900, "longest_edge": 3000}, {"shortest_edge": 9000}),
    {"min_pixels": 900, "max_pixels": 3000},
]
LEVELS = [0.4, [0.3, 0.5, 0.7], [1, 2, 3]]
# The values that each option may take, besides null and being left out.
COMMON = {
    **dict.fromkeys(["do_resize", "do_rescale", "do_normalize", "do_center_crop", "do_pad"], FLAG),
    **dict.fromkeys(["default_to_square", "do_convert_rgb", "disable_grouping"], FLAG),
    "size": SIZES,
    "crop_size": [32, 27, [20, 51], {"height": 32, "width": 32}, {"height": 51, "width": 20}],
    "pad_size": [128, [130, 140], {"height": 140, "width": 130}],
    "resample": [0, 1, 2, 3, 4, 5],
    "rescale_factor": [1 / 255, 1 / 127.5, 0.5, 1, 2],
    "image_mean": LEVELS,
    "image_std": LEVELS,
    "data_format": ["channels_first", "channels_last"],
    "input_data_format": ["channels_first", "channels_last"],
}
DETR = {"max_size": [50], "pad_and_return_pixel_mask": FLAG, "do_convert_annotations": FLAG}
SMOL = {
    "size": SIZES + [{"longest_edge": side} for side in range(30, 130, 9)],
    "max_image_size": [{"longest_edge": 32}, {"longest_edge": 20}, 32],
    **dict.fromkeys(["do_image_splitting", "return_row_col_info"], FLAG),
}
OWN = {
    "CLIP": {"use_square_size": FLAG},
    "Siglip2": {"patch_size": [8, 16], "max_num_patches": [30, 64]},
    "ConvNext": {"crop_pct": [0.9, 1, 1.2], "size": [*SIZES, 384]},
    "Detr": DETR,
    "RTDetr": DETR,
    "DPT": {
        **dict.fromkeys(["keep_aspect_ratio", "do_reduce_labels"], FLAG),
        **{"ensure_multiple_of": [1, 14], "size_divisor": [7, 32]},
    },
    "Qwen2VL": {
        **{"size": SIZES + AREAS * 3, "min_pixels": [1000, 9000], "max_pixels": [2000, 20000]},
        **{"patch_size": [8, 14], "merge_size": [1, 2], "temporal_patch_size": [1, 2]},
    },
    "Gemma3": {
        "do_pan_and_scan": FLAG,
        "pan_and_scan_min_crop_size": [10, 40],
        "pan_and_scan_max_num_crops": [1, 4],
        "pan_and_scan_min_ratio_to_activate": [1.2, 2],
    },
    "Gemma4": {
        "patch_size": [4, 8],
        "max_soft_tokens": [70, 140, 99],
        "pooling_kernel_size": [1, 2],
    },
    "LlavaNext": {"image_grid_pinpoints": [[[32, 64], [64, 32], [96, 96]], [[64, 64]]]},
    "GotOcr2": {"crop_to_patches": FLAG, "min_patches": [1, 3], "max_patches": [1, 6]},
    "SmolVLM": SMOL,
    "Idefics3": SMOL,
    "Pixtral": {"patch_size": [8, [8, 8], [8, 4], {"height": 14, "width": 14}]},
}
# Small settings that work, from which each case departs in a few options.
SMALL = {
    "Detr": {"size": {"shortest_edge": 32, "longest_edge": 50}},
    "RTDetr": {"size": [32, 32]},
    "Sam": {"size": {"longest_edge": 64}, "pad_size": 128},
    "Sam2": {"size": 32},
    "Sam3": {"size": 32},
    "Gemma3": {key: values[0] for key, values in OWN["Gemma3"].items()},
    "Gemma4": {"patch_size": 4, "max_soft_tokens": 70},
    "LlavaNext": {"size": 32, "crop_size": 32, "image_grid_pinpoints": [[32, 64], [64, 32]]},
    "GotOcr2": {"size": [32, 32], "crop_to_patches": True},
    "SmolVLM": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "Idefics3": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
}
# All that vispipe may refuse although transformers runs it, as "class: message".
UNSUPPORTED = [
    "^CLIP: .*'use_square_size'",
    "^(Detr|RTDetr): .*unknown keyword '(max_size|pad_and_return_pixel_mask)'",
    "^(Sam|DPT|Pixtral): .*do_center_crop = true",
    "^(LlavaNext|SmolVLM|Idefics3): .*do_pad = false",
    "^(SmolVLM|Idefics3): .*expected longest_edge",
    "^Gemma3: .*do_resize = false",
    "^(Gemma3|LlavaNext): .*expected height, width",
    "^LlavaNext: .*that differ",
    "^Pixtral: .*unequal sides",
    "^DPT: .*'size_divisor' is",
    "^(Siglip2|Gemma3|Gemma4|GotOcr2|LlavaNext|SmolVLM|Idefics3): .*'resample' is null",
    "^Gemma3: .*'pan_and_scan_[a-z_]+' is (null|missing)",  # some images never need them
    "torchvision has no (box|hamming)",  # it runs only on images that keep their size
    "a whole rescale_factor overflows",
]
# With do_resize off, these classes still want their size options in order.
UNSUPPORTED_UNRESIZED = ("Sam", "DPT", "Qwen2VL", "SmolVLM", "Idefics3", "Pixtral")
NAMES = [*OWN, "Bit", "ViT", "Siglip", "Sam", "Sam2", "Sam3"]  # test_processors.py has the others
RNG = np.random.default_rng(0)
IMAGES = [Image.fromarray(noise(RNG, *shape)) for shape in [(37, 90), (101, 58), (48, 96)]]
BATCHES = [*([image] for image in IMAGES), IMAGES]


def random_case(rng, name):
    """Return saved settings and keywords that override them."""
    choices = COMMON | OWN.get(name, {})
    likely = [*choices, *list(OWN.get(name, {})) * 2, *["size"] * 4, "default_to_square"]
    saved, keywords = dict(SMALL.get(name, {})), {}
    for key in rng.sample(likely, rng.randint(1, 5)):
        target = keywords if rng.random() < 0.2 else saved
        target[key] = None if rng.random() < 0.25 else rng.choice(choices[key])
        if rng.random() < 0.1:
            del target[key]
    return saved | {"image_processor_type": f"{name}ImageProcessor"}, keywords


def by_transformers(name, folder, backend, keywords):
    """Return the outputs for each batch that transformers can process, by the batch's index."""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, backend=backend, **copy.deepcopy(keywords)
        )
    except Exception:  # it has no error type of its own
        return {}
    outputs = {}
    for index, images in enumerate(BATCHES):
        samples = [[image] for image in images] if name in ("SmolVLM", "Idefics3") else images
        with contextlib.suppress(Exception):
            result = processor(samples, return_tensors="pt")
            outputs[index] = {key: np.asarray(value) for key, value in result.items()}
    return outputs


def compare(name, folder, backend, saved, keywords):
    """Assert that both agree on one case, and return how many batches were compared."""
    (folder / "preprocessor_config.json").write_text(json.dumps(saved))
    expected, actual = by_transformers(name, folder, backend, keywords), {}
    is_unresized = not (saved | keywords).get("do_resize", True)
    try:
        pipe = vispipe.Pipeline.from_pretrained(folder, "cpu", "f32", backend=backend, **keywords)
    except vispipe.ConfigError as error:
        message = f"{name}: {error}"
        is_known = any(re.search(known, message) for known in UNSUPPORTED)
        assert not expected or is_known or (is_unresized and name in UNSUPPORTED_UNRESIZED), message
        return 0
    with pipe:
        for index, images in enumerate(BATCHES):
            with contextlib.suppress(vispipe.InputError):
                actual[index] = pipe(images).numpy()
    if name == "Gemma4" and is_unresized:  # vispipe fails an image that overruns the patch budget
        expected = {index: outputs for index, outputs in expected.items() if index in actual}
    assert list(actual) == list(expected), f"vispipe ran {list(actual)}, not {list(expected)}"
    for index, outputs in expected.items():
        assert set(actual[index]) == set(outputs)
        outputs["pixel_values"] = outputs["pixel_values"].astype(np.float32)  # raw ones are u8
        for key, array in outputs.items():
            assert_same_bits(actual[index][key], array, key)
    return len(expected)


@pytest.mark.parametrize("backend", importers.BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_random_settings_equal_transformers_or_are_refused(tmp_path, name, backend):
    if backend == "pil" and not Image.__version__.startswith("13."):
        pytest.skip("needs Pillow 13")
    if torchvision.__version__ < "0.27":
        pytest.skip("with this torchvision, transformers puts bicubic in the place of Lanczos")
    rng, compared = random.Random(f"{name} {backend}"), 0
    for _ in range(CASES):
        saved, keywords = random_case(rng, name)
        try:
            compared += compare(name, tmp_path, backend, saved, keywords)
        except AssertionError as error:
            error.add_note(f"saved: {saved}; keywords: {keywords}")
            raise
    assert compared >= CASES
