"""Writes stages.md from the stages' own signatures and docstrings."""

import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path

from vispipe.base.schema import choices, parameters
from vispipe.stages import STAGES, Stage, StageKind, grids, sampling
from vispipe.stages.geometry import RULES

INTRODUCTION = """\
# Stages

<!-- Written by make_stages.py from the stages' signatures and docstrings. -->

`x` is the value that a stage receives. [Configs](config.md) explains operands, axes, `save` and
`from`, and [the numeric contract](architecture.md#the-numeric-contract) says how values are
rounded. Names ignore letter case, hyphens and underscores, so ONNX's `HardSigmoid` works.

Required keys are bold. `filter` and `match` take the values of `resize`'s, unless
others are listed.
"""
RESIZE = STAGES["resize"].function


def _key(name: str, parameter: inspect.Parameter, function: Callable[..., object]) -> str:
    default = parameter.default
    words = ", ".join(f"`{word}`" for word in choices(parameter.annotation) if word != default)
    is_shared = name in ("filter", "match") and function is not RESIZE
    if is_shared and parameter.annotation == parameters(RESIZE)[name].annotation:
        words = ""
    if default is parameter.empty:
        key, others = f"**`{name}`**", "one of"
    elif default in (None, math.inf):
        key, others = f"`{name}`", "one of"
    else:
        key, others = f"`{name} = {json.dumps(default)}`", "or"
    return f"{key} ({others} {words})" if words else key


def _keys(function: Callable[..., object]) -> str:
    return "; ".join(_key(*item, function) for item in parameters(function).items())


def _section(stage: Stage) -> str:
    keys = _keys(stage.function)
    return f"### `{stage.name}`\n\n{stage.doc}\n" + f"\nKeys: {keys}.\n" * bool(keys)


def _rows(rules: dict[str, Callable[..., object]]) -> str:
    return "|---|---|---|\n" + "".join(
        f"| `{name}` | {_keys(rule)} | {' '.join((rule.__doc__ or '').split())} |\n"
        for name, rule in rules.items()
    )


def page() -> str:
    parts = [INTRODUCTION]
    for kind in StageKind:
        parts.append(f"## {kind.value}\n")
        parts += [_section(stage) for stage in STAGES.values() if stage.kind is kind]
    parts.append(f"## Size rules\n\n| `rule` of `resize` | Keys | New size |\n{_rows(RULES)}")
    parts.append(f"## Grid rules\n\n| `rule` of `grid` | Keys | Canvas |\n{_rows(grids.RULES)}")
    rules = _rows(sampling.RULES)
    parts.append(f"## Sampling rules\n\n| `sampling` of `[input]` | Keys | Frames |\n{rules}")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("stages.md").write_text(page())
