"""Finds a model's preprocessing settings: in a file, in a folder, or on the Hugging Face Hub."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError, quoted
from vispipe.base.schema import convert, located
from vispipe.importers.huggingface import multimodal

_log = logging.getLogger("vispipe")
_PROCESSOR = "processor_config.json"
_PREPROCESSOR = "preprocessor_config.json"
_VIDEO_PREPROCESSOR = "video_preprocessor_config.json"
_MODEL = "config.json"
_NAMING = ("image_processor_type", "feature_extractor_type")
_VIDEO_NAMING = ("video_processor_type",)
_IMAGE_MARKS = (*_NAMING, "do_resize", "image_mean", "size")
# A config.json with 22,000 labels has about 2 MB.
MAX_SETTINGS_BYTES = 32 << 20
JsonObject = dict[str, Any]
Reader = Callable[[str], JsonObject | None]  # from a file's name to its content, if it exists


class LoadedSettings(NamedTuple):
    """The preprocessing settings that have been loaded from a source."""

    source: str  # what a user would give the reference library to load these settings
    settings: JsonObject
    model: JsonObject  # its config.json, if the settings are timm's or do not name their processor
    is_timm: bool = False
    options: Mapping[str, Any] = {}  # those of the settings that a multimodal processor adds


def find(
    source: str, revision: str | None = None, subfolder: str | None = None, kind: str = "image"
) -> LoadedSettings:
    """Return the settings that transformers or timm would take from a source.

    As in transformers, a revision means nothing to local files.
    """
    if subfolder and os.path.lexists(source):
        source = os.path.join(source, subfolder)
        if not os.path.isdir(source):
            raise ConfigError(f"it has no folder {quoted(subfolder)}")
    path = Path(source)
    in_repository = _for_video if kind == "video" else _in_repository
    if os.path.isdir(source):
        return in_repository(source, partial(_local, path))
    if os.path.lexists(source):
        return _video_file(path) if kind == "video" else _in_file(path)
    return in_repository(source, _hub_reader(source, revision, subfolder))


def model_settings(source: str, revision: str | None = None) -> JsonObject:
    """Return the config.json of a model's folder, or of a model on the Hub."""
    if os.path.isdir(source):
        if (settings := _local(Path(source), _MODEL)) is None:
            raise ConfigError(f"it has no {_MODEL}, so it is not a model's folder")
    elif os.path.lexists(source):
        raise ConfigError(f"it is a file; give the model's folder, which has its {_MODEL}")
    elif (settings := _hub_reader(source, revision, None)(_MODEL)) is None:
        place = f"its revision {quoted(revision)}" if revision else "this name"
        raise ConfigError(f"no such folder, and the Hugging Face Hub has no {_MODEL} for {place}")
    return settings


def _hub_reader(source: str, revision: str | None, subfolder: str | None) -> Reader:
    path = Path(source)
    if path.suffix == ".json" or len(path.parts) > 2 or path.is_absolute():
        raise ConfigError("no such file or folder")
    return partial(_hub, source, revision, subfolder)


def _in_file(path: Path) -> LoadedSettings:
    """Return the settings in one file, or in its folder if only that can be loaded."""
    read = partial(_local, path.parent)
    table = read(path.name) or {}
    is_flat = any(mark in table for mark in _IMAGE_MARKS)
    if path.name == _MODEL or (path.name == _PROCESSOR and (_nested(table) or not is_flat)):
        return _in_repository(str(path.parent), read)  # the libraries read these only in a folder
    if (settings := _nested(table)) is not None:
        return _processor(str(path), settings, read)
    return _processor(str(path), table, read) if is_flat else _timm(str(path), table)


def _in_repository(source: str, read: Reader) -> LoadedSettings:
    """Return the image settings of a folder or of a model on the Hub."""
    read = cache(read)
    settings = _nested(read(_PROCESSOR) or {})
    # transformers puts timm's settings before the preprocessor's in a folder, but not on the Hub.
    is_local_timm = (
        settings is None and os.path.isdir(source) and "pretrained_cfg" in (read(_MODEL) or {})
    )
    if settings is None and not is_local_timm:
        settings = read(_PREPROCESSOR)
    if settings is None:
        return _timm(source, read(_MODEL) or {})
    return _processor(source, settings, read)


def _video_file(path: Path) -> LoadedSettings:
    read = partial(_local, path.parent)
    if path.name in (_MODEL, _PROCESSOR):  # transformers reads these only in a folder
        return _for_video(str(path.parent), read)
    return _processor(str(path), read(path.name) or {}, read, "video")


