"""Takes a GIF's comments out, and paints its first frame as torchvision does."""

import re
import struct
from functools import partial
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.config.model import Input
from vispipe.decode.image import alpha
from vispipe.decode.image.pillow import modes, plugins
from vispipe.decode.image.stored import StoredImage

matches = re.compile(rb"GIF8[79]a").match
_EXTENSION, _IMAGE = ord("!"), ord(",")  # the first bytes of blocks
_COMMENT = b"!\xfe"
_HAS_PALETTE = 0x80  # a flag in the header


def open_image(data: bytes, policy: Input) -> StoredImage:
    return plugins.open_image(without_comments(data), policy, _describe)


def _describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    if image.format == "GIF" and alpha.shows_gif_background(policy):
        height, width = screen_size(data)
        if height and width:
            return StoredImage("GIF", height, width, 1, partial(on_background, image, data))
    return plugins.describe(image, data, policy)


def without_comments(gif: bytes) -> bytes:
    """Return the file without the comments before its first frame.

    Older releases of Pillow join them in quadratic time.
    """
    flags = int.from_bytes(gif[10:11])
    palette_bytes = 6 << (flags & 7) if flags & _HAS_PALETTE else 0
    at = 13 + palette_bytes
    kept = []
    start = 0
    while at < len(gif) and gif[at] != _IMAGE:
        end = at + 1  # Pillow passes over stray bytes too
        if gif[at] == _EXTENSION:
            end += 1
            while end < len(gif) and gif[end]:
                end += 1 + gif[end]
            end += 1
        if gif.startswith(_COMMENT, at):
            kept.append(gif[start:at])
            start = end
        at = end
    return b"".join([*kept, gif[start:]])


def screen_size(gif: bytes) -> tuple[int, int]:
    """Return the height and the width that the header gives. A frame may reach beyond them."""
    width, height = struct.unpack_from("<HH", gif, 6)
    return height, width


def _background(gif: bytes) -> Array:
    """Return the screen's background colour, u8 [3]."""
    flags, index = gif[10:12]
    has_colour = flags & _HAS_PALETTE and index < 2 << (flags & 7)
    at = 13 + 3 * index
    return np.frombuffer(gif[at : at + 3] if has_colour else bytes(3), np.uint8)


def showing_background(frame: Array, gif: bytes) -> Array:
    """Return u8 [rows, columns, 3] for a frame, u8 [rows, columns, 4], that covers the screen."""
    return np.where(frame[..., 3:] > 0, frame[..., :3], _background(gif))


def on_background(image: Any, gif: bytes) -> Array:
    """Load a file, and return its screen with the first frame on it, u8 [rows, columns, 3].

    Where the frame is transparent or absent, the background colour shows. Pillow ignores that.
    """
    left, top, right, bottom = image.tile[0].extents
    height, width = screen_size(gif)
    area = slice(top, min(bottom, height)), slice(left, min(right, width))
    frame = np.atleast_3d(modes.samples(image))[area]
    screen = np.full((height, width, 3), _background(gif))
    if frame.shape[2] in (2, 4):
        np.copyto(screen[area], frame[..., :-1], where=frame[..., -1:] > 0)
    else:
        screen[area] = frame
    return screen
