"""Reads a mask's labels as they are stored, with no palette applied and no depth scaled."""

import io
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base import tensor_files
from vispipe.base.dtypes import Array, is_float
from vispipe.base.errors import InputError, shape_text
from vispipe.base.files import read_file
from vispipe.config.model import MAX_LABEL, MIN_LABEL, Input
from vispipe.decode.image import pictures, png, stored
from vispipe.decode.image.pillow import own_pillow
from vispipe.decode.samples import arrays, images
from vispipe.inputs import orientation, planes
from vispipe.inputs.items import PATHS, Content, UnusableType
from vispipe.inputs.planes import Planes

_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "PPM", "WEBP", "JPEG", "JPEG2000", "TGA")


def orientation_of(image: Content, policy: Input) -> int:
    """Return the EXIF orientation that is applied to an image."""
    if policy.samples == "keep":
        is_stored = isinstance(image, (bytes, *PATHS, Image.Image))
        return images.opened(image, policy).stored.exif_orientation if is_stored else 1
    if isinstance(image, PATHS):
        image = read_file(image)
    if isinstance(image, bytes | Image.Image):
        return pictures.stored_size(image, policy)[2]
    return planes.turn_of(image) if isinstance(image, Planes) else 1


def upright_labels(mask: Content, turn: int, policy: Input) -> Array:
    """Return integers [height, width], with the EXIF orientation of the mask's image applied."""
    if isinstance(mask, InputError):
        raise mask.named(None)
    if isinstance(mask, PATHS):
        mask = read_file(mask)
    if isinstance(mask, bytes) and mask.startswith(arrays.NPY):
        mask = tensor_files.from_bytes(mask, ".npy")
    if isinstance(mask, bytes):
        values, turn = _of_file(mask, turn, policy)
    elif isinstance(mask, Image.Image):
        pictures.check_size(mask.height, mask.width, policy)
        values, turn = _of_pil_image(mask, turn)
    elif isinstance(mask, np.ndarray):
        values = mask
    else:
        raise UnusableType("expected a path, bytes, a PIL image or an array")
    return orientation.upright(_checked(_one_channel(values)), turn)


def _of_file(data: bytes, turn: int, policy: Input) -> tuple[Array, int]:
    """Return a file's values, and the orientation that they still need."""
    _, _, stated = pictures.stored_size(data, policy)  # this also refuses a bad or a vast file
    _check_turn(stated, turn)
    with own_pillow.checking(partial(pictures.check_size, policy=policy)):
        try:
            image = own_pillow.package().Image.open(io.BytesIO(data), formats=_FORMATS)
        except OSError:
            raise InputError(
                "labels cannot be read from this kind of file; save it as PNG"
            ) from None
        if image.format == "PNG":
            png.check_chunks(data)
            if png.is_deep(data) and not image.mode.startswith("I"):
                raise InputError("it has several channels of 16 bits; save its labels as grey")
        return _of_pil_image(image, turn)


def _of_pil_image(image: Any, turn: int) -> tuple[Array, int]:
    """Return an image's values, and the orientation that they still need."""
    with stored.decoding(image.format or "image"):
        if image.format == "TIFF" and image.tile:  # Pillow turns it as it loads it
            stated = orientation.from_tag(image.tag_v2.get(orientation.TAG))
            _check_turn(stated, turn)
            turn = turn if stated == 1 else 1
        values = np.asarray(image)
    if image.mode in ("LA", "PA"):
        values = values[..., 0]
    return _grey(values) if values.ndim == 3 else values, turn


def _check_turn(stated: int, turn: int) -> None:
    if stated not in (1, turn):
        raise InputError(f"its EXIF orientation is {stated}, but its image is turned by {turn}")


def _grey(values: Array) -> Array:
    """Return [height, width] of grey that was saved as RGB or RGBA [height, width, 3 or 4]."""
    is_grey = (values[..., 1:3] == values[..., :1]).all()
    has_one_alpha = (values[..., 3:] == values[:1, :1, 3:]).all()
    if not (is_grey and has_one_alpha):
        raise InputError("it has colours, not labels; save it with a palette or as grey")
    return values[..., 0]


def _one_channel(values: Array) -> Array:
    """Return [height, width], given that or a form of it with an axis for channels."""
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        return values[..., 0] if values.shape[2] == 1 else values[0]
    if values.ndim == 3 and values.shape[2] in (3, 4):
        return _grey(values)
    if values.ndim != 2:
        raise InputError(f"its shape is {shape_text(values.shape)}, and not rows x columns")
    return values


def _checked(values: Array) -> Array:
    """Return the values, provided that all are labels."""
    if values.dtype == bool:  # Pillow's have the byte 255 for true
        return np.minimum(values.view(np.uint8), 1)
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return values
    if is_float(values.dtype):
        values = values.astype(np.float64)
        if (values != np.rint(values)).any():
            raise InputError("its labels are not all whole numbers")
    least, most = values.min(initial=0), values.max(initial=0)
    if least < MIN_LABEL or most > MAX_LABEL:
        label = least if least < MIN_LABEL else most
        raise InputError(f"its label {label:,} is not from {MIN_LABEL:,} to {MAX_LABEL:,}")
    return values.astype(np.int32, copy=False)