def _for_video(source: str, read: Reader) -> LoadedSettings:
    read = cache(read)
    settings = _nested(read(_PROCESSOR) or {}, "video_processor")
    for name in _VIDEO_PREPROCESSOR, _PREPROCESSOR:
        if settings is None:
            settings = read(name)
    if settings is None:
        raise ConfigError(
            f"no video settings were found under 'video_processor' in a {_PROCESSOR}, "
            f"in a {_VIDEO_PREPROCESSOR}, or in a {_PREPROCESSOR}"
        )
    return _processor(source, settings, read, "video")


def _nested(table: JsonObject, key: str = "image_processor") -> JsonObject | None:
    """Return the settings that a multimodal processor's file holds for one of its parts."""
    with located(f"key {key!r}"):
        settings: JsonObject | None = convert(table.get(key), JsonObject | None)
    return settings


def _processor(
    source: str, settings: JsonObject, read: Reader, kind: str = "image"
) -> LoadedSettings:
    """Return a processor's settings, with the options that its multimodal one would add."""
    naming = _VIDEO_NAMING if kind == "video" else _NAMING
    is_named = any(settings.get(key) is not None for key in naming)
    model: JsonObject = {}
    if not is_named:
        model = read(_MODEL) or {}
    holder = read(_PROCESSOR) or {}
    name = holder.get("processor_class") or settings.get("processor_class")
    options = multimodal.call_options(str(name), holder, kind)
    return LoadedSettings(source, settings | options, model, options=options)


def _timm(source: str, model: JsonObject) -> LoadedSettings:
    # timm's old files are flat. The config of a transformers model may have an input_size too.
    is_old = "input_size" in model and "model_type" not in model
    settings = model.get("pretrained_cfg", model if is_old else None)
    if not settings or not isinstance(settings, dict):
        raise ConfigError(
            f"no image settings were found in a {_PREPROCESSOR}, under 'image_processor' in a "
            f"{_PROCESSOR}, or in a timm {_MODEL}"
        )
    return LoadedSettings(source, settings, model, is_timm=True)


def _local(folder: Path, name: str) -> JsonObject | None:
    """Return a file's table, or None if there is no such file. A broken link is an error."""
    path = folder / name
    if not os.path.lexists(path):
        return None
    try:
        if (size := path.stat().st_size) > MAX_SETTINGS_BYTES:
            raise ConfigError(f"{name} has {size:,} bytes; the limit is {MAX_SETTINGS_BYTES:,}")
        if not path.is_file():
            raise ConfigError(f"{name} is not a regular file")
        table = json.loads(path.read_bytes())
        json.dumps(table, ensure_ascii=False).encode()  # JSON can spell half a surrogate pair
    except RecursionError:
        raise ConfigError(f"{name} is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {name} as JSON: {error}") from None
    if not isinstance(table, dict):
        raise ConfigError(f"{name} does not hold a JSON object")
    return table


def _hub(model: str, revision: str | None, subfolder: str | None, name: str) -> JsonObject | None:
    """Return the table in a model's file, or None if the model has no such file."""
    try:
        from huggingface_hub import constants, errors, hf_hub_download
    except ImportError:
        raise ConfigError(
            "no such file or folder; to fetch a model by name, install vispipe's extra [hub]"
        ) from None
    name = str(PurePosixPath(subfolder or "", name))
    try:
        path = Path(hf_hub_download(model, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # The client raises this when the Hub gives no answer, but also for a mirror's plain 404.
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", 0) == 404 or _is_known_absent(model, revision, name):
            return None
        if not constants.HF_HUB_OFFLINE:
            raise ConfigError(
                "no such file or folder, and the Hugging Face Hub did not answer for this name, "
                f"nor does its cache say whether there is a {name}; check the name and try again, "
                "or set HF_HUB_OFFLINE=1 to use only the cached files"
            ) from None
        _log.warning("%s: %s is not cached; offline, the model is taken to have none", model, name)
        return None
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # its HTTP client's errors vary between versions
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"no such file or folder, and the Hugging Face Hub says: {cause:.300}"
        ) from None
    return _local(path.parent, path.name)


def _is_known_absent(model: str, revision: str | None, name: str) -> bool:
    """Return whether the cache records that the model lacks a file."""
    import huggingface_hub as hub

    # Only the download of a whole model, by a recent client, leaves a list of its files.
    with suppress(Exception):
        return all(file.path != name for file in hub.get_cached_repo_tree(model, revision=revision))
    return hub.try_to_load_from_cache(model, name, revision=revision) is hub._CACHED_NO_EXIST
