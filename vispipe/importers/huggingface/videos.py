"""Turns the settings of a Hugging Face video processor into a config, or refuses them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vispipe.importers.huggingface import families, images, releases
from vispipe.importers.huggingface import video_families as v
from vispipe.importers.huggingface.processors import (
    BICUBIC,
    BILINEAR,
    HALVES,
    IMAGENET,
    LANCZOS,
    OPENAI,
    PROCESSORS,
    class_with,
)
from vispipe.importers.huggingface.settings import Recipe, Settings

_COMMON = dict.fromkeys(("do_sample_frames", "num_frames", "fps"))
_NO_EFFECT = ("return_metadata", "video_metadata")
# Files hold these beside the options, as they do those of the model's image processor.
_ONLY_IN_FILES = (
    *("video_processor_type", "size_divisor", "max_duration", "max_image_size"),
    *("frame_timestamp_format", "add_timestamps", "load_audio_from_video"),
)


class VideoProcessor(NamedTuple):
    """One class. Its defaults name every option of its own, also those that have no value."""

    family: Callable[[Settings], Recipe]
    defaults: dict[str, Any]
    sampling: Callable[[Settings], v.Keys] = v.starts
    name: str = "pixel_values_videos"
    twin: str | None = None  # its model's image processor, if that has another name
    start: Callable[[Settings], Settings] = lambda settings: settings  # its constructor's work

    def but(
        self, family: Callable[[Settings], Recipe] | None = None, **defaults: Any
    ) -> "VideoProcessor":
        return self._replace(family=family or self.family, defaults=self.defaults | defaults)


def _v(family: Callable[[Settings], Recipe], *usual: Any, **defaults: Any) -> VideoProcessor:
    return VideoProcessor(family, class_with(family, *usual, **defaults).defaults)


_SQUARE = _v(families.unpadded, BICUBIC, OPENAI, 384)
_CLIP = _v(families.unpadded, BICUBIC, OPENAI, (224,), 224)
_MAE = _v(families.unpadded, BILINEAR, HALVES, (224,), 224)._replace(name="pixel_values")
_PATCH_14 = {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2}
_PATCH_16 = _PATCH_14 | {"patch_size": 16}
_BOUNDS = {"min_frames": 4, "max_frames": 768}
_TWO_A_SECOND = {"do_sample_frames": True, "fps": 2}
_COSMOS3 = _v(
    v.cosmos3, BICUBIC, HALVES, (64**2, 24 << 20), **_PATCH_16, **_BOUNDS, **_TWO_A_SECOND
)
_COSMOS3 = _COSMOS3.but(temporal_patch_size=1)._replace(sampling=v.ends)
_QWEN3 = _COSMOS3.but(v.qwen3_vl, temporal_patch_size=2, cap_pixels_per_frame=None).but(
    size={"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2}, max_video_tokens=768
)
_GLM = _v(v.qwen3_vl, BICUBIC, OPENAI, (112**2, 60000 * 28**2), **_PATCH_14, **_TWO_A_SECOND)
_GLM = _GLM.but(num_frames=16)._replace(sampling=v.own_sampling)
_GEMMA4 = _v(v.gemma4, BICUBIC, (0, 1), patch_size=16, max_soft_tokens=70).but(
    pooling_kernel_size=3, do_sample_frames=True, num_frames=32
)

VIDEO_PROCESSORS: dict[str, VideoProcessor] = {
    "CohereCompass": _QWEN3,
    "Cosmos3Edge": _COSMOS3,
    "EmbeddingGemma2": _GEMMA4.but(
        num_frames=None, fps=1, max_frames=32, overflow_strategy="uniform"
    )._replace(sampling=v.own_sampling, twin="Gemma4"),
    "Gemma4": _GEMMA4,
    "Gemma4Unified": _GEMMA4.but(v.gemma4_unified),
    "Glm46V": _GLM,
    "Glm4v": _GLM,
    "Glmga": _GLM.but(patch_expand_factor=1, max_frames=640).but(
        size={"shortest_edge": 112**2, "longest_edge": 111580 * 28**2}
    ),
    "InstructBlipVideo": _SQUARE._replace(name="pixel_values", twin="Blip"),
    "InternVL": _SQUARE.but(initial_shift=True)._replace(sampling=v.middles, twin="GotOcr2"),
    "LlavaNextVideo": _CLIP._replace(twin="LlavaNext"),
    "LlavaOnevision": _SQUARE.but(default_to_square=False),
    "MuseGlimmer": _v(v.muse_glimmer, LANCZOS, HALVES, **_PATCH_14, **_TWO_A_SECOND)
    .but(max_video_frame_tokens=144, num_frames=96)
    ._replace(sampling=v.own_sampling),
    "Ovis2_5": _v(v.ovis2_5, BILINEAR, HALVES, (448**2, 1344 * 1792), **_PATCH_16).but(
        temporal_patch_size=1
    ),
    "PerceptionLM": _v(families.unpadded, BICUBIC, HALVES, 448),
    "Qwen2VL": _v(v.qwen2_vl, BICUBIC, OPENAI, (128 * 28**2, 768 * 28**2), **_PATCH_14, **_BOUNDS)
    .but(min_pixels=None, max_pixels=None, cap_pixels_per_frame=None, max_video_tokens=128000)
    ._replace(sampling=v.grouped),
    "Qwen3VL": _QWEN3._replace(twin="Qwen2VL"),
    "Sam2Video": _v(v.sam2, BILINEAR, IMAGENET, 1024)._replace(twin="Sam2"),
    "SmolVLM": _v(v.smolvlm, LANCZOS, HALVES, {"longest_edge": 1456}, do_pad=True)
    .but(max_image_size={"longest_edge": 364})
    ._replace(sampling=v.trimmed, name="pixel_values", start=v.as_smolvlm_starts),
    "Timesformer": _MAE.but(image_mean=IMAGENET[0], image_std=IMAGENET[1]),
    "VideoLlava": _CLIP,
    "VideoMAE": _MAE,
    "Videomt": _v(families.unpadded, BILINEAR, IMAGENET, 640),
    "Vivit": _MAE.but(v.vivit, size={"shortest_edge": 256}, rescale_factor=1 / 127.5),
    "VJEPA2": _v(families.unpadded, BILINEAR, IMAGENET, None, 256)._replace(
        start=v.as_vjepa2_starts
    ),
}
REFUSED = {
    "Ernie4_5_VLMoe": "it draws each frame's time into its pixels",
    **dict.fromkeys(("Glm5Next", "HYV4VL"), "its frames' size follows a rule of its own"),
    **dict.fromkeys(("Kimi_K25", "MiniMaxM3VL"), "it cuts a clip into chunks, each with a grid"),
    **dict.fromkeys(("MiniCPMOcr", "MiniCPMV4_6"), "it joins frames into one picture"),
    **dict.fromkeys(("Molmo2", "Molmo3"), "it gives a map of the patches to pool in each clip"),
    "NemotronH_Omni_Reasoning_V3": "it stacks frames along the channels, after a resize in floats",
    "PeVideo": "it has a mask only where a batch's clips differ in length",
    "VideoLlama3": "its compression mask depends on the pixels, in sums whose order is torch's",
}


def options(name: str) -> list[str]:
    """Return the names of a class's options, which keywords may override."""
    return [*_defaults(name), *images.NO_EFFECT, *_NO_EFFECT]


