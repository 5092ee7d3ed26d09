"""Takes the masks that a caller gives beside the images."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from PIL import Image

from vispipe.base.errors import InputError, attempt
from vispipe.inputs import arrays
from vispipe.inputs.columns import Column, is_column
from vispipe.inputs.items import BUFFERS, PATHS, Content, Item, holds_its_items, image_of
from vispipe.inputs.series import Series, check_count, series_of

NAME = "masks"


def mask_of(given: Any, is_borrowed: bool = False) -> Content:
    """Return one mask as a path, bytes, a PIL image or an array on the host, or else its error.

    One that `is_borrowed` from an iterator or a function is copied, since that may change it.
    """
    return attempt(_mask, given, is_borrowed)


def _mask(given: Any, is_borrowed: bool) -> Content:
    if given is None:
        raise InputError("it is None")
    if isinstance(given, Item):
        given = given.content
    if isinstance(given, list) or (
        arrays.is_array(given) and len(getattr(given, "shape", ())) != 1
    ):
        labels = arrays.to_host(given)
        return labels.copy() if is_borrowed else labels
    if is_borrowed and isinstance(given, Image.Image) and not getattr(given, "tile", None):
        return attempt(_copied, given)
    return image_of(given)


def _copied(image: Image.Image) -> Image.Image:
    try:
        return image.copy()
    except (ValueError, AssertionError, OSError):
        raise InputError("the PIL image is closed or damaged") from None


def masks_of_batch(given: Any, count: int) -> list[Content]:
    """Return the mask of each of `count` inputs. A lone input's needs no list around it."""
    if _is_one(given):
        given = [given]
    entries = _entries(given)
    masks = [mask_of(entry, not holds_its_items(entries)) for entry in entries]
    check_count(NAME, len(masks), count)
    return masks


def masks_of_stream(given: Any) -> Series[Content]:
    """Return the masks of `map`'s inputs, from an iterable or from a function of each row."""
    entries = given if callable(given) else _entries([given] if _is_one(given) else given)
    return series_of(NAME, entries, partial(mask_of, is_borrowed=not holds_its_items(entries)))


def _is_one(given: Any) -> bool:
    if arrays.is_array(given):
        return len(getattr(given, "shape", ())) == 2
    return isinstance(given, (*PATHS, *BUFFERS, Image.Image, Item, dict)) or hasattr(given, "read")


def _entries(given: Any) -> Iterable[Any]:
    if is_column(given):
        return Column(given)
    if arrays.on_device(given):
        return arrays.to_host(given)  # one download serves all
    if not isinstance(given, Iterable):
        raise InputError(f"expected one mask for each image, not {type(given).__name__}", NAME)
    return given
