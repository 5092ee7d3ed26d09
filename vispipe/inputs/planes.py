"""A frame in YUV, which is how decoders and cameras give it."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import I64, NAMES, Array
from vispipe.base.errors import InputError, quoted, shape_text
from vispipe.inputs import arrays, orientation
from vispipe.inputs.arrays import DeviceArray, Tensor

# The fields of `Matrix` in kernels/video/planes.cuh, for each matrix and range.
MATRICES = {
    ("bt601", "limited"): (16, 9539, 13075, -3209, -6660, 16525),
    ("bt709", "limited"): (16, 9539, 14686, -1747, -4366, 17305),
    ("bt2020", "limited"): (16, 9539, 13752, -1535, -5328, 17545),
    ("bt601", "full"): (0, 8192, 11485, -2819, -5850, 14516),
    ("bt709", "full"): (0, 8192, 12901, -1534, -3835, 15201),
    ("bt2020", "full"): (0, 8192, 12080, -1348, -4680, 15412),
}
_CHOICES: dict[str, Sequence[object]] = {
    "layout": ("nv12", "nv21", "i420", "yuyv", "uyvy"),
    "matrix": ("bt601", "bt709", "bt2020"),
    "range": ("limited", "full"),
    "bits": (8, 10, 12, 16),
    "match": ("ffmpeg", "opencv"),
}
# The planes that each layout may be given as, in place of one array.
_PLANES = {"nv12": ("Y", "UV"), "nv21": ("Y", "VU"), "i420": ("Y", "U", "V")}
# In the layouts of 4:2:2, which of the two samples of a pixel is its Y.
_PACKED_LUMA = {"yuyv": 0, "uyvy": 1}


class Planes(arrays.Bundle):
    """A frame in YUV, on the host or on a GPU. It is an input wherever an image is.

    `data` is one array of 3/2 rows x columns, or a tuple: (Y, UV) for "nv12", (Y, VU) for "nv21",
    and (Y, U, V) for "i420". For "yuyv" and "uyvy" it is one array of rows x columns x 2, or of
    rows x twice the columns. With more than 8 `bits` the samples are u16. P010 fills the high bits,
    so it has 16. `match` says whose arithmetic makes the RGB: FFmpeg's, or `cv2.cvtColor`'s.
    """

    _turn = 1  # the EXIF orientation that makes it upright

    def __init__(
        self,
        data: Any,
        layout: Literal["nv12", "nv21", "i420", "yuyv", "uyvy"] = "nv12",
        *,
        matrix: Literal["bt601", "bt709", "bt2020"] = "bt601",
        range: Literal["limited", "full"] = "limited",
        bits: int = 8,
        match: Literal["ffmpeg", "opencv"] = "ffmpeg",
    ) -> None:
        self.parts = tuple(data) if isinstance(data, tuple | list) else (data,)
        self.layout = layout
        self.matrix = matrix
        self.range = range
        self.bits = bits
        self.match = match
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                known = ", ".join(map(repr, choices))
                raise InputError(f"expected one of {known}, not {quoted(value)}", name)
        if match == "opencv" and (matrix, range, bits) != ("bt601", "limited", 8):
            raise InputError("OpenCV converts only 8 bits of bt601 in the limited range", "match")
        names = _PLANES.get(layout)
        are_arrays = all(arrays.is_array(part) or type(part) is DeviceArray for part in self.parts)
        if len(self.parts) not in (1, len(names) if names else 1) or not are_arrays:
            others = f", or the arrays ({', '.join(names)})" if names else ""
            raise InputError(f"for {layout} it is one array{others}", "data")
        if len(set(map(arrays.on_device, self.parts))) > 1:
            raise InputError("its planes must all be on the host, or all on a GPU", "data")


def turned(planes: Planes, turn: int) -> Planes:
    """Give a new frame the EXIF orientation that makes it upright."""
    planes._turn = turn
    return planes


def turn_of(planes: Planes) -> int:
    """Return the EXIF orientation that makes a frame upright."""
    return planes._turn


def stored_size(planes: Planes) -> tuple[int, int]:
    """Return a frame's height and width, or raise InputError if its arrays do not fit together."""
    wanted = np.dtype(np.uint8 if planes.bits == 8 else np.uint16)
    first = planes.parts[0]
    for part in planes.parts:
        if part.dtype != wanted:
            cause = f"planes of {planes.bits} bits are {NAMES[wanted]}, not {NAMES[part.dtype]}"
            raise InputError(cause)
    shapes = [tuple(part.shape) for part in planes.parts]
    if planes.layout in _PACKED_LUMA:
        return _packed_size(planes.layout, shapes[0])
    if len(shapes) == 1:
        if len(first.shape) != 2 or first.shape[0] % 3 or first.shape[1] % 2:
            raise InputError(
                "planes in one array are 3/2 rows x columns, of a frame whose sides are even; "
                f"this one is {shape_text(first.shape)}"
            )
        # Where the rows of I420 are padded, libraries disagree about where chroma lies.
        if planes.layout == "i420" and first.strides[0] != first.shape[1] * first.strides[1]:
            raise InputError("I420 in one array must be contiguous; give (Y, U, V) instead")
        return first.shape[0] // 3 * 2, first.shape[1]
    height, width = first.shape if len(first.shape) == 2 else (-1, -1)
    rows, columns = (height + 1) // 2, (width + 1) // 2
    pairs = [(rows, columns, 2), (rows, 2 * columns)]
    allowed = [(rows, columns)] if planes.layout == "i420" else pairs
    if height < 0 or any(shape not in allowed for shape in shapes[1:]):
        given = ", ".join(map(shape_text, shapes))
        raise InputError(f"chroma has half the rows and columns of Y, but the planes are {given}")
    return height, width


