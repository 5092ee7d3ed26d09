"""Takes an array, or a .npy file, for an image as `[input] layout` and `order` describe it."""

import math
from collections.abc import Sequence

import numpy as np

from vispipe.base import tensor_files
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import InputError, shape_text
from vispipe.config.model import Input
from vispipe.decode.samples.stored import File, StoredSamples, span_of, stream_of
from vispipe.inputs.items import UnusableType

NPY = b"\x93NUMPY"
# An array with so few pixels along a side, and so many bands, has its axes the other way round.
_FEW, _MANY = 16, 64


def image_shape(
    shape: tuple[int, ...], is_chw: bool, is_certain: bool = False
) -> tuple[int, int, int]:
    """Return the height, the width and the bands of an array of two or three axes."""
    if len(shape) == 2:
        return shape[0], shape[1], 1
    axes = "bands x rows x columns" if is_chw else "rows x columns x bands"
    if len(shape) != 3:
        raise UnusableType(f"an image array is {axes}, not {shape_text(shape)}")
    outer, middle, bands = shape[::-1] if is_chw else shape
    if outer <= _FEW and min(middle, bands) >= _MANY and not is_certain:
        other = "hwc" if is_chw else "chw"
        raise InputError(
            f"as {axes}, {shape_text(shape)} would be a thin strip of {bands:,} bands; "
            f'it probably needs [input] layout = "{other}"'
        )
    return (middle, outer, bands) if is_chw else (outer, middle, bands)


def bands_last(array: Array, is_chw: bool) -> Array:
    """Return a view [rows, columns, bands] of an array of two or three axes."""
    if array.ndim == 2:
        return array[..., None]
    return array.transpose(1, 2, 0) if is_chw else array


def open_npy(file: File, policy: Input) -> StoredSamples:
    with stream_of(file) as stream:
        start, dtype, shape, order = tensor_files.npy_header(stream)
    is_chw = policy.layout == "chw"
    height, width, bands = image_shape(shape, is_chw)
    is_planar = len(shape) == 3 and is_chw and order == "C"

    def read(wanted: Sequence[int]) -> Array:
        if is_planar and len(wanted) < bands:
            plane_bytes = height * width * dtype.itemsize
            planes = [_values(file, start + n * plane_bytes, dtype, shape[1:]) for n in wanted]
            return bands_last(np.stack([plane.reshape(shape[1:]) for plane in planes]), True)
        return bands_last(_values(file, start, dtype, shape).reshape(shape, order=order), is_chw)

    is_bgr = policy.order == "bgr"
    return StoredSamples(".npy", height, width, bands, dtype, read, 1, is_planar, is_bgr)


def _values(file: File, start: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Return the flat values of an array that lies in a file from `start` on."""
    size = math.prod(shape) * dtype.itemsize
    data = span_of(file, start, start + size)
    if len(data) < size:
        raise InputError("the .npy data is truncated")
    return np.frombuffer(data, dtype)
