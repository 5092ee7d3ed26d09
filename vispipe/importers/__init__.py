"""Configs from other libraries' preprocessing: its files or its objects, with no import of them."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from vispipe.base.errors import ConfigError, unknown
from vispipe.base.schema import located
from vispipe.importers import files, hugging_face, live, names, timm, transforms

BACKENDS = ("torchvision", "pil")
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
) -> dict[str, Any]:
    """Return the content of the config that equals a source's preprocessing.

    `keywords` override the settings, but those in `also` are the caller's. What cannot be
    reproduced exactly is a ConfigError.
    """
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    with located(name_of(source)):
        if isinstance(source, _PATHS):
            found = files.find(os.fspath(source), revision, subfolder)
            return _config(found, backend, keywords, also)
        if revision or subfolder:
            raise ConfigError("revision and subfolder are for a model's name, not for an object")
        return live.for_these_releases(_config(*live.find(source), keywords, also))


def of_call(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of the config that equals an image processor's call with these options."""
    return live.for_these_releases(_config(*live.find(processor, options), {}, ()))


def _config(
    found: Any, backend: str, keywords: Mapping[str, Any], also: Collection[str]
) -> dict[str, Any]:
    """Return the content of the config for some settings, or else for a transform."""

    def overrides(options: Collection[str]) -> dict[str, Any]:
        for key in keywords:
            if key not in options and key not in also:
                raise unknown("keyword", key, [*options, *also])
        return {key: value for key, value in keywords.items() if key not in also}

    if not isinstance(found, files.Found):
        overrides(())
        return {"version": 1, "stages": transforms.stages(found)}
    if found.is_timm:
        return {"version": 1, "stages": timm.stages(found, overrides(timm.OPTIONS))}
    name = names.processor_name(found)
    given = found.settings | overrides(hugging_face.options(name))
    return {"version": 1, **hugging_face.convert(name, given, backend)}
