"""Finds a JPEG's frame header and orientation, through the probe's native parser."""

from typing import NamedTuple

from vispipe.base import _native


class Frame(NamedTuple):
    height: int
    width: int
    sampling: bytes  # for each component, its blocks across an MCU << 4, and those down it


def frame_and_turn(data: bytes, oriented: bool) -> tuple[Frame, int] | None:
    """Return the stored frame and the orientation, or None to leave the file to Pillow."""
    if found := _native.jpeg_frame(data, oriented):
        height, width, sampling, turn = found
        return Frame(height, width, sampling.to_bytes(3, "little").rstrip(b"\0")), turn
    return None
