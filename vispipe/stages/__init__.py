"""All that a stage means. Importing this package registers every stage."""

from vispipe.stages import (
    borders,
    geometry,
    layout,
    pointwise,
    reductions,
    tiles,
    turns,
    values,
    warps,
)
from vispipe.stages.registry import STAGES, Checked, Scope, Stage, StageKind, find

__all__ = [
    "STAGES",
    "Checked",
    "Scope",
    "Stage",
    "StageKind",
    "borders",
    "find",
    "geometry",
    "layout",
    "pointwise",
    "reductions",
    "tiles",
    "turns",
    "values",
    "warps",
]
