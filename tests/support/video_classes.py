"""The installed video processors of transformers. Import it after making sure of transformers."""

import numpy as np
import pytest
import torch
import transformers

from support import noise
from support.processor_classes import HAS_LANCZOS, IS_OLDER
from vispipe.importers.huggingface.processors import LANCZOS
from vispipe.importers.huggingface.videos import VIDEO_PROCESSORS

# transformers 5.17 has other outputs, other sizes or other roundings for these.
CHANGED = {"Gemma4", "Gemma4Unified", "Cosmos3Edge", "Glm46V", "Glm4v", "Glmga", "Vivit"}
CHANGED |= {"CohereCompass", "Qwen3VL"}
_AREAS = {"size": {"shortest_edge": 8000, "longest_edge": 60000}}
_CROP = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 44}}
# Settings that keep each class's frames small.
SMALL = {
    name: settings
    for names, settings in {
        "CohereCompass Cosmos3Edge Glm46V Glm4v Glmga Ovis2_5 Qwen2VL Qwen3VL": _AREAS,
        "LlavaNextVideo Timesformer VideoLlava VideoMAE Vivit": _CROP,
        "EmbeddingGemma2 Gemma4 Gemma4Unified": {"patch_size": 4},
        "MuseGlimmer": {"max_video_frame_tokens": 12},
        "SmolVLM": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        "VJEPA2": {"crop_size": 40},
    }.items()
    for name in names.split()
}


def video_class(name, is_even=False):
    """Return a class, or skip the test if it is not the variant that vispipe equals.

    With `is_even`, every clip gives an even number of frames, on which releases agree more.
    """
    kind = getattr(transformers, f"{name}VideoProcessor", None)
    if IS_OLDER and (kind is None or (name in CHANGED and not (is_even and name == "Qwen3VL"))):
        pytest.skip("needs a newer transformers")
    if VIDEO_PROCESSORS[name].defaults["resample"] == LANCZOS and not HAS_LANCZOS:
        pytest.skip("needs a newer torchvision")
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    return kind


def small(name, is_even=False, **settings):
    usual = SMALL.get(name, {"size": {"height": 30, "width": 44}})
    return video_class(name, is_even)(**usual | settings)


def frames(seed, count, height=60, width=84):
    rng = np.random.default_rng(seed)
    return np.stack([noise(rng, height, width) for _ in range(count)])


def metadata(clip, fps):
    """Return what torchcodec would say of a clip with these frames."""
    return transformers.video_utils.VideoMetadata(
        len(clip), float(fps), clip.shape[2], clip.shape[1], len(clip) / fps, "torchcodec"
    )
