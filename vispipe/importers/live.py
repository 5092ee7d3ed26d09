"""Finds the settings in live objects: transformers' processors, and timm's models."""

import copy
import dataclasses
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import PIL
from PIL import Image

from vispipe.base.errors import ConfigError
from vispipe.importers.files import Found, JsonObject

# A subclass may replace these, since no image passes through them.
_HARMLESS = ("__init__", "__repr__", "post_process", "valid_kwargs")


class _Reached(BaseException):
    """Ends a processor's call where its work on the images would begin, with its options."""


def is_a(thing: Any, name: str) -> bool:
    """Return whether an object is an instance of the class of transformers with this name."""
    return any(kind.__name__ == name for kind in type(thing).__mro__ if _is_stock(kind))


@cache
def takes_boxes(processor: Any) -> bool:
    """Return whether an image processor's class takes boxes after its images."""
    return list(inspect.signature(processor.preprocess).parameters)[2:3] == ["boxes"]


def find(source: Any, options: Mapping[str, Any] = {}) -> tuple[Any, str]:
    """Return an object's settings, or the transform that it is or holds, and its back end.

    `options` are the keywords of a call, if it is an image processor.
    """
    holder = source if is_a(source, "ProcessorMixin") else None
    processor = inspect.unwrap(getattr(holder, "image_processor", None) or source)
    if is_a(processor, "ImageProcessingMixin"):
        name = stock_class(processor).__name__
        if name == "TimmWrapperImageProcessor":
            return processor.val_transforms, "pil"
        settings = _settings(processor, holder, options) | {"image_processor_type": name}
        return Found(name, settings, {}), getattr(processor, "backend", "pil")
    if isinstance(getattr(source, "pretrained_cfg", None), dict):
        return Found("", source.pretrained_cfg, {}, is_timm=True), "pil"
    if holder or not callable(source):
        raise ConfigError("expected a path, a name, an image processor, a model or a transform")
    return source, "pil"


def find_video(source: Any) -> Found:
    """Return the settings of a video processor, or of the one that a multimodal processor holds."""
    holder = source if is_a(source, "ProcessorMixin") else None
    processor = inspect.unwrap(getattr(holder, "video_processor", None) or source)
    if not is_a(processor, "BaseVideoProcessor"):
        raise ConfigError('with kind = "video", expected a path, a name or a video processor')
    clips, options = [np.zeros((4, 64, 64, 3), np.uint8)], {}
    if holder is not None:  # it may add options of its own
        holder = copy.copy(inspect.unwrap(holder))
        holder.video_processor = spy = copy.copy(processor)
        spy.preprocess = _stop
        text = [getattr(holder, "video_token", None) or ""]
        options = _reached(lambda: holder(videos=[clips], text=text), "clips")
    spy = copy.copy(processor)
    spy._preprocess = _stop
    merged = _reached(lambda: spy(clips, **options | {"do_sample_frames": False}), "clips")
    samples = options.get("do_sample_frames", getattr(processor, "do_sample_frames", None))
    return video_settings(processor, merged | {"do_sample_frames": samples})


def video_settings(processor: Any, merged: Mapping[str, Any]) -> Found:
    """Return the settings of a video processor's call, from the options that it has merged."""
    name = stock_class(processor).__name__
    saved = _saved_with(processor, {key: own for key, own in merged.items() if key != "videos"})
    saved.pop("auto_map", None)  # the class is known
    return Found(name, json.loads(as_json(saved)) | {"video_processor_type": name}, {})


def stages_of(config: JsonObject) -> list[JsonObject]:
    """Return the stages of a config, and those of its extra outputs."""
    extras = config.get("output", {}).get("extra", {}).values()
    owners = [config, *(extra for extra in extras if isinstance(extra, dict))]
    return [stage for owner in owners for stage in owner.get("stages", ())]


def for_these_releases(config: JsonObject) -> JsonObject:
    """Return a config that resizes as the installed libraries do, which a live object would use."""
    torchvision = getattr(sys.modules.get("torchvision"), "__version__", "0.27")
    lacks_lanczos = [int(part) for part in torchvision.split(".")[:2]] < [0, 27]
    for stage in stages_of(config):
        if stage.get("match") == "pillow-13" and int(PIL.__version__.split(".")[0]) < 13:
            stage["match"] = "pillow-11"
        if (
            lacks_lanczos
            and stage.get("match") == "torchvision"
            and stage.get("filter") == "lanczos"
        ):
            stage["filter"] = "bicubic"  # transformers puts this in its place
    return config


def as_json(settings: Any) -> str:
    """Return live settings as a file would hold them. What no file can hold becomes its repr."""

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):  # a size
            return {key: side for key, side in vars(value).items() if side is not None}
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return json.dumps(settings, default=plain)


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")


def stock_class(processor: Any) -> type:
    """Return the class of transformers whose code a processor runs, if it runs no other."""
    stock = next(filter(_is_stock, type(processor).__mro__))
    for owner in (processor, *(k for k in type(processor).__mro__ if k not in stock.__mro__)):
        for name in vars(owner):
            is_method = inspect.isroutine(getattr(stock, name, None))
            if is_method and not name.startswith(_HARMLESS):
                raise ConfigError(f"it replaces {stock.__name__}.{name} with code of its own")
    return stock


def _settings(processor: Any, holder: Any, options: Mapping[str, Any]) -> JsonObject:
    """Return the settings of a call, once the processor's own code has merged and checked them."""
    if hasattr(processor, "backend"):
        saved = _saved_with(processor, _merged(processor, holder, options))
    else:  # the older classes merge and work in one method
        saved = processor.to_dict() | {key: own for key, own in options.items() if own is not None}
    saved.pop("auto_map", None)  # the class is known
    if holder is not None:
        saved.pop("return_row_col_info", None)  # it asks for that for its tokens, not for the model
    return dict(json.loads(as_json(saved)))


def _saved_with(processor: Any, merged: Mapping[str, Any]) -> JsonObject:
    """Return what a processor would save if its options were these."""
    known = processor.valid_kwargs.__annotations__
    saved = {key: value for key, value in processor.to_dict().items() if key not in known}
    for key, value in merged.items():
        if value is not None or getattr(type(processor), key, None) is not None:
            saved[key] = value  # as in a file, a null is left out unless it undoes a default
    return saved


def _merged(processor: Any, holder: Any, options: Mapping[str, Any]) -> JsonObject:
    """Call a copy of an image processor, or of what holds it and adds options, and stop it."""
    spy, images = copy.copy(processor), [Image.new("RGB", (64, 64))]
    spy._preprocess_image_like_inputs = _stop
    if holder is None:
        return _reached(lambda: spy(images, *[None] * takes_boxes(spy.__class__), **options))
    holder = copy.copy(holder)
    holder.image_processor = spy

    def call() -> None:
        with suppress(Exception):  # some demand a prompt, and others take none
            holder(images=images, text=[getattr(holder, "image_token", None) or ""])
        holder(images=images)

    return _reached(call)


def _stop(*inputs: Any, **merged: Any) -> None:
    raise _Reached(merged)


def _reached(call: Callable[[], object], inputs: str = "images") -> JsonObject:
    """Return the options with which a call reaches `_stop`."""
    try:
        call()
    except _Reached as reached:
        return dict(reached.args[0])
    except Exception as error:  # anything that the other library raises
        raise ConfigError(f"transformers refuses to call it: {error}") from None
    raise ConfigError(f"it does not prepare {inputs} as transformers' other processors do")
