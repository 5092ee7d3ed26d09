"""Copies of the objects that hold a model and its processors, with stand-ins for those."""

import copy
from typing import Any

from vispipe.base.errors import ConfigError
from vispipe.importers import live
from vispipe.integrations import stand_ins

_ATTRIBUTES = ("processor", "image_processor", "video_processor", "feature_extractor")


def is_holder(thing: Any) -> bool:
    """Return whether an object is a pipeline of transformers or a SentenceTransformer."""
    packages = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    return live.is_a(thing, "Pipeline") or "sentence_transformers" in packages


def accelerated(holder: Any, device: str, dtype: Any) -> Any:
    """Return a copy that shares the model. The arguments are those of `accelerate`."""
    if str(device).lower() == "auto" and not str(getattr(holder, "device", "")).startswith("cuda"):
        device = "cpu"  # pixels that were made on a GPU would only be fetched back
    other = _with_stand_ins(holder, device, dtype)
    if other is holder:
        raise ConfigError(f"this {type(holder).__name__} has no processor of images or video")
    return other


def _with_stand_ins(holder: Any, device: str, dtype: Any) -> Any:
    """Return a copy of an object or a torch module, or the same one if it has no processor."""
    attributes = vars(holder)
    changes = {
        name: stand_ins.of(attributes[name], device, dtype)
        for name in _ATTRIBUTES
        if stand_ins.takes(attributes.get(name))
    }
    modules = attributes.get("_modules", {})
    copies = {
        name: None if module is None else _with_stand_ins(module, device, dtype)
        for name, module in modules.items()
    }
    if any(copies[name] is not module for name, module in modules.items()):
        changes["_modules"] = copies
    if not changes:
        return holder
    other = copy.copy(holder)
    vars(other).update(changes)
    return other
