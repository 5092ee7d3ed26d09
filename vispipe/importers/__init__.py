"""Configs from other libraries' preprocessing: its files or its objects, with no import of them."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from vispipe.base.errors import ConfigError, unknown
from vispipe.base.schema import located, parameters
from vispipe.config.model import Input
from vispipe.importers import files, live, policy, timm, transforms
from vispipe.importers.huggingface import images, labels, names, videos

BACKENDS = ("torchvision", "pil")
KINDS = ("image", "video")
_PATHS = (str, os.PathLike)


def name_of(source: Any) -> str:
    """Return what messages call a source."""
    return os.fspath(source) if isinstance(source, _PATHS) else type(source).__name__


def convert(
    source: Any,
    backend: str = "torchvision",
    keywords: Mapping[str, Any] = {},
    also: Collection[str] = (),
    revision: str | None = None,
    subfolder: str | None = None,
    kind: str = "image",
) -> dict[str, Any]:
    """Return the content of the config that equals a source's preprocessing.

    Its `[input]` has the source's policy on orientation and alpha. `keywords` override the
    settings, but those in `also` are the caller's. What cannot be reproduced exactly is a
    ConfigError.
    """
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    if kind not in KINDS:
        raise unknown("kind", kind, KINDS)
    is_video = kind == "video" or live.is_a(source, "BaseVideoProcessor")
    with located(name_of(source)):
        if is_video and backend == "pil":
            raise ConfigError('video processors have no backend = "pil"')
        if isinstance(source, _PATHS):
            loaded = files.find(os.fspath(source), revision, subfolder, kind)
            if is_video:
                config = _video_config(loaded, keywords, also, is_live=False)
                return with_input(config, policy.OF_VIDEO_PROCESSORS)
            config = _config(loaded, backend, keywords, also)
            return with_input(config, policy.of_saved(loaded, backend, keywords))
        if revision or subfolder:
            raise ConfigError("revision and subfolder are for a model's name, not for an object")
        if is_video:
            config = _video_config(live.find_video(source), keywords, also)
            return with_input(live.for_these_releases(config), policy.OF_VIDEO_PROCESSORS)
        loaded, backend = live.find(source)
        config = live.for_these_releases(_config(loaded, backend, keywords, also))
        return with_input(config, policy.of_live(source, loaded, keywords))


def with_input(config: Mapping[str, Any], keys: Any) -> dict[str, Any]:
    """Return the content of a config with these keys in its `[input]`, in place of its own."""
    if not isinstance(keys, Mapping):
        raise ConfigError(f"input must be a mapping of [input] keys, not {type(keys).__name__}")
    return {**config, "input": {**config.get("input", {}), **keys}}


def of_call(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of the config that equals an image processor's call with these options."""
    return live.for_these_releases(_config(*live.find(processor, options), {}, ()))


def of_labels(processor: Any, options: Mapping[str, Any]) -> tuple[list[Any], bool, bool]:
    """Return the stages through which an image processor's call takes segmentation maps.

    Two flags follow: whether it reduces their labels first, and whether its filter blends them.
    """
    loaded, backend = live.find(processor, options)
    name = names.processor_name(loaded)
    if name not in labels.LABELS:
        raise ConfigError("it makes more than `labels` of segmentation maps")
    settings = loaded.settings | labels.options_for_maps(name, loaded.settings)
    stages = live.for_these_releases(images.convert(name, settings, backend))["stages"]
    reduces = labels.LABELS[name].can_reduce and bool(settings.get("do_reduce_labels"))
    return stages, reduces, labels.blends(stages)


def check_video_class(processor: Any) -> None:
    """Raise ConfigError unless a live video processor runs the code of a supported class."""
    name = live.stock_class(processor).__name__
    names.video_processor_name(files.LoadedSettings(name, {"video_processor_type": name}, {}))


def of_video_call(processor: Any, merged: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of the config that equals a video processor's work on sampled frames."""
    loaded = live.video_settings(processor, {**merged, "do_sample_frames": False})
    return live.for_these_releases(_video_config(loaded, {}, ()))


def _overrides(
    keywords: Mapping[str, Any], also: Collection[str], options: Collection[str]
) -> dict[str, Any]:
    """Return the keywords that replace settings."""
    for key in keywords:
        if key in options or key in also:
            continue
        if key in parameters(Input):
            raise ConfigError(
                f"unknown keyword {key!r}; it is a key of [input], so pass input={{{key!r}: ...}}"
            )
        raise unknown("keyword", key, [*options, *also])
    return {key: value for key, value in keywords.items() if key not in also}


def _video_config(
    loaded: files.LoadedSettings,
    keywords: Mapping[str, Any],
    also: Collection[str],
    is_live: bool = True,
) -> dict[str, Any]:
    name = names.video_processor_name(loaded)
    overrides = _overrides(keywords, also, videos.options(name))
    return {"version": 1, **videos.convert(name, loaded.settings, overrides, is_live)}


def _config(
    loaded: Any, backend: str, keywords: Mapping[str, Any], also: Collection[str]
) -> dict[str, Any]:
    """Return the content of the config for some settings, or else for a transform."""
    overrides = partial(_overrides, keywords, also)
    if not isinstance(loaded, files.LoadedSettings):
        overrides(())
        return {"version": 1, "stages": transforms.stages(loaded)}
    if loaded.is_timm:
        return {"version": 1, "stages": timm.stages(loaded, overrides(timm.OPTIONS))}
    name = names.processor_name(loaded)
    given = loaded.settings | overrides(images.options(name))
    return {"version": 1, **images.convert(name, given, backend)}
