"""Size rules that depend on how many frames are taken of a clip. An image is one frame."""

import math

from vispipe.base.errors import InputError
from vispipe.geometry.views import Pair
from vispipe.stages import areas
from vispipe.stages.sizes import up

_ABOVE_LEAST = 1.05  # a cap leaves a frame this many times `min_pixels`


def clip_range(
    height: int,
    width: int,
    frames: int,
    *,
    min_pixels: int,
    max_pixels: int,
    multiple: int,
    max_aspect: float = math.inf,
    frame_multiple: int = 1,
    cap_pixels: int | None = None,
) -> Pair:
    """As `pixel-range` with `thin = "truncate"`, for the pixels of all frames together (Qwen3-VL).

    Their number is raised to a `frame_multiple`, and a clip with fewer fails. `cap_pixels` is the
    most for one frame.
    """
    if frames < frame_multiple:
        raise InputError(f"it has {frames} frame(s), and the size rule needs {frame_multiple}")
    if cap_pixels:
        share = min(cap_pixels, max_pixels // frames)
        max_pixels = max(share, int(min_pixels * _ABOVE_LEAST)) * frames
    frames = up(frames, frame_multiple)
    return areas.in_range(
        height, width, frames, min_pixels, max_pixels, multiple, max_aspect, "truncate"
    )


def shared_range(
    height: int,
    width: int,
    frames: int,
    *,
    min_pixels: int,
    max_pixels: int,
    multiple: int,
    max_aspect: float = math.inf,
    cap_pixels: int,
) -> Pair:
    """As `pixel-range`, where a frame gets at most its share of `cap_pixels` (Qwen2-VL's cap)."""
    most = max(min(max_pixels, cap_pixels // frames), int(min_pixels * _ABOVE_LEAST))
    return areas.in_range(height, width, 1, min_pixels, most, multiple, max_aspect, None)
