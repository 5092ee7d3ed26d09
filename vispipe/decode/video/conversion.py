"""Turns a frame from PyAV into an input like any image: upright, in SDR, and of its clip's size."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.errors import InputError
from vispipe.decode.video import demux, tone_map
from vispipe.inputs import orientation, planes
from vispipe.inputs.items import Content
from vispipe.inputs.planes import Planes

# FFmpeg's names and numbers. A matrix that is not stated, which is 2, means BT.601.
_PLANAR = ("yuv420p", "yuvj420p")
_MATRICES = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601", 9: "bt2020"}
_FULL_RANGE = 2
_ORIENTATIONS = {steps: number for number, steps in orientation.TURNS.items()}


class Colours(NamedTuple):
    """The arguments of `Planes` that say what its samples mean."""

    matrix: str
    range: str


class Conversion(NamedTuple):
    """What is done to every frame of one clip."""

    size: tuple[int, int]  # the height and width of its first frame, as stored
    turn: int  # the EXIF orientation that makes its frames upright
    maps_tones: bool
    # torchcodec converts an interlaced frame as a progressive one, and has a scaler of its own.
    as_torchcodec: bool = False

    def apply(self, frame: Any) -> Content:
        """Return a frame's planes in place, or else its upright RGB, u8 [rows, columns, 3]."""
        if (frame.height, frame.width) != self.size:
            if self.as_torchcodec:
                raise InputError("its frames change size, and decoders scale them differently")
            height, width = self.size
            frame = frame.reformat(width, height, interpolation="BICUBIC", threads=1)
        if colours := self.colours_of(frame):
            parts = tuple(
                np.ndarray((plane.height, plane.width), np.uint8, plane, 0, (plane.line_size, 1))
                for plane in frame.planes
            )
            return planes.turned(Planes(parts, "i420", **colours._asdict()), self.turn)
        if self._is_mapped(frame):
            signal = frame.to_ndarray(format="rgb48le", threads=1)
            rgb = tone_map.to_srgb(signal, frame.color_trc, frame.color_primaries)
        else:
            rgb = frame.to_ndarray(format="rgb24", threads=1)
        return orientation.upright(rgb, self.turn)

    def colours_of(self, frame: Any) -> Colours | None:
        """Return what a frame's planes mean, if the formula of `Planes` gives the right RGB."""
        name = frame.format.name
        matrix = _MATRICES.get(frame.colorspace)
        if name not in _PLANAR or not matrix or self._is_mapped(frame):
            return None
        # For these, FFmpeg interpolates the chroma.
        if frame.height % 2 or (frame.interlaced_frame and not self.as_torchcodec):
            return None
        is_full = frame.color_range == _FULL_RANGE or name == "yuvj420p"
        return Colours(matrix, "full" if is_full else "limited")

    def _is_mapped(self, frame: Any) -> bool:
        return self.maps_tones and frame.color_trc in (tone_map.PQ, tone_map.HLG)


def orientation_of(frame: Any) -> int:
    """Return the EXIF orientation that is nearest to a frame's display matrix.

    The matrix takes a pixel at (x, y) to (a x + c y, b x + d y). One that flattens the picture
    says nothing.
    """
    # `frame.side_data` would tie the frame into a cycle, and keep its pixels until a collection.
    side_data = demux.pyav().sidedata.sidedata.SideDataContainer(frame)
    if (matrix := side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    if a * d == b * c:
        return 1
    swaps = abs(b) / math.hypot(b, d) > abs(a) / math.hypot(a, c)
    if swaps:
        return _ORIENTATIONS[True, b < 0, c < 0]
    return _ORIENTATIONS[False, d < 0, a < 0]
