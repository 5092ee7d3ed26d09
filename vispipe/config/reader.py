"""Reads a config and checks its form. What the stages mean is checked when it becomes a Plan."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vispipe import stages
from vispipe.base import dtypes, resources, tensor_files
from vispipe.base.errors import ConfigError, InputError, quoted, shape_text, unknown
from vispipe.base.schema import bind, convert, located, parameters, squash
from vispipe.config import bounds
from vispipe.config.model import (
    ALPHAS,
    ORIENTATIONS,
    Config,
    DeclaredTensor,
    Input,
    Output,
    StageCall,
)
from vispipe.expr.graph import BATCH
from vispipe.stages import sampling
from vispipe.stages.registry import MAX_INTEGER, check_keys, literal

VERSION = 1
MAX_RANK = 6
MAX_STAGES = 128
MAX_TENSORS = 1024
_SAMPLING_KEYS = {key for rule in sampling.RULES.values() for key in parameters(rule)}
_VIDEO_KEYS = {*_SAMPLING_KEYS, "sampling", "assumed_fps", "max_clip_pixels", "hdr"}
# These say how an image becomes 8-bit RGB. Each has what does its work on samples that are kept.
_KEYS_OF_RGB = {
    "alpha": "alpha is a band then, which 'bands' can leave out",
    "range": "use the stages `clip` and `normalize`",
    "grey": "grey is one band then, which bands = [0, 0, 0] repeats",
}
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def load(source: ConfigSource, name: str = "config") -> Config:
    """Read a config from a preset's name, a path, or a mapping, which errors call `name`."""
    if isinstance(source, Mapping):
        folder = Path()
        table = source
    elif isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        folder, table = read_table(source)
    else:
        raise ConfigError(f"a config is a preset's name, a path or a mapping, not {quoted(source)}")
    with located(name):
        bounds.check_table(table)
        return _config(name, folder, **bind(_config, table))


def read_table(source: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]]:
    """Return the folder of a preset or a file, and its content, unchecked."""
    path = _find(source)
    with located(os.fsdecode(source)):
        return path.parent, _read(path)


