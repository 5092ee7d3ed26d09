"""Reads the boxes or the matrices with which a caller takes regions of interest of each input."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import BOOL, F32, F64, NAMES, Array
from vispipe.base.errors import InputError, attempt, shape_text
from vispipe.base.table import Rois
from vispipe.inputs import arrays
from vispipe.inputs.series import Series, check_count, series_of

MAX_ROIS = 1 << 16  # of one image
_SHAPES: dict[str, list[tuple[int, ...]]] = {"boxes": [(4,)], "transforms": [(2, 3), (3, 3)]}


class RoiArgument(NamedTuple):
    """A caller's `boxes` or `transforms`."""

    name: str
    given: Any

    def of_one(self) -> Rois:
        return attempt(_read, self.name, self.given)

    def of_batch(self, count: int) -> list[Rois]:
        """Return the ROIs of each of `count` inputs. A lone input's need no list around them."""
        entries = self._entries()
        if self.name == "boxes" and _is_stack_of_boxes(entries, count):
            return list(entries.astype(F64))
        if not (isinstance(entries, list | tuple) or arrays.is_array(entries)):
            entries = map(_kept, entries)
        entries = list(entries)
        if count == 1 and len(entries) != 1:
            return [attempt(_read, self.name, entries)]
        check_count(self.name, len(entries), count)
        return [attempt(_read, self.name, entry) for entry in entries]

    def of_stream(self) -> Series[Rois]:
        given = self.given if callable(self.given) else self._entries()
        return series_of(self.name, given, partial(attempt, _read, self.name))

    def _entries(self) -> Any:
        given = self.given
        if isinstance(error := attempt(_check_format, given), InputError):
            raise error.named(self.name)
        if arrays.on_device(given):
            given = arrays.to_host(given)  # one download serves all
        if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
            raise InputError(f"expected one entry for each image, not {_kind(given)}", self.name)
        return given


def _is_stack_of_boxes(entries: Any, count: int) -> bool:
    """Return whether these are valid boxes [count, n, 4], which need not be read one by one."""
    if type(entries) is not np.ndarray or entries.ndim != 3 or entries.dtype not in (F32, F64):
        return False
    images, boxes, numbers = entries.shape
    return bool(images == count and boxes <= MAX_ROIS and numbers == 4)


def _kept(entry: Any) -> Any:
    """Return a copy of an iterator's entry, since it may refill the same one for the next."""
    if arrays.is_torch(entry):
        return entry.clone()  # this keeps the format of torchvision's boxes
    if isinstance(entry, list | tuple):
        return list(map(_kept, entry))
    return entry.copy() if arrays.is_array(entry) and hasattr(entry, "copy") else entry


def _read(name: str, entry: Any) -> Array:
    """Return a copy of one image's entry: boxes f64 [n, 4], or matrices f64 [n, 3, 3].

    The entry may be None for no ROI, or a lone one with no list around it.
    """
    shapes = _SHAPES[name]
    _check_format(entry)
    try:
        numbers = _numbers([] if entry is None else entry)
    except InputError as error:
        raise InputError(f"its {name} cannot be read: {error.cause}") from None
    if numbers.shape in shapes or numbers.shape == (0,):
        roi_shape = numbers.shape if numbers.size else shapes[0]
        numbers = numbers.reshape(-1, *roi_shape)
    if numbers.shape[1:] not in shapes or numbers.dtype == BOOL:
        expected = " or ".join(shape_text(("n", *shape)) for shape in shapes)
        raise InputError(f"its {name} are {_kind(numbers)}, and not numbers in {expected}")
    if len(numbers) > MAX_ROIS:
        raise InputError(f"it has {len(numbers):,} {name}; the limit is {MAX_ROIS:,}")
    if numbers.shape[1] == 2:  # affine matrices
        last_rows = np.tile([0, 0, 1], (len(numbers), 1, 1))
        return np.concatenate([numbers.astype(F64), last_rows], axis=1)
    return numbers.astype(F64)


def _numbers(entry: Any) -> Array:
    """Return an array, or nested lists of numbers and arrays, on the host."""
    first = entry
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if first is not entry and arrays.is_array(first):  # NumPy downloads nothing by itself
        entry = list(map(_numbers, entry))
    try:
        return arrays.to_host(entry)
    except (TypeError, RuntimeError) as error:  # from a library whose array is among numbers
        raise InputError(str(error)) from None


def _check_format(boxes: Any) -> None:
    """Refuse torchvision's boxes if they say that they are not corners."""
    box_format = getattr(boxes, "format", None)
    name = getattr(box_format, "name", "XYXY")
    if name != "XYXY":
        raise InputError(f"the boxes are {name}; convert them to XYXY")


def _kind(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.dtype in NAMES:
        return f"{NAMES[value.dtype]} {shape_text(value.shape)}"
    return type(value).__name__
