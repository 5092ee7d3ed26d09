"""Decodes on the CPU with Pillow, to upright 8-bit RGB under the config's [input] policy."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError
from vispipe.config.model import Input
from vispipe.decode import formats, jpeg, orientation, own_pillow, tiff
from vispipe.decode.formats import Picture

# Pillow's own loading gets some files of these formats wrong.
_READ_AGAIN = ("TIFF", "PPM", "JPEG2000", "ICNS")
# A caller's PIL image loads lazily, and may appear twice in a batch.
_LOADING = [threading.Lock() for _ in range(61)]


def check_size(height: int, width: int, policy: Input) -> None:
    if height * width > policy.max_pixels:
        raise InputError(
            f"{width}x{height} pixels exceed [input] max_pixels = {policy.max_pixels:,}"
        )
    if height * width == 0:
        raise InputError(f"the image is empty ({width}x{height} pixels)")


def decode_bytes(data: bytes, policy: Input) -> Array:
    if found := jpeg.frame_and_turn(data, policy.orientation):
        frame, turn = found
        return orientation.upright(_decode_jpeg(data, frame, policy), turn)
    with _limited(policy):
        picture = formats.from_bytes(data)
        return orientation.upright(_decode(picture, policy), _turn(picture, policy))


def _decode_jpeg(data: bytes, frame: jpeg.Frame, policy: Input) -> Array:
    """Straight to libjpeg, so that metadata which the GPU route skips cannot fail this one.

    Pillow writes into our array, which spares a copy made under the interpreter's lock.
    """
    check_size(frame.height, frame.width, policy)
    mode = "L" if len(frame.sampling) == 1 else "RGBX"
    pixels = np.zeros((frame.height, frame.width, len(mode)), np.uint8)
    image = Image.frombuffer(mode, (frame.width, frame.height), pixels, "raw", mode, 0, 1)
    try:
        image.frombytes(data, "jpeg", mode[:3], "")
    except ValueError as error:
        state = "truncated" if "not enough" in str(error) else "damaged"
        raise InputError(f"the JPEG data is {state}") from None
    if not image.readonly:  # Pillow has moved to memory of its own
        pixels = np.asarray(image).reshape(pixels.shape)
    return as_rgb(pixels[..., :3], policy)


def decode_image(image: Image.Image, policy: Input) -> Array:
    with _LOADING[id(image) % len(_LOADING)], _limited(policy):
        picture = _callers(image, _READ_AGAIN)
        pixels = _decode(picture, policy)
        if image.format == "PNG":  # loading may have found more metadata, after the pixels
            picture = formats.from_image(image)
    return orientation.upright(pixels, _turn(picture, policy))


def stored_size(item: bytes | Image.Image, policy: Input) -> tuple[int, int, int]:
    """The height, the width and the orientation to apply, from the header alone."""
    if isinstance(item, bytes) and (found := jpeg.frame_and_turn(item, policy.orientation)):
        frame, turn = found
        return frame.height, frame.width, turn
    with _limited(policy):
        if isinstance(item, bytes):
            picture = formats.from_bytes(item)
        else:
            with _LOADING[id(item) % len(_LOADING)]:
                picture = _callers(item, (*_READ_AGAIN, "PNG"))
    return picture.height, picture.width, _turn(picture, policy)


def _limited(policy: Input) -> contextlib.AbstractContextManager[None]:
    return own_pillow.checking(partial(check_size, policy=policy))


def _turn(picture: Picture, policy: Input) -> int:
    return picture.turn if policy.orientation else 1


def _callers(image: Any, read_again: tuple[str, ...]) -> Picture:
    """A caller's image. If it is of these formats and not yet loaded, its file is read instead."""
    if image.format in formats.NEVER_OPENED and getattr(image, "tile", None):
        raise InputError(f"{image.format} is not read; load the image before passing it")
    if image.format not in read_again or not _is_only_opened(image):
        return formats.from_image(image)
    with _decoding(image.format):
        if image.format == "TIFF":
            return formats.from_image(tiff.reopened(image))
        image.fp.seek(0)
        return formats.from_bytes(image.fp.read())


def _is_only_opened(image: Any) -> bool:
    """Whether it is neither loaded nor told to load at another size."""
    if not getattr(image, "fp", None):
        return False
    if image.format == "ICNS":
        return not _has_pixels(image) and image.best_size == image.icns.bestsize()
    return bool(image.tile) and callable(image.reduce)  # a JPEG 2000's may be set to a number


def _has_pixels(image: Image.Image) -> bool:
    try:
        return image.im is not None
    except (AssertionError, ValueError):  # it is not loaded, or it is closed
        return False


def _decode(picture: Picture, policy: Input) -> Array:
    check_size(picture.height, picture.width, policy)
    with _decoding(picture.format):
        samples = picture.samples()
    check_size(samples.shape[0], samples.shape[1], policy)  # a header may understate it
    return as_rgb(samples, policy)


@contextlib.contextmanager
def _decoding(format: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise all kinds on damaged files
        # Pillow's count of bytes would make every truncated file a cause of its own.
        if "truncated" in str(error).lower():
            raise InputError(f"the {format} data is truncated") from None
        raise InputError(f"cannot decode the {format} data: {error}".strip()) from None


def as_rgb(pixels: Array, policy: Input) -> Array:
    """From grey or colour, each with or without alpha last."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
        if not isinstance(policy.alpha, str):
            # The arithmetic of Pillow's paste, which vLLM uses.
            cover, colour = alpha.astype(np.uint16), np.array(policy.alpha, np.uint16)
            mixed = pixels * cover + colour * (255 - cover) + 128
            pixels = ((mixed + (mixed >> 8)) >> 8).astype(np.uint8)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))
