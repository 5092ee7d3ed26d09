"""Reads a mask's labels as they are stored, with no palette applied and no depth scaled."""

import io
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base import tensor_files
from vispipe.base.dtypes import Array, is_float, usable
from vispipe.base.errors import InputError, shape_text
from vispipe.base.files import read_file
from vispipe.config.model import MAX_LABEL, MIN_LABEL, Input
from vispipe.decode import tiff_pages
from vispipe.decode.image import pictures, stored
from vispipe.decode.image.other_formats import tiff
from vispipe.decode.image.pillow import pil_images
from vispipe.decode.samples import arrays, by_pillow, images
from vispipe.inputs import orientation, planes
from vispipe.inputs.items import PATHS, Content, UnusableType
from vispipe.inputs.planes import Planes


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
    if isinstance(mask, bytes | Image.Image):
        samples, stated = (
            _of_file(mask, policy) if isinstance(mask, bytes) else _of_pil_image(mask, policy)
        )
        if stated not in (1, turn):
            raise InputError(f"its EXIF orientation is {stated}, but its image is turned by {turn}")
        values = _grey(samples) if samples.shape[2] > 2 else samples[..., 0]
    elif isinstance(mask, np.ndarray):
        values = mask
    else:
        raise UnusableType("expected a path, bytes, a PIL image or an array")
    return orientation.upright(_checked(_one_channel(usable(values))), turn)


def _of_file(data: bytes, policy: Input) -> tuple[Array, int]:
    """Return a file's samples [rows, columns, bands] as stored, and the orientation it states."""
    if not data.startswith(tiff_pages.SIGNATURES):
        image = images.opened(data, replace(policy, bands=None))
        unturned = image._replace(stored=image.stored._replace(exif_orientation=1))
        return unturned.samples(), image.stored.exif_orientation
    # The reader of kept samples needs an extra for a TIFF, and has no 32-bit integers.
    with pictures.opening(data, policy) as described, stored.decoding("TIFF"):
        pictures.check_size(described.height, described.width, policy)
        return tiff.stored_samples(tiff.open_file(io.BytesIO(data))), described.exif_orientation


def _of_pil_image(image: Any, policy: Input) -> tuple[Array, int]:
    """Work as `_of_file` does. Only a TIFF that is not loaded yet states an orientation."""
    with pictures.opening(image, policy) as described, stored.decoding(described.format):
        pictures.check_size(image.height, image.width, policy)
        if image.format == "TIFF" and getattr(image, "tile", None):
            return tiff.stored_samples(tiff.reopened(image)), described.exif_orientation
        if image.format in images.READ_AGAIN and (data := pil_images.unloaded_file(image)):
            return _of_file(data, policy)[0], 1
        return np.atleast_3d(by_pillow.pixels_of(image)), 1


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
