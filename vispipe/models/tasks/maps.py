"""`segment` and `depth`: a map at the size of each image, as the processors make it."""

from collections.abc import Mapping
from typing import Any

from vispipe.base.errors import ConfigError, quoted
from vispipe.config.model import Config
from vispipe.models.network import Network
from vispipe.models.tasks.options import Options
from vispipe.runtime.batch import Batch

SIZES = "original_size"  # the extra output with each upright image's height and width
_MAX_LOGITS = 1 << 27  # that are resized at once; 150 classes of a phone's photograph take 7 GB
# By the `model_type` of transformers. Other families undo a padding or a field of view too.
_SEGMENTERS = (
    *("beit", "data2vec-vision", "dpt", "mobilenet_v2", "mobilevit", "mobilevitv2"),
    *("segformer", "upernet"),
)
_DEPTH_MODELS = ("depth_anything", "dpt", "glpn")


def _checked(network: Network, families: tuple[str, ...], task: str) -> Network:
    model_type = network.module.config.model_type
    if model_type not in families:
        raise ConfigError(
            f"the task {task!r} does not support models of the type {quoted(model_type)}; "
            f"it supports {', '.join(families)}"
        )
    return network


def _outputs(network: Network, tensors: Mapping[str, Any]) -> Any:
    return network.module(pixel_values=tensors["pixel_values"], return_dict=True)


def _resized(maps: Any, size: list[int], mode: str) -> Any:
    """Return maps [C, H, W] at another height and width."""
    import torch

    return torch.nn.functional.interpolate(maps[None], size, mode=mode, align_corners=False)[0]


class Segment:
    """Gives "segmentation", a list with each image's class numbers, i64 [height, width]."""

    def __init__(self, network: Network, config: Config, options: Options) -> None:
        self._network = _checked(network, _SEGMENTERS, "segment")

    def __call__(self, batch: Batch) -> dict[str, Any]:
        with self._network.running(batch) as tensors:
            logits = _outputs(self._network, tensors).logits
            return {"segmentation": list(map(_best_classes, logits, tensors[SIZES].tolist()))}


def _best_classes(logits: Any, size: list[int]) -> Any:
    """Return the best class of each pixel [height, width], given logits [classes, H, W]."""
    import torch

    step = max(_MAX_LOGITS // (size[0] * size[1]), 1)
    best_logits, best_classes = _resized(logits[:step], size, "bilinear").max(0)
    for first in range(step, len(logits), step):
        values, classes = _resized(logits[first : first + step], size, "bilinear").max(0)
        best_classes = torch.where(values > best_logits, classes + first, best_classes)
        best_logits = torch.maximum(values, best_logits)
    return best_classes


class Depth:
    """Gives "depth", a list with each image's map, f32 [height, width]."""

    def __init__(self, network: Network, config: Config, options: Options) -> None:
        self._network = _checked(network, _DEPTH_MODELS, "depth")

    def __call__(self, batch: Batch) -> dict[str, Any]:
        with self._network.running(batch) as tensors:
            depths = _outputs(self._network, tensors).predicted_depth
            pairs = zip(depths, tensors[SIZES].tolist(), strict=True)
            return {"depth": [_resized(x[None], size, "bicubic")[0].float() for x, size in pairs]}
