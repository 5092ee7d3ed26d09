"""A digest of what a config means. Stored jobs hold it, so it must be the same in every release.

Keys at their defaults are left out, so that a new optional key changes no fingerprint.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from vispipe.base import dtypes
from vispipe.base.schema import parameters, squash
from vispipe.config import extras
from vispipe.config.model import Config, DeclaredTensor, Input, Output, StageCall
from vispipe.plan.rules import branches_of

_EXACT_IN_F32 = 1 << 24


def fingerprint(config: Config) -> str:
    """Return a digest of a config that ignores its path, comments, key order and spelling."""
    meaning = {
        "input": _keys(Input, vars(config.input)),
        "tensors": {name: _tensor(tensor) for name, tensor in config.tensors.items()},
        "stages": [_stage(call) for call in config.calls],
        "output": _output(config),
    }
    return hashlib.sha256(_text(meaning).encode()).hexdigest()


def _stage(call: StageCall) -> dict[str, Any]:
    keys = _keys(call.stage.function, call.arguments)
    return {"op": call.stage.name, "from": call.start, "save": call.save, "keys": keys}


def _output(config: Config) -> dict[str, Any]:
    keys = _keys(Output, vars(config.output))
    is_transposed = any(call.stage.name == "transpose" for call in config.calls)
    if keys.get("layout") == "chw" and config.input.kind != "tensor" and not is_transposed:
        del keys["layout"]
    del keys["extra"]
    for key in ("mask_fill", "mask_filter"):  # nothing that is stored was made with masks
        keys.pop(key, None)
    if config.output.extra:
        keys["extra"] = {name: _extra(config, name) for name in config.output.extra}
    return keys


def _extra(config: Config, name: str) -> Any:
    """Return an extra output's stages, or its kind with any options."""
    if branch := branches_of(config).get(name):
        return [_stage(call) for call in branch.calls]
    extra = extras.parse(config.output.extra[name], config.input.kind == "video")
    dtype = None if extra.dtype is None else dtypes.NAMES[extra.dtype]
    common = {"of": extra.of, "take": extra.take, "dtype": dtype, "nested": extra.nested}
    options = _keys(extras.table, common) | dict(extra.keys)
    return {"kind": extra.name, **options} if options else extra.name


def _tensor(tensor: DeclaredTensor) -> dict[str, Any]:
    meaning: dict[str, Any] = {"axes": tensor.axes}
    if tensor.dtype is not None:
        meaning["dtype"] = dtypes.NAMES[tensor.dtype]
    if tensor.value is not None:
        meaning["shape"] = tensor.value.shape
        meaning["values"] = hashlib.sha256(tensor.value.tobytes()).hexdigest()
    return meaning


def _keys(schema: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that differ from their defaults, each in its one spelling."""
    changed = {}
    for key, parameter in parameters(schema).items():
        if arguments.get(parameter.name) is not None:
            value = _plain(arguments[parameter.name])
            if key in _SPELLINGS:
                value = _SPELLINGS[key](value)
            if _text(value) != _text(_plain(parameter.default)):  # not ==, for which -0.0 is 0
                changed[key] = value
    return changed


def _plain(value: Any) -> Any:
    """Return a value as JSON's types, with 255.0 as 255."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_IN_F32:
        return value if repr(value) == "-0.0" else int(value)
    return value


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _one_if_equal(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _type_name(word: str) -> str:
    return dtypes.NAMES[dtypes.parse(word)]


# The keys that have several spellings for one meaning.
_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    "size": _one_if_equal,
    "fill": _one_if_equal,
    "canvases": lambda sizes: [_one_if_equal(size) for size in sizes],
    "to": _type_name,
    "dtype": _type_name,
    "rule": squash,
    "over": lambda axes: sorted([axes] if isinstance(axes, str) else axes),
    "alpha": lambda value: value.lower() if isinstance(value, str) else value,
}
