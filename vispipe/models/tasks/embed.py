"""`embed`: a vector for each image."""

from typing import Any

from vispipe.base.dtypes import F32
from vispipe.base.errors import ConfigError
from vispipe.config.model import Config
from vispipe.inputs import arrays
from vispipe.models.cuda_graphs import Forward, Replayed
from vispipe.models.network import Network, is_of_timm, takes_images
from vispipe.models.tasks.options import Options
from vispipe.runtime.batch import Batch

# Most checkpoints of these have no pooler. Their classifiers read the class token in its place.
_WITH_CLASS_TOKEN = ("vit", "deit")


def encoder_of(model: Any) -> Any:
    """Return the part of a model that makes its embeddings."""
    if is_of_timm(model) or _is_like_clip(model) or hasattr(model, "visual_projection"):
        return model
    base = getattr(model, "timm_model", model.base_model)
    # In a few classes without a head, such as DINOv3's, the base is only the inner layers.
    return base if is_of_timm(base) or takes_images(type(base)) else model


class Embed:
    """Gives "embedding", f32 [images, features], as a tensor on the model's device."""

    def __init__(self, network: Network, config: Config, options: Options) -> None:
        self._network = network
        self._forward: Forward = Replayed(self._vectors) if options.cuda_graphs else self._vectors

    def __call__(self, batch: Batch) -> dict[str, Any]:
        with self._network.running(batch) as tensors:
            return {"embedding": self._forward(tensors)}

    def _vectors(self, tensors: dict[str, Any]) -> Any:
        import torch

        features = _features(self._network.module, tensors).flatten(1)
        # A class token is a view, which would keep all the other tokens in memory.
        return features.to(torch.float32, copy=True)


def of_vectors(options: Options, vectors: Any) -> dict[str, Any]:
    """Return the task's outputs for an array [images, ...] of any library."""
    on_host = arrays.to_host(vectors)
    return {"embedding": on_host.reshape(len(on_host), -1).astype(F32)}


def _is_like_clip(model: Any) -> bool:
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


def _features(model: Any, tensors: dict[str, Any]) -> Any:
    """Return a model's image features or its pooled output, as [images, ...]."""
    if is_of_timm(model):
        pixels, *_ = tensors.values()
        return model.forward_head(model.forward_features(pixels), pre_logits=True)
    if _is_like_clip(model):
        features = model.get_image_features(**tensors)
        return getattr(features, "pooler_output", features)  # transformers 4 gives the tensor
    outputs = model(**tensors, return_dict=True)
    for name in ("image_embeds", "pooler_output"):
        if outputs.get(name) is not None:
            return outputs[name]
    if model.config.model_type in _WITH_CLASS_TOKEN:
        return outputs["last_hidden_state"][:, 0]
    raise ConfigError(
        f"it cannot embed, since its {type(model).__name__} has no pooled output, or no weights "
        "for one; pool its features in a function of your own"
    )
