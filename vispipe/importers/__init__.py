"""Configs from the files that describe other libraries' preprocessing, without those libraries."""

import os
from typing import Any

from vispipe.base.errors import unknown
from vispipe.base.schema import located
from vispipe.importers import files, hugging_face, timm

BACKENDS = ("torchvision", "pil")


def convert(source: str | os.PathLike[str], backend: str = "torchvision") -> dict[str, Any]:
    """A config's content. What cannot be reproduced exactly is a ConfigError."""
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    with located(os.fspath(source)):
        found = files.find(source)
        if found.is_timm:
            return {"version": 1, "stages": timm.stages(found.settings)}
        return {"version": 1, **hugging_face.convert(found.settings, found.model_type, backend)}
