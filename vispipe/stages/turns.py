"""Geometry stages that turn and mirror the image."""

from typing import Annotated, Literal

import msgspec

from vispipe.geometry.views import FLIP_COLUMNS, FLIP_ROWS, SWAP, View
from vispipe.stages.registry import StageKind, stage

Degrees = Annotated[int, msgspec.Meta(ge=-360, le=360, multiple_of=90)]
_TURNS = {0: 0, 90: FLIP_COLUMNS | SWAP, 180: FLIP_ROWS | FLIP_COLUMNS, 270: FLIP_ROWS | SWAP}


@stage(StageKind.GEOMETRY, "rotate")
def turn(view: View, *, degrees: Degrees) -> View:
    """Turn the image anticlockwise by a multiple of 90 `degrees`, or clockwise if negative."""
    return view.turned(_TURNS[degrees % 360])


@stage(StageKind.GEOMETRY)
def flip(view: View, *, direction: Literal["horizontal", "vertical"] = "horizontal") -> View:
    """Mirror the image: `"horizontal"` exchanges left and right, `"vertical"` top and bottom."""
    return view.turned(FLIP_COLUMNS if direction == "horizontal" else FLIP_ROWS)
