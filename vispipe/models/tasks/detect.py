"""`detect`: boxes around the objects in each image, for DETR and its descendants."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import F32, Array
from vispipe.base.errors import ConfigError, quoted
from vispipe.config.model import Config
from vispipe.models.network import Network
from vispipe.models.tasks.options import Options
from vispipe.plan.plan import Plan
from vispipe.runtime.batch import Batch

# These turn logits [images, queries, classes] into the score, the class and the query of each
# candidate, as three tensors [images, candidates].


def _class_of_each_query(logits: Any) -> tuple[Any, Any, Any]:
    import torch

    scores, classes = logits.softmax(-1)[..., :-1].max(-1)  # the last class is "no object"
    queries = torch.arange(logits.shape[1], device=logits.device)
    return scores, classes, queries.expand_as(classes)


def _best_pairs(logits: Any, most: int | None = None) -> tuple[Any, Any, Any]:
    _, query_count, class_count = logits.shape
    count = min(most or query_count, query_count * class_count)
    scores, pairs = logits.sigmoid().flatten(1).topk(count)
    return scores, pairs % class_count, pairs // class_count


class _Family(NamedTuple):
    candidates: Callable[[Any], tuple[Any, Any, Any]]
    ignores_padding: bool  # whether a mask hides it, so that boxes are shares of the image alone


_BEST_HUNDRED = partial(_best_pairs, most=100)
# By the `model_type` of transformers.
_FAMILIES = {
    "conditional_detr": _Family(_BEST_HUNDRED, True),
    "d_fine": _Family(_best_pairs, False),
    "dab-detr": _Family(_BEST_HUNDRED, True),
    "deformable_detr": _Family(_BEST_HUNDRED, True),
    "detr": _Family(_class_of_each_query, True),
    "rt_detr": _Family(_best_pairs, False),
    "rt_detr_v2": _Family(_best_pairs, False),
    "table-transformer": _Family(_class_of_each_query, True),
    "yolos": _Family(_class_of_each_query, False),
}
SIZES = "resized_size"  # the extra output with each image's size without its padding


class Detect:
    """Gives lists with an entry for each image: "boxes", f32 [n, 4], "labels" and "scores" [n]."""

    def __init__(self, network: Network, config: Config, options: Options) -> None:
        model_type = network.module.config.model_type
        if model_type not in _FAMILIES:
            raise ConfigError(
                f"detectors of the type {quoted(model_type)} are not supported; "
                f"these are: {', '.join(_FAMILIES)}"
            )
        self._network = network
        self._options = options
        self._family = _FAMILIES[model_type]
        # A model that saw the padding would give boxes that depend on the rest of the batch.
        pads_to_batch = Plan(config).collation.size is None
        self._parts_sizes = pads_to_batch and not self._family.ignores_padding

    def __call__(self, batch: Batch) -> dict[str, Any]:
        with self._network.running(batch) as tensors:
            sizes = tensors.pop(SIZES).tolist()
            if not self._family.ignores_padding:
                tensors.pop("pixel_mask", None)
            if self._parts_sizes:
                candidates = self._candidates_by_size(tensors["pixel_values"], sizes)
            else:
                candidates = self._candidates(tensors)
            on_host: Array = candidates.cpu().numpy()
        shares = on_host[..., :4].reshape(len(sizes), -1, 2)
        corners = batch.to_source(shares * np.array(sizes)[:, None, ::-1])
        boxes = corners.reshape(len(sizes), -1, 4).astype(F32)
        scores = on_host[..., 4]
        classes = on_host[..., 5].astype(np.int32)
        are_kept = list(enumerate(scores > self._options.threshold))
        numbers = [classes[image, kept] for image, kept in are_kept]
        outputs: dict[str, Any] = {
            "boxes": [boxes[image, kept] for image, kept in are_kept],
            "labels": list(map(self._network.classes.named, numbers)),
            "scores": [scores[image, kept] for image, kept in are_kept],
        }
        if self._options.class_numbers:
            outputs["classes"] = numbers
        return outputs

    def _candidates(self, tensors: dict[str, Any]) -> Any:
        """Return f32 [images, candidates, 6]: x0, y0, x1 and y1 from 0 to 1, score and class."""
        import torch

        outputs = self._network.module(**tensors, return_dict=True)
        scores, classes, queries = self._family.candidates(outputs.logits.float())
        boxes = outputs.pred_boxes.float().take_along_dim(queries[..., None], 1)
        centres, sides = boxes.split(2, -1)
        corners = [centres - sides / 2, centres + sides / 2]
        return torch.cat([*corners, scores[..., None], classes[..., None].float()], -1)

    def _candidates_by_size(self, pixels: Any, sizes: list[list[int]]) -> Any:
        """Work as `_candidates` does on pixels [images, 3, H, W], one size at a time, unpadded."""
        import torch

        images_by_size = defaultdict(list)
        for image, (height, width) in enumerate(sizes):
            images_by_size[height, width].append(image)
        results: dict[int, Any] = {}
        for (height, width), images in images_by_size.items():
            group = torch.stack([pixels[image, :, :height, :width] for image in images])
            results.update(zip(images, self._candidates({"pixel_values": group}), strict=True))
        return torch.stack([results[image] for image in range(len(sizes))])