def _packed_size(layout: str, shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) == 2 and shape[1] % 4 == 0:
        return shape[0], shape[1] // 2
    if shape[2:] == (2,) and shape[1] % 2 == 0:
        return shape[0], shape[1]
    raise InputError(
        f"{layout} is rows x columns x 2, or rows x twice the columns, of a frame whose width is "
        f"even; this one is {shape_text(shape)}"
    )


def is_like_a_clips(planes: Planes) -> bool:
    """Return whether a frame is 4:2:0, in FFmpeg's arithmetic."""
    return planes.layout not in _PACKED_LUMA and planes.match == "ffmpeg"


def record(planes: Planes, addresses: Sequence[int]) -> list[int]:
    """Return the `Frame` of kernels/video/planes.cuh, for parts that start at these addresses."""
    height, width = stored_size(planes)
    # A plane is its address, its stride between rows, and its stride between columns.
    parts = [(at, *part.strides) for at, part in zip(addresses, planes.parts, strict=True)]
    start, down, right, *_ = y = parts[0]
    after_luma = start + height * down
    chroma_rows = 2
    if planes.layout in _PACKED_LUMA:
        halves = _unpaired(*parts[0])
        luma = _PACKED_LUMA[planes.layout]
        parts = [halves[luma], *_unpaired(*halves[1 - luma])]
        chroma_rows = 1
    elif planes.layout != "i420":
        chroma = _unpaired(*parts[1]) if len(parts) > 1 else _unpaired(after_luma, down, right)
        parts = [y, *(chroma if planes.layout == "nv12" else reversed(chroma))]
    elif len(parts) == 1:
        u_bytes = height * down // 4
        parts = [y, (after_luma, down // 2, right), (after_luma + u_bytes, down // 2, right)]
    y, u, v = parts
    matrix = MATRICES[planes.matrix, planes.range]
    is_opencv = planes.match == "opencv"
    return [height, width, planes.bits - 8, *y, *u, *v, *matrix, chroma_rows, is_opencv]


def _unpaired(address: int, down: int, *steps: int) -> list[tuple[int, ...]]:
    """Return the two planes in an array of pairs, [rows, columns, 2] or [rows, 2 * columns]."""
    right, to_second = steps if len(steps) == 2 else (2 * steps[0], steps[0])
    return [(address, down, right), (address + to_second, down, right)]


def on_host(part: Any) -> Array:
    """Return a part in the host's memory, with the same shape and type, and aligned."""
    array = arrays.to_host(part.owner if isinstance(part, DeviceArray) else part)
    return array if array.flags.aligned else array.copy()


def address_of(part: Tensor) -> int:
    return part.address if isinstance(part, DeviceArray) else int(part.ctypes.data)


def rgb(planes: Planes) -> Array:
    """Return a frame's upright RGB, u8 [rows, columns, 3]. Its parts are on the host."""
    numbers = np.array(record(planes, list(map(address_of, planes.parts))), I64)
    return orientation.upright(_native.planes_to_rgb(numbers), planes._turn)
