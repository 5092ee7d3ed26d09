"""Decodes files and PIL images on the CPU, to upright 8-bit RGB under the [input] policy."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial

from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import alpha, common, formats, stored
from vispipe.decode.image.pillow import own_pillow, pil_images
from vispipe.inputs import orientation

# Decoders and filters keep tables for each row and column, which outweigh a thin image's pixels.
MAX_SOURCE_SIDE = 1 << 20
# A caller's PIL image loads lazily, and may appear twice in a batch.
_LOADING = [threading.Lock() for _ in range(61)]


def check_size(height: int, width: int, policy: Input) -> None:
    if height * width > policy.max_pixels:
        raise InputError(
            f"{width}x{height} pixels exceed [input] max_pixels = {policy.max_pixels:,}"
        )
    if min(height, width) <= 0:
        raise InputError(f"the image is empty ({width}x{height} pixels)")
    if max(height, width) > MAX_SOURCE_SIDE:
        raise InputError(f"{width}x{height} pixels exceed the limit of {MAX_SOURCE_SIDE:,} a side")


def stored_size(item: bytes | Image.Image, policy: Input) -> tuple[int, int, int]:
    """Return the height, the width and the orientation to apply, from the header alone."""
    if not isinstance(item, bytes) and pil_images.is_as_shown(item, policy):
        return item.height, item.width, 1
    with opening(item, policy) as opened:
        return opened.height, opened.width, opened.exif_orientation


def decode(item: bytes | Image.Image, policy: Input) -> Array:
    """Return the upright RGB of a file or a PIL image, u8 [rows, columns, 3]."""
    if isinstance(item, bytes) and (pixels := common.decode(item, policy)) is not None:
        return pixels
    origin = "file" if isinstance(item, bytes) else alpha.origin_of(item, policy)
    with opening(item, policy) as opened:
        check_size(opened.height, opened.width, policy)
        with stored.decoding(opened.format):
            samples = opened.samples()
    check_size(samples.shape[0], samples.shape[1], policy)  # a header may understate it
    return orientation.upright(alpha.as_rgb(samples, policy, origin), opened.exif_orientation)


@contextlib.contextmanager
def opening(item: bytes | Image.Image, policy: Input) -> Iterator[stored.StoredImage]:
    """Open an input under the policy's limits. Its orientation is the one to apply."""
    with own_pillow.checking(partial(check_size, policy=policy)):
        if isinstance(item, bytes):
            opened = formats.from_bytes(item, policy)
            exif_orientation = orientation.of_file(
                item, opened.format, opened.exif_orientation, policy
            )
            yield opened._replace(exif_orientation=exif_orientation)
        else:
            with _LOADING[id(item) % len(_LOADING)]:
                yield pil_images.stored_image(item, policy)
