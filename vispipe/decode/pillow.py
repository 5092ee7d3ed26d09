"""Decodes files and PIL images on the CPU, to upright 8-bit RGB under the [input] policy."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode import formats, orientation, own_pillow, pil_images, png

# Decoders and filters keep tables for each row and column, which outweigh a thin image's pixels.
MAX_SOURCE_SIDE = 1 << 20
# A caller's PIL image loads lazily, and may appear twice in a batch.
_LOADING = [threading.Lock() for _ in range(61)]


def check_size(height: int, width: int, policy: Input) -> None:
    if height * width > policy.max_pixels:
        raise InputError(
            f"{width}x{height} pixels exceed [input] max_pixels = {policy.max_pixels:,}"
        )
    if height * width == 0:
        raise InputError(f"the image is empty ({width}x{height} pixels)")
    if max(height, width) > MAX_SOURCE_SIDE:
        raise InputError(f"{width}x{height} pixels exceed the limit of {MAX_SOURCE_SIDE:,} a side")


def stored_size(item: bytes | Image.Image, policy: Input) -> tuple[int, int, int]:
    """Return the height, the width and the orientation to apply, from the header alone."""
    if not isinstance(item, bytes) and pil_images.is_loaded(item):
        return item.height, item.width, pil_images.turn_of(item) if policy.orientation else 1
    with _picture(item, policy) as picture:
        return picture.height, picture.width, picture.turn if policy.orientation else 1


def decode(item: bytes | Image.Image, policy: Input) -> Array:
    """Return the upright RGB pixels of a file or a PIL image."""
    with _picture(item, policy) as picture:
        check_size(picture.height, picture.width, policy)
        with formats.decoding(picture.format):
            samples = picture.samples()
    check_size(samples.shape[0], samples.shape[1], policy)  # a header may understate it
    return orientation.upright(as_rgb(samples, policy), picture.turn if policy.orientation else 1)


@contextlib.contextmanager
def _picture(item: bytes | Image.Image, policy: Input) -> Iterator[formats.Picture]:
    """Open an input under the policy's limits, for its size or for its pixels."""
    fill = policy.truncated == "fill"
    with own_pillow.checking(partial(check_size, policy=policy)):
        if isinstance(item, bytes):
            yield formats.from_bytes(item, fill, png.background(policy))
        else:
            with _LOADING[id(item) % len(_LOADING)]:
                yield pil_images.picture(item, fill)


def as_rgb(pixels: Array, policy: Input) -> Array:
    """Return RGB from grey or colour, each with or without alpha last."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
        if not isinstance(policy.alpha, str):
            # The arithmetic of Pillow's paste, which vLLM uses.
            cover, colour = alpha.astype(np.uint16), np.array(policy.alpha, np.uint16)
            mixed = pixels * cover + colour * (255 - cover) + 128
            pixels = ((mixed + (mixed >> 8)) >> 8).astype(np.uint8)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))