def load_standalone(name: str) -> Config:
    """Read a config that must need nothing but its input files."""
    config = load(name)
    for key, tensor in config.tensors.items():
        if tensor.value is None:
            raise ConfigError(
                f"{name}: tensor {quoted(key)} has no 'file' or 'values', "
                "and only Python can pass one"
            )
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        text = bounds.read_text(path)
    except UnicodeDecodeError:
        raise ConfigError("not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise ConfigError(getattr(error, "strerror", error)) from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(_syntax_message(error, text)) from None
    except RecursionError:
        raise ConfigError(bounds.TOO_DEEP) from None
    except ValueError:  # Python refuses to read more than 4,300 digits
        raise ConfigError(bounds.TOO_LARGE) from None


def _syntax_message(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Return the parser's message, and the text at which it stopped."""
    message = f"not valid TOML: {error}"
    position = re.search(r"at line (\d+), column (\d+)\)$", str(error))
    if position is None:
        return message
    line = text.split("\n")[int(position[1]) - 1]
    rest = line[int(position[2]) - 1 :][:40]
    # Quoting shows what an editor hides, such as a no-break space.
    return f"{message}: {rest!r}" if rest else message


def _find(source: str | os.PathLike[str]) -> Path:
    """Return the path of the preset with this name, or else the source as a path."""
    presets = resources.presets()
    path = Path(os.fsdecode(source))
    if isinstance(source, str) and source.lower() in presets:
        return presets[source.lower()]
    is_file = os.path.exists(path) and not os.path.isdir(path)  # or a pipe
    if len(path.parts) == 1 and not path.suffix and not is_file:
        raise unknown("preset", os.fsdecode(source), presets)
    return path


def _config(
    name: str,
    folder: Path,
    *,
    version: int = VERSION,
    stages: list[object],
    input: Any = None,
    tensors: dict[str, Any] | None = None,
    output: Any = None,
) -> Config:
    """A vispipe config.

    `version` is the format's. `stages` run in order, geometry first. `tensors` declares operands
    by name.
    """
    if version != VERSION:
        raise ConfigError(
            f"version {quoted(version)} is not known; this vispipe reads version {VERSION}"
        )
    if len(tensors or {}) > MAX_TENSORS:
        raise ConfigError(f"it has more than {MAX_TENSORS:,} tensors")
    with located("[input]"):
        policy = _input({} if input is None else input)
    with located("[output]"):
        result = Output(**bind(Output, {} if output is None else output))
        with located("key 'dtype'"):
            dtypes.parse(result.dtype)
        if result.name == "__metadata__":
            raise ConfigError("key 'name': safetensors reserves '__metadata__'")
        for key, spec in result.extra.items():
            if isinstance(spec, dict) and "stages" in spec:
                with located(f"extra {quoted(key)}"):
                    result.extra[key] = _branch(key, spec)
    declared = {}
    for key, table in (tensors or {}).items():
        with located(f"tensor {quoted(key)}"):
            declared[_name(key)] = _tensor(folder, **bind(_tensor, table))
    return Config(name, policy, declared, stage_calls(stages), result)


def _branch(name: str, table: dict[str, Any]) -> dict[str, Any]:
    """Return the table of an extra output that has stages, with the keys that those imply."""
    implied = {"kind": "pixels", "of": name}
    for key, word in implied.items():
        given = table.get(key)
        is_implied = isinstance(given, str) and given == word
        if given is not None and not is_implied:
            raise ConfigError(f"{key} = {quoted(given)} cannot be combined with the key 'stages'")
    return table | implied


def stage_calls(tables: Any) -> list[StageCall]:
    """Read a list of stages."""
    tables = convert(tables, list[object])
    if len(tables) > MAX_STAGES:
        raise ConfigError(f"it has {len(tables)} stages; the limit is {MAX_STAGES}")
    return [_call(number, table) for number, table in enumerate(tables, 1)]


def _name(name: str) -> str:
    if name == "x":
        raise ConfigError("the name 'x' is taken by the current value")
    return name


def _check_axes(axes: tuple[str, ...]) -> None:
    if len(set(axes)) < len(axes) or not all(axis.isidentifier() for axis in axes):
        raise ConfigError("key 'axes': expected distinct names of letters, digits and underscores")
    if BATCH in axes[1:]:
        raise ConfigError("key 'axes': 'batch' must come first")
    if len(set(axes) - {BATCH}) > MAX_RANK:
        raise ConfigError(f"key 'axes': at most {MAX_RANK} axes are supported")


def _input(table: Any) -> Input:
    given = bind(Input, table)
    policy = Input(**given)
    if policy.kind == "tensor":
        if policy.axes is None:
            raise ConfigError("key 'axes' is required with kind = \"tensor\"")
        _check_axes(policy.axes)
        if extra := sorted(set(given) - {"kind", "axes"}):
            raise ConfigError(f"key {extra[0]!r} applies to images, not tensors")
    elif policy.axes is not None:
        raise ConfigError("key 'axes' needs kind = \"tensor\"")
    if policy.kind == "video":
        _check_sampling(policy.sampling, _SAMPLING_KEYS.intersection(given))
    elif extra := sorted(_VIDEO_KEYS.intersection(given)):
        raise ConfigError(f'key {extra[0]!r} needs kind = "video"')
    if policy.max_pixels > MAX_INTEGER:
        raise ConfigError(f"key 'max_pixels': expected int <= {MAX_INTEGER}")
    if policy.range is not None and policy.range[0] >= policy.range[1]:
        raise ConfigError("key 'range': expected black and then a greater white, such as [0, 4095]")
    with located("key 'orientation'"):
        orientation = _word(policy.orientation, ORIENTATIONS, "true, false")
    with located("key 'alpha'"):
        alpha = _word(policy.alpha, ALPHAS, "a colour such as [255, 255, 255]")
    policy = replace(policy, orientation=orientation, alpha=alpha)
    _check_samples(policy)
    return policy


def _check_samples(policy: Input) -> None:
    if policy.samples != "keep":
        if policy.bands is not None:
            raise ConfigError("key 'bands' needs samples = \"keep\"")
        return
    if policy.kind == "video":
        raise ConfigError('samples = "keep" works on images, not on kind = "video"')
    for key, instead in _KEYS_OF_RGB.items():
        if getattr(policy, key) != getattr(Input, key):
            raise ConfigError(f'key {key!r} cannot be combined with samples = "keep"; {instead}')


def _word(value: Any, words: tuple[str, ...], otherwise: str) -> Any:
    """Return a word in its usual spelling, and a value of any other type as it is."""
    if not isinstance(value, str):
        return value
    for word in words:
        if squash(word) == squash(value):
            return word
    raise ConfigError(f"expected {otherwise}, or one of {', '.join(words)}; got {quoted(value)}")


def _check_sampling(rule: str, given: set[str]) -> None:
    check_keys(f"sampling rule {rule!r}", sampling.RULES[rule], given)
    if {"frames", "fps"} <= given:
        raise ConfigError("give the key 'frames' or the key 'fps', not both")


def _tensor(
    folder: Path,
    *,
    axes: tuple[str, ...],
    dtype: str | None = None,
    values: Any = None,
    file: Any = None,
    key: str | None = None,
) -> DeclaredTensor:
    """An operand that is stored or, with neither values nor a file, passed with each call.

    `axes` names its axes in order. `dtype` is the type that it is cast to. `values` are nested
    lists. `file` is a .npy or .safetensors file, relative to the config. `key` picks one of the
    file's tensors.
    """
    _check_axes(axes)
    with located("key 'dtype'"):
        declared = None if dtype is None else dtypes.parse(dtype)
    if key is not None and file is None:
        raise ConfigError("key 'key' names a tensor in a 'file'")
    if file is None and values is None:
        return DeclaredTensor(axes, declared, None)
    if file is not None and values is not None:
        raise ConfigError("give the key 'file' or the key 'values', not both")
    if BATCH in axes:
        raise ConfigError("a tensor with a 'batch' axis is passed with each call, not stored")
    if file is None:
        with located("key 'values'"):
            value = literal(values)
    else:
        with located("key 'file'"):
            path = folder / (
                os.fsdecode(file) if isinstance(file, os.PathLike) else convert(file, str)
            )
        try:
            value = tensor_files.read(path, key, declared)
        except InputError as error:
            raise ConfigError(f"{path}: {error}") from None
    if value.ndim != len(axes):
        raise ConfigError(f"shape {shape_text(value.shape)} does not suit axes {shape_text(axes)}")
    if declared is not None:
        is_integer = declared != dtypes.BOOL and not dtypes.is_float(declared)
        if is_integer and not dtypes.fits(value, declared):
            raise ConfigError(f"its values do not fit {dtypes.NAMES[declared]}")
        value = dtypes.cast(value, declared)
    return DeclaredTensor(axes, value.dtype, np.asarray(value, order="C"))


def _call(number: int, table: Any) -> StageCall:
    """Read the table of the stage with this number, which counts from 1."""
    with located(f"stage {number}"):
        if not isinstance(table, Mapping) or not isinstance(table.get("op"), str):
            raise ConfigError('expected a table with an op, such as { op = "relu" }')
        stage = stages.find(table["op"])
    label = f"stage {number} ({stage.name})"
    with located(label):
        arguments = bind(stage.function, table, also=("op", "from", "save"))
        with located("key 'from'"):
            start = convert(table.get("from"), str | None)
        with located("key 'save'"):
            save = convert(table.get("save"), str | None)
            if save is not None:
                save = _name(save)
            return StageCall(label, stage, arguments, start, save)
