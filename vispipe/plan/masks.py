"""The config that takes masks through the geometry of their images.

The nearest filter only moves pixels. So a label travels as the three bytes of a colour, through the
same decoders and kernels as any image, and black, which every border is made of, means no label.
"""

from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import ConfigError
from vispipe.config import reader
from vispipe.config.model import MAX_LABEL, MIN_LABEL, Config, Input, Output, StageCall
from vispipe.stages import StageKind, geometry, layout, warps

MASKS = "masks"
_OFFSET = 1 - MIN_LABEL  # so that no label is black
assert MAX_LABEL + _OFFSET < 1 << 24
# These change only colours.
_LEFT_OUT = (geometry.channel_order, geometry.grayscale, geometry.to_float)


def as_colours(labels: Array) -> Array:
    """Return u8 [height, width, 3] that holds labels [height, width]."""
    codes = np.add(labels, _OFFSET, dtype="<i4", order="C", casting="unsafe")
    return codes.view(np.uint8).reshape(*labels.shape, 4)[..., :3]


def mask_config(config: Config) -> Config:
    """Return the config that makes labels i64 [rows, height, width] of `as_colours`."""
    output = config.output
    if config.input.kind != "image":
        raise ConfigError(f'`masks` works on images, not on kind = "{config.input.kind}"')
    if MASKS in (output.name, *output.extra):
        raise ConfigError(f"`masks` needs the name {MASKS!r}, which one of the outputs has")
    fill = output.mask_fill
    calls = [
        _for_labels(call, output.mask_filter)
        for call in config.calls
        if call.stage.kind is StageKind.GEOMETRY and call.stage.function not in _LEFT_OUT
    ]
    values: list[dict[str, Any]] = [
        {"op": "dot", "axis": "channel", "other": [1, 1 << 8, 1 << 16]},
        {"op": "sub", "other": _OFFSET},
        {"op": "select", "mask": {"lt": MIN_LABEL}, "then": fill},
    ]
    for call in config.calls:
        if call.stage.function is layout.pad:
            values.append({"op": "pad", **call.arguments, "value": fill})
        elif call.stage.function is layout.patches:  # masks stay whole
            values.append({"op": "pad", "value": fill})
    calls += reader.stage_calls(values)
    is_nested = output.nested and all(
        call.stage.function is not layout.patches for call in config.calls
    )
    policy = Input(max_pixels=config.input.max_pixels)
    labels = Output(name=MASKS, dtype="i64", nested=is_nested)
    return Config(config.name, policy, {}, calls, labels, filler=fill)


def _for_labels(call: StageCall, nearest: str) -> StageCall:
    """Return a geometry stage with the nearest filter, and with black for its border."""
    keys = call.stage.keys
    arguments = dict(call.arguments)
    if "fill" in keys:
        arguments["fill"] = 0
    if call.stage.function is warps.warp:
        arguments |= {"filter": "nearest", "stretch": "nearest"}
    elif "filter" in keys:
        given = {key: call.value_of(key) for key in ("filter", "match")}
        arguments |= _nearest(given, nearest)
        if table := arguments.get("overview_size"):
            arguments["overview_size"] = table | _nearest(given | table, nearest)
    return call._replace(arguments=arguments, save=None)


def _nearest(keys: dict[str, Any], nearest: str) -> dict[str, str]:
    """Return the `filter` and the `match` for labels, given an image's."""
    match = geometry.NEAREST_MATCHES.get(keys["match"], keys["match"])
    if keys["filter"].startswith("nearest"):
        nearest = keys["filter"]
    return {"filter": nearest if match == "torchvision" else "nearest", "match": match}
