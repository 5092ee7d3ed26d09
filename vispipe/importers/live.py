"""Finds the settings in live objects: transformers' processors, and timm's models."""

import copy
import dataclasses
import enum
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import PIL
from PIL import Image

from vispipe.base.errors import ConfigError
from vispipe.importers.files import JsonObject, LoadedSettings
from vispipe.importers.huggingface import releases

# A subclass may replace these, since no image passes through them.
_HARMLESS = ("__init__", "__repr__", "post_process", "valid_kwargs")


class _Reached(BaseException):
    """Ends a processor's call where its work on the images would begin, with its options."""


class Call(NamedTuple):
    """An image or video processor, and the options that a multimodal one adds to its calls."""

    processor: Any
    options: JsonObject


def is_a(thing: Any, name: str) -> bool:
    """Return whether an object is an instance of the class of transformers with this name."""
    return any(kind.__name__ == name for kind in type(thing).__mro__ if _is_stock(kind))


@cache
def second_input(processor: Any) -> str | None:
    """Return the name of what an image processor's class takes after its images."""
    return next(iter(list(inspect.signature(processor.preprocess).parameters)[2:]), None)


def takes_boxes(processor: Any) -> bool:
    return second_input(processor) == "boxes"


def backend_of(processor: Any) -> str:
    """Return whose arithmetic an image processor has: "torchvision" or "pil"."""
    by_class = "torchvision" if is_a(processor, "BaseImageProcessorFast") else "pil"
    return str(getattr(processor, "backend", by_class))


def merges_options(processor: Any) -> bool:
    """Return whether an image processor merges a call's options first, as the older ones do not."""
    return hasattr(processor, "backend") or is_a(processor, "BaseImageProcessorFast")


def call_of(source: Any, is_video: bool) -> Call | None:
    """Return the processor that a source is or holds, with its options, if there is one."""
    holder = source if is_a(source, "ProcessorMixin") else None
    part = "video_processor" if is_video else "image_processor"
    processor = inspect.unwrap(getattr(holder, part, None) or source)
    if not is_a(processor, "BaseVideoProcessor" if is_video else "ImageProcessingMixin"):
        return None
    releases.check_installed()
    if holder is None:
        return Call(processor, {})
    holder = copy.copy(inspect.unwrap(holder))
    spy = copy.copy(processor)
    spy.preprocess = _stop
    setattr(holder, part, spy)
    call_with_inputs = _call_with_clips if is_video else _call_with_images
    options = _reached(lambda: call_with_inputs(holder))
    # A multimodal processor asks for `return_row_col_info` for its tokens, not for the model.
    for key in ("images", "videos", "return_tensors", "return_row_col_info"):
        options.pop(key, None)
    return Call(processor, options)


def _call_with_images(holder: Any) -> None:
    images = [Image.new("RGB", (64, 64))]
    with suppress(Exception):  # some demand a prompt, and others take none
        holder(images=images, text=[str(getattr(holder, "image_token", None) or "")])
    holder(images=images)


def _call_with_clips(holder: Any) -> None:
    holder(videos=[[_blank_clip()]], text=[str(getattr(holder, "video_token", None) or "")])


def _blank_clip() -> Any:
    """Return black frames, as u8 [4, 64, 64, 3]."""
    return np.zeros((4, 64, 64, 3), np.uint8)


def find(source: Any, options: Mapping[str, Any] = {}) -> tuple[Any, str]:
    """Return an object's settings, or the transform that it is or holds, and its back end.

    `options` are the keywords of a call, if it is an image processor.
    """
    if call := call_of(source, is_video=False):
        name = stock_class(call.processor).__name__
        if name == "TimmWrapperImageProcessor":
            return call.processor.val_transforms, "pil"
        settings = _settings(call.processor, call.options | dict(options))
        settings |= {"image_processor_type": name}
        return LoadedSettings(name, settings, {}), backend_of(call.processor)
    if isinstance(getattr(source, "pretrained_cfg", None), dict):
        if (channels := getattr(source, "in_chans", 3)) != 3:
            raise ConfigError(f"in_chans = {channels} is not supported; only three channels are")
        return LoadedSettings("", source.pretrained_cfg, {}, is_timm=True), "pil"
    if _is_from_transformers(source) or not callable(source):
        expected = "a path, a name, an image processor, a timm model or a transform"
        raise ConfigError(f"expected {expected}{advice(source)}")
    return source, "pil"


def find_video(source: Any) -> LoadedSettings:
    """Return the settings of a video processor, or of the one that a multimodal processor holds."""
    if not (call := call_of(source, is_video=True)):
        expected = "a path, a name or a video processor"
        raise ConfigError(f'with kind = "video", expected {expected}{advice(source)}')
    processor, options = call
    spy = copy.copy(processor)
    spy._preprocess = _stop
    merged = _reached(lambda: spy([_blank_clip()], **options | {"do_sample_frames": False}))
    samples = options.get("do_sample_frames", getattr(processor, "do_sample_frames", None))
    return video_settings(processor, merged | {"do_sample_frames": samples})


