"""The stages, bounds and configs that the statistics lead to."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from vispipe.base import resources, tensor_files
from vispipe.base.dtypes import F32, F64, cast
from vispipe.config.reader import VERSION
from vispipe.config.text import to_toml
from vispipe.expr.graph import CHANNEL
from vispipe.tools.statistics.passes import Statistics
from vispipe.tools.statistics.point import WHOLE

_BOUNDS = {"min": "lower_bound", "max": "upper_bound"}


def normalize_stage(stats: Statistics) -> dict[str, Any] | None:
    """Return the stage that gives a mean of 0 and a deviation of 1, or None if f32 cannot."""
    point = stats.point
    replaced = point.replaces
    divisor = 255 if point.is_pixels else 1
    mean, std = cast(np.where(stats.count > 0, [stats.mean, stats.std], 0) / divisor, F32)
    if not (np.isfinite(mean).all() and np.isfinite(std).all()):
        return None
    stage: dict[str, Any] = {"op": "normalize", "divisor": divisor}
    for key, values in [("mean", mean), ("std", np.where(std > 0, std, 1))]:
        numbers = [float(str(value)) for value in values]  # the fewest digits that give this f32
        stage[key] = numbers[0] if point.axis == WHOLE else numbers
    if point.axis not in (WHOLE, CHANNEL):
        stage["axis"] = point.axis
    wiring = {"from": replaced.start, "save": replaced.save} if replaced else {}
    return stage | {key: name for key, name in wiring.items() if name}


def notes(stats: Statistics) -> list[str]:
    """Return what the user should know before relying on the figures."""
    axis = stats.point.axis
    lengths = stats.lengths
    nan, infinite = int(stats.nan.sum()), int(stats.infinite.sum())
    remarks = []
    if nan or infinite:
        remarks.append(f"{nan:,} NaN and {infinite:,} infinite values are left out")
    if len(lengths) > 1:
        remarks.append(
            f"{axis!r} has lengths from {min(lengths):,} to {max(lengths):,}; the stage and the "
            "bounds fit only the longest, unless the config gives all inputs one size"
        )
    for is_odd, remark in [
        (stats.count == 0, "no finite value, so the stage and the bounds change nothing"),
        (stats.std == 0, "only one value, so the stage only subtracts it"),
    ]:
        if count := int(is_odd.sum()):
            if axis != WHOLE:
                remark += f" at {count:,} of {len(is_odd):,} places along {axis!r}"
            remarks.append(f"there is {remark}")
    if normalize_stage(stats) is None:
        remarks.append("the values are too large for `normalize`, which works in f32")
    elif ((np.spacing(cast(abs(stats.mean), F32)) > stats.std / 50) & (stats.std > 0)).any():
        remarks.append(
            "the spread is so small beside the mean that `normalize`, which works in f32, "
            "will be coarse; subtract an offset from the data first"
        )
    return remarks


def bounds_file(stats: Statistics) -> bytes:
    """Return the lowest and the highest of the percentiles, as safetensors."""
    tensors = {}
    for name, pick, unbounded in zip(_BOUNDS.values(), (min, max), (-np.inf, np.inf), strict=True):
        values = np.where(stats.count > 0, stats.percentiles[pick(stats.percentiles)], unbounded)
        values = values.astype(F64 if stats.dtype == F64 else F32)
        tensors[name] = values.reshape(()) if stats.point.axis == WHOLE else values
    return b"".join(tensor_files.encode_safetensors(dict(sorted(tensors.items()))))


def clipping(stats: Statistics, file: str) -> dict[str, Any]:
    """Return the `stage` and the `tensors` that apply a bounds file."""
    axes = [] if stats.point.axis == WHOLE else [stats.point.axis]
    stage = {"op": "clip", **_BOUNDS}
    tensors = {name: {"axes": axes, "file": file, "key": name} for name in _BOUNDS.values()}
    replaced = stats.point.replaces
    if replaced and replaced.start:
        stage |= {"from": replaced.start, "save": replaced.start}
    return {"stage": stage, "tensors": tensors}


def normalizing_config(
    stats: Statistics, stage: dict[str, Any], folder: Path, origin: Path, table: dict[str, Any]
) -> str:
    """Return a config's `table`, which was read in `origin`, with the stage, for `folder`."""
    point = stats.point
    stop = point.after + 1 if point.replaces else point.after
    table["stages"][point.after : stop] = [stage]
    for tensor in table.get("tensors", {}).values():
        if "file" in tensor and not os.path.isabs(tensor["file"]):
            file = origin / tensor["file"]
            tensor["file"] = str(file) if origin == resources.CONFIGS else path_from(folder, file)
    return to_toml({"version": VERSION} | table)


def path_from(folder: Path, file: Path) -> str:
    return Path(os.path.relpath(os.path.realpath(file), os.path.realpath(folder))).as_posix()
