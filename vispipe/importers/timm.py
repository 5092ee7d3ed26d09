"""timm's evaluation transform, which runs on Pillow."""

import math
from typing import Any, Literal

from vispipe.base.errors import ConfigError
from vispipe.base.schema import bind, parameters


def stages(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The other keys describe the model, or a larger test size that timm uses only on request."""
    if settings.get("crop_border_pixels"):
        raise ConfigError("the option 'crop_border_pixels' is not supported")
    return _stages(**bind(_stages, {key: settings.get(key) for key in parameters(_stages)}))


def _stages(
    *,
    input_size: tuple[int, int, int],
    interpolation: Literal[
        "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"
    ] = "bicubic",
    crop_pct: float = 0.875,
    crop_mode: Literal["center", "squash", "border"] = "center",
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406),
    std: tuple[float, float, float] = (0.229, 0.224, 0.225),
) -> list[dict[str, Any]]:
    channels, *size = input_size
    if channels != 3 or crop_pct <= 0:
        raise ConfigError("only three channels and a positive 'crop_pct' are supported")
    scaled = [math.floor(side / crop_pct) for side in size]
    crop: dict[str, Any] = {"op": "center_crop", "size": size, "round": "even"}
    rule: dict[str, Any] = {"size": scaled}
    if crop_mode == "border":
        rule, crop["fill"] = {"rule": "fit-ratio", **rule}, [round(255 * level) for level in mean]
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