def video_settings(processor: Any, merged: Mapping[str, Any]) -> LoadedSettings:
    """Return the settings of a video processor's call, from the options that it has merged."""
    name = stock_class(processor).__name__
    is_early = "interpolation" in merged
    saved = _saved_with(processor, {key: value for key, value in merged.items() if key != "videos"})
    return LoadedSettings(
        name, _as_in_a_file(name, saved, is_early) | {"video_processor_type": name}, {}
    )


def advice(source: Any) -> str:
    """Return the end of a message: what to pass in place of another object of transformers."""
    if isinstance(source, type):
        return f"; pass an instance of {source.__name__}, not the class"
    if is_a(source, "Pipeline"):
        return (
            "; this is a whole pipeline of transformers, so pass its image_processor or processor"
        )
    if is_a(source, "PreTrainedTokenizerBase"):
        return "; a tokenizer prepares only text, so pass what AutoProcessor loads"
    if not _is_from_transformers(source) or not hasattr(source, "name_or_path"):
        return ""
    name = source.name_or_path or "NAME"
    return f"; a model holds no preprocessing, so pass AutoProcessor.from_pretrained({name!r})"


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
        if isinstance(value, enum.Enum):
            return value.value
        if dataclasses.is_dataclass(value):  # a size
            return {key: side for key, side in vars(value).items() if side is not None}
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return json.dumps(settings, default=plain)


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")


def _is_from_transformers(thing: Any) -> bool:
    """Return whether an object is a class of transformers, or an instance of one."""
    kind = thing if isinstance(thing, type) else type(thing)
    return any(map(_is_stock, kind.__mro__))


def stock_class(processor: Any) -> type:
    """Return the class of transformers whose code a processor runs, if it runs no other."""
    stock = next(filter(_is_stock, type(processor).__mro__))
    added_classes = [kind for kind in type(processor).__mro__ if kind not in stock.__mro__]
    for owner in (processor, *added_classes):
        for name in vars(owner):
            is_method = inspect.isroutine(getattr(stock, name, None))
            if is_method and not name.startswith(_HARMLESS):
                raise ConfigError(f"it replaces {stock.__name__}.{name} with code of its own")
    return stock


def _settings(processor: Any, options: Mapping[str, Any]) -> JsonObject:
    """Return the settings of a call, once the processor's own code has merged and checked them."""
    name = stock_class(processor).__name__
    if merges_options(processor):
        saved = _saved_with(processor, _merged(processor, options))
    else:
        given = {key: value for key, value in options.items() if value is not None}
        saved = processor.to_dict() | given
        if name == "Qwen2VLImageProcessor" and "size" in given:  # a call's size wins over these
            saved |= {"min_pixels": None, "max_pixels": None}
    return _as_in_a_file(name, saved, is_early=not hasattr(processor, "backend"))


def _as_in_a_file(name: str, settings: JsonObject, is_early: bool) -> JsonObject:
    """Return a live class's settings as a file of the followed release would hold them."""
    settings.pop("auto_map", None)  # the class is known
    settings = json.loads(as_json(settings))
    return releases.translated(name, settings) if is_early else settings


def _saved_with(processor: Any, merged: Mapping[str, Any]) -> JsonObject:
    """Return what a processor would save if its options were these."""
    known = processor.valid_kwargs.__annotations__
    saved = {key: value for key, value in processor.to_dict().items() if key not in known}
    is_fast = is_a(processor, "BaseImageProcessorFast")
    for key, value in merged.items():
        # As in a file, a null is left out unless it undoes a default. A flag that a `Fast` class
        # leaves null may be on by default in the followed release.
        undoes = getattr(type(processor), key, None) is not None
        if value is not None or undoes or (is_fast and key.startswith("do_")):
            saved[key] = value
    return saved


def _merged(processor: Any, options: Mapping[str, Any]) -> JsonObject:
    """Call a copy of an image processor, and stop it once it has merged its options."""
    spy = copy.copy(processor)
    spy._preprocess_image_like_inputs = _stop
    images = [Image.new("RGB", (64, 64))]
    boxes = [None] if takes_boxes(spy.__class__) else []
    return _reached(lambda: spy(images, *boxes, **options))


def _stop(*inputs: Any, **merged: Any) -> None:
    raise _Reached(merged)


def _reached(call: Callable[[], object]) -> JsonObject:
    """Return the options with which a call reaches `_stop`."""
    try:
        call()
    except _Reached as reached:
        return dict(reached.args[0])
    except Exception as error:  # anything that the other library raises
        raise ConfigError(f"transformers refuses to call it: {error}") from None
    raise ConfigError("it does not prepare its inputs as transformers' other processors do")
