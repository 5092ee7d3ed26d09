"""Finds a model's preprocessing settings: in a file, in a folder, or on the Hugging Face Hub."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError

_PROCESSOR, _PREPROCESSOR, _MODEL = (
    "processor_config.json",
    "preprocessor_config.json",
    "config.json",
)
Table = dict[str, Any]


class Found(NamedTuple):
    settings: Table
    is_timm: bool = False
    model_type: str | None = None  # old settings do not name their processor


def find(source: str | os.PathLike[str]) -> Found:
    path = Path(source)
    read: Callable[[str], Table]
    if path.is_file():
        read = partial(_local, path.parent)
        own = read(path.name)
        names = [path.name] if _image_settings(own) or _timm_settings(own) else []
        names = names or ([_PREPROCESSOR] if path.name in (_PROCESSOR, _MODEL) else [])
    else:
        if not path.is_dir() and (
            path.suffix == ".json" or len(path.parts) > 2 or path.is_absolute()
        ):
            raise ConfigError("no such file or folder")
        read = partial(_local, path) if path.is_dir() else partial(_hub, os.fspath(source))
        names = [_PROCESSOR, _PREPROCESSOR, _MODEL]
    for name in names:
        table = read(name)
        if settings := _timm_settings(table):
            return Found(settings, is_timm=True)
        if name != _MODEL and (settings := _image_settings(table)):
            is_named = "image_processor_type" in settings or "feature_extractor_type" in settings
            return Found(settings, model_type=None if is_named else read(_MODEL).get("model_type"))
    raise ConfigError(
        f"no image settings were found in a {_PREPROCESSOR}, {_PROCESSOR} or timm {_MODEL}"
    )


def _image_settings(table: Table) -> Table:
    if isinstance(nested := table.get("image_processor"), dict):
        return nested
    marks = ("image_processor_type", "feature_extractor_type", "do_resize", "image_mean", "size")
    return table if any(mark in table for mark in marks) else {}


def _timm_settings(table: Table) -> Table:
    settings = table.get("pretrained_cfg", table)
    return settings if isinstance(settings, dict) and "input_size" in settings else {}


def _local(folder: Path, name: str) -> Table:
    try:
        table = json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {name} as JSON: {error}") from None
    return table if isinstance(table, dict) else {}


def _hub(model: str, name: str) -> Table:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ConfigError(
            "no such file or folder; to fetch a model by name, install vispipe's extra [hub]"
        ) from None
    try:
        path = Path(hf_hub_download(model, name))
    except errors.EntryNotFoundError:
        return {}
    except Exception as error:  # its HTTP client's errors vary between versions
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"no such file or folder, and the Hugging Face Hub says: {cause}"
        ) from None
    return _local(path.parent, path.name)