def _defaults(name: str) -> dict[str, Any]:
    return images.COMMON | _COMMON | VIDEO_PROCESSORS[name].defaults


def convert(
    name: str, saved: dict[str, Any], keywords: Mapping[str, Any] = {}, is_live: bool = False
) -> dict[str, Any]:
    """Return the config of a class. A live one's constructor has done its work on the settings."""
    processor = VIDEO_PROCESSORS[name]
    given = saved | dict(keywords)
    twin = processor.twin or name
    known = {*options(name), *_ONLY_IN_FILES}
    if twin in PROCESSORS:
        known.update(images.options(twin))
    images.check_known(given, known, f"{name}VideoProcessor")
    settings = Settings(given, _defaults(name), is_pil=False)
    if not is_live:
        settings = processor.start(settings)
    if processor.sampling is not v.trimmed:  # a caller's count or rate replaces a saved one
        for key, other in ("num_frames", "fps"), ("fps", "num_frames"):
            if keywords.get(key) is not None and other not in keywords:
                settings = settings.but(**{other: None})
    settings.refuse_one_channel()
    stages, extra = processor.family(settings)
    output: dict[str, Any] = {"name": processor.name}
    if not stages or stages[-1]["op"] != "patches":
        output["nested"] = True
    # The early classes pad only the sides.
    if "pixel_mask" in extra.values() and releases.QUIRKS not in given:
        output["pad_frames"] = True
    sampling = processor.sampling(settings) if settings.is_on("do_sample_frames") else {}
    if is_live and sampling and processor.sampling is v.starts and releases.steps_in_floats():
        sampling["sampling"] = "grouped"
    if extra:
        output["extra"] = dict(extra)
    policy = {"kind": "video", "hdr": "keep", **sampling}  # the references do no tone mapping
    return {"stages": stages, "input": policy, "output": output}
