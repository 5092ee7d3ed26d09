"""`classify`: the best classes of each image."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vispipe.base.dtypes import F32, Array
from vispipe.base.errors import ConfigError, shape_text
from vispipe.config.model import Config
from vispipe.inputs import arrays
from vispipe.models.classes import Classes
from vispipe.models.cuda_graphs import Forward, Replayed
from vispipe.models.network import Network, is_of_timm
from vispipe.models.tasks.options import Options
from vispipe.runtime.batch import Batch


class Classify:
    """Gives "labels", a list of texts for each image, and "scores", f32 [images, top_k]."""

    def __init__(self, network: Network, config: Config, options: Options) -> None:
        self._network = network
        self._options = options
        self._forward: Forward = Replayed(self._logits) if options.cuda_graphs else self._logits

    def __call__(self, batch: Batch) -> dict[str, Any]:
        with self._network.running(batch) as tensors:
            logits = self._forward(tensors)
        model = self._network.module
        problem = None if is_of_timm(model) else model.config.problem_type
        return _best(logits, problem, self._network.classes, self._options)

    def _logits(self, tensors: dict[str, Any]) -> Any:
        model = self._network.module
        if is_of_timm(model):
            pixels, *_ = tensors.values()
            return model(pixels)
        return model(**tensors, return_dict=True).logits


def of_logits(options: Options, logits: Any) -> dict[str, Any]:
    """Return the task's outputs for an array [images, classes] of any library."""
    return _best(logits, None, Classes(), options)


def _best(logits: Any, problem: str | None, classes: Classes, options: Options) -> dict[str, Any]:
    """Return the outputs for logits [images, classes]. Among equal scores, the first class wins."""
    values = arrays.to_host(logits).astype(F32)
    if values.ndim < 2 or not values.size or values[0].size != values.shape[1]:
        raise ConfigError(
            f"to classify, the model must give [images, classes], not {shape_text(values.shape)}"
        )
    values = values.reshape(values.shape[:2])
    scores = _ACTIVATIONS[activation_name(problem, values.shape[1])](values)
    count = min(options.top_k, scores.shape[1])
    # A stable sort is quick once all but the best are equal.
    lowest = np.partition(scores, -count, axis=1)[:, -count, None]
    keys = np.where(scores >= lowest, -scores, np.inf)
    numbers = np.argsort(keys, axis=1, kind="stable")[:, :count]
    outputs = {"labels": classes.named(numbers), "scores": np.take_along_axis(scores, numbers, 1)}
    if options.class_numbers:
        outputs["classes"] = numbers.astype(np.int32)
    return outputs


def activation_name(problem: str | None, class_count: int) -> str:
    """Return the function that the pipeline of transformers applies for a `problem_type`."""
    if problem == "regression":
        return "none"
    if problem == "multi_label_classification" or class_count == 1:
        return "sigmoid"
    return "softmax"


def _sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits)))


def _softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):  # a model in f16 may give infinity
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": np.asarray,
    "sigmoid": _sigmoid,
    "softmax": _softmax,
}
