"""timm's evaluation transform, which runs on Pillow."""

import math
from typing import Any, Literal

from vispipe.base.errors import ConfigError
from vispipe.base.schema import bind, parameters
from vispipe.importers.files import LoadedSettings
from vispipe.importers.huggingface.settings import Ratio, Real, Whole


def stages(loaded: LoadedSettings, overrides: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the stages for timm's settings. As in timm, an override of None changes nothing.

    The other keys describe the model, or a larger test size that timm uses only on request.
    """
    if loaded.settings.get("crop_border_pixels"):
        raise ConfigError("the option 'crop_border_pixels' is not supported")
    saved = {key: loaded.settings.get(key) for key in OPTIONS}
    given = bind(_stages, saved | {k: value for k, value in overrides.items() if value is not None})
    if overrides.get("input_size") is None:
        _check_model_args(loaded.model.get("model_args"), *given["input_size"])
    return _stages(**given)


def _check_model_args(arguments: Any, channels: int, *size: int) -> None:
    """Refuse a model that is built for another input, since timm and transformers then disagree."""
    if isinstance(arguments, dict):
        side = arguments.get("img_size")
        is_same_size = side in (None, list(size)) or [side, side] == list(size)
        if not is_same_size or arguments.get("in_chans") not in (None, channels):
            raise ConfigError("its 'model_args' and its 'input_size' disagree")


def _stages(
    *,
    input_size: tuple[Whole, Whole, Whole],
    interpolation: Literal[
        "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"
    ] = "bicubic",
    crop_pct: Ratio = 0.875,
    crop_mode: Literal["center", "squash", "border"] = "center",
    mean: tuple[Real, Real, Real] = (0.485, 0.456, 0.406),
    std: tuple[Real, Real, Real] = (0.229, 0.224, 0.225),
) -> list[dict[str, Any]]:
    channels, *size = input_size
    if channels != 3:
        raise ConfigError("only three channels are supported")
    scaled = [math.floor(side / crop_pct) for side in size]
    crop: dict[str, Any] = {"op": "center_crop", "size": size, "round": "even"}
    rule: dict[str, Any] = {"size": scaled}
    if crop_mode == "border":
        rule = {"rule": "fit-ratio", **rule}
        crop["fill"] = [round(255 * level) for level in mean]
    elif crop_mode == "center":
        if size[0] != size[1]:
            raise ConfigError(
                "crop_mode 'center' with an 'input_size' that is not square is not supported"
            )
        rule = {"shortest": scaled[0]}
    return [
        {"op": "resize", **rule, "filter": interpolation, "match": "pillow-13"},
        crop,
        {"op": "normalize", "divisor": 255, "mean": list(mean), "std": list(std)},
    ]


OPTIONS = tuple(parameters(_stages))
