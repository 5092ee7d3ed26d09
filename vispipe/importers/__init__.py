"""Configs from the files that describe other libraries' preprocessing, without those libraries."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from vispipe.base.errors import unknown
from vispipe.base.schema import located
from vispipe.importers import files, hugging_face, names, timm

BACKENDS = ("torchvision", "pil")


def convert(
    source: str | os.PathLike[str],
    backend: str = "torchvision",
    keywords: Mapping[str, Any] = {},
    also: Collection[str] = (),
) -> dict[str, Any]:
    """Return the content of the config that equals a source's preprocessing.

    `keywords` override the settings, but those in `also` are the caller's. What cannot be
    reproduced exactly is a ConfigError.
    """
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)

    def overrides(options: Collection[str]) -> dict[str, Any]:
        for key in keywords:
            if key not in options and key not in also:
                raise unknown("keyword", key, [*options, *also])
        return {key: value for key, value in keywords.items() if key not in also}

    with located(os.fspath(source)):
        found = files.find(os.fspath(source))
        if found.is_timm:
            return {"version": 1, "stages": timm.stages(found, overrides(timm.OPTIONS))}
        name = names.processor_name(found)
        given = found.settings | overrides(hugging_face.options(name))
        return {"version": 1, **hugging_face.convert(name, given, backend)}
