"""What differs between the releases of transformers that a live processor may come from.

The tables of classes follow one release. Early ones have two classes for a model: a `Fast` one
on torchvision, and a slow one on Pillow. Here their settings are put in the followed terms.
"""

import re
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError
from vispipe.importers.files import JsonObject
from vispipe.importers.huggingface.processors import BICUBIC, LANCZOS
from vispipe.importers.huggingface.settings import Recipe, StageTable

OLDEST = (4, 57)
FOLLOWED = (5, 27)  # the release that the tables of classes describe
# The key under which the settings of a live, early class hold its `Quirks`.
QUIRKS = "_quirks"
# Pillow's numbers for the filters that the early classes name as torchvision does.
_RESAMPLE = {"nearest-exact": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
# These put bicubic in the place of Lanczos, even if torchvision has it.
_WITHOUT_LANCZOS = ("ChameleonImageProcessorFast", "SmolVLMVideoProcessor")
# These round a crop's offset half to even, as torchvision does, up to these major versions.
_EVEN_CROPS = {"BridgeTowerImageProcessorFast": 5, "ConvNextImageProcessorFast": 4}
# The extra outputs that these give otherwise, or with None, not at all.
_OUTPUTS: dict[str, JsonObject] = {
    "FuyuImageProcessor": {"image_sizes": None},
    "SamImageProcessorFast": {"reshaped_input_sizes": "original_size"},
    "Sam2ImageProcessorFast": {"reshaped_input_sizes": "original_size"},
    "YolosImageProcessor": {"pixel_mask": None},
}
_IN_FLOATS = "it resizes in floats, and rounds the result"
_OTHER_SIZES = "it rounds the size otherwise"
# These are refused without a comparison, which could miss the difference.
REFUSED = {
    "Cohere2VisionImageProcessorFast": "it swaps height and width when it chooses the tiles",
    "DepthProImageProcessor": "it normalises in another order",
    "DonutImageProcessor": "it reduces by whole factors before it resizes",
    "EomtImageProcessor": _OTHER_SIZES,
    "Idefics2ImageProcessorFast": _IN_FLOATS,
    "Idefics3ImageProcessorFast": _IN_FLOATS,
    "Mask2FormerImageProcessor": _OTHER_SIZES,
    "MaskFormerImageProcessor": _OTHER_SIZES,
    "OneFormerImageProcessor": _OTHER_SIZES,
    "Owlv2ImageProcessorFast": "it pads and blurs otherwise",
    "PerceptionLMImageProcessorFast": _IN_FLOATS,
    "SmolVLMImageProcessorFast": _IN_FLOATS,
}
# So are these up to transformers 5.0, where they truncate the size.
_TRUNCATING = ("DeepseekVL", "Janus")


class Quirks(NamedTuple):
    """What an early class does otherwise, and no option says."""

    has_even_crop: bool
    outputs: JsonObject


def version() -> str:
    """Return the version of the transformers that is loaded."""
    return str(sys.modules["transformers"].__version__)


def installed() -> tuple[int, ...]:
    """Return the major and minor numbers of that version."""
    return tuple(int(number) for number in re.findall(r"\d+", version())[:2])


def check_installed() -> None:
    """Raise ConfigError if the transformers that is loaded is too old."""
    if installed() < OLDEST:
        raise ConfigError(
            f"vispipe works with transformers {OLDEST[0]}.{OLDEST[1]} or later, not {version()}; "
            "upgrade it, or give Pipeline.from_pretrained the model's name or folder"
        )


def backend_options(backend: str) -> dict[str, Any]:
    """Return the keywords with which the installed AutoImageProcessor loads a back end's class."""
    if find_spec("transformers.image_processing_backends"):
        return {"backend": backend}
    return {"use_fast": backend == "torchvision"}


def steps_in_floats() -> bool:
    """Return whether the usual rule for sampling frames is known to step in f32, as Qwen's does."""
    return installed() <= (5, 17)


def refusal(cause: str) -> ConfigError:
    """Return the error for a live class that differs from the followed release's."""
    return ConfigError(f"it is not supported as it is in transformers {version()}: {cause}")


def translated(name: str, settings: JsonObject) -> JsonObject:
    """Return the settings of an early class's call as the followed release would state them."""
    if name in REFUSED:
        raise refusal(REFUSED[name])
    if name.startswith(_TRUNCATING) and installed() <= (5, 0):
        raise refusal(_OTHER_SIZES)
    has_even_crop = installed()[0] <= _EVEN_CROPS.get(name, 0)
    settings = settings | {QUIRKS: Quirks(has_even_crop, _OUTPUTS.get(name, {}))}
    for key in [key for key in settings if key.endswith("interpolation")]:
        interpolation = settings.pop(key)
        resample = _RESAMPLE.get(interpolation, interpolation)
        if resample == LANCZOS and name in _WITHOUT_LANCZOS:
            resample = BICUBIC
        settings[key.replace("interpolation", "resample")] = resample
    settings.pop("batch_num_images", None)  # LLaVA-OneVision counts the call's images in it
    if name == "BridgeTowerImageProcessor" and settings.get("crop_size") is None:
        settings["crop_size"] = settings.get("size")
    if name == "PixtralImageProcessorFast":  # it pads whatever the flag says
        settings["do_pad"] = True
    if name == "Qwen2VLVideoProcessor":  # only its constructor reads these
        settings |= {"min_pixels": None, "max_pixels": None}
    return settings


def amended(settings: JsonObject, stages: list[StageTable], extra: JsonObject) -> Recipe:
    """Return the followed release's stages and extra outputs as an early class has them."""
    quirks = settings.get(QUIRKS)
    if not isinstance(quirks, Quirks):
        return stages, extra
    if quirks.has_even_crop:
        first = next((stage for stage in stages if stage["op"] == "center_crop"), None)
        stages = [stage | {"round": "even"} if stage is first else stage for stage in stages]
    extra = extra | quirks.outputs
    return stages, {key: kind for key, kind in extra.items() if kind is not None}
